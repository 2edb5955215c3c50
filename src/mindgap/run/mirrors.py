"""Choosing the callback that copies a run to the user's logger."""

from typing import Any

from mindgap.config.settings import Settings
from mindgap.store.folder import RunFolder
from mindgap.store.identity import flatten
from mindgap.store.record import Record
from mindgap.store.summary import Description
from mindgap.training.tracking import WandbMirror


def make_mirror(settings: Settings, description: Description, record: Record, folder: RunFolder) -> WandbMirror | None:
    if settings.logger == "none":
        return None
    return WandbMirror(
        record,
        folder.path,
        **(settings.wandb.model_dump() | {"project": settings.wandb.project or "mindgap"}),
        **_wandb_options(description),
    )


def _wandb_options(description: Description) -> dict[str, Any]:
    """Flat fields with plain names, so that W&B can group by `strategy` and plot against `lr` and `omega`."""
    config = description["config"]
    own = {key: value for key, value in config.items() if key not in ("choices", "wandb", "sweep")}
    fields = {key: value for key, value in flatten(own).items() if not key.endswith(("_target_", "_partial_"))}
    fields = {key.replace(".", "_"): value for key, value in fields.items()} | config["choices"]
    setting = " ".join([description["strategy"], *(f"{k}={config[k]}" for k in ("lr", "omega") if k in config)])
    fields |= {"benchmark": description["benchmark"], "setting": setting}
    name = f"{setting} seed={description['seed']}"
    return {"id": description["id"], "name": name, "job_type": description["strategy"], "config": fields}
