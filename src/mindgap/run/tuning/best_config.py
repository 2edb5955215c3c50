"""Writing each winner's settings to `best/`, as a config file that `mindgap train` takes."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from mindgap.run.tuning.candidates import Candidate, distinguishing_overrides
from mindgap.store.identity import flatten, is_under_any
from mindgap.support.files import atomic_write

# These belong to the command that tuned, and not to the method.
_LEFT_OUT = ("seed", "tune", "sweep", "max_time", "hydra", "hydra/launcher")


def best_config_path(candidate: Candidate, all_candidates: Sequence[Candidate], folder: Path) -> Path:
    """Return where under `folder` a candidate's winning settings belong."""
    return folder / _subfolder(candidate, all_candidates) / f"{candidate.strategy.replace('/', '-')}.yaml"


def write_best_config(candidate: Candidate, path: Path) -> None:
    """Write a candidate's winning settings to a YAML file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    heading = (
        "# The winner of `mindgap tune`. To train it, run this with any --config-dir that you gave for tuning:\n"
        f"# mindgap train --config-path THIS_FOLDER --config-name {path.stem}"
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(f"{heading}\n{yaml.safe_dump(_contents(candidate), sort_keys=False)}", "utf-8")


def _subfolder(candidate: Candidate, all_candidates: Sequence[Candidate]) -> str:
    """Return a name such as "split_mnist" if the command tunes this method several times, and otherwise ""."""
    names = [line.removeprefix("benchmark=") for line in distinguishing_overrides(candidate, all_candidates)]
    return re.sub(r"[^\w.,=-]", "-", ",".join(names))


def _contents(candidate: Candidate) -> dict[str, Any]:
    """Return a primary config that gives the same run as the winner's overrides."""
    composer = candidate.composer
    winner = candidate.winner(candidate.seeds[0])
    values = flatten(winner.settings.config)
    defaults: list[Any] = [composer.app.config_name]
    contents: dict[str, Any] = {"defaults": defaults}
    for line in winner.overrides.command_line:
        key = composer.app.parse(line).key
        if is_under_any(key, _LEFT_OUT):
            continue
        if composer.is_group(key):
            defaults.append({f"override {key}": composer.app.parse_value(line)})
            continue
        key = winner.key_changed_by(key)
        *sections, name = key.split(".")
        node = contents
        for section in sections:
            node = node.setdefault(section, {})
        # The resolved value has absolute paths. A dict as a value has no key of its own there.
        node[name] = values[key] if key in values else composer.app.parse_value(line)
    defaults.append("_self_")
    return contents
