"""Run a sweep (`mindgap train -m`): expand its grid, run the unfinished jobs, and write a report."""

from collections.abc import Sequence
from pathlib import Path

from mindgap.config.composer import Composer
from mindgap.run.grid import expand_sweep
from mindgap.run.job_runner import JobRunner


def sweep(composer: Composer, overrides: list[str]) -> int:
    """Run every unfinished job of a sweep and write its report. Return the exit code, which is 1 if a job failed.

    Raises:
        KeyboardInterrupt: Ctrl-C or `max_time` stopped the sweep. The same command resumes it.
        Terminated: SIGTERM stopped it.
    """
    jobs = expand_sweep(composer, overrides)
    runner = JobRunner(composer, jobs[0].resolved_config)
    folders = runner.run(jobs)
    write_sweep_report(runner, [runner.root])
    return 0 if all(folder.state() == "done" for folder in folders) else 1


def write_sweep_report(runner: JobRunner, paths: Sequence[Path]) -> None:
    """Write the report on the runs under `paths` to the sweep's folder."""
    from mindgap.report.contents import Report  # These import pandas and matplotlib.
    from mindgap.report.write import write_report

    write_report(Report(paths, runner.sweep_config.sweep.baseline), runner.root / "report")
