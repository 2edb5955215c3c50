"""Checks that an override names an existing option or setting, and explains the mistake if it does not."""

import difflib
import re
from functools import cached_property
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mindgap.config.groups import GROUPS
from mindgap.config.hydra_app import HydraApp, Override
from mindgap.config.validation import COMPONENT_ARGUMENT_TYPES
from mindgap.store.identity import flatten
from mindgap.support.errors import ADVICE_FOR_TEXT_DATA, UserError

HOW_TO_LIST_SETTINGS = "`mindgap train --help` lists the settings."
_TOP_LEVEL_KEY = re.compile(r"^(\w+):", re.MULTILINE)


class UnusedKey(UserError):
    """Raised for a setting that exists, but that none of the run's chosen options uses.

    A sweep catches it and leaves `key` out of that job, so that `strategy=joint,lpr omega=0.1` works.
    """

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}: {reason}")
        self.key = key


def has_key(cfg: DictConfig, key: str) -> bool:
    """Return whether `cfg` has a dotted key, even one whose value is still missing (`???`)."""
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(cfg, parent, default=None, throw_on_resolution_failure=False)
    return isinstance(node, DictConfig) and name in list(node)  # `name in node` is false for a missing value


def resolve_alias(cfg: DictConfig, key: str) -> str:
    """Return the key that an override changes.

    `omega` means `protect.omega` if the run's only LPR is a protection. A component's argument that only repeats a
    setting of the same name, as `loss.s_min` does, means that setting, because names and reports show the latter.
    """
    if key == "omega" and not has_key(cfg, key) and has_key(cfg, "protect.omega"):
        return "protect.omega"
    component, _, name = key.rpartition(".")
    if component and has_key(cfg, key):
        unresolved_arguments: Any = OmegaConf.to_container(OmegaConf.select(cfg, component))
        reference_to_setting = "${" + name + "}"
        if unresolved_arguments[name] == reference_to_setting:
            return name
    return key


class OverrideChecker:
    """Refuses overrides that name an unknown option or setting of a Hydra app."""

    def __init__(self, app: HydraApp) -> None:
        self.app = app

    def check_option(self, choice: Override) -> None:
        """Raise unless an override such as `loss=ce` or `parts=[ewc,gem]` names options that the group has."""
        group = choice.key
        available = self.app.options(group)
        value = self.app.parse_value(choice.line)
        chosen_options = value if isinstance(value, list) else [value]
        for option in chosen_options:
            if option in available:
                continue
            if group == "model" and not self.app.has_file(f"model/{option}"):
                raise UserError(
                    f"model={option}: must be one of {', '.join(available)}, timm/NAME or torchvision/NAME. "
                    f"{ADVICE_FOR_TEXT_DATA}"
                )
            removes_group = option is None and (group == "experiment" or choice.line.startswith("~"))
            is_in_subfolder = "/" in str(option)  # left for Hydra to check
            if not removes_group and not is_in_subfolder:
                raise UserError(f"{group}={option}: must be one of {', '.join(available)}.")

    def check_key(self, cfg: DictConfig, key: str, adds: bool) -> None:
        """Raise unless an override may set the dotted `key` in `cfg`. `adds` says that it is written as `+key=...`.

        Raises:
            UnusedKey: If the key belongs to an option that is not chosen.
            UserError: If the key is unknown.
        """
        parent, _, name = key.rpartition(".")
        adds_protection = adds and parent == "protect" and key in COMPONENT_ARGUMENT_TYPES
        if has_key(cfg, key) or parent == "data.columns" or adds_protection:
            return

        # A key such as `parts.gem.margin`, when `gem` is not among the run's parts.
        group, _, plugin = parent.partition(".")
        if group in ("parts", "probes") and plugin and "." not in plugin and not has_key(cfg, parent):
            if adds and name == "_target_":
                return  # It adds a plugin that has no config file.
            if plugin in self.app.options(group):
                raise UnusedKey(key, f"none of the chosen options uses this setting. It belongs to {group}=[{plugin}].")

        # A key such as `model.depth`, when the chosen model's config lacks it.
        if has_key(cfg, f"{parent}._target_") and not name.startswith("_"):
            if adds:
                return  # It passes one more argument to the component's class, which checks it.
            advice = f"Choose another {parent}, or add it as +{key}=..."
            if owners := self._options_that_set(parent, name):
                advice = f"It belongs to {' and '.join(owners)}."
            raise UnusedKey(key, f"the chosen {parent} has no such setting. {advice}")

        # A key such as `omega`, when no LPR is chosen.
        if key in self._options_by_key:
            options = " and ".join(self._options_by_key[key])
            raise UnusedKey(key, f"none of the chosen options uses this setting. It belongs to {options}.")
        raise self._unknown_key_error(cfg, key)

    def _options_that_set(self, group: str, name: str) -> list[str]:
        """Return the options of a group whose config file has the setting `name`, each as "group=option"."""
        files = sorted(file for folder in self.app.folders() for file in folder.glob(f"{group}/*.yaml"))
        return [
            f"{group}={file.stem}"
            for file in files
            if name in _TOP_LEVEL_KEY.findall(file.read_text("utf-8-sig", errors="replace"))
        ]

    def _unknown_key_error(self, cfg: DictConfig, key: str) -> UserError:
        """Return the error for a key that no option has, with the closest known key as a suggestion."""
        config_keys = flatten(OmegaConf.to_container(cfg))  # type: ignore[arg-type]
        similar_keys = difflib.get_close_matches(key, [*config_keys, *GROUPS, *self._options_by_key], n=1)
        suggestion = f"Did you mean {similar_keys[0]}? " if similar_keys else ""
        return UserError(f"{key}: there is no such setting. {suggestion}{HOW_TO_LIST_SETTINGS}")

    @cached_property
    def _options_by_key(self) -> dict[str, list[str]]:
        """The top-level settings that only some options define, each with those options as "group=option"."""
        options_by_key: dict[str, list[str]] = {}
        files = sorted(file for folder in self.app.folders() for file in folder.glob("*/*.yaml"))
        for file in files:
            group = file.parent.name
            text = file.read_text("utf-8-sig", errors="replace")
            if "@package _global_" not in text or group in ("benchmark", "experiment"):
                continue
            for key in set(_TOP_LEVEL_KEY.findall(text)) - {"defaults", *GROUPS}:
                options_by_key.setdefault(key, []).append(f"{group}={file.stem}")
        return options_by_key
