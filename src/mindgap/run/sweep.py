"""Run a sweep (`mindgap train -m`): find the unfinished jobs, hand them to Hydra's launcher, and write a report."""

import math
import os
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mindgap.config.composer import Composer
from mindgap.config.hydra_app import use_hydra_config
from mindgap.config.hydra_jobs import Launcher
from mindgap.config.overrides import ResolvedConfig
from mindgap.config.value_types import duration_in_seconds
from mindgap.run.grid import GridPoint, expand_sweep
from mindgap.run.job import made_by_other_version, reuse_or_prepare
from mindgap.run.monitor import Monitor
from mindgap.run.plan import Plan, Planner
from mindgap.run.worker import Worker, request_stop
from mindgap.store.folder import RunFolder
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.termination import Terminated
from mindgap.support.wandb_session import is_agent_trial


def sweep(composer: Composer, overrides: list[str]) -> int:
    """Run every unfinished job of a sweep and write its report. Return the exit code, which is 1 if a job failed.

    Raises:
        KeyboardInterrupt: Ctrl-C or `max_time` stopped the sweep. The same command resumes it.
        Terminated: SIGTERM stopped it.
    """
    jobs = expand_sweep(composer, overrides)
    if is_agent_trial() and jobs[0].resolved_config.settings.logger == "wandb":
        raise UserError(
            "A trial of `wandb agent` is a single W&B run, so it cannot be a sweep itself. Leave out -m, and "
            "list the values under the W&B sweep's parameters."
        )
    # The settings of the sweep as a whole are the same in every job's config.
    sweep_config = composer.hydra_config(jobs[0].resolved_config)
    if "BasicSweeper" not in sweep_config.hydra.sweeper._target_:
        raise UserError("hydra/sweeper: only grids are supported. For a search, call mindgap.train from Optuna.")
    with use_hydra_config(sweep_config):
        root = Path(sweep_config.hydra.sweep.dir).absolute()

    folder_names, jobs_to_run = _prepare_jobs(composer, jobs, root)
    folders = {name: RunFolder(root / name) for name in folder_names}
    resumed_count = sum((folders[job.name] / "checkpoint.pt").exists() for job in jobs_to_run)
    from_checkpoints = f", {resumed_count} of them from a checkpoint" if resumed_count else ""
    notice(f"{len(folders)} jobs in {root}, of which {len(jobs_to_run)} to run{from_checkpoints}.")

    configs = {job.name: _with_wandb_group(job.resolved_config, root.name) for job in jobs_to_run}
    stop_file = root / f".stop-{uuid.uuid4().hex}"
    worker = Worker(configs, composer.import_paths, stop_file)
    launcher = Launcher(sweep_config, root, {name: resolved.job for name, resolved in configs.items()}, worker)
    launcher.announce_start()
    with (
        _stop_jobs_on_signal_or_timeout(stop_file, jobs[0].resolved_config.settings.max_time),
        Monitor(list(folders.values())).show_progress(),
    ):
        _launch_all(launcher.launch, list(configs), folders, stop_file)
    if stop_file.exists():
        was_terminated = "SIGTERM" in stop_file.read_text()
        stop_file.unlink()
        raise Terminated if was_terminated else KeyboardInterrupt
    launcher.announce_end()

    from mindgap.report.contents import Report  # These import pandas and matplotlib.
    from mindgap.report.write import write_report

    write_report(Report([root], sweep_config.sweep.baseline), root / "report")
    return 0 if all(folder.state() == "done" for folder in folders.values()) else 1


def _with_wandb_group(resolved: ResolvedConfig, sweep_name: str) -> ResolvedConfig:
    """Return the config with the sweep's name as its W&B group, unless the user has named a group."""
    wandb = resolved.settings.config["wandb"]
    group = wandb.get("group") or os.environ.get("WANDB_RUN_GROUP") or sweep_name
    return resolved.with_values(wandb=wandb | {"group": group})


def _prepare_jobs(composer: Composer, jobs: list[GridPoint], root: Path) -> tuple[list[str], list[GridPoint]]:
    """Plan every job and prepare its folder under `root`, so that data are fetched once and mistakes show early.

    A job that cannot be planned is recorded as failed. If no job can be planned, the first error is raised.

    Returns:
        The names of all the jobs' folders, and the jobs that still have to be run.
    """
    planner = Planner()
    located_jobs: dict[str, GridPoint] = {}  # By the name in the grid. A stored run may have another folder name.
    names_to_run = set()
    errors: dict[RunFolder, UserError] = {}
    notices = []
    # The planner caches one data set, so the jobs that share one are planned together.
    for job in sorted(
        jobs, key=lambda job: (job.resolved_config.settings.benchmark.source, str(job.resolved_config.settings.data))
    ):
        try:
            plan, folder = planner.plan_and_locate(composer, job.resolved_config, root / job.name)
        except UserError as error:
            located_jobs[job.name] = job
            errors[RunFolder(root / job.name)] = error
            continue
        folder_name = os.path.relpath(folder.path, root)
        located_jobs[job.name] = GridPoint(folder_name, plan.resolved_config)
        notices += plan.notes
        summary = _reuse_or_prepare_unless_busy(plan, folder)
        if summary is None:
            names_to_run.add(folder_name)
        elif made_by_other_version(summary, plan):
            notices.append("Reusing runs made by another version of mindgap. To run them again, delete their folders.")

    if len(errors) == len(jobs):
        raise next(iter(errors.values()))
    for folder, planning_error in errors.items():
        notices.append(f"Some jobs cannot start: {planning_error}")
        folder.record_failure(planning_error)
    for message in dict.fromkeys(notices):  # Each is shown once, however many jobs it applies to.
        notice(message)

    # Several points of the grid may have been located in the same stored folder.
    job_by_folder = {located_jobs[job.name].name: located_jobs[job.name] for job in jobs}
    return list(job_by_folder), [job for name, job in job_by_folder.items() if name in names_to_run]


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
def _stop_jobs_on_signal_or_timeout(stop_file: Path, max_time: float | str | None) -> Iterator[None]:
    """Create `stop_file` at the first SIGINT or SIGTERM, or once `max_time` has passed.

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
    seconds = min(duration_in_seconds(max_time or math.inf), threading.TIMEOUT_MAX)
    timer = threading.Timer(seconds, stop_file.touch)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
