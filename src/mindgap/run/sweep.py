"""`mindgap train -m`: find what is missing, hand it to Hydra's launcher, and report."""

import math
import os
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mindgap.config.composer import Composer, ResolvedConfig
from mindgap.config.hydra_app import resolving
from mindgap.config.hydra_jobs import Launcher
from mindgap.config.settings import in_seconds
from mindgap.run.grid import GridPoint, expand
from mindgap.run.job import made_by_other_version, reconcile
from mindgap.run.monitor import Monitor
from mindgap.run.plan import Planner
from mindgap.run.worker import Worker
from mindgap.store.folder import RunFolder
from mindgap.support.console import notice
from mindgap.support.errors import UserError


def sweep(composer: Composer, overrides: list[str]) -> int:
    jobs = expand(composer, overrides)
    master = composer.hydra_config(jobs[0].request)
    if "BasicSweeper" not in master.hydra.sweeper._target_:
        raise UserError("hydra/sweeper: only grids are supported. For a search, call mindgap.train from Optuna.")
    with resolving(master):
        root = Path(master.hydra.sweep.dir).absolute()
    places, missing = _find_missing(composer, jobs, root)
    folders = {name: RunFolder(root / name) for name in places}
    resumed = sum((folders[job.name] / "checkpoint.pt").exists() for job in missing)
    from_checkpoints = f", {resumed} of them from a checkpoint" if resumed else ""
    notice(f"{len(folders)} jobs in {root}, of which {len(missing)} to run{from_checkpoints}.")

    requests = {job.name: _in_group(job.request, root.name) for job in missing}
    worker = Worker(requests, composer.import_paths, root / f".stop-{uuid.uuid4().hex}")
    launcher = Launcher(master, root, {name: request.job for name, request in requests.items()}, worker)
    launcher.announce_start()
    with (
        _stopping_gently(worker.stop_file, jobs[0].request.settings.max_time),
        Monitor(list(folders.values())).showing(),
    ):
        _launch_all(launcher.launch, list(requests), folders, worker.stop_file)
    if worker.stop_file.exists():
        worker.stop_file.unlink()
        raise KeyboardInterrupt
    launcher.announce_end()

    from mindgap.report.contents import Report
    from mindgap.report.write import write_report

    write_report(Report([root], master.sweep.baseline), root / "report")
    return int(any(folder.state() != "done" for folder in folders.values()))


def _in_group(request: ResolvedConfig, group: str) -> ResolvedConfig:
    """W&B groups a sweep's runs under its folder's name, unless the user has named a group."""
    wandb = request.settings.config["wandb"]
    return request.changed(wandb=wandb | {"group": wandb.get("group") or os.environ.get("WANDB_RUN_GROUP") or group})


def _find_missing(composer: Composer, jobs: list[GridPoint], root: Path) -> tuple[list[str], list[GridPoint]]:
    """The names of all jobs' folders, and the jobs that have yet to finish.

    Every job is planned here first, so that the data are fetched once and mistakes show before any time is spent."""
    planner, placed, missing, errors = Planner(), {}, set(), {}
    notices: dict[str, None] = {}  # each once, in order
    for job in sorted(jobs, key=lambda job: (job.request.settings.benchmark.source, str(job.request.settings.data))):
        try:
            plan, folder = planner.place(composer, job.request, root / job.name)
        except UserError as error:
            placed[job.name], errors[RunFolder(root / job.name)] = job, error
            continue
        placed[job.name] = GridPoint(os.path.relpath(folder.path, root), plan.request)
        notices |= dict.fromkeys(plan.notes)
        try:
            with folder.locked(wait=False):
                summary = reconcile(plan, folder)
        except RunFolder.Busy:
            summary = None
        if summary is None:
            missing.add(placed[job.name].name)
        elif made_by_other_version(summary, plan):
            notices["Reusing runs made by another version of mindgap. To run them again, delete their folders."] = None
    if len(errors) == len(jobs):
        raise next(iter(errors.values()))
    for folder, problem in errors.items():
        notices[f"Some jobs cannot start: {problem}"] = None
        folder.record_failure(problem)
    for message in notices:
        notice(message)
    distinct = {placed[job.name].name: placed[job.name] for job in jobs}
    return list(distinct), [job for name, job in distinct.items() if name in missing]


def _launch_all(
    launch: Callable[[list[str]], object], jobs: list[str], folders: dict[str, RunFolder], stop_file: Path
) -> None:
    """A worker that dies takes the launcher's other jobs with it. Those that were under way then resume one at a
    time, which shows the one at fault, and the rest are launched again."""
    while jobs and not stop_file.exists():
        try:
            launch(jobs)
            return
        except Exception as error:
            if stop_file.exists():
                return
            unfinished = [job for job in jobs if folders[job].state() not in ("done", "failed")]
            under_way = [job for job in unfinished if (folders[job] / "progress.json").exists()]
            if not under_way and unfinished == jobs:
                raise UserError(f"The launcher failed: {error}") from error
            notice(f"A worker died ({type(error).__name__}). The jobs that were running resume one at a time.")
        for job in under_way:
            try:
                launch([job])
            except Exception as error:
                if not stop_file.exists():
                    folders[job].record_failure(error)
        jobs = [job for job in unfinished if job not in under_way]


@contextmanager
def _stopping_gently(stop_file: Path, max_time: float | str | None) -> Iterator[None]:
    """`max_time` or a first signal asks the jobs, wherever they run, to save a checkpoint and end. A second signal does
    not wait."""
    received = []

    def ask(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt
        stop_file.touch()

    previous = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    timer = threading.Timer(min(in_seconds(max_time or math.inf), threading.TIMEOUT_MAX), stop_file.touch)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        for number, handler in previous.items():
            signal.signal(number, handler)
