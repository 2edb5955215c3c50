"""What makes two runs the same run: the settings that decide the result, and the contents of the data and the code.

`identity` decides both whether a stored run is reused and which runs a report groups together.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from mindgap.store.migrations import is_too_old_to_reuse
from mindgap.store.summary import OWN_LOOP, Config, Description

# Settings that say where and how a run is executed or watched, and not what it computes.
INCIDENTAL_SETTINGS = (
    "accelerator",
    "benchmark.cpu_hint",
    "benchmark.resnet_width",  # `model.width` holds the width that was used.
    "checkpoint_seconds",
    "compile",
    "data.allow_sample",
    "data.root",
    "data.unseen",
    "device",
    "logger",
    "max_time",
    "probes",
    "recipe",  # The values that the recipe chose are among the other settings.
    "sweep",
    "threads",
    "tune",
    "wandb",
)
# Settings that say where the inputs are and how they are read. The fingerprints say what was found there.
_INPUT_LOCATIONS = ("data.path", "data.columns", "data.split", "init")
# The fingerprints that are part of a run's identity, with the words that messages use for each.
INPUT_DESCRIPTIONS = {
    "data": "the data",
    "init": "the initial weights",
    "user_code": "your code",
    "fault": "the part of mindgap that it used",
}
# Settings whose values appear in a run's default folder name and in its title.
SETTINGS_IN_NAME = ("lr", "omega", "omega0", "scale", "s_min", "s_max", "seed")

# Settings by dotted key, such as {"eval.every": 50}.
FlatConfig = dict[str, Any]


def flatten(config: Mapping[str, Any], prefix: str = "") -> FlatConfig:
    """Return a nested config as a flat one, so that `{"a": {"b": 1}}` becomes `{"a.b": 1}`."""
    flat: FlatConfig = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_under_any(key: str, roots: tuple[str, ...]) -> bool:
    """Return whether a dotted key is one of `roots` or is nested in one, as `eval.every` is in `eval`."""
    return any(key == root or key.startswith(f"{root}.") for root in roots)


def digest(content: Any, length: int = 8) -> str:
    """Return the first `length` hex digits of the SHA-256 hash of `content` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def _comparable_values(config: Config) -> FlatConfig:
    """Return the flat config without its None values, and with 1.0 written as 1 so that both have the same hash."""
    values: FlatConfig = {}
    for key, value in flatten(config).items():
        if isinstance(value, float) and value.is_integer():
            values[key] = int(value)
        elif value is not None:
            values[key] = value
    return values


def _settings_with_locations(config: Config) -> FlatConfig:
    """Return the settings that decide a run's result, including the paths of its inputs."""
    return {
        key: value for key, value in _comparable_values(config).items() if not is_under_any(key, INCIDENTAL_SETTINGS)
    }


def deciding_settings(config: Config) -> FlatConfig:
    """Return the settings that decide a run's result, without those that only say where its inputs are."""
    values = _settings_with_locations(config)
    locations: tuple[str, ...] = _INPUT_LOCATIONS
    init_classes = values.get("init_classes")
    if isinstance(init_classes, str) and init_classes != "sorted":  # It is the path of a file of class names.
        locations += ("init_classes",)
    return {key: value for key, value in values.items() if not is_under_any(key, locations)}


def identity(description: Description) -> FlatConfig:
    """Return the settings and input fingerprints that two runs must share to count as the same run."""
    # A Watcher's config is whatever the user passed, so any of its keys may matter.
    is_watcher = description["benchmark"] == OWN_LOOP
    values = _comparable_values(description["config"]) if is_watcher else deciding_settings(description["config"])
    fingerprints: Mapping[str, Any] = description["fingerprints"]
    return values | {f"fingerprints.{key}": fingerprints[key] for key in INPUT_DESCRIPTIONS if fingerprints.get(key)}


def run_name(config: Config) -> str:
    """Return a new run's default folder, such as `rotated_mnist/lpr_lr0.5_omega0.01_seed0_1a2b3c4d`."""
    values = _settings_with_locations(config)
    shown_settings = [f"{key}{values[key]}" for key in SETTINGS_IN_NAME if key in values]
    name = "_".join([values["choices.strategy"], *shown_settings, digest(values)])
    return f"{_safe_file_name(values['choices.benchmark'])}/{_safe_file_name(name)}"


def _safe_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text)


def changed_inputs(old: Description, new: Description) -> list[str]:
    """Return which fingerprints differ between two runs, out of "data", "init", "user_code" and "fault"."""
    return [key for key in INPUT_DESCRIPTIONS if old["fingerprints"].get(key) != new["fingerprints"].get(key)]


def describe_conflicts(stored: Description, requested: Description) -> list[str]:
    """Return a phrase for each setting that makes `requested` a different run from `stored`, top-level keys first.

    An empty list means that the two are the same experiment, although its inputs may have changed. The path of an
    input counts only if the contents differ too.
    """
    changed = changed_inputs(stored, requested)
    read_values = _settings_with_locations if "data" in changed or "init" in changed else deciding_settings
    before = read_values(stored["config"])
    after = read_values(requested["config"])
    keys = [key for key in before | after if before.get(key) != after.get(key)]

    # A stored run that is going to be trained again gets the current defaults, so a changed default is no conflict.
    if is_too_old_to_reuse(stored):
        chosen = {"strategy", "benchmark", "seed", *stored.get("explicit", ()), *requested.get("explicit", ())}
        keys = [key for key in keys if key.removeprefix("choices.") in chosen]
    if changed:
        keys = [key for key in keys if key not in stored.get("defaults", ())]

    keys.sort(key=lambda key: (key.count("."), key))
    return [f"{key} was {before.get(key)}, and is now {after.get(key)}" for key in keys]
