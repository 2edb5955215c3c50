"""`mindgap check`: judge the last task of a finished run as an update to the model before it."""

import os
import shlex
from pathlib import Path

from mindgap.deploy.gate.blends import Blend, first_passing_blend
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement, judge
from mindgap.deploy.gate.limits import LimitResult, Limits, limit_flag, to_command_line
from mindgap.deploy.gate.measures import MeasureLimits
from mindgap.deploy.gate.run_evidence import read_run_evidence
from mindgap.store.folder import RunFolder
from mindgap.store.kept import read_kept
from mindgap.store.migrations import switch_file
from mindgap.store.summary import OWN_LOOP, Summary, require_no_task_labels
from mindgap.support.errors import UserError


def check_run(
    run: Path, limits: Limits, measure_limits: MeasureLimits, explain: bool = True, trust: bool = False
) -> Judgement:
    """Judge whether the model of a finished run is fit to replace the one from before its last task.

    Args:
        run: The folder of an update, an ordinary run or a Watcher.
        limits: The limits on accuracy that the user set. The others keep their defaults.
        measure_limits: The limits on other measures, by name.
        explain: Whether to run the model after a failure, to find the layers at fault and a possible repair.
        trust: Whether to run any code that the run's config names.
    """
    folder = RunFolder(run)
    summary = folder.require_summary()
    require_no_task_labels(summary)
    if summary["status"] == "diverged":
        return Judgement(failures=[f"The update diverged at step {summary['diverged_at']}."])

    judgement = judge(read_run_evidence(folder, summary), limits, measure_limits)
    kept = read_kept(run)
    if kept:
        judgement.get_input = kept.test.inputs.__getitem__

    has_model = summary["benchmark"] != OWN_LOOP  # A Watcher saves no model.
    if explain and has_model and judgement.failed_forgetting_limits:
        try:
            _add_cause_and_remedy(judgement, folder, summary, limits, trust)
        except UserError as error:  # The verdict stands without an explanation.
            judgement.notes.append(f"The cause of the failure could not be analysed: {error}")
    return judgement


def require_weights_before_update(run: Path) -> None:
    """Raise unless the run saved its weights from just before its last task."""
    if not switch_file(run).exists():
        raise UserError(
            f"{run} does not have the weights from before its last task. Only runs on your own data save them."
        )


def _add_cause_and_remedy(
    judgement: Judgement, folder: RunFolder, summary: Summary, limits: Limits, trust: bool
) -> None:
    """Run the model, and add to `judgement` which layers caused the drop and whether a share of the update passes."""
    require_weights_before_update(folder.path)
    from mindgap.deploy.gate.blend_search import search_for_run  # these import torch
    from mindgap.deploy.gate.explanation import attribute_drop_to_layers
    from mindgap.deploy.gate.scoring import Predictor
    from mindgap.deploy.kept_examples import load_kept_examples

    assert judgement.evidence
    assert judgement.evidence.predictions
    predictor = Predictor(folder.path, load_kept_examples(folder, summary), trust)
    failed = judgement.failed_forgetting_limits
    judgement.get_input = predictor.examples.test.inputs.__getitem__
    judgement.explanation = attribute_drop_to_layers(predictor, judgement.evidence.predictions, failed[0])
    if any(result.name == "max_dip" for result in failed):
        return  # Blending the weights afterwards cannot change what happened during training.

    search = search_for_run(predictor, judgement.evidence, limits)
    judgement.blends = search.run()
    judgement.best_blend = first_passing_blend(judgement.blends)
    judgement.remedy = _describe_remedy(judgement.best_blend, folder.path, search.limits)
    if not judgement.best_blend:
        reason = _describe_earlier_forgetting(judgement.evidence, failed)
        if reason:
            judgement.remedy += f" {reason}"


def _describe_remedy(best_blend: Blend | None, run: Path, limits: Limits) -> str:
    """Return a message on what a blend would keep, with the command for a repair."""
    command = shlex.join(["mindgap", "repair", os.path.relpath(run), "--out", "NEXT", *to_command_line(limits)])
    if not best_blend:
        return (
            "No blend of the old and the updated weights both meets the limits and learns the new task. A distillation "
            f"may. To try it, run: {command}"
        )
    return (
        f"A model that keeps {best_blend.share:.0%} of the update's change to the weights meets every limit, and has "
        f"{best_blend.evidence.new_task.value:.2f}% accuracy on the new task. A repair usually keeps "
        f"more than such a blend. To make one, run: {command}"
    )


def _describe_earlier_forgetting(evidence: Evidence, failed: list[LimitResult]) -> str:
    """Return a sentence if some task broke `max_total_drop` before this update began, and otherwise an empty string."""
    total_drop = next((result for result in failed if result.name == "max_total_drop"), None)
    if total_drop is None or evidence.history is None:
        return ""
    earlier_task_names = evidence.task_names[:-1]  # The last task is the update's own.
    for task, name in enumerate(earlier_task_names, start=1):
        points = evidence.history.points_below_best(task, evidence.history.start_step)
        if total_drop.is_violated_by(points):
            return (
                f"Task {name!r} was already {points:.2f} points below its best before this update, which breaks "
                f"{limit_flag(total_drop.name)} by itself."
            )
    return ""
