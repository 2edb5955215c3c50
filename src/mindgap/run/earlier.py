"""What a run takes over from the checkpoint or the run that `init` names."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mindgap.config.arguments import expand_model
from mindgap.config.composer import Composer, Request, Wishes
from mindgap.config.settings import Settings
from mindgap.run.trust import require_harmless
from mindgap.store.folder import RunFolder
from mindgap.store.identity import Flat
from mindgap.store.summary import Description
from mindgap.support.errors import UserError


def request_run(composer: Composer, typed: Sequence[str], inherited: Flat | None = None) -> Request:
    """A run that starts from another has that one's model, unless the user chooses one."""
    wishes = Wishes(expand_model(typed), inherited or {})
    folder = init_run(composer.peek(wishes, "init"))
    if folder and (earlier := folder.summary()):
        wishes = replace(wishes, init_head=earlier.get("head"))
        if not composer.explicit_keys(wishes) & {"model", "model._target_"}:
            model, choice = earlier["config"]["model"], earlier["config"]["choices"]["model"]
            require_harmless({"model": model}, folder.path, "If you trust it, name its model yourself with model=...")
            own = {"model": choice if choice in composer.app.options("model") else "custom"}
            wishes = replace(wishes, inherited=own | {f"model.{k}": v for k, v in model.items()} | wishes.inherited)
    return composer.request(wishes)


def init_description(init: str | None) -> Description | None:
    return folder.summary() if (folder := init_run(init)) else None


def init_run(init: object) -> RunFolder | None:
    if init is None:
        return None
    path = Path(os.path.abspath(os.path.expanduser(str(init))))
    folder = path.parent if path.name == "model.pt" else path
    return RunFolder(folder) if (folder / "run.json").is_file() else None


def init_files(settings: Settings) -> list[Path]:
    """The checkpoint to start from, then the file that names its classes, as far as there are any."""
    files = []
    for key, given in (("init", settings.init), ("init_classes", settings.init_classes)):
        if isinstance(given, str) and (key, given) != ("init_classes", "sorted"):
            path = Path(given)
            files.append(path / "model.pt" if key == "init" and path.is_dir() else path)
            if not files[-1].is_file():
                raise UserError(f"{key}: {files[-1]} does not exist.")
    return files
