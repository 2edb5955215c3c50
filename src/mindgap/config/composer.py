"""From overrides to checked settings, with errors of one line."""

import copy
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from mindgap.config.arguments import expand_model
from mindgap.config.hydra_app import HydraApp, Override, resolving
from mindgap.config.resolve import SLOTS, plain_config, preset_facts, register_resolvers
from mindgap.config.settings import PART_ARGUMENTS, Settings, read_settings
from mindgap.store.identity import flatten
from mindgap.support.errors import UserError

GROUPS = (*SLOTS, "protect", "readouts", "probes", "logger", "experiment")


class UnusedKey(UserError):
    """A setting that none of the chosen parts has."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}: {reason}")
        self.key = key


@dataclass(frozen=True)
class Request:
    """One run, as it was asked for."""

    settings: Settings
    overrides: list[str]  # these alone give the same settings
    presets: list[str]  # those of them that the strategy chose
    explicit: list[str]  # the keys that the user chose


def config_dir() -> Path:
    """The checkout's `conf` where there is one, because an editable install's copy goes stale."""
    package = Path(__file__).resolve().parents[1]
    checkout = package.parents[1] / "conf"
    return checkout if package.parent.name == "src" and (checkout / "config.yaml").exists() else package / "conf"


class Composer:
    """The arguments are those of `--config-dir`, `--config-path`, `--config-name` and `hydra.searchpath=`."""

    def __init__(
        self,
        user_dir: Path | None = None,
        main_dir: Path | None = None,
        name: str = "config",
        search: Sequence[str] = (),
    ) -> None:
        if user_dir:
            _check_user_dir(user_dir)
        self.app = HydraApp([folder for folder in (main_dir, config_dir(), user_dir) if folder], name, search)
        register_resolvers()
        self._composed, self._files = cache(self.app.compose), cache(self.app.files)

    @cached_property
    def import_paths(self) -> list[Path]:
        """Where `_target_` may find the user's modules."""
        return [Path.cwd(), *(folder for folder in self.app.folders() if folder != config_dir())]

    def request(self, typed: Sequence[str], facts: Mapping[str, object] | None = None) -> Request:
        """`facts` are what the strategy's presets may ask about, beside the settings."""
        overrides = expand_model(typed)
        presets = self.presets(overrides, facts or {})
        complete = [*presets, *overrides]
        return Request(self.settings(complete), complete, presets, sorted(self.explicit_keys(overrides)))

    def settings(self, overrides: Sequence[str]) -> Settings:
        """Without the strategy's presets."""
        return read_settings(plain_config(self.compose(overrides)))

    def compose(self, overrides: Sequence[str], lenient: bool = False) -> DictConfig:
        """Composing takes a while, so jobs that differ only in values share that work.

        `lenient` skips the settings that the chosen parts lack."""
        cfg = copy.deepcopy(self._composed(self._choices(overrides)))
        for override in map(self.app.parse, overrides):
            if self.is_group(override.key) or (lenient and not _has(cfg, override.key)):
                continue
            self._check_key(cfg, override)
            self.app.apply(override.line, cfg)
        return cfg

    def run_folder(self, request: Request) -> Path:
        cfg = self.compose(request.overrides)
        if "override_dirname" in str(OmegaConf.to_container(cfg.hydra.run)):  # only a whole composition knows it
            cfg = self.app.compose(request.overrides)
        with resolving(cfg):
            return Path(cfg.hydra.run.dir).absolute()

    def job_folder(self, request: Request, number: int) -> str:
        """Its name within the sweep's folder."""
        cfg = self.compose(request.overrides)
        cfg.hydra.job.num, cfg.hydra.job.id = number, str(number)
        cfg.hydra.job.override_dirname = ",".join(sorted(o for o in request.overrides if not o.startswith("hydra")))
        with resolving(cfg):
            return str(cfg.hydra.sweep.subdir)

    def presets(self, overrides: Sequence[str], facts: Mapping[str, object]) -> list[str]:
        """What the strategy sets for this kind of benchmark and model, short of what the user has set."""
        if "presets" not in self._composed(self._choices(overrides)):
            return []
        cfg = self.compose(overrides, lenient=True)
        config, explicit = plain_config(cfg), self.explicit_keys(overrides)
        known, chosen = flatten(config) | preset_facts(config, explicit) | dict(facts), dict[str, str]()
        for preset in cfg.presets:
            if all(known.get(key) in allowed for key, allowed in preset.when.items()):
                chosen |= {self.app.parse(line).key: line for line in preset.use}
        chosen = {key: line for key, line in chosen.items() if key not in explicit}
        cfg = self.compose([*chosen.values(), *overrides], lenient=True)
        return [line for key, line in chosen.items() if self.is_group(key) or _has(cfg, key)]

    def explicit_keys(self, overrides: Sequence[str]) -> set[str]:
        """The keys that are typed, or set by a named sweep or by a file of the user's that has no presets itself."""
        keys = {self.app.parse(line).key for line in overrides}
        for file, own in self._files(self._choices(overrides)).items():
            built_in = (config_dir() / f"{file}.yaml").exists() and not file.startswith("experiment/")
            keys |= set() if built_in or file.startswith("hydra/") or "presets" in own else own
        return keys

    def is_group(self, key: str) -> bool:
        return key in self.app.groups or "/" in key

    def _choices(self, overrides: Iterable[str]) -> tuple[str, ...]:
        """The overrides that choose an option of a group."""
        parsed = [self.app.parse(line) for line in overrides]
        if swept := next((override for override in parsed if override.sweep is not None), None):
            raise UserError(f"{swept.line}: several values make a sweep. Add -m, or write a list as [a,b].")
        choices = [override for override in parsed if self.is_group(override.key)]
        for group, line, *_ in choices:
            value, options = self.app.value(line), self.app.options(group)
            for choice in value if isinstance(value, list) else [value]:
                optional = choice is None and (group == "experiment" or line.startswith("~"))
                if not optional and choice not in options and "/" not in str(choice):
                    raise UserError(f"{group}={choice}: must be one of {', '.join(options)}.")
        return tuple(override.line for override in choices)

    def _check_key(self, cfg: DictConfig, override: Override) -> None:
        key = override.key
        parent, _, name = key.rpartition(".")
        node = OmegaConf.select(cfg, parent, default=None, throw_on_resolution_failure=False)
        if (
            key.startswith(("hydra.", "data.columns."))
            or (override.adds and key in PART_ARGUMENTS and parent == "protect")
            or _has(cfg, key)
        ):
            return
        if isinstance(node, DictConfig) and "_target_" in node.keys() and not name.startswith("_"):  # noqa: SIM118
            if override.adds:
                return  # one more argument for that class, which checks it
            raise UnusedKey(key, f"not in the chosen {parent}'s config. To pass it anyway, write +{key}=...")
        if owners := self._part_keys.get(key):
            raise UnusedKey(key, f"none of the chosen parts uses it. It belongs to {' and '.join(owners)}.")
        known = [*flatten(OmegaConf.to_container(cfg)), *GROUPS, *self._part_keys]  # type: ignore[arg-type]
        close = difflib.get_close_matches(key, [k for k in known if not k.startswith("hydra")], n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise UserError(f"{key}: there is no such setting. {hint}--help lists them all.")

    @cached_property
    def _part_keys(self) -> dict[str, list[str]]:
        """The top-level keys that come with a part, and the parts that bring them."""
        keys: dict[str, list[str]] = {}
        for file in sorted(file for folder in self.app.folders() for file in folder.glob("*/*.yaml")):
            text = file.read_text("utf-8-sig", errors="replace")
            if "@package _global_" in text and file.parent.name not in ("benchmark", "experiment"):
                for key in set(re.findall(r"^(\w+):", text, re.MULTILINE)) - {"defaults", "presets", *GROUPS}:
                    keys.setdefault(key, []).append(f"{file.parent.name}={file.stem}")
        return keys


def _has(cfg: DictConfig, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(cfg, parent, default=None, throw_on_resolution_failure=False)
    return isinstance(node, DictConfig) and name in list(node)  # `in node` is false for a missing value


def _check_user_dir(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"--config-dir: {folder} is not a folder.")
    for file in folder.glob("*/*.yaml"):
        if folder != config_dir() and (config_dir() / file.relative_to(folder)).exists():
            raise UserError(f"{file} has the name of a built-in config, so Hydra would ignore it. Rename it.")
