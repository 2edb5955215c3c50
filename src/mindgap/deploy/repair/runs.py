"""`mindgap repair` on one of mindgap's own updates. The result is saved as an update of its own."""

import shutil
import uuid
from pathlib import Path

import numpy as np

from mindgap.deploy.gate.blend_search import search_for_run
from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.limits import Limits, to_command_line
from mindgap.deploy.gate.run_evidence import read_run_evidence
from mindgap.deploy.gate.runs import check_run, require_weights_before_update
from mindgap.deploy.gate.scoring import Predictor
from mindgap.deploy.gate.verdict_files import store_verdict
from mindgap.deploy.kept_examples import load_kept_examples
from mindgap.deploy.repair.draft import draft_folder, require_new_folder
from mindgap.deploy.repair.run_teachers import teachers_for_run
from mindgap.deploy.repair.search import NOTHING_PASSES, find_repair
from mindgap.metrics.history import LIVE
from mindgap.run.interpolation import Weights
from mindgap.run.results import write_results
from mindgap.store.folder import RunFolder
from mindgap.store.kept import TRAINED_KEYS_FILE, write_kept
from mindgap.store.migrations import FORMAT, switch_file
from mindgap.store.record import Record
from mindgap.store.summary import Summary, require_no_task_labels
from mindgap.store.tensors import read_model, save_tensors
from mindgap.store.verdict import read_verdict
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import write_json


def repair_run(run: Path, out: Path, method: str, limits: Limits, allow_undecided: bool, trust: bool) -> Judgement:
    """Find weights that keep as much of an update as the limits allow, and save them.

    Args:
        run: The folder of the update.
        out: A new folder for the repaired update. It is written only if a repair passes.
        method: "distill" or "blend".
        limits: The limits that the user set. Any others are those of the run's last check, or else the defaults.
        allow_undecided: Whether an UNDECIDED verdict counts as passed.
        trust: Whether to run any code that the run's config names.

    Returns:
        The judgement of the repaired model, or a failed one if none passes. It includes the results of every model that
        was tried.
    """
    folder = RunFolder(run)
    summary = folder.require_summary()
    require_no_task_labels(summary)
    limits = _add_limits_of_last_check(limits, run)
    if _is_same_repair(out, summary, method, limits):  # The command is being repeated.
        with draft_folder(out):  # This removes what a killed process has left.
            judgement = check_run(out, limits, {}, explain=False)
        judgement.allows_undecided = allow_undecided
        store_verdict(judgement, out=out, run=out, limits=limits)
        return judgement
    require_new_folder(out, [run])
    if summary["status"] == "diverged":
        return Judgement(failures=[f"The update diverged at step {summary['diverged_at']}, and left no model."])
    if "repair" in summary:
        raise UserError(f"{run} is a repair itself. Repair the original update again, with the limits that you want.")
    evidence = read_run_evidence(folder, summary)
    require_weights_before_update(run)

    predictor = Predictor(run, load_kept_examples(folder, summary), trust)
    search = search_for_run(predictor, evidence, limits)
    repair = find_repair(search, method, predictor.network, lambda: teachers_for_run(predictor, summary))
    if not repair.best:
        return Judgement(failures=[NOTHING_PASSES], blends=repair.blends)

    with draft_folder(out) as draft:
        _write_model(folder, draft, summary, predictor, repair.weights)
        _write_results(folder, RunFolder(draft), summary, method, repair.best)
        judgement = check_run(draft, limits, {}, explain=False)
        judgement.allows_undecided = allow_undecided
        judgement.blends = repair.blends
        judgement.best_blend = repair.best
        judgement.get_input = predictor.examples.test.inputs.__getitem__
        if not judgement.failures:
            store_verdict(judgement, out=draft, run=draft, limits=limits)
            draft.replace(out)
    return judgement


def _add_limits_of_last_check(given_limits: Limits, run: Path) -> Limits:
    """Return the given limits, and any others that the user set when they last checked the run.

    Otherwise a repair could pass while it still breaks the very limit that the check failed on. `max_dip` is left out,
    because changing the final weights cannot change what happened during training.
    """
    last_check = read_verdict(run)
    checked_limits = last_check.limits if last_check else {}
    inherited = {name: limit for name, limit in checked_limits.items() if name not in ("max_dip", *given_limits)}
    if checked_limits.get("max_dip") is not None:
        notice("A repair cannot change the drop during the update, so its verdict leaves out --max-dip.")
    if inherited:
        notice(f"Using these limits from the last check of {run}: {' '.join(to_command_line(inherited))}.")
    return {**inherited, **given_limits}


def _is_same_repair(out: Path, update: Summary, method: str, limits: Limits) -> bool:
    """Return whether `out` already holds a repair of this update by this method, checked against these limits."""
    existing = RunFolder(out).summary() if out.is_dir() else None
    if not existing or existing.get("repair", {}).get("of") != update["id"]:
        return False
    if existing["repair"].get("method", "blend") != method:
        return False
    last_check = read_verdict(out)
    return last_check is not None and last_check.limits == limits


def _write_model(run: RunFolder, out: Path, summary: Summary, predictor: Predictor, weights: Weights) -> None:
    """Write the repaired `model.pt` to `out`, with the examples and old weights that later checks and updates need."""
    features = predictor.compute_features(weights, test_indices=np.empty(0, int))
    checkpoint = read_model(run / "model.pt") | {
        "format": FORMAT,
        "state_dict": weights,
        "memory": [tensor.cpu() for tensor in features.memory],
    }
    if summary["readout"] == LIVE:  # The run serves the very network that it trains, and not an average of it.
        checkpoint["live_state_dict"] = weights
    save_tensors(out / "model.pt", checkpoint)

    test = predictor.examples.test
    memory = predictor.examples.memory
    input_shape = test.inputs.shape[1:]
    write_kept(out, input_shape, {"test": (test.index, [test.inputs]), "memory": (memory.index, [memory.inputs])})
    shutil.copy(switch_file(run.path), out / "switch.pt")
    if (run / TRAINED_KEYS_FILE).exists():
        shutil.copy(run / TRAINED_KEYS_FILE, out)


def _write_results(run: RunFolder, out: RunFolder, summary: Summary, method: str, blend: Blend) -> None:
    """Write the repaired update's history, predictions and summary to `out`. `summary` is that of the original."""
    record = _record_ending_with_blend(summary, blend)
    record.notes.append(
        f"This model is a repair of {run.path.name}: {blend.description}. It was chosen on these same "
        f"{len(record.predictions):,} test examples, so it may do a little worse on others. The curves and the worst "
        "drop show the whole update as it was trained, and only their last point is this model's."
    )
    description = summary.copy()
    description.pop("measures", None)  # They were measured on the whole update, and not on the blend.
    description["format"] = FORMAT
    description["id"] = uuid.uuid4().hex[:12]
    description["repair"] = {
        "of": summary["id"],
        "method": method,
        "distilled": blend.is_distilled,
        "share": blend.share,
        "new_class_share": blend.new_class_share,
    }
    write_json(out / "run.json", write_results(out, record, description))
    shutil.copy(run / "scalars.csv", out.path)


def _record_ending_with_blend(summary: Summary, blend: Blend) -> Record:
    """Return the update's recorded results, with the served model's last evaluation replaced by the blend's."""
    evidence = blend.evidence
    assert evidence.predictions
    assert evidence.history
    served = summary["readout"]
    correct_by_task = [statistic.correct_after for statistic in (*evidence.task_drops, evidence.new_task)]
    history = []
    for evaluation in evidence.history.history:
        if evaluation.step == evidence.history.end_step and evaluation.readout == served:
            history.append(evaluation._replace(correct=correct_by_task[evaluation.eval_task - 1]))
        else:
            history.append(evaluation)

    readouts = list(dict.fromkeys([served, *summary["by_readout"]]))  # the served one first
    record = Record(readouts, history, seconds=summary["seconds"], predictions=evidence.predictions.to_records())
    for readout, metrics in summary["by_readout"].items():
        # Flips are stored under the task that a switch leads into, so the first switch is task 2.
        for task, flip_percentage in enumerate(metrics["flips_per_switch"] or (), start=2):
            record.flips.setdefault(task, {})[readout] = flip_percentage  # type: ignore[assignment]
    last_task = len(summary["steps"])
    record.flips[last_task][served] = evidence.flips[0].value
    return record
