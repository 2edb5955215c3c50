"""From a composed config to plain data."""

import os
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mindgap.config.arguments import PATH_KEYS, TEXT_KEYS
from mindgap.config.hydra_app import resolving
from mindgap.store.formats import with_todays_paths
from mindgap.store.identity import flatten, run_name
from mindgap.store.summary import Config

SLOTS = ("strategy", "benchmark", "stream", "memory", "loss", "precondition", "schedule", "model", "optimizer")
RESNETS = ("resnet18", "resnet18_cifar")
LOWEST_SGD_RATE = 0.01
MAX_DEFAULT_WORKERS = 4  # each holds its own copy of torch and the data


def plain_config(cfg: DictConfig) -> Config:
    """The resolved config, with the names of the chosen parts and with absolute paths."""
    own = OmegaConf.masked_copy(cfg, [key for key in map(str, cfg) if key not in ("hydra", "presets")])
    with resolving(cfg):
        _decode_environment(own)
        config: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    choices = {slot: cfg.hydra.runtime.choices.get(slot) for slot in SLOTS}
    config["choices"] = choices | {"readouts": list(config.get("readouts") or ())}
    for key in PATH_KEYS:
        parent, _, name = key.rpartition(".")
        node = config.get(parent, {}) if parent else config
        value = node.get(name)
        if value is not None and not isinstance(value, list) and (key, value) != ("init_classes", "sorted"):
            node[name] = os.path.abspath(os.path.expanduser(str(value)))
    return with_todays_paths(config)


def preset_facts(config: Config, explicit: set[str]) -> dict[str, object]:
    """What a strategy's presets may ask about beside the settings. `explicit` has the keys that the user has set."""
    steps, lr = config.get("steps"), config.get("lr")
    adopted = config["choices"]["model"] == "custom" and (steps[:1] == [0] if isinstance(steps, list) else steps == 0)
    trained = config.get("init") or config.get("model", {}).get("pretrained") or adopted
    # Programs that tune lpr_adaptive, or that give a rate only SGD can take, keep their meaning.
    tunes_lpr = any(key in ("omega", "refresh", "max_step") or key.startswith("precondition") for key in explicit)
    sgd_rate = "lr" in explicit and isinstance(lr, int | float) and lr >= LOWEST_SGD_RATE
    optimizer_given = bool(explicit & {"optimizer", "optimizer._target_", "optimizer.momentum"})
    muon = "optimizer" not in explicit or config["choices"]["optimizer"] == "muon"
    single_pass = steps == "one_pass" and config["choices"]["model"] in RESNETS and muon
    return {
        "recipe": "classic" if tunes_lpr else "trained" if trained else "single_pass" if single_pass else "classic",
        "adam": config["choices"]["optimizer"] in ("adam", "adamw") or not (optimizer_given or sgd_rate),
        **{f"given.{key}": True for key in explicit},
    }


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


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("run_name", lambda *, _root_: run_name(plain_config(_root_)), replace=True)
    OmegaConf.register_new_resolver("workers", _default_workers, replace=True)
    OmegaConf.register_new_resolver("gpus_for", {"cuda": 1, "gpu": 1}.get, replace=True)
