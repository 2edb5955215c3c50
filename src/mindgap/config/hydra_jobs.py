"""Running planned jobs as Hydra would: with `.hydra/`, its logging and the user's callbacks, alone or by a launcher."""

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, configure_log, env_override
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from mindgap.config.hydra_app import is_hydras, literal, one_line_errors, resolving
from mindgap.store.summary import Config


@dataclass(frozen=True)
class Job:
    """What Hydra shows of a run, in `.hydra/` and to the user's callbacks."""

    values: Config  # with their interpolations
    choices: dict[str, Any]
    overrides: list[str]


def job_config(hydra: DictConfig, job: Job) -> DictConfig:
    """A whole config: the job's, with a copy of the node `hydra`."""
    cfg = copy.deepcopy(hydra)
    OmegaConf.set_struct(cfg, False)
    cfg.update(job.values)
    OmegaConf.set_readonly(cfg.hydra, False)
    own = [line for line in job.overrides if not is_hydras(line)]
    rule = cfg.hydra.job.config.override_dirname
    shown = (line for line in own if line.lstrip("+~").partition("=")[0] not in rule.exclude_keys)
    cfg.hydra.job.override_dirname = rule.item_sep.join(sorted(shown)).replace("=", rule.kv_sep)
    cfg.hydra.overrides.task, cfg.hydra.overrides.hydra = own, [line for line in job.overrides if line not in own]
    cfg.hydra.mode, cfg.hydra.runtime.choices = cfg.hydra.mode or RunMode.RUN, job.choices
    cfg.hydra.runtime.cwd = literal(os.getcwd())
    OmegaConf.set_struct(cfg, True)
    return cfg


def run_job(task: Callable[[], object], cfg: DictConfig, folder: Path, configure_logging: bool) -> None:
    """Hydra's own copies the config five times, which takes longer than a small run's training."""
    hydra, callbacks = cfg.hydra, Callbacks(cfg)
    hydra.run.dir = hydra.runtime.output_dir = literal(str(folder))
    result = JobReturn(list(hydra.overrides.task), cfg, cfg, task_name=hydra.job.name, status=JobStatus.FAILED)
    if configure_logging:
        configure_log(hydra.hydra_logging, hydra.verbose)
    callbacks.on_run_start(config=cfg, config_name=hydra.job.config_name)
    with ExitStack() as undo:
        undo.enter_context(resolving(cfg, one_line=False))
        undo.enter_context(env_override(hydra.job.env_set))
        if hydra.job.chdir:
            undo.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        if configure_logging:
            configure_log(hydra.job_logging, hydra.verbose)
        _save(cfg, hydra, folder, hydra.output_subdir)
        result.working_dir = os.getcwd()
        callbacks.on_job_start(config=cfg, task_function=lambda _: task())
        try:
            result.return_value, result.status = task(), JobStatus.COMPLETED
        except Exception as error:
            result.return_value = error
            raise
        finally:
            callbacks.on_job_end(config=cfg, job_return=result)
            callbacks.on_run_end(config=cfg, config_name=hydra.job.config_name, job_return=result)


def _save(cfg: DictConfig, hydra_node: Any, run: Path, subdir: str | None) -> None:
    if subdir is None:
        return
    values, hydra = (cast(Config, OmegaConf.to_container(own, enum_to_str=True)) for own in (cfg, hydra_node))
    values.pop("hydra", None)
    hydra["output_subdir"], folder = subdir, run / subdir
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {"config": values, "hydra": {"hydra": hydra}, "overrides": hydra["overrides"]["task"]}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(content, sort_keys=False), "utf-8")


class Launcher:
    """`jobs` go by the names of their folders, and all have the `hydra` settings of `master`. `task` gets a name."""

    def __init__(self, master: DictConfig, root: Path, jobs: Mapping[str, Job], task: Callable[[str], object]) -> None:
        master.hydra.mode = RunMode.MULTIRUN
        configure_log(master.hydra.hydra_logging, master.hydra.verbose)
        self._callbacks = Callbacks(master)
        self._about = {"config": master, "config_name": master.hydra.job.config_name}
        context = HydraContext(_PlannedJobs(jobs), self._callbacks)
        with one_line_errors():
            self._plugin = Plugins.instance().instantiate_launcher(
                hydra_context=context,
                task_function=partial(_in_job, task, root, master.hydra.output_subdir),
                config=master,
            )

    def announce_start(self) -> None:
        self._callbacks.on_multirun_start(**self._about)

    def launch(self, names: list[str]) -> None:
        self._plugin.launch([[name] for name in names], 0)

    def announce_end(self) -> None:
        self._callbacks.on_multirun_end(**self._about)


class _PlannedJobs(ConfigLoaderImpl):
    """A launcher would compose each job again from its overrides. This hands it the one that was planned."""

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        super().__init__(create_config_search_path(None))
        self.jobs = jobs

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        (name,) = sweep_overrides
        cfg = job_config(OmegaConf.masked_copy(master_config, "hydra"), self.jobs[name])
        # Hydra would take a ${x} in the folder's path for an interpolation when it writes there, so `_in_job` does.
        cfg.hydra.sweep.subdir, cfg.hydra.output_subdir = literal(name), None
        OmegaConf.get_cache(cfg)["now"] = OmegaConf.get_cache(master_config)["now"]  # the same for all jobs
        return cfg


def _in_job(task: Callable[[str], object], root: Path, subdir: str | None, cfg: DictConfig) -> object:
    hydra = HydraConfig.get()
    _save(cfg, hydra, root / hydra.sweep.subdir, subdir)
    return task(hydra.sweep.subdir)


def launch_folder() -> Path:
    """Where the command was typed. With `hydra.job.chdir=true`, a job runs elsewhere."""
    return Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()
