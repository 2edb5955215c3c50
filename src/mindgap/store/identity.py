"""What makes two runs the same run: the settings that decide the result, and the contents of the data and the code.

Reuse and the report's grouping both go by `identity`."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mindgap.store.summary import OWN_LOOP, Config, Description

# These say where and how a run is executed or watched, not what it computes.
INCIDENTAL = (
    "accelerator",
    "benchmark.cpu_hint",
    "benchmark.resnet_width",  # model.width has what was used
    "checkpoint_seconds",
    "compile",
    "data.allow_sample",
    "data.root",
    "data.unseen",
    "device",
    "logger",
    "max_time",
    "probes",
    "recipe",  # what it chose is among the other settings
    "sweep",
    "threads",
    "wandb",
)
# These say where the inputs are and how they are read. The fingerprints say what was found there.
WHEREABOUTS = ("data.path", "data.columns", "data.split", "init")
INPUTS = {
    "data": "the data",
    "init": "the initial weights",
    "user_code": "your code",
    "fault": "the part of mindgap that it used",
}
IN_NAME = ("lr", "omega", "omega0", "scale", "s_min", "s_max", "seed")

Flat = dict[str, Any]  # by dotted key


def flatten(config: Mapping[str, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def under(key: str, roots: tuple[str, ...]) -> bool:
    return any(key == root or key.startswith(f"{root}.") for root in roots)


def digest(content: Any, length: int = 8) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def _one_spelling(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _request(config: Config) -> Flat:
    return {
        key: _one_spelling(value)
        for key, value in flatten(config).items()
        if value is not None and not under(key, INCIDENTAL)
    }


def settings(config: Config) -> Flat:
    """The settings that decide a run's result, given its inputs."""
    request = _request(config)
    names_in_a_file = isinstance(names := request.get("init_classes"), str) and names != "sorted"
    left_out = WHEREABOUTS + ("init_classes",) * names_in_a_file
    return {key: value for key, value in request.items() if not under(key, left_out)}


def identity(description: Description) -> Flat:
    prints: Mapping[str, Any] = description["fingerprints"]
    config = description["config"]
    # A Watcher's config is the user's own, and any of its keys may matter.
    as_given = {key: _one_spelling(value) for key, value in flatten(config).items() if value is not None}
    own = as_given if description["benchmark"] == OWN_LOOP else settings(config)
    return own | {f"fingerprints.{key}": prints[key] for key in INPUTS if prints.get(key)}


def run_name(config: Config) -> str:
    """Where a new run goes by default, such as `rotated_mnist/lpr_lr0.5_omega0.01_seed0_1a2b3c4d`."""
    own = _request(config)
    words = [own["choices.strategy"], *(f"{key}{own[key]}" for key in IN_NAME if key in own), digest(own)]
    return "/".join(re.sub(r"[^\w.-]", "-", part) for part in (own["choices.benchmark"], "_".join(words)))


def changed_inputs(old: Description, new: Description) -> list[str]:
    """The keys of `INPUTS` whose contents differ."""
    return [key for key in INPUTS if old["fingerprints"].get(key) != new["fingerprints"].get(key)]


def differences(old: Description, new: Description) -> list[str]:
    """Why `new` asks for another run than `old`. A path counts only if what lies there differs too."""
    view = _request if {"data", "init"} & set(changed_inputs(old, new)) else settings
    before, after = (view(description["config"]) for description in (old, new))
    outdated = old.get("defaults", ()) if changed_inputs(old, new) else ()  # it is made again, under today's
    differing = (key for key in before | after if before.get(key) != after.get(key) and key not in outdated)
    keys = sorted(differing, key=lambda key: (key.count("."), key))
    return [f"{key} was {before.get(key)}, and is now {after.get(key)}" for key in keys]
