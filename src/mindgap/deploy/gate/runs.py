"""Checking one run's last task: the update."""

import os
import shlex
from pathlib import Path

from mindgap.deploy.gate.evidence import Evidence, require_update
from mindgap.deploy.gate.judgement import Judgement, judge
from mindgap.deploy.gate.limits import Limits, as_flags, flag
from mindgap.deploy.gate.measures import FLAG, MeasureLimits, Measures
from mindgap.store.folder import RunFolder
from mindgap.store.kept import read_kept
from mindgap.store.migrations import switch_file
from mindgap.store.summary import OWN_LOOP, Summary, has_accuracy
from mindgap.support.errors import UserError


def check(
    run: Path, limits: Limits, explain: bool = True, trust: bool = False, measure_limits: MeasureLimits | None = None
) -> Judgement:
    folder = RunFolder(run)
    summary = folder.finished()
    if summary["status"] == "diverged":
        return Judgement([f"the update diverged at step {summary['diverged_at']}"])
    require_update(folder, summary)
    if has_accuracy(summary):
        judgement = judge(Evidence.of_run(folder, summary), limits)
    elif given := [name for name, limit in limits.items() if limit is not None]:
        raise UserError(f"{flag(given[0])} cannot be evaluated: this run's targets are no classes. Use {FLAG}.")
    else:
        judgement = Judgement([])
    judgement.measures = measures = Measures.of(summary, measure_limits or {}, folder.measures())
    judgement.failures += measures.failures()
    judgement.doubts += measures.doubts()
    if "stopped" in summary:
        judgement.failures.insert(0, "a limit stopped the run")
    judgement.notes += summary.get("notes", ())
    if summary["status"] == "collapsed":
        judgement.failures.insert(
            0, f"the run collapsed at step {summary['collapsed_at']}, to one answer for nearly all rows"
        )
    if kept := read_kept(run):
        judgement.inputs = kept.test.inputs.__getitem__
    explain &= summary["benchmark"] != OWN_LOOP  # a Watcher keeps no model
    if explain and any(not outcome.passed for outcome in judgement.outcomes if outcome.name != "min_new"):
        try:
            _run_the_model(judgement, folder, summary, limits, trust)
        except UserError as error:  # the verdict stands without it
            judgement.notes.append(f"There is no explanation: {error}")
    return judgement


def require_earlier_weights(run: Path) -> None:
    if not switch_file(run).exists():
        raise UserError(f"{run} lacks the weights from before its last task, which runs on your own data keep.")


def _run_the_model(judgement: Judgement, folder: RunFolder, summary: Summary, limits: Limits, trust: bool) -> None:
    """Adds where the loss comes from, and what it would cost to take back a part of the update."""
    require_earlier_weights(folder.path)
    from mindgap.deploy.gate.blends import Blender, best_of  # these import torch
    from mindgap.deploy.gate.explanation import explain
    from mindgap.deploy.gate.scoring import Scorer
    from mindgap.deploy.kept_examples import kept_rows

    assert judgement.evidence
    assert judgement.evidence.answers
    scorer = Scorer(folder.path, kept_rows(folder, summary), trust)
    failed = [outcome for outcome in judgement.outcomes if not outcome.passed and outcome.name != "min_new"]
    judgement.inputs = scorer.kept.test.inputs.__getitem__
    judgement.explanation = explain(scorer, judgement.evidence.answers, failed[0])
    if any(outcome.name == "max_dip" for outcome in failed):  # no blend changes what happened on the way
        return
    blender = Blender(scorer, judgement.evidence, limits)
    judgement.blends = blender.search()
    judgement.best = best = best_of(judgement.blends)
    if best:
        command = f"mindgap repair {shlex.quote(os.path.relpath(folder.path))} --out NEXT{as_flags(blender.limits)}"
        judgement.remedy = (
            f"Keeping {best.share:.0%} of the update holds every limit, with "
            f"{best.evidence.new[0].interval.value:.2f}% on the new task. To make that model: {command}"
        )
    else:
        judgement.remedy = "No share of this update both keeps the limits and learns the new task."
