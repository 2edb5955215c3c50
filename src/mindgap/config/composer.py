"""From overrides to checked settings, with errors of one line.

Hydra composes the files of the chosen options. Values are then applied to that once: a recipe's, those of an earlier
run, and the typed ones. From there on settings are data, and never become overrides again."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mindgap.config.arguments import expand_model
from mindgap.config.hydra_app import (
    Composition,
    HydraApp,
    Override,
    literal,
    one_line_errors,
    resolving,
    set_up_hydra,
)
from mindgap.config.hydra_jobs import Job, job_config
from mindgap.config.plain import SLOTS, plain_config, register_resolvers
from mindgap.config.recipes import pick_recipe, recipe_cases
from mindgap.config.settings import PART_ARGUMENTS, Eval, Settings, read_settings
from mindgap.metrics.search import default_dense
from mindgap.store.identity import Flat, flatten, run_name
from mindgap.store.summary import Config
from mindgap.support.errors import OTHER_DATA, UserError

GROUPS = (*SLOTS, "protect", "parts", "readouts", "probes", "logger", "experiment")


class UnusedKey(UserError):
    """A setting that none of the chosen parts has."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}: {reason}")
        self.key = key


@dataclass(frozen=True)
class Overrides:
    """What a run is asked to be. Each field wins over the ones below it, and all win over a recipe."""

    typed: Sequence[str]
    inherited: Flat = field(default_factory=dict)  # the user's choices for an earlier run, as far as they still apply
    defaults: Flat = field(default_factory=dict)  # in place of the files'
    init_head: str | None = None  # of the run that `init` names
    init_is_linear: bool = False  # whether the model in `init` is nothing but a head


@dataclass(frozen=True)
class ResolvedConfig:
    """One run, as it was asked for."""

    settings: Settings
    wishes: Overrides
    presets: list[str]  # what the recipe chose
    explicit: list[str]  # the keys that the user chose
    job: Job

    def changed(self, **values: Any) -> "ResolvedConfig":
        """With other values for some top-level keys."""
        job = replace(self.job, values=self.job.values | values)
        return replace(self, settings=read_settings(self.settings.config | values), job=job)


@cache
def config_dir() -> Path:
    """The checkout's `conf` where there is one, because an editable install's copy goes stale."""
    package = Path(__file__).resolve().parents[1]
    checkout = package.parents[1] / "conf"
    return checkout if package.parent.name == "src" and (checkout / "config.yaml").exists() else package / "conf"


@lru_cache(maxsize=1)
def _built_in_app(contents: tuple[tuple[Path, bytes], ...]) -> HydraApp:
    """Composing takes longer than a small run, so a process does it once for each choice, until a file is edited."""
    return HydraApp([config_dir()], "config", ())


class Composer:
    """The arguments are those of `--config-dir`, `--config-path`, `--config-name` and `hydra.searchpath=`."""

    def __init__(
        self,
        user_dir: Path | None = None,
        main_dir: Path | None = None,
        name: str = "config",
        search: Sequence[str] = (),
    ) -> None:
        set_up_hydra()
        register_resolvers()
        if user_dir:
            _check_user_dir(user_dir)
        if user_dir or main_dir or search or name != "config":
            self.app = HydraApp([folder for folder in (main_dir, config_dir(), user_dir) if folder], name, search)
        else:
            self.app = _built_in_app(tuple((file, file.read_bytes()) for file in config_dir().rglob("*.yaml")))

    @cached_property
    def import_paths(self) -> list[Path]:
        """Where `_target_` may find the user's modules."""
        return [Path.cwd(), *(folder for folder in self.app.folders() if folder != config_dir())]

    def request(self, wishes: Overrides | Sequence[str], with_recipe: bool = True) -> ResolvedConfig:
        wishes = wishes if isinstance(wishes, Overrides) else Overrides(wishes)
        wishes = replace(wishes, typed=expand_model(wishes.typed))
        presets = self.presets(wishes) if with_recipe else []
        composition, cfg = self._apply(wishes, presets)
        inherited = {key for key in wishes.inherited if self.is_group(key) or _has(cfg, key)}
        from_files = self._set_by_files(composition)
        chosen = from_files | {_meant(cfg, self.app.parse(line).key) for line in wishes.typed}
        _settle_evaluation(cfg, chosen, from_files)
        job = _job(cfg, composition, [*presets, *wishes.typed])
        return ResolvedConfig(
            read_settings(_resolved(cfg, composition)), wishes, presets, sorted(chosen | inherited), job
        )

    def unchecked(self, wishes: Overrides, presets: list[str]) -> DictConfig:
        """For showing values, some of which may be missing."""
        return self._apply(wishes, presets)[1]

    def peek(self, wishes: Overrides, key: str) -> Any:
        """A value that no recipe changes, where other choices depend on it. None unless the user has set it."""
        if key not in self.explicit_keys(wishes):
            return None
        composition, cfg = self._apply(wishes, [], lenient=True)
        return _resolved(cfg, composition).get(key)

    def presets(self, wishes: Overrides) -> list[str]:
        """What the strategy's recipe sets, short of what the user has set."""
        if "recipe" not in self.composition(wishes).values:
            return []
        composition, cfg = self._apply(wishes, [], lenient=True)
        config, chosen = _resolved(cfg, composition), self.explicit_keys(wishes) | set(wishes.defaults)
        name, names = config.get("recipe"), self.app.options("recipes")
        if name not in ("auto", *names):
            raise UserError(f"recipe={name}: must be one of auto, {', '.join(names)}.")
        name = pick_recipe(config) if name == "auto" else name
        recipe, holds = (
            self.app.file(f"recipes/{name}"),
            recipe_cases(config, chosen, wishes.init_head, wishes.init_is_linear),
        )
        if unknown := recipe.keys() - holds.keys():
            raise UserError(f"recipe={name}: its case {min(unknown)} is none of {', '.join(holds)}.")
        lines = {self.app.parse(line).key: line for case, own in recipe.items() if holds[case] for line in own}
        lines = {key: line for key, line in lines.items() if key not in chosen}
        known = flatten(self.composition(wishes, list(lines.values())).values)
        return [line for key, line in lines.items() if self.is_group(key) or key in known]

    def explicit_keys(self, wishes: Overrides) -> set[str]:
        """The keys that are typed, inherited, or set by a named sweep or a file of the user's."""
        typed = {self.app.parse(line).key for line in wishes.typed}
        return typed | set(wishes.inherited) | self._set_by_files(self.composition(wishes))

    def composition(self, wishes: Overrides, presets: Sequence[str] = ()) -> Composition:
        given = {key: value for key, value in (wishes.defaults | wishes.inherited).items() if self.is_group(key)}
        options = (f"{key}=[{','.join(v)}]" if isinstance(v, list) else f"{key}={v}" for key, v in given.items())
        overrides = [self.app.parse(line) for line in (*presets, *options, *wishes.typed)]
        if swept := next((override for override in overrides if override.sweep is not None), None):
            raise UserError(f"{swept.line}: several values make a sweep. Add -m, or write a list as [a,b].")
        choices = {override.key: override for override in overrides if self.is_group(override.key)}
        for choice in choices.values():
            self._check_choice(choice)
        # Hydra's own settings are its to apply, but for the one that differs from run to run.
        hydras = (o.line for o in overrides if o.key.startswith("hydra.") and o.key != "hydra.run.dir")
        return self.app.compose((*(choice.line for _, choice in sorted(choices.items())), *hydras))

    def hydra_config(self, request: ResolvedConfig) -> DictConfig:
        """The whole config, for Hydra to run."""
        cfg = job_config(self.composition(request.wishes, request.presets).hydra, request.job)
        for override in map(self.app.parse, request.wishes.typed):
            if override.key == "hydra.run.dir":
                self.app.apply(override.line, cfg)
        OmegaConf.get_cache(cfg)["run_name"] = run_name(request.settings.config)
        return cfg

    def job_folder(self, request: ResolvedConfig, number: int) -> str:
        """Its name within the sweep's folder."""
        cfg = self.hydra_config(request)
        cfg.hydra.job.num, cfg.hydra.job.id = number, str(number)
        with resolving(cfg):
            return str(cfg.hydra.sweep.subdir)

    def is_group(self, key: str) -> bool:
        return key in self.app.groups or "/" in key

    def _apply(self, wishes: Overrides, presets: list[str], lenient: bool = False) -> tuple[Composition, DictConfig]:
        composition = self.composition(wishes, presets)
        cfg = OmegaConf.create(composition.values)
        for line in presets:
            if not self.is_group(self.app.parse(line).key):
                self.app.apply(line, cfg)
        from_files = self._set_by_files(composition)
        for key, value in (wishes.defaults | wishes.inherited).items():
            may_be_added = ["model.", "protect.", "data.columns."]
            if key in wishes.defaults:  # a stored run may have had a setting that today's files lack
                may_be_added += ["precondition.", "eval."]
            applies = key.startswith(tuple(may_be_added)) or _has(cfg, key)
            if applies and not self.is_group(key) and key not in from_files:
                OmegaConf.update(cfg, key, literal(value), merge=False, force_add=True)
        OmegaConf.set_struct(cfg, True)
        for override in map(self.app.parse, wishes.typed):
            key = _meant(cfg, override.key)
            if not (self.is_group(key) or key.startswith("hydra.") or (lenient and not _has(cfg, key))):
                self._check_key(cfg, key, override.adds)
                self.app.apply(override.line.replace(override.key, key, 1), cfg)
        return composition, cfg

    def _set_by_files(self, composition: Composition) -> set[str]:
        """By a named sweep, or by a file of the user's."""
        files = composition.files
        own = (name for name in files if name.startswith("experiment/") or not (config_dir() / f"{name}.yaml").exists())
        return {key for name in own for key in files[name]}

    def _check_choice(self, choice: Override) -> None:
        value, options = self.app.value(choice.line), self.app.options(choice.key)
        for option in value if isinstance(value, list) else [value]:
            optional = option is None and (choice.key == "experiment" or choice.line.startswith("~"))
            if choice.key == "model" and option not in options and not self.app.has_file(f"model/{option}"):
                raise UserError(
                    f"model={option}: must be one of {', '.join(options)}, timm/NAME or torchvision/NAME. {OTHER_DATA}"
                )
            if not optional and option not in options and "/" not in str(option):
                raise UserError(f"{choice.key}={option}: must be one of {', '.join(options)}.")

    def _check_key(self, cfg: DictConfig, key: str, adds: bool) -> None:
        parent, _, name = key.rpartition(".")
        if _has(cfg, key) or parent == "data.columns" or (adds and key in PART_ARGUMENTS and parent == "protect"):
            return
        group, _, member = parent.partition(".")
        if group in ("parts", "probes") and member and "." not in member and not _has(cfg, parent):
            if adds and name == "_target_":
                return  # a plugin with no file
            if member in self.app.options(group):
                raise UnusedKey(key, f"none of the chosen parts uses it. It belongs to {group}=[{member}].")
        if _has(cfg, f"{parent}._target_") and not name.startswith("_"):
            if adds:
                return  # one more argument for that class, which checks it
            raise UnusedKey(key, f"not in the chosen {parent}'s config. Choose another {parent}, or write +{key}=...")
        if owners := self._part_keys.get(key):
            raise UnusedKey(key, f"none of the chosen parts uses it. It belongs to {' and '.join(owners)}.")
        known = [*flatten(OmegaConf.to_container(cfg)), *GROUPS, *self._part_keys]  # type: ignore[arg-type]
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise UserError(f"{key}: there is no such setting. {hint}--help lists them all.")

    @cached_property
    def _part_keys(self) -> dict[str, list[str]]:
        """The top-level keys that come with a part, and the parts that bring them."""
        keys: dict[str, list[str]] = {}
        for file in sorted(file for folder in self.app.folders() for file in folder.glob("*/*.yaml")):
            text = file.read_text("utf-8-sig", errors="replace")
            if "@package _global_" in text and file.parent.name not in ("benchmark", "experiment"):
                for key in set(re.findall(r"^(\w+):", text, re.MULTILINE)) - {"defaults", *GROUPS}:
                    keys.setdefault(key, []).append(f"{file.parent.name}={file.stem}")
        return keys


def _settle_evaluation(cfg: DictConfig, chosen: set[str], from_files: set[str]) -> None:
    """Fill in the `eval` settings whose defaults depend on each other, and refuse those that would have no effect."""
    for key in sorted(from_files):
        if key.startswith("eval.") and key.removeprefix("eval.") not in Eval.model_fields:
            raise UserError(f"{key}: there is no such setting. --help lists them all.")
    if not all(_has(cfg, f"eval.{name}") for name in ("search", "search_budget", "dense")):
        return  # checking the settings names the one that was removed
    if cfg.eval.search is None:
        cfg.eval.search = "eval.dense" not in chosen
    if cfg.eval.dense is None:
        cfg.eval.dense = default_dense(cfg.eval.search)
    if cfg.eval.search is False:
        if "eval.search_budget" in chosen - from_files:
            raise UnusedKey("eval.search_budget", "this run has a fixed schedule. Add eval.search=true.")
        cfg.eval.search_budget = 1  # so that an unused value does not tell two runs apart


def _job(cfg: DictConfig, composition: Composition, lines: list[str]) -> Job:
    values: Any = OmegaConf.to_container(cfg)
    return Job(values, composition.choices, lines)


def _resolved(cfg: DictConfig, composition: Composition) -> Config:
    job = _job(cfg, composition, [])
    with resolving(job_config(composition.hydra, job)) if "${hydra" in repr(job.values) else one_line_errors():
        return plain_config(cfg, composition.choices)


def _has(cfg: DictConfig, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    node = OmegaConf.select(cfg, parent, default=None, throw_on_resolution_failure=False)
    return isinstance(node, DictConfig) and name in list(node)  # `in node` is false for a missing value


def _meant(cfg: DictConfig, key: str) -> str:
    """`omega` is LPR's strength, also where the run's only LPR is among its protections."""
    return "protect.omega" if key == "omega" and not _has(cfg, key) and _has(cfg, "protect.omega") else key


def _check_user_dir(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"--config-dir: {folder} is not a folder.")
    for file in folder.glob("*/*.yaml"):
        if folder != config_dir() and (config_dir() / file.relative_to(folder)).exists():
            raise UserError(f"{file} has the name of a built-in config, so Hydra would ignore it. Rename it.")
