"""The adapter to Hydra. All use of its internals is here, and they are the reason for `hydra-core<1.4`."""

import argparse
import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, JobStatus, configure_log, run_job, setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from hydra.version import VersionBase, setbase
from omegaconf import DictConfig, OmegaConf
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
class Launcher:
    launch: Callable[[list[str]], object]  # takes the jobs' names
    announce_start: Callable[[], None]  # to the user's Hydra callbacks
    announce_end: Callable[[], None]


@dataclass(frozen=True)
class Composition:
    """What Hydra makes of some choices of options, before any value is overridden. It is shared, so never changed."""

    values: Config  # with their interpolations
    hydra: DictConfig  # holds only the node `hydra`
    files: dict[str, set[str]]  # such as `experiment/quick`, with the keys that each sets


@dataclass(frozen=True)
class Job:
    """What Hydra shows of a run, in `.hydra/` and to the user's callbacks."""

    values: Config
    choices: dict[str, str | None]
    overrides: list[str]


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
        self.compose, self.options = lru_cache(256)(self._compose), cache(self._options)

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

    def file(self, path: str) -> Any:
        return OmegaConf.to_container(self._repository.load_config(path).config)

    def _compose(self, lines: tuple[str, ...]) -> Composition:
        with one_line_errors():
            cfg = self._hydra.compose_config(self.config_name, [*self.search, *lines], RunMode.RUN)
        values: Any = OmegaConf.to_container(cfg)
        del values["hydra"]
        return Composition(values, OmegaConf.masked_copy(cfg, "hydra"), self._files(lines))

    def apply(self, line: str, cfg: DictConfig) -> None:
        """Change a value in a composed config, which is far quicker than composing again."""
        with one_line_errors():
            ConfigLoaderImpl._apply_overrides_to_config([self._parse(line)], cfg)

    def _files(self, lines: Sequence[str]) -> dict[str, set[str]]:
        with one_line_errors():
            overrides = [self._parse(line) for line in lines]
            entries = create_defaults_list(
                self._repository, self.config_name, overrides, prepend_hydra=True, skip_missing=False
            ).defaults
        found = {}
        for entry in (entry for entry in entries if not str(entry.config_path).startswith("hydra/")):
            loaded, prefix = self._repository.load_config(entry.config_path), entry.package and f"{entry.package}."
            groups = {default.group.lstrip("/") for default in loaded.defaults_list if default.is_override()}
            values: Any = OmegaConf.to_container(loaded.config)
            found[str(entry.config_path)] = {*flatten(values, prefix or ""), *groups}
        return found

    def run(self, task: Callable[[], object], cfg: DictConfig, configure_logging: bool) -> None:
        """As `Hydra.run`, which would print lines of its own before a failed task's error."""
        if configure_logging:
            configure_log(cfg.hydra.hydra_logging, cfg.hydra.verbose)
        context = HydraContext(self._loader, Callbacks(cfg))
        context.callbacks.on_run_start(config=cfg, config_name=self.config_name)
        result = run_job(lambda _: task(), cfg, "hydra.run.dir", None, context, configure_logging)
        context.callbacks.on_run_end(config=cfg, config_name=self.config_name, job_return=result)
        if result.status is JobStatus.FAILED:
            raise result._return_value

    def launcher(self, master: DictConfig, jobs: Mapping[str, Job], task: Callable[[Any], object]) -> Launcher:
        """`jobs` go by the names of their folders, and all have the `hydra` settings of `master`."""
        master.hydra.mode = RunMode.MULTIRUN
        configure_log(master.hydra.hydra_logging, master.hydra.verbose)
        context = HydraContext(_PlannedJobs(self._loader.get_search_path(), jobs), Callbacks(master))
        with one_line_errors():
            launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=master)
        return Launcher(
            lambda names: launcher.launch([[name] for name in names], 0),
            lambda: context.callbacks.on_multirun_start(config=master, config_name=self.config_name),
            lambda: context.callbacks.on_multirun_end(config=master, config_name=self.config_name),
        )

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


class _PlannedJobs(ConfigLoaderImpl):
    """A launcher would compose each job again from its overrides. This hands it the one that was planned."""

    def __init__(self, search_path: ConfigSearchPath, jobs: Mapping[str, Job]) -> None:
        super().__init__(search_path)
        self.jobs = jobs

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        (name,) = sweep_overrides
        cfg = job_config(master_config, self.jobs[name])
        cfg.hydra.sweep.subdir = literal(name)
        OmegaConf.copy_cache(master_config, cfg)  # so that ${now:...} is the same for all jobs
        return cfg


def job_config(hydra: DictConfig, job: Job) -> DictConfig:
    """A whole config: the job's, with a copy of the node `hydra`."""
    cfg = OmegaConf.create(job.values)
    cfg.hydra = hydra.hydra
    OmegaConf.set_readonly(cfg.hydra, False)
    own = [line for line in job.overrides if not line.lstrip("+~").startswith("hydra")]
    rule = cfg.hydra.job.config.override_dirname
    shown = (line for line in own if line.lstrip("+~").partition("=")[0] not in rule.exclude_keys)
    cfg.hydra.job.override_dirname = rule.item_sep.join(sorted(shown)).replace("=", rule.kv_sep)
    cfg.hydra.overrides.task, cfg.hydra.overrides.hydra = own, [line for line in job.overrides if line not in own]
    cfg.hydra.mode, cfg.hydra.runtime.choices = cfg.hydra.mode or RunMode.RUN, job.choices
    cfg.hydra.runtime.cwd = literal(os.getcwd())
    OmegaConf.set_struct(cfg, True)
    return cfg


def set_up_hydra() -> None:
    setbase("1.3")
    JobRuntime().set("name", "mindgap")
    setup_globals()


def hydra_setting(key: str) -> Any:
    """`${hydra:key}`. Hydra's own gives null for what is only known once a job runs, and settings are read before."""
    if key == "runtime.cwd" and OmegaConf.is_missing(HydraConfig.get().runtime, "output_dir"):
        return os.getcwd()  # a composition may be older than the last change of folder
    return OmegaConf.select(HydraConfig.get(), key, throw_on_missing=True)  # type: ignore[arg-type]


def literal(value: Any) -> Any:
    """A value in which OmegaConf finds no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def current_job() -> tuple[Path, str]:
    """In a job of a sweep: its folder, and that folder's name within the sweep's."""
    hydra = HydraConfig.get()
    return Path(hydra.runtime.output_dir), hydra.sweep.subdir


def launch_folder() -> Path:
    """Where the command was typed. With `hydra.job.chdir=true`, a job runs elsewhere."""
    return Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()


@contextmanager
def resolving(cfg: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` refer to `cfg`, as it would inside the job."""
    holder, previous = HydraConfig.instance(), HydraConfig.instance().cfg
    holder.cfg = cfg
    try:
        with one_line_errors():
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
