"""From a composed config to plain data."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mindgap.config.arguments import PATH_KEYS, TEXT_KEYS
from mindgap.config.hydra_app import hydra_setting
from mindgap.store.identity import flatten, run_name
from mindgap.store.summary import Config

SLOTS = ("strategy", "benchmark", "stream", "memory", "loss", "precondition", "schedule", "model", "optimizer")
MAX_DEFAULT_WORKERS = 4  # each holds its own copy of torch and the data


def plain_config(cfg: DictConfig, choices: Mapping[str, Any]) -> Config:
    """The resolved settings of `cfg`, with the names of the chosen parts and with absolute paths."""
    _decode_environment(cfg)
    config: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    config["choices"] = {slot: choices.get(slot) for slot in SLOTS} | {"readouts": list(config.get("readouts") or ())}
    if config.get("parts"):  # their order matters
        config["choices"]["parts"] = list(config["parts"])
    for key in PATH_KEYS:
        parent, _, name = key.rpartition(".")
        node = config.get(parent, {}) if parent else config
        value = node.get(name)
        if value is not None and not isinstance(value, list) and (key, value) != ("init_classes", "sorted"):
            node[name] = os.path.abspath(os.path.expanduser(str(value)))
    return config


def _decode_environment(cfg: DictConfig) -> None:
    """A variable is always text. Where that spells a number or a flag, the setting gets one."""
    raw: Any = OmegaConf.to_container(cfg)
    for key, value in flatten(raw).items():
        if str(value).startswith("${oc.env:") and key not in PATH_KEYS + TEXT_KEYS:
            with suppress(OmegaConfBaseException):
                OmegaConf.update(cfg, key, OmegaConf.create({"text": f"${{oc.decode:{value}}}"}).text)


def _default_workers() -> int:
    from joblib import cpu_count  # knows about affinity and container limits

    return min(cpu_count(), MAX_DEFAULT_WORKERS)


def _run_name(*, _root_: DictConfig) -> str:
    if planned := OmegaConf.get_cache(_root_).get("run_name"):
        return planned
    own = OmegaConf.masked_copy(_root_, [str(key) for key in _root_ if key != "hydra"])
    return run_name(plain_config(own, _root_.hydra.runtime.choices))


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("run_name", _run_name, replace=True)
    OmegaConf.register_new_resolver("hydra", hydra_setting, replace=True)
    OmegaConf.register_new_resolver("workers", _default_workers, replace=True)
    OmegaConf.register_new_resolver("gpus_for", {"cuda": 1, "gpu": 1}.get, replace=True)
