"""Reads config files and parses overrides with Hydra.

This module and hydra_jobs.py use Hydra's internals, which is why mindgap requires `hydra-core<1.4`.
"""

import argparse
import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import VersionBase, setbase
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from mindgap.store.identity import flatten
from mindgap.store.summary import Config
from mindgap.support.errors import UserError


def hydra_flags() -> argparse.ArgumentParser:
    """Return a new parser for Hydra's command-line flags."""
    parser = get_args_parser()
    # Hydra's own help for this flag is an object that argparse cannot format.
    completion_help = 'Set up tab completion with `eval "$(mindgap train -sc install=bash)"`.'
    parser._option_string_actions["-sc"].help = completion_help
    return parser


class Override(NamedTuple):
    """One parsed `key=value` argument."""

    key: str  # without a leading `+` or `~`
    line: str  # the whole argument, as it was written
    adds: bool  # whether it starts with `+` or `++`
    sweep: list[str] | None  # one argument for each of its values if it is a sweep, such as `lr=0.1,0.5`


@dataclass(frozen=True)
class Composition:
    """The merged files of some chosen options, before any value is overridden. It is cached, so never change it.

    Attributes:
        values: The settings, with their interpolations unresolved and without the `hydra` node.
        choices: The chosen option, by group.
        hydra: A config that holds only the `hydra` node.
        files: The dotted keys and the groups that each file sets, by the file's name, such as `experiment/quick`.
    """

    values: Config
    choices: dict[str, Any]
    hydra: DictConfig
    files: dict[str, set[str]]


class HydraApp:
    """Hydra's view of some config folders, with caches that make composing many configs fast.

    Args:
        folders: The config folders. If several have a file, the first one wins.
        config_name: The name of the primary config.
        search_path_overrides: Overrides of the form `hydra.searchpath=...`.
    """

    def __init__(self, folders: Sequence[Path], config_name: str, search_path_overrides: Sequence[str]) -> None:
        search_path = create_config_search_path(str(folders[0]))
        for folder in folders[1:]:
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        self.config_name = config_name
        self.search_path_overrides = list(search_path_overrides)
        self._loader = ConfigLoaderImpl(search_path)
        self._hydra = Hydra("mindgap", self._loader)

        # These caches belong to the instance, so that they are freed with it.
        parser = OverridesParser.create(self._loader)
        self._parse = cache(lambda line: parser.parse_overrides([line])[0])  # `parse_override` does not know glob().
        self._hydra_node = lru_cache(16)(self._compose_hydra_node)
        self.compose = lru_cache(256)(self._compose)
        self.options = cache(self._list_options)
        self.read_file = cache(self._read_file)

    @cached_property
    def _repository(self) -> Any:
        """Hydra's store of config files, which reads each file once.

        Hydra must never compose from it, because composing changes the configs that it holds.
        """
        with one_line_errors():
            _, repository = self._loader._parse_overrides_and_create_caching_repo(
                self.config_name, self.search_path_overrides
            )
        return repository

    @cached_property
    def groups(self) -> list[str]:
        """The names of the top-level config groups."""
        return self._repository.get_group_options("", ObjectType.GROUP)

    def _list_options(self, group: str) -> list[str]:
        """Return the names of a group's config files."""
        return self._repository.get_group_options(group)

    def folders(self) -> list[Path]:
        """Return every folder of configs, including those of `hydra.searchpath`."""
        return [Path(source.path).absolute() for source in self._repository.get_sources() if source.scheme() == "file"]

    def parse(self, line: str) -> Override:
        """Parse one `key=value` argument.

        Raises:
            UserError: If it is malformed, or is a sweep over something other than a finite list of values.
        """
        try:
            parsed = self._parse(line)
        except HydraException:
            raise UserError(f"{line}: expected key=value, such as lr=0.5 or steps=[100,200].") from None
        sweep = None
        if parsed.is_sweep_override():
            if not parsed.is_discrete_sweep():
                raise UserError(f"{line}: a sweep needs a list of values, or range(start,stop).")
            with one_line_errors():
                sweep = [f"{parsed.get_key_element()}={value}" for value in parsed.sweep_string_iterator()]
        return Override(parsed.key_or_group, line, parsed.is_add() or parsed.is_force_add(), sweep)

    def parse_value(self, line: str) -> Any:
        """Return the value of a `key=value` argument as a Python object."""
        return self._parse(line).value()

    def has_file(self, path: str) -> bool:
        """Return whether any config folder has a file such as `model/mlp`."""
        return bool(self._repository.config_exists(path))

    def _read_file(self, path: str) -> Any:
        """Return the contents of a config file such as `model/mlp` as plain data, without its defaults list."""
        return OmegaConf.to_container(self._repository.load_config(path).config)

    def _compose(self, lines: tuple[str, ...]) -> Composition:
        """Merge the config files that some overrides choose. `lines` may also override Hydra's own settings.

        Hydra only lists the files and their order. Merging them as plain data takes a twentieth of Hydra's own time.
        """
        with one_line_errors():
            overrides = [self._parse(line) for line in lines]
            defaults_list = create_defaults_list(
                self._repository, self.config_name, overrides, prepend_hydra=True, skip_missing=False
            )

        values: Config = {}
        keys_by_file: dict[str, set[str]] = {}
        for entry in defaults_list.defaults:
            path = str(entry.config_path)
            if path.startswith("hydra/"):
                continue
            contents = _nest_under(entry.package, self.read_file(path))
            values = _merge(values, contents)
            keys_by_file[path] = {*flatten(contents), *self._groups_overridden_by(path)}
        values.pop("hydra", None)

        # The `hydra` node is slow to compose. Unless an option's file changes it, it depends only on Hydra's own
        # overrides, so leaving out the others lets many compositions share one cached node.
        option_keys = [key for path, keys in keys_by_file.items() if path != "config" for key in keys]
        if not any(key.startswith("hydra") for key in option_keys):
            lines = tuple(line for line in lines if is_hydra_override(line))
        return Composition(values, dict(defaults_list.overrides.known_choices), self._hydra_node(lines), keys_by_file)

    def _groups_overridden_by(self, path: str) -> set[str]:
        """Return the groups for which a config file chooses another option, as in `- override /loss: aar`."""
        defaults = self._repository.load_config(path).defaults_list
        return {default.group.lstrip("/") for default in defaults if default.is_override()}

    def _compose_hydra_node(self, lines: tuple[str, ...]) -> DictConfig:
        """Let Hydra compose the whole config with these overrides, and return only its `hydra` node."""
        with one_line_errors():
            cfg = self._hydra.compose_config(self.config_name, [*self.search_path_overrides, *lines], RunMode.RUN)
        return OmegaConf.masked_copy(cfg, "hydra")

    def apply(self, line: str, cfg: DictConfig) -> None:
        """Apply one `key=value` override to a composed config in place, which is far quicker than composing again."""
        with one_line_errors():
            ConfigLoaderImpl._apply_overrides_to_config([self._parse(line)], cfg)

    def print_info(self, flags: argparse.Namespace, lines: Sequence[str]) -> None:
        """Let Hydra print what `--cfg`, `--info`, `--hydra-help` or `--shell-completion` asks for."""
        lines = [*self.search_path_overrides, *lines]
        with one_line_errors():
            if flags.shell_completion:
                self._hydra.shell_completion(self.config_name, lines)
            elif flags.hydra_help:
                self._hydra.hydra_help(self.config_name, hydra_flags(), argparse.Namespace(overrides=[]))
            elif flags.cfg:
                self._hydra.show_cfg(self.config_name, lines, flags.cfg, flags.package, flags.resolve)
            else:
                self._hydra.show_info(flags.info, self.config_name, lines)


def _nest_under(package: str | None, contents: Any) -> Any:
    """Return `{"a": {"b": contents}}` for the package `a.b`, and `contents` itself for the top level."""
    if package:
        for name in reversed(package.split(".")):
            contents = {name: contents}
    return contents


def _merge(old: Any, new: Any) -> Any:
    """Merge plain data as `OmegaConf.merge` would: dictionaries key by key, and otherwise `new` unless it is `???`."""
    if isinstance(old, dict) and isinstance(new, dict):
        merged = dict(old)
        for key, value in new.items():
            merged[key] = _merge(old[key], value) if key in old else value
        return merged
    return old if new == MISSING else new


def is_hydra_override(line: str) -> bool:
    """Return whether an override changes one of Hydra's own settings or groups."""
    return line.lstrip("+~").startswith(("hydra.", "hydra/"))


def set_up_hydra() -> None:
    """Initialise the global state that `@hydra.main` would: the version, the job's name and Hydra's resolvers."""
    setbase("1.3")
    JobRuntime().set("name", "mindgap")
    setup_globals()


def read_hydra_setting(key: str) -> Any:
    """Resolve `${hydra:key}`, and raise if the value is not known yet.

    Settings are read before a job runs. Hydra's own resolver would silently give null for what only a running job has.
    """
    return OmegaConf.select(HydraConfig.get(), key, throw_on_missing=True)  # type: ignore[arg-type]


def escape_interpolations(value: Any) -> Any:
    """Escape each `${` in a string, so that OmegaConf takes it literally. Other values are returned unchanged."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # Backslashes just before it have to be doubled.


def quote(text: str) -> str:
    """Return `text` as a quoted string in the grammar of Hydra's overrides."""
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def use_hydra_config(cfg: DictConfig, one_line: bool = True) -> Iterator[None]:
    """Make `cfg` Hydra's current config for a while, so that `${hydra:...}` resolves as it would inside the job.

    With `one_line`, errors of Hydra and OmegaConf inside the block become a `UserError`.
    """
    hydra_config = HydraConfig.instance()
    previous_cfg = hydra_config.cfg
    hydra_config.cfg = cfg  # type: ignore[assignment]
    try:
        with one_line_errors() if one_line else nullcontext():
            yield
    finally:
        hydra_config.cfg = previous_cfg


@contextmanager
def isolate_hydra_state() -> Iterator[None]:
    """Set Hydra's global state aside for a while and then restore it, because the caller may be a Hydra app too."""
    singletons = Singleton._instances
    saved_resolvers = copy.copy(BaseContainer._resolvers)
    saved_singletons = {cls: singletons.pop(cls, None) for cls in (HydraConfig, JobRuntime, VersionBase)}
    try:
        yield
    finally:
        BaseContainer._resolvers |= saved_resolvers
        for cls, instance in saved_singletons.items():
            singletons.pop(cls, None)
            if instance:
                singletons[cls] = instance


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Turn the long errors of Hydra, OmegaConf and the YAML parser into a `UserError` of one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        # OmegaConf sometimes leaves this placeholder in its message.
        lines = str(error).replace("$FULL_KEY", str(getattr(error, "full_key", ""))).splitlines()
        # A YAML error names the file and the position only after its first line.
        message = " ".join(line.strip() for line in lines) if isinstance(error, YAMLError) else lines[0]
        if error.__cause__:
            message += f" {str(error.__cause__).splitlines()[0]}"
        raise UserError(message) from error
