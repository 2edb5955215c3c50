"""Reading configs and overrides with Hydra. Its internals, here and in hydra_jobs.py, are why `hydra-core<1.4`."""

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
    flags = get_args_parser()
    # Hydra's own text for this is an object that argparse cannot format.
    flags._option_string_actions["-sc"].help = 'tab completion: eval "$(mindgap train -sc install=bash)"'
    return flags


class Override(NamedTuple):
    key: str
    line: str
    adds: bool
    sweep: list[str] | None  # a line for each value, if it has several


@dataclass(frozen=True)
class Composition:
    """What Hydra makes of some choices of options, before any value is overridden. It is shared, so never changed."""

    values: Config  # with their interpolations
    choices: dict[str, Any]  # by group
    hydra: DictConfig  # holds only the node `hydra`
    files: dict[str, set[str]]  # such as `experiment/quick`, with the keys that each sets


class HydraApp:
    """`folders` hold the configs, and the first that has a file wins. `search` are overrides of `hydra.searchpath`."""

    def __init__(self, folders: Sequence[Path], config_name: str, search: Sequence[str]) -> None:
        search_path = create_config_search_path(str(folders[0]))
        for folder in folders[1:]:
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        self.config_name, self.search = config_name, list(search)
        self._loader = ConfigLoaderImpl(search_path)
        self._hydra = Hydra("mindgap", self._loader)
        parser = OverridesParser.create(self._loader)
        self._parse = cache(lambda line: parser.parse_overrides([line])[0])  # only the plural knows glob()
        self.compose, self._hydra_node = lru_cache(256)(self._compose), lru_cache(16)(self._compose_hydra_node)
        self.options, self.file = cache(self._options), cache(self._file)

    @cached_property
    def _repository(self) -> Any:
        """Reads each file once. It is never composed from, because composing changes the configs that it holds."""
        with one_line_errors():
            return self._loader._parse_overrides_and_create_caching_repo(self.config_name, self.search)[1]

    @cached_property
    def groups(self) -> list[str]:
        return self._repository.get_group_options("", ObjectType.GROUP)

    def _options(self, group: str) -> list[str]:
        return self._repository.get_group_options(group)

    def folders(self) -> list[Path]:
        """Every folder of configs, those of `hydra.searchpath` too."""
        return [Path(source.path).absolute() for source in self._repository.get_sources() if source.scheme() == "file"]

    def parse(self, line: str) -> Override:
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

    def value(self, line: str) -> Any:
        return self._parse(line).value()

    def has_file(self, path: str) -> bool:
        return bool(self._repository.config_exists(path))

    def _file(self, path: str) -> Any:
        return OmegaConf.to_container(self._repository.load_config(path).config)

    def _compose(self, lines: tuple[str, ...]) -> Composition:
        """Hydra lists the files and their order. Merging them as plain data takes a twentieth of its own time."""
        with one_line_errors():
            overrides = [self._parse(line) for line in lines]
            listed = create_defaults_list(
                self._repository, self.config_name, overrides, prepend_hydra=True, skip_missing=False
            )
        values, files = dict[str, Any](), dict[str, set[str]]()
        for entry in (entry for entry in listed.defaults if not str(entry.config_path).startswith("hydra/")):
            own = self.file(entry.config_path)
            for name in reversed(entry.package.split(".") if entry.package else ()):
                own = {name: own}
            defaults = self._repository.load_config(entry.config_path).defaults_list
            groups = {default.group.lstrip("/") for default in defaults if default.is_override()}
            values, files[str(entry.config_path)] = _merged(values, own), {*flatten(own), *groups}
        values.pop("hydra", None)
        sets_hydra = any(key.startswith("hydra") for name, keys in files.items() if name != "config" for key in keys)
        hydra = self._hydra_node(tuple(line for line in lines if sets_hydra or is_hydras(line)))
        return Composition(values, dict(listed.overrides.known_choices), hydra, files)

    def _compose_hydra_node(self, lines: tuple[str, ...]) -> DictConfig:
        with one_line_errors():
            cfg = self._hydra.compose_config(self.config_name, [*self.search, *lines], RunMode.RUN)
        return OmegaConf.masked_copy(cfg, "hydra")

    def apply(self, line: str, cfg: DictConfig) -> None:
        """Change a value in a composed config, which is far quicker than composing again."""
        with one_line_errors():
            ConfigLoaderImpl._apply_overrides_to_config([self._parse(line)], cfg)

    def show(self, flags: argparse.Namespace, lines: Sequence[str]) -> None:
        """Answer `--cfg`, `--info`, `--hydra-help` or `--shell-completion`."""
        lines = [*self.search, *lines]
        with one_line_errors():
            if flags.shell_completion:
                self._hydra.shell_completion(self.config_name, lines)
            elif flags.hydra_help:
                self._hydra.hydra_help(self.config_name, hydra_flags(), argparse.Namespace(overrides=[]))
            elif flags.cfg:
                self._hydra.show_cfg(self.config_name, lines, flags.cfg, flags.package, flags.resolve)
            else:
                self._hydra.show_info(flags.info, self.config_name, lines)


def _merged(old: Any, new: Any) -> Any:
    """As `OmegaConf.merge`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old[key], value) if key in old else value for key, value in new.items()}
    return old if new == MISSING else new


def is_hydras(line: str) -> bool:
    return line.lstrip("+~").startswith(("hydra.", "hydra/"))


def set_up_hydra() -> None:
    setbase("1.3")
    JobRuntime().set("name", "mindgap")
    setup_globals()


def hydra_setting(key: str) -> Any:
    """`${hydra:key}`. Hydra's own gives null for what is only known once a job runs, and settings are read before."""
    return OmegaConf.select(HydraConfig.get(), key, throw_on_missing=True)  # type: ignore[arg-type]


def literal(value: Any) -> Any:
    """A value in which OmegaConf finds no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def resolving(cfg: DictConfig, one_line: bool = True) -> Iterator[None]:
    """Let `${hydra:...}` refer to `cfg`, as it would inside the job."""
    holder, previous = HydraConfig.instance(), HydraConfig.instance().cfg
    holder.cfg = cfg  # type: ignore[assignment]
    try:
        with one_line_errors() if one_line else nullcontext():
            yield
    finally:
        holder.cfg = previous


@contextmanager
def apart_from_the_callers_hydra() -> Iterator[None]:
    """Hydra keeps its state in globals, and the caller may be a Hydra app too."""
    instances, resolvers = Singleton._instances, copy.copy(BaseContainer._resolvers)
    theirs = {kind: instances.pop(kind, None) for kind in (HydraConfig, JobRuntime, VersionBase)}
    try:
        yield
    finally:
        BaseContainer._resolvers |= resolvers
        for kind, instance in theirs.items():
            instances.pop(kind, None)
            instances |= {kind: instance} if instance else {}


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        cause = f" {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        lines = str(error).replace("$FULL_KEY", str(getattr(error, "full_key", ""))).splitlines()
        raise UserError(
            (" ".join(map(str.strip, lines)) if isinstance(error, YAMLError) else lines[0]) + cause
        ) from error
