"""Runs jobs whose settings are already composed, alone or through a launcher.

Each job gets what Hydra would give it: a `.hydra/` folder, Hydra's logging and the user's Hydra callbacks.
"""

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

from mindgap.config.hydra_app import escape_interpolations, is_hydra_override, one_line_errors, use_hydra_config
from mindgap.store.summary import Config


@dataclass(frozen=True)
class Job:
    """What Hydra shows of a run, in `.hydra/` and to the user's callbacks."""

    values: Config  # the settings, with their interpolations unresolved
    choices: dict[str, Any]  # the chosen option, by group
    overrides: list[str]


def build_job_config(hydra_only_cfg: DictConfig, job: Job) -> DictConfig:
    """Return a job's whole config: its settings, and a copy of the `hydra` node that is filled in as Hydra would."""
    cfg = copy.deepcopy(hydra_only_cfg)
    OmegaConf.set_struct(cfg, False)
    cfg.update(job.values)
    hydra = cfg.hydra
    OmegaConf.set_readonly(hydra, False)

    task_overrides = [line for line in job.overrides if not is_hydra_override(line)]
    hydra.job.override_dirname = _override_dirname(task_overrides, hydra.job.config.override_dirname)
    hydra.overrides.task = task_overrides
    hydra.overrides.hydra = [line for line in job.overrides if is_hydra_override(line)]
    hydra.mode = hydra.mode or RunMode.RUN
    hydra.runtime.choices = job.choices
    hydra.runtime.cwd = escape_interpolations(os.getcwd())
    OmegaConf.set_struct(cfg, True)
    return cfg


def _override_dirname(overrides: list[str], rules: DictConfig) -> str:
    """Join overrides into a folder name such as `lr=0.5,seed=1`, by the rules in `hydra.job.config`."""
    included = [line for line in overrides if line.lstrip("+~").partition("=")[0] not in rules.exclude_keys]
    return rules.item_sep.join(sorted(included)).replace("=", rules.kv_sep)


def run_job(task: Callable[[], object], cfg: DictConfig, folder: Path, configure_logging: bool) -> None:
    """Call `task` as a single Hydra job whose output goes to `folder`, and tell the user's callbacks how it went.

    This replaces Hydra's own `run_job`, which copies the config five times. That takes longer than a small run.
    """
    hydra = cfg.hydra
    callbacks = Callbacks(cfg)
    output_dir = escape_interpolations(str(folder))
    hydra.run.dir = output_dir
    hydra.runtime.output_dir = output_dir
    result = JobReturn(list(hydra.overrides.task), cfg, cfg, task_name=hydra.job.name, status=JobStatus.FAILED)
    if configure_logging:
        configure_log(hydra.hydra_logging, hydra.verbose)
    callbacks.on_run_start(config=cfg, config_name=hydra.job.config_name)

    with ExitStack() as cleanup:
        cleanup.enter_context(use_hydra_config(cfg, one_line=False))
        cleanup.enter_context(env_override(hydra.job.env_set))
        if hydra.job.chdir:
            cleanup.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        if configure_logging:
            configure_log(hydra.job_logging, hydra.verbose)
        _write_hydra_files(cfg, hydra, folder, hydra.output_subdir)
        result.working_dir = os.getcwd()
        callbacks.on_job_start(config=cfg, task_function=lambda _: task())
        try:
            result.return_value = task()
            result.status = JobStatus.COMPLETED
        except Exception as error:
            result.return_value = error
            raise
        finally:
            callbacks.on_job_end(config=cfg, job_return=result)
            callbacks.on_run_end(config=cfg, config_name=hydra.job.config_name, job_return=result)


def _write_hydra_files(cfg: DictConfig, hydra_node: Any, run_folder: Path, subdir: str | None) -> None:
    """Write config.yaml, hydra.yaml and overrides.yaml to a run's `subdir`, usually `.hydra`. None writes nothing."""
    if subdir is None:
        return
    values = cast(Config, OmegaConf.to_container(cfg, enum_to_str=True))
    values.pop("hydra", None)
    hydra = cast(Config, OmegaConf.to_container(hydra_node, enum_to_str=True))
    hydra["output_subdir"] = subdir

    folder = run_folder / subdir
    folder.mkdir(parents=True, exist_ok=True)
    contents_by_name = {"config": values, "hydra": {"hydra": hydra}, "overrides": hydra["overrides"]["task"]}
    for name, contents in contents_by_name.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(contents, sort_keys=False), "utf-8")


class Launcher:
    """Runs the jobs of a sweep through the Hydra launcher that the user chose, such as joblib or Slurm.

    Args:
        master: The config whose `hydra` node all jobs share.
        root: The sweep's folder.
        jobs: The jobs, by the names of their folders inside `root`.
        task: Runs one job in a worker, given the job's name.
    """

    def __init__(self, master: DictConfig, root: Path, jobs: Mapping[str, Job], task: Callable[[str], object]) -> None:
        master.hydra.mode = RunMode.MULTIRUN
        configure_log(master.hydra.hydra_logging, master.hydra.verbose)
        self._callbacks = Callbacks(master)
        self._callback_arguments = {"config": master, "config_name": master.hydra.job.config_name}
        context = HydraContext(_PlannedJobLoader(jobs), self._callbacks)
        with one_line_errors():
            self._plugin = Plugins.instance().instantiate_launcher(
                hydra_context=context,
                task_function=partial(_run_in_worker, task, root, master.hydra.output_subdir),
                config=master,
            )

    def announce_start(self) -> None:
        """Tell the user's Hydra callbacks that the sweep starts."""
        self._callbacks.on_multirun_start(**self._callback_arguments)

    def launch(self, names: list[str]) -> None:
        """Run the jobs with these names, and wait for them."""
        # Hydra expects each job's overrides here. `_PlannedJobLoader` gets the name in their place.
        self._plugin.launch([[name] for name in names], 0)

    def announce_end(self) -> None:
        """Tell the user's Hydra callbacks that the sweep has ended."""
        self._callbacks.on_multirun_end(**self._callback_arguments)


class _PlannedJobLoader(ConfigLoaderImpl):
    """Hands a launcher each job's finished config, which the launcher would otherwise compose again from overrides."""

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        super().__init__(create_config_search_path(None))
        self.jobs = jobs

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        """Return the config of the job whose name is the only item of `sweep_overrides`."""
        (name,) = sweep_overrides
        cfg = build_job_config(OmegaConf.masked_copy(master_config, "hydra"), self.jobs[name])
        cfg.hydra.sweep.subdir = escape_interpolations(name)
        # `_run_in_worker` writes `.hydra/`, because Hydra would take a `${x}` in the path for an interpolation.
        cfg.hydra.output_subdir = None
        # `${now:...}` has to give the same time in all jobs.
        OmegaConf.get_cache(cfg)["now"] = OmegaConf.get_cache(master_config)["now"]
        return cfg


def _run_in_worker(task: Callable[[str], object], root: Path, subdir: str | None, cfg: DictConfig) -> object:
    """Write the Hydra files of the sweep's current job, and then call `task` with the job's name."""
    hydra = HydraConfig.get()
    job_name = hydra.sweep.subdir
    _write_hydra_files(cfg, hydra, root / job_name, subdir)
    return task(job_name)


def launch_folder() -> Path:
    """Return the folder in which the command was started. With `hydra.job.chdir=true`, a job runs in another."""
    return Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()
