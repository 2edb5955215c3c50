"""Resolves a composed config into plain dictionaries, and defines the `${name:}` resolvers that conf/ uses."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mindgap.config.arguments import PATH_KEYS, TEXT_KEYS
from mindgap.config.groups import SINGLE_CHOICE_GROUPS
from mindgap.config.hydra_app import read_hydra_setting
from mindgap.store.identity import flatten, run_name
from mindgap.store.summary import Config

MAX_DEFAULT_WORKERS = 4  # Each worker of a sweep holds its own copy of torch and the data.
_GPUS_BY_ACCELERATOR = {"cuda": 1, "gpu": 1}  # what a Slurm job asks for


def to_plain_config(cfg: DictConfig, choices: Mapping[str, Any]) -> Config:
    """Return the resolved settings as plain data, with absolute paths and the chosen options under `choices`.

    Args:
        cfg: The composed config, without its `hydra` node.
        choices: The name of the chosen option, by group.
    """
    _decode_environment_variables(cfg)
    config: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    config["choices"] = {group: choices.get(group) for group in SINGLE_CHOICE_GROUPS}
    config["choices"]["readouts"] = list(config.get("readouts") or ())
    if config.get("parts"):  # Their order changes the result, so it is recorded as a list.
        config["choices"]["parts"] = list(config["parts"])
    _make_paths_absolute(config)
    return config


def _make_paths_absolute(config: Config) -> None:
    """Expand `~` in the settings that hold a path, and make them absolute, in place."""
    for key in PATH_KEYS:
        section_name, _, name = key.rpartition(".")
        section = config.get(section_name, {}) if section_name else config
        value = section.get(name)
        # In place of a path, `init_classes` may hold a list of names or the word "sorted".
        is_path = value is not None and not isinstance(value, list) and (key, value) != ("init_classes", "sorted")
        if is_path:
            section[name] = os.path.abspath(os.path.expanduser(str(value)))


def _decode_environment_variables(cfg: DictConfig) -> None:
    """Replace each `${oc.env:NAME}` that spells a number or a bool by that value, since a variable is always text."""
    unresolved: Any = OmegaConf.to_container(cfg)
    for key, value in flatten(unresolved).items():
        if str(value).startswith("${oc.env:") and key not in PATH_KEYS + TEXT_KEYS:
            with suppress(OmegaConfBaseException):  # What cannot be decoded stays as it is.
                decoded = OmegaConf.create({"text": f"${{oc.decode:{value}}}"}).text
                OmegaConf.update(cfg, key, decoded)


def _default_worker_count() -> int:
    """Resolve `${workers:}` to the number of jobs that a local sweep runs at once."""
    from joblib import cpu_count  # Unlike os.cpu_count, it knows about affinity and container limits.

    return min(cpu_count(), MAX_DEFAULT_WORKERS)


def _resolve_run_name(*, _root_: DictConfig) -> str:
    """Resolve `${run_name:}` to the name that a run gets from its settings. OmegaConf passes the whole config."""
    cached_name = OmegaConf.get_cache(_root_).get("run_name")
    if cached_name:
        return cached_name
    without_hydra = OmegaConf.masked_copy(_root_, [str(key) for key in _root_ if key != "hydra"])
    return run_name(to_plain_config(without_hydra, _root_.hydra.runtime.choices))


def register_resolvers() -> None:
    """Teach OmegaConf `${run_name:}`, `${hydra:KEY}`, `${workers:}` and `${gpus_for:ACCELERATOR}`."""
    OmegaConf.register_new_resolver("run_name", _resolve_run_name, replace=True)
    OmegaConf.register_new_resolver("hydra", read_hydra_setting, replace=True)
    OmegaConf.register_new_resolver("workers", _default_worker_count, replace=True)
    OmegaConf.register_new_resolver("gpus_for", _GPUS_BY_ACCELERATOR.get, replace=True)
