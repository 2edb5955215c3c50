"""What makes two runs the same run."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

# These say where and how a run is executed or shown, not what it computes.
INCIDENTAL = (
    "accelerator",
    "benchmark.cpu_hint",
    "checkpoint_seconds",
    "compile",
    "data.allow_sample",
    "data.root",
    "logger",
    "sweep",
    "threads",
    "wandb",
)
IN_NAME = ("lr", "omega", "omega0", "scale", "s_min", "s_max", "seed")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def under(key: str, roots: tuple[str, ...]) -> bool:
    return any(key == root or key.startswith(f"{root}.") for root in roots)


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide a run's result. Null ones are left out, so a later version can add a setting with a
    null default and still recognise earlier runs."""
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in flatten(config).items()
        if value is not None and not under(key, INCIDENTAL)
    }


def digest(content: Any, length: int = 8) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def run_name(config: Mapping[str, Any]) -> str:
    """A folder name that the same settings always give, such as `rotated_mnist/lpr_lr0.5_omega0.01_seed0_1a2b3c4d`."""
    own = settings(config)
    words = [own["choices.strategy"], *(f"{key}{own[key]}" for key in IN_NAME if key in own), digest(own)]
    return "/".join(re.sub(r"[^\w.-]", "-", part) for part in (own["choices.benchmark"], "_".join(words)))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    before, after = settings(old), settings(new)
    keys = sorted((k for k in before | after if before.get(k) != after.get(k)), key=lambda k: (k.count("."), k))
    return [f"{key} was {before.get(key)}, and is now {after.get(key)}" for key in keys]
