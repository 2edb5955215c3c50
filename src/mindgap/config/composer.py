"""Composes the validated settings of a run from the config files and the user's overrides.

First Hydra composes the files of the chosen options. Then values are applied to the result, once: the recipe's
presets, those taken over from an earlier run, and last those from the command line. From there on the settings are
plain data, and never become overrides again. Every mistake is reported as a `UserError` of one line.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from mindgap.config.arguments import expand_model
from mindgap.config.groups import check_user_config_dir, config_dir
from mindgap.config.hydra_app import (
    Composition,
    HydraApp,
    escape_interpolations,
    one_line_errors,
    set_up_hydra,
    use_hydra_config,
)
from mindgap.config.hydra_jobs import Job, build_job_config
from mindgap.config.keys import HOW_TO_LIST_SETTINGS, OverrideChecker, UnusedKey, has_key, resolve_alias
from mindgap.config.overrides import Overrides, ResolvedConfig
from mindgap.config.plain import register_resolvers, to_plain_config
from mindgap.config.recipes import read_recipe, which_cases_hold
from mindgap.config.settings import Eval, read_settings
from mindgap.metrics.schedule import default_dense_steps
from mindgap.store.identity import flatten, run_name
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

# Under these prefixes, a value from an earlier run is applied even if the chosen config files lack its key.
_ADDABLE_WHEN_INHERITED = ("model.", "protect.", "data.columns.")
# A stored run may also have had settings of these kinds that the config files no longer have.
_ADDABLE_AS_DEFAULT = (*_ADDABLE_WHEN_INHERITED, "precondition.", "eval.")
# The first setting of each pair takes the place of the second, which benchmarks give a value.
_REPLACING_SETTINGS = (
    ("epochs", "steps"),
    ("benchmark.task_sizes", "benchmark.task_count"),
    ("benchmark.class_order", "benchmark.shuffle_classes"),
)


@lru_cache(maxsize=1)
def _built_in_app(file_contents: tuple[tuple[Path, bytes], ...]) -> HydraApp:
    """Return the one app for the built-in configs, so that all composers of a process share what it has cached.

    Composing takes longer than a small run. `file_contents` is only the cache's key: editing a file gives a new app.
    """
    return HydraApp([config_dir()], "config", ())


class Composer:
    """Composes settings from the built-in configs and the user's own.

    Args:
        user_dir: A folder of further options, from `--config-dir`.
        main_dir: A folder whose configs win over the built-in ones, from `--config-path`.
        name: The name of the primary config, from `--config-name`.
        search_path_overrides: Overrides of the form `hydra.searchpath=...`.
    """

    def __init__(
        self,
        user_dir: Path | None = None,
        main_dir: Path | None = None,
        name: str = "config",
        search_path_overrides: Sequence[str] = (),
    ) -> None:
        set_up_hydra()
        register_resolvers()
        if user_dir:
            check_user_config_dir(user_dir)
        if user_dir or main_dir or search_path_overrides or name != "config":
            folders = [folder for folder in (main_dir, config_dir(), user_dir) if folder]
            self.app = HydraApp(folders, name, search_path_overrides)
        else:
            self.app = _built_in_app(tuple((file, file.read_bytes()) for file in config_dir().rglob("*.yaml")))
        self._checker = OverrideChecker(self.app)

    @cached_property
    def import_paths(self) -> list[Path]:
        """The folders in which a `_target_` may find the user's modules: the current one and their config folders."""
        return [Path.cwd(), *(folder for folder in self.app.folders() if folder != config_dir())]

    def resolve_config(self, overrides: Overrides | Sequence[str], with_recipe: bool = True) -> ResolvedConfig:
        """Compose and validate the settings of one run.

        Args:
            overrides: What differs from the config files. A plain list holds overrides such as `lr=0.5`.
            with_recipe: Whether the strategy's recipe may adapt the settings to the model and the benchmark.

        Raises:
            UserError: If an override is malformed, names nothing that exists, or has a value that is not allowed.
        """
        if not isinstance(overrides, Overrides):
            overrides = Overrides(overrides)
        overrides = replace(overrides, command_line=expand_model(overrides.command_line))
        presets = self.presets(overrides) if with_recipe else []
        composition, cfg = self._compose_and_apply(overrides, presets)

        inherited_keys = {key for key in overrides.inherited if self.is_group(key) or has_key(cfg, key)}
        file_keys = _keys_set_by_user_files(composition)
        command_line_keys = {resolve_alias(cfg, self.app.parse(line).key) for line in overrides.command_line}
        for line in overrides.command_line:
            if self.app.parse(line).key == "eval" and isinstance(values := self.app.parse_value(line), dict):
                command_line_keys |= {f"eval.{name}" for name in values}  # as in eval={dense:5}
        chosen_keys = file_keys | command_line_keys
        _fill_in_evaluation_defaults(cfg, chosen_keys, file_keys)

        job = _describe_job(cfg, composition, [*presets, *overrides.command_line])
        settings = read_settings(_resolve_interpolations(cfg, composition))
        typed_keys = frozenset(command_line_keys | _keys_set_by_user_files(composition, with_named_sweeps=False))
        return ResolvedConfig(settings, overrides, presets, sorted(chosen_keys | inherited_keys), job, typed_keys)

    def compose_unvalidated(self, overrides: Overrides, presets: list[str]) -> DictConfig:
        """Return the config for display. Its keys are checked, but its values are not, and some may be missing."""
        _, cfg = self._compose_and_apply(overrides, presets)
        return cfg

    def require_setting(self, command_line: Sequence[str], key: str) -> None:
        """Raise `UnusedKey` if a run with these overrides does not use a setting, and `UserError` if none could."""
        overrides = Overrides(command_line)
        cfg = self.compose_unvalidated(overrides, self.presets(overrides))
        self._checker.check_key(cfg, resolve_alias(cfg, key), adds=False)

    def peek_explicit_value(self, overrides: Overrides, key: str) -> Any:
        """Return the value that the user has given a top-level setting, or None, without applying the recipe.

        This is for a setting that no recipe changes and that further overrides depend on, such as `init`.
        """
        if key not in self.explicit_keys(overrides):
            return None
        return self._config_before_recipe(overrides).get(key)

    def presets(self, overrides: Overrides) -> list[str]:
        """Return the overrides that the strategy's recipe adds. They leave alone every key that `overrides` sets."""
        if "recipe" not in self.compose_options(overrides).values:
            return []
        config = self._config_before_recipe(overrides)
        fixed_keys = self.explicit_keys(overrides) | set(overrides.defaults)
        cases = which_cases_hold(config, fixed_keys, overrides.init_head, overrides.init_is_linear)

        # Where several cases of the recipe set a key, the last one wins.
        line_by_key = {self.app.parse(line).key: line for line in read_recipe(self.app, config, cases)}
        line_by_key = {key: line for key, line in line_by_key.items() if key not in fixed_keys}
        # A preset for an option that the user has replaced, such as `omega` with `precondition=none`, is dropped.
        # So is one for a setting that the user gave under another name.
        values = self.compose_options(overrides, list(line_by_key.values())).values
        cfg = OmegaConf.create(values)
        keys_set_by_user = {resolve_alias(cfg, key) for key in fixed_keys}
        presettable_keys = flatten(values).keys() - keys_set_by_user
        return [line for key, line in line_by_key.items() if self.is_group(key) or key in presettable_keys]

    def explicit_keys(self, overrides: Overrides) -> set[str]:
        """Return the keys that the user chose: on the command line, for an earlier run, or in a config file."""
        command_line_keys = {self.app.parse(line).key for line in overrides.command_line}
        return command_line_keys | set(overrides.inherited) | _keys_set_by_user_files(self.compose_options(overrides))

    def compose_options(self, overrides: Overrides, presets: Sequence[str] = ()) -> Composition:
        """Compose the files of the options that `overrides` and `presets` choose, without overriding any setting.

        Raises:
            UserError: If an option does not exist, or if an override has several values, as only a sweep allows.
        """
        stored_choices = [
            _format_choice(key, value)
            for key, value in (overrides.defaults | overrides.inherited).items()
            if self.is_group(key)
        ]
        parsed = [self.app.parse(line) for line in (*presets, *stored_choices, *overrides.command_line)]
        for override in parsed:
            if override.sweep is not None:
                raise UserError(f"{override.line}: several values make a sweep. Add -m, or write a list as [a,b].")

        choice_by_group = {override.key: override for override in parsed if self.is_group(override.key)}
        for choice in choice_by_group.values():
            self._checker.check_option(choice)
        # The app caches by these lines. So they are sorted, and `hydra.run.dir`, which differs for each run, is left
        # for `hydra_config` to apply.
        choice_lines = [choice_by_group[group].line for group in sorted(choice_by_group)]
        hydra_lines = [
            override.line
            for override in parsed
            if override.key.startswith("hydra.") and override.key != "hydra.run.dir"
        ]
        return self.app.compose((*choice_lines, *hydra_lines))

    def hydra_config(self, resolved: ResolvedConfig) -> DictConfig:
        """Return a run's whole config, including the `hydra` node, in the form that Hydra needs to run it."""
        composition = self.compose_options(resolved.overrides, resolved.presets)
        cfg = build_job_config(composition.hydra, resolved.job)
        for line in resolved.overrides.command_line:
            if self.app.parse(line).key == "hydra.run.dir":
                self.app.apply(line, cfg)
        OmegaConf.get_cache(cfg)["run_name"] = run_name(resolved.settings.config)  # `${run_name:}` reads it from here
        return cfg

    def job_folder(self, resolved: ResolvedConfig, number: int) -> str:
        """Return the name of a job's folder inside its sweep's folder. `number` counts the sweep's jobs from 0."""
        cfg = self.hydra_config(resolved)
        cfg.hydra.job.num = number
        cfg.hydra.job.id = str(number)
        with use_hydra_config(cfg):
            return str(cfg.hydra.sweep.subdir)

    def is_group(self, key: str) -> bool:
        """Return whether an override's key chooses an option, as `loss` and `hydra/launcher` do, and sets no value."""
        return key in self.app.groups or "/" in key

    def _config_before_recipe(self, overrides: Overrides) -> Config:
        """Return the settings without presets. Unknown keys are skipped, since the recipe may yet bring them."""
        composition, cfg = self._compose_and_apply(overrides, presets=[], skip_unknown_keys=True)
        return _resolve_interpolations(cfg, composition)

    def _compose_and_apply(
        self, overrides: Overrides, presets: list[str], skip_unknown_keys: bool = False
    ) -> tuple[Composition, DictConfig]:
        """Return the composed files of the chosen options, and a copy of their config with all values applied."""
        composition = self.compose_options(overrides, presets)
        cfg = OmegaConf.create(composition.values)
        for line in presets:
            if not self.is_group(self.app.parse(line).key):
                self.app.apply(line, cfg)
        file_keys = _keys_set_by_user_files(composition)
        self._apply_stored_values(cfg, overrides, file_keys)
        OmegaConf.set_struct(cfg, True)  # From here on, only `+key=value` can add a key.
        self._apply_command_line(cfg, overrides.command_line, skip_unknown_keys)
        _drop_replaced_settings(cfg, {self.app.parse(line).key for line in overrides.command_line}, file_keys)
        return composition, cfg

    def _apply_stored_values(self, cfg: DictConfig, overrides: Overrides, file_keys: set[str]) -> None:
        """Write the replaced defaults and the inherited values into `cfg`, except for keys that a user's file sets."""
        for key, value in (overrides.defaults | overrides.inherited).items():
            addable_prefixes = _ADDABLE_AS_DEFAULT if key in overrides.defaults else _ADDABLE_WHEN_INHERITED
            applies = key.startswith(addable_prefixes) or has_key(cfg, key)
            if applies and not self.is_group(key) and key not in file_keys:
                OmegaConf.update(cfg, key, escape_interpolations(value), merge=False, force_add=True)

    def _apply_command_line(self, cfg: DictConfig, lines: Sequence[str], skip_unknown_keys: bool) -> None:
        """Check the keys of overrides such as `lr=0.5`, and write their values into `cfg`."""
        for line in lines:
            override = self.app.parse(line)
            key = resolve_alias(cfg, override.key)
            if self.is_group(key) or key.startswith("hydra."):
                continue  # Composing the files has dealt with these.
            if skip_unknown_keys and not has_key(cfg, key):
                continue
            self._checker.check_key(cfg, key, override.adds)
            self.app.apply(line.replace(override.key, key, 1), cfg)


def _format_choice(group: str, option: Any) -> str:
    """Return the override that chooses an option, or a list of options, of a group."""
    if isinstance(option, list):
        return f"{group}=[{','.join(option)}]"
    return f"{group}={option}"


def _keys_set_by_user_files(composition: Composition, with_named_sweeps: bool = True) -> set[str]:
    """Return the keys that the user's own config files set, and by default also those of a built-in named sweep."""
    keys = set()
    for name, file_keys in composition.files.items():
        if (with_named_sweeps and name.startswith("experiment/")) or not (config_dir() / f"{name}.yaml").exists():
            keys |= file_keys
    return keys


def _drop_replaced_settings(cfg: DictConfig, command_line_keys: set[str], file_keys: set[str]) -> None:
    """Of two settings that say the same thing, such as `epochs` and `steps`, switch off the one that does not count.

    The command line wins over the user's files, and those win over the built-in ones. In a tie, the replacing one wins.
    """

    def priority(key: str) -> tuple[bool, bool]:
        return key in command_line_keys, key in file_keys

    for replacing, replaced in _REPLACING_SETTINGS:
        if OmegaConf.select(cfg, replacing, throw_on_resolution_failure=False) is None:
            continue
        value = OmegaConf.select(cfg, replaced, throw_on_resolution_failure=False)
        is_in_conflict = value is not None and value is not False  # shuffle_classes=false agrees with any order.
        if is_in_conflict and {replacing, replaced} <= command_line_keys:
            raise UserError(f"{replacing} takes the place of {replaced}. Give only one of them.")
        replaced_wins = is_in_conflict and priority(replaced) > priority(replacing)
        if replaced_wins:
            OmegaConf.update(cfg, replacing, None)
        else:
            OmegaConf.update(cfg, replaced, False if isinstance(value, bool) else None)


def _fill_in_evaluation_defaults(cfg: DictConfig, chosen_keys: set[str], file_keys: set[str]) -> None:
    """Fill in the `eval` settings whose defaults depend on each other, and refuse those that would have no effect.

    Args:
        cfg: The config, which is changed in place.
        chosen_keys: The keys that the user set, on the command line or in a file.
        file_keys: Those of them that a file set.
    """
    for key in sorted(file_keys):
        if key.startswith("eval.") and key.removeprefix("eval.") not in Eval.model_fields:
            raise UserError(f"{key}: there is no such setting. {HOW_TO_LIST_SETTINGS}")
    if not all(has_key(cfg, f"eval.{name}") for name in ("search", "search_budget", "dense")):
        return  # The user removed one with `~key`, which validation will report.

    if cfg.eval.search is None:
        cfg.eval.search = "eval.dense" not in chosen_keys
    if cfg.eval.dense is None:
        cfg.eval.dense = default_dense_steps(cfg.eval.search)
    if cfg.eval.search is False:
        if "eval.search_budget" in chosen_keys - file_keys:
            raise UnusedKey("eval.search_budget", "this run does not search for minima. Add eval.search=true.")
        cfg.eval.search_budget = 1  # Reset it, so that an unused value does not make two runs count as different.


def _describe_job(cfg: DictConfig, composition: Composition, override_lines: list[str]) -> Job:
    """Return the record that Hydra keeps of a run: its unresolved values, its options and its overrides."""
    values: Any = OmegaConf.to_container(cfg)
    return Job(values, composition.choices, override_lines)


def _resolve_interpolations(cfg: DictConfig, composition: Composition) -> Config:
    """Return `cfg` as plain data with every `${...}` resolved, including those that refer to Hydra's own settings."""
    job = _describe_job(cfg, composition, [])
    if "${hydra" in repr(job.values):  # Building the `hydra` node is slow, so it is done only where it is needed.
        with use_hydra_config(build_job_config(composition.hydra, job)):
            return to_plain_config(cfg, composition.choices)
    with one_line_errors():
        return to_plain_config(cfg, composition.choices)
