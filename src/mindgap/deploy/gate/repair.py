"""The largest part of an update that keeps the limits, as an update of its own."""

import shutil
import tempfile
import uuid
from pathlib import Path

import numpy as np

from mindgap.deploy.gate.blends import Blend, Blender, best_of
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.runs import require_earlier_weights
from mindgap.deploy.gate.scoring import Scorer
from mindgap.deploy.kept_examples import kept_rows
from mindgap.metrics.history import LIVE
from mindgap.run.results import write_results
from mindgap.store.folder import RunFolder
from mindgap.store.kept import TRAINED_ROWS, write_kept
from mindgap.store.migrations import FORMAT, switch_file
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.store.tensors import read_model, save_tensors
from mindgap.support.errors import UserError
from mindgap.support.files import write_json


def repair(run: Path, out: Path, limits: Limits, trust: bool = False) -> Judgement:
    """Writes `out` only if the judgement has no failure. It shows what each share costs."""
    folder = RunFolder(run)
    summary = folder.finished()
    if out.resolve().is_relative_to(run.resolve()) or out.is_file() or any(out.glob("*")):
        raise UserError(f"--out {out} exists, or is within {run}. Choose a new folder.")
    if summary["status"] == "diverged":
        return Judgement([f"the update diverged at step {summary['diverged_at']}, and left no model"])
    if "repair" in summary:
        raise UserError(f"{run} is a repair. Repair the update that it was made from, with the limits that you want.")
    evidence = Evidence.of_run(folder, summary)
    require_earlier_weights(run)
    blender = Blender(Scorer(run, kept_rows(folder, summary), trust), evidence, limits)
    blends = blender.search()
    if not (best := best_of(blends)):
        return Judgement(["no share of this update both keeps the limits and learns the new task"], blends=blends)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as scratch:
        (draft := Path(scratch, "next")).mkdir()
        _write_model(folder, draft, summary, blender, best)
        best.judgement.notes = _write_results(folder, RunFolder(draft), summary, best)["notes"]
        draft.replace(out)
    best.judgement.blends, best.judgement.best = blends, best
    best.judgement.inputs = blender.scorer.kept.test.inputs.__getitem__
    best.judgement.evidence = Evidence.of_run(RunFolder(out), RunFolder(out).finished())
    return best.judgement


def _write_model(run: RunFolder, out: Path, summary: Summary, blender: Blender, blend: Blend) -> None:
    """With all that later checks and updates need."""
    weights, kept = blender.weights(blend.share, blend.new_class_share), blender.scorer.kept
    _, *memory = blender.scorer.features(weights, np.empty(0, int))
    saved = read_model(run / "model.pt") | {"format": FORMAT, "state_dict": weights, "memory": memory}
    save_tensors(out / "model.pt", saved | ({"live_state_dict": weights} if summary["readout"] == LIVE else {}))
    sides = {"test": kept.test, "memory": kept.memory}
    write_kept(out, kept.test.inputs.shape[1:], {side: (rows.index, [rows.inputs]) for side, rows in sides.items()})
    shutil.copy(switch_file(run.path), out / "switch.pt")
    if (run / TRAINED_ROWS).exists():
        shutil.copy(run / TRAINED_ROWS, out)


def _write_results(run: RunFolder, out: RunFolder, summary: Summary, blend: Blend) -> Summary:
    """The update's own, but for the last look at what it serves."""
    evidence, served, tasks = blend.evidence, summary["readout"], len(summary["steps"])
    assert evidence.answers
    assert evidence.course
    right = [figure.after for figure in (*evidence.drops, *evidence.new)]
    last = evidence.course.end, served
    record = Record(
        list(dict.fromkeys([served, *summary["by_readout"]])),
        [
            r._replace(correct=right[r.eval_task - 1]) if (r.step, r.readout) == last else r
            for r in evidence.course.history
        ],
        seconds=summary["seconds"],
        predictions=evidence.answers.predictions(),
    )
    for name, metrics in summary["by_readout"].items():
        for task, flips in enumerate(metrics["flips_per_switch"] or (), start=2):
            record.flips.setdefault(task, {})[name] = flips  # type: ignore[assignment]
    record.flips[tasks][served] = evidence.flips[0].interval.value
    rows = len(evidence.answers.rows)
    record.notes.append(
        f"This model keeps {blend.share:.0%} of the update in {run.path.name}. Its own {rows:,} test rows chose that "
        "share, so other rows may look a little worse."
    )
    description = summary.copy()
    description.pop("measures", None)  # they are of the whole update
    description["format"], description["id"] = FORMAT, uuid.uuid4().hex[:12]
    description["repair"] = {"of": summary["id"], "share": blend.share, "new_class_share": blend.new_class_share}
    written = write_results(out, record, description)
    write_json(out / "run.json", written)
    shutil.copy(run / "scalars.csv", out.path)
    return written
