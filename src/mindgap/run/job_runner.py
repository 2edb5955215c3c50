"""Run the jobs of a sweep: find the unfinished ones, hand them to Hydra's launcher, and stop them when asked."""

import math
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mindgap.config.composer import Composer
from mindgap.config.hydra_app import use_hydra_config
from mindgap.config.hydra_jobs import Launcher
from mindgap.config.overrides import ResolvedConfig
from mindgap.config.value_types import duration_in_seconds
from mindgap.run.grid import GridPoint
from mindgap.run.job import made_by_other_version, reuse_or_prepare
from mindgap.run.monitor import Monitor
from mindgap.run.plan import Plan, Planner
from mindgap.run.worker import Worker, request_stop
from mindgap.store.folder import RunFolder
from mindgap.store.summary import Summary
from mindgap.support.console import count_of, notice
from mindgap.support.errors import UserError
from mindgap.support.termination import Terminated
from mindgap.support.wandb_session import is_agent_trial

_REUSE_NOTICE = "Reusing runs made by another version of mindgap. To run them again, delete their folders."


class JobRunner:
    """Runs lists of jobs in one sweep's folder.

    Args:
        composer: Composes the config files.
        any_job: The config of any job. The settings of the sweep as a whole are the same in all.

    Attributes:
        sweep_config: That config in Hydra's form.
        root: The sweep's folder.
    """

    def __init__(self, composer: Composer, any_job: ResolvedConfig) -> None:
        if is_agent_trial() and any_job.settings.logger == "wandb":
            raise UserError(
                "A trial of `wandb agent` is a single W&B run, so it cannot be a sweep itself. Leave out -m, and "
                "list the values under the W&B sweep's parameters."
            )
        self.sweep_config = composer.hydra_config(any_job)
        if "BasicSweeper" not in self.sweep_config.hydra.sweeper._target_:
            raise UserError("hydra/sweeper: only grids are supported. For a search, use mindgap tune.")
        with use_hydra_config(self.sweep_config):
            self.root = Path(self.sweep_config.hydra.sweep.dir).absolute()
        self._composer = composer
        self._stop_file = self.root / f".stop-{uuid.uuid4().hex}"
        self._seconds_left = duration_in_seconds(any_job.settings.max_time or math.inf)
        self._shown_notices: set[str] = set()

    def run(self, jobs: list[GridPoint]) -> list[RunFolder]:
        """Run those of the jobs that have not finished, and return the folder of each job.

        Raises:
            KeyboardInterrupt: Ctrl-C or `max_time` stopped the jobs. They resume when they are run again.
            Terminated: SIGTERM stopped them.
        """
        located_jobs, names_to_run = self._prepare(jobs)
        # Several jobs may have been located in the same stored folder.
        folders = {job.name: RunFolder(self.root / job.name) for job in located_jobs}
        configs = {
            job.name: _with_wandb_group(job.resolved_config, self.root.name)
            for job in located_jobs
            if job.name in names_to_run
        }
        resumed_count = sum((folders[name] / "checkpoint.pt").exists() for name in configs)
        from_checkpoints = f", {resumed_count} of them from a checkpoint" if resumed_count else ""
        notice(f"{count_of(len(folders), 'job')} in {self.root}, of which {len(configs)} to run{from_checkpoints}.")

        worker = Worker(configs, self._composer.import_paths, self._stop_file)
        hydra_jobs = {name: resolved.job for name, resolved in configs.items()}
        launcher = Launcher(self.sweep_config, self.root, hydra_jobs, worker)
        launcher.announce_start()
        started = time.monotonic()
        with (
            _stop_jobs_on_signal_or_timeout(self._stop_file, self._seconds_left),
            Monitor(list(folders.values())).show_progress(),
        ):
            _launch_all(launcher.launch, list(configs), folders, self._stop_file)
        if (
            configs
        ):  # Finding finished jobs costs none of `max_time`, so a command that is repeated always gets further.
            self._seconds_left -= time.monotonic() - started
        if self._stop_file.exists():
            was_terminated = "SIGTERM" in self._stop_file.read_text()
            self._stop_file.unlink()
            raise Terminated if was_terminated else KeyboardInterrupt
        launcher.announce_end()
        return [folders[job.name] for job in located_jobs]

    def _prepare(self, jobs: list[GridPoint]) -> tuple[list[GridPoint], set[str]]:
        """Plan every job and prepare its folder, so that data are fetched once and mistakes show early.

        A job that cannot be planned is recorded as failed. If no job can be planned, the first error is raised.

        Returns:
            The jobs under the names of the folders that they belong in, which for a stored run may be other names.
            Then the names of those that still have to be run.
        """
        planner = Planner()
        located_jobs: dict[str, GridPoint] = {}  # by the name in the grid
        names_to_run = set()
        errors: dict[RunFolder, UserError] = {}
        notices = []
        # The planner caches one data set, so the jobs that share one are planned together.
        for job in sorted(jobs, key=_data_of):
            try:
                plan, folder = planner.plan_and_locate(self._composer, job.resolved_config, self.root / job.name)
            except UserError as error:
                located_jobs[job.name] = job
                errors[RunFolder(self.root / job.name)] = error
                continue
            folder_name = os.path.relpath(folder.path, self.root)
            located_jobs[job.name] = GridPoint(folder_name, plan.resolved_config)
            notices += plan.notes
            summary = _reuse_or_prepare_unless_busy(plan, folder)
            if summary is None:
                names_to_run.add(folder_name)
            elif made_by_other_version(summary, plan):
                notices.append(_REUSE_NOTICE)

        if len(errors) == len(jobs):
            raise next(iter(errors.values()))
        for folder, planning_error in errors.items():
            notices.append(f"Some jobs cannot start: {planning_error}")
            folder.record_failure(planning_error)
        for message in notices:
            if message not in self._shown_notices:  # Each is shown once, however many jobs it applies to.
                self._shown_notices.add(message)
                notice(message)
        return [located_jobs[job.name] for job in jobs], names_to_run


def _data_of(job: GridPoint) -> tuple[str, str]:
    settings = job.resolved_config.settings
    return settings.benchmark.source, str(settings.data)


def _with_wandb_group(resolved: ResolvedConfig, sweep_name: str) -> ResolvedConfig:
    """Return the config with the sweep's name as its W&B group, unless the user has named a group."""
    wandb = resolved.settings.config["wandb"]
    group = wandb.get("group") or os.environ.get("WANDB_RUN_GROUP") or sweep_name
    return resolved.with_values(wandb=wandb | {"group": group})


def _reuse_or_prepare_unless_busy(plan: Plan, folder: RunFolder) -> Summary | None:
    """Return the job's summary if it has finished. Otherwise prepare its folder, unless another process has it."""
    try:
        with folder.locked(wait=False):
            return reuse_or_prepare(plan, folder)
    except RunFolder.Busy:  # The job's worker will wait for the lock.
        return None


def _launch_all(
    launch: Callable[[list[str]], object], names: list[str], folders: dict[str, RunFolder], stop_file: Path
) -> None:
    """Launch the named jobs, and carry on if a worker process dies.

    A worker that dies takes the launcher's other jobs with it. The jobs that were running then resume one at a time,
    which shows the one at fault, and those that had not started are launched together again.
    """
    while names and not stop_file.exists():
        try:
            launch(names)
            return
        except Exception as error:
            if stop_file.exists():
                return
            unfinished = [name for name in names if folders[name].state() not in ("done", "failed")]
            interrupted = [name for name in unfinished if (folders[name] / "progress.json").exists()]
            if not interrupted and unfinished == names:  # No job even started, so trying again would not help.
                raise UserError(f"The launcher failed: {error}") from error
            notice(f"A worker died ({type(error).__name__}). The jobs that were running resume one at a time.")
        for name in interrupted:
            try:
                launch([name])
            except Exception as error:
                if not stop_file.exists():
                    folders[name].record_failure(error)
        names = [name for name in unfinished if name not in interrupted]


@contextmanager
def _stop_jobs_on_signal_or_timeout(stop_file: Path, seconds: float) -> Iterator[None]:
    """Create `stop_file` at the first SIGINT or SIGTERM, or after `seconds`.

    That file asks the jobs, wherever they run, to save a checkpoint and end. A second signal ends the sweep without
    waiting for them.
    """
    was_signalled = False

    def handle_signal(signal_number: int, frame: object) -> None:
        nonlocal was_signalled
        if was_signalled:
            raise Terminated if signal_number == signal.SIGTERM else KeyboardInterrupt
        was_signalled = True
        request_stop(stop_file, signal_number)

    previous_handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), stop_file.touch)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
