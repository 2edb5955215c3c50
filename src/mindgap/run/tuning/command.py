"""The course of `mindgap tune`: rounds of trials on validation examples, then the winners on the test examples."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mindgap.config.composer import Composer
from mindgap.config.overrides import ResolvedConfig
from mindgap.config.search_space import is_range
from mindgap.config.settings import Tune
from mindgap.run.grid import GridPoint, expand_sweep
from mindgap.run.job_runner import JobRunner
from mindgap.run.sweep import write_sweep_report
from mindgap.run.tuning.best_config import best_config_path, write_best_config
from mindgap.run.tuning.candidates import Candidate, distinguishing_overrides, find_candidates
from mindgap.run.tuning.search import Trial, Values
from mindgap.store.folder import SUPERSEDED, RunFolder
from mindgap.store.tuning import TRIALS_FILE, TRIALS_FOLDER, TUNING_FILE, Tuning, read_tuning, write_tuning
from mindgap.support.console import notice, say
from mindgap.support.errors import UserError
from mindgap.support.files import write_csv

# Each method proposes this many trials at once. It is fixed, so that the result does not depend on the launcher.
ROUND_SIZE = 4


class Proposal(NamedTuple):
    """A trial that has yet to run, with the name of its folder and the values that it tries."""

    candidate: Candidate
    name: str
    values: Values
    config: ResolvedConfig


def tune(composer: Composer, overrides: list[str]) -> int:
    """Tune and test every method, and write the report. Return the exit code, which is 1 if a method has no result.

    Raises:
        KeyboardInterrupt: Ctrl-C or `max_time` stopped the command. The same command resumes it.
        Terminated: SIGTERM stopped it.
    """
    typed_space, grid_overrides = _separate_ranges(overrides)
    grid = expand_sweep(composer, grid_overrides)
    settings = _shared_settings(grid)
    candidates = find_candidates(composer, grid, settings, typed_space)
    runner = JobRunner(composer, grid[0].resolved_config)
    while proposals := _propose_round(candidates, settings):
        _run_round(runner, proposals, candidates, settings.metric)

    all_have_winners = True
    for candidate in candidates:
        best_config = best_config_path(candidate, candidates, runner.root / "best")
        if candidate.search.best.score is None:
            all_have_winners = False
            best_config.unlink(missing_ok=True)  # An earlier search's winner would pass for this one's.
            name = " ".join([candidate.strategy, *distinguishing_overrides(candidate, candidates)])
            notice(f"No trial of {name} was complete. See {runner.root / TRIALS_FOLDER / TRIALS_FILE}.")
        else:
            write_best_config(candidate, best_config)
            say(f"Best settings: {best_config}")
    folders = _test_winners(runner, candidates, settings)
    write_sweep_report(runner, [folder.path for folder in folders])
    return 0 if all_have_winners and all(folder.state() == "done" for folder in folders) else 1


def _separate_ranges(overrides: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the search spaces on the command line by key, and the other overrides, which form a sweep's grid."""
    typed_space = {}
    others = []
    for line in overrides:
        key, _, value = line.lstrip("+").partition("=")
        if key.startswith("tune.space.") or is_range(value):
            typed_space[key.removeprefix("tune.space.")] = value
        else:
            others.append(line)
    return typed_space, others


def _shared_settings(grid: list[GridPoint]) -> Tune:
    """Return the `tune.*` settings, and raise unless they are alike for all methods and keep the trials' seed apart."""
    all_settings = [point.resolved_config.settings for point in grid]
    tune = all_settings[0].tune
    for settings in all_settings:
        if tune is None or settings.tune is None:
            raise UserError("~tune: this setting cannot be removed.")
        if (settings.tune.trials, settings.tune.metric, settings.tune.seed) != (tune.trials, tune.metric, tune.seed):
            raise UserError(
                "Every method gets the same tune.trials, tune.metric and tune.seed. Give one value of each."
            )
        if settings.seed == tune.seed:
            raise UserError(f"seed={tune.seed} is also tune.seed, so the winner was chosen on it. Change one of them.")
    assert tune is not None
    if tune.metric == "final_test_acc":
        raise UserError("tune.metric=final_test_acc: a trial never scores a test example. Use final_acc.")
    return tune


def _propose_round(candidates: Sequence[Candidate], settings: Tune) -> list[Proposal]:
    """Return the next few trials of every method. There are none once all budgets or spaces are used up."""
    proposals = []
    for candidate in candidates:
        count = min(ROUND_SIZE, settings.trials - len(candidate.search.trials))
        if count > 0:
            for name, (values, config) in candidate.next_trials(count).items():
                proposals.append(Proposal(candidate, name, values, config))
    return proposals


def _run_round(runner: JobRunner, proposals: Sequence[Proposal], candidates: Sequence[Candidate], metric: str) -> None:
    """Run trials side by side, and add their results to the searches and to the table of trials."""
    trials_file = runner.root / TRIALS_FOLDER / TRIALS_FILE
    if not trials_file.exists():  # It has to be there before the first trial, to keep reports out.
        _write_trials(trials_file, candidates, metric)
    folders = runner.run([GridPoint(f"{TRIALS_FOLDER}/{proposal.name}", proposal.config) for proposal in proposals])
    for proposal, folder in zip(proposals, folders, strict=True):
        status, score = _read_result(folder, metric)
        proposal.candidate.search.trials.append(Trial(proposal.values, status, score, proposal.name))
    _write_trials(trials_file, candidates, metric)


def _read_result(folder: RunFolder, metric: str) -> tuple[str, float | None]:
    """Return a trial's status, and its score if it is complete. A collapsed model has no drop, and must not win."""
    summary = folder.summary()
    if summary is None:
        return "failed", None
    if summary["status"] != "complete":
        return summary["status"], None
    score = summary["metrics"].get(metric)
    if not isinstance(score, int | float):
        raise UserError(
            f"tune.metric={metric}: these runs do not define that metric. Choose another, such as final_acc."
        )
    return "complete", score


def _write_trials(path: Path, candidates: Sequence[Candidate], metric: str) -> None:
    """Write a table of all finished trials."""
    rows = []
    for candidate in candidates:
        benchmark = candidate.untuned.settings.choices["benchmark"]
        grid_point = " ".join(distinguishing_overrides(candidate, candidates))
        for number, trial in enumerate(candidate.search.trials, start=1):
            values = " ".join(f"{key}={value}" for key, value in trial.values.items())
            rows.append(
                (benchmark, candidate.strategy, grid_point, number, values, trial.status, trial.score, trial.folder)
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_csv(path, ("benchmark", "strategy", "grid_point", "trial", "settings", "status", metric, "run"), rows)


def _test_winners(runner: JobRunner, winners: Sequence[Candidate], settings: Tune) -> list[RunFolder]:
    """Run each winner with each of its seeds, record the search in the runs' folders, and return those.

    Where no trial was complete, the first is run, so that the report shows the failure instead of a gap.
    """
    searches = {candidate.name: candidate.record(settings) for candidate in winners}
    _retire_earlier_winners(runner.root, searches)
    jobs: list[GridPoint] = []
    records = []
    for candidate in winners:
        for seed in candidate.seeds:
            config = candidate.winner(seed)
            jobs.append(GridPoint(candidate.composer.job_folder(config, len(jobs)), config))
            records.append(searches[candidate.name])
    folders = runner.run(jobs)
    for folder, record in zip(folders, records, strict=True):
        write_tuning(folder.path, record)
    return folders


def _retire_earlier_winners(root: Path, searches: dict[str, Tuning]) -> None:
    """Move the runs of winners that these searches have replaced to `superseded/`, and update the others' records.

    A report would otherwise show both winners, and let the test examples choose between them.
    """
    for file in sorted(root.rglob(TUNING_FILE)):
        run = file.parent
        earlier = None if SUPERSEDED in run.relative_to(root).parts else read_tuning(run)
        if earlier is None or earlier.search not in searches:
            continue
        if earlier.chosen == searches[earlier.search].chosen:
            write_tuning(run, searches[earlier.search])
        else:
            destination = root / SUPERSEDED / f"{run.name}_{uuid.uuid4().hex[:4]}"
            destination.parent.mkdir(exist_ok=True)
            run.rename(destination)
            notice(f"Another trial has won, so the earlier winner's run is now in {destination}.")
