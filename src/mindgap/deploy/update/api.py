"""Teaching a finished run's model one more task, in a folder that then stands on its own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mindgap.config.composer import Composer, Overrides, ResolvedConfig
from mindgap.config.settings import Data, read_settings
from mindgap.data.dataset import Dataset
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import TaskSequence
from mindgap.deploy.gate.predictions import UpdateHistory
from mindgap.deploy.kept_examples import kept_rows
from mindgap.deploy.update.append_task import join
from mindgap.deploy.update.inherited import inherited_settings, refuse_fixed_settings
from mindgap.run.init_from import request_run
from mindgap.run.job import run_plan
from mindgap.run.plan import Plan, data_form, plan_of
from mindgap.store.folder import RunFolder
from mindgap.store.identity import INPUTS, changed_inputs
from mindgap.store.kept import Kept, Rows, read_trained_rows
from mindgap.store.predictions import verified_predictions
from mindgap.store.summary import Description, Summary
from mindgap.store.verdict import objection_to
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.process import data_root


def update(composer: Composer, run: Path, data: Path, out: Path, typed: Sequence[str]) -> Summary:
    earlier = _with_a_model(RunFolder(run))
    _require_own_place(out, run, data)
    if objection := objection_to(RunFolder(run)):
        notice(f"{objection} This update goes on from it all the same.")
    request = _request(composer, earlier, run, data, typed, RunFolder(out).description())
    kept, new = _rows(RunFolder(run), earlier, data, request.settings.data)
    distinct = not request.wishes.defaults.get("scores_trained_rows")
    plan = plan_of(request, *join(earlier, kept, new, data, read_trained_rows(run), distinct), "stable")
    plan.description["lineage"] = [*earlier.get("lineage", ()), earlier["id"]]
    course, end = UpdateHistory(earlier, RunFolder(run).history()), sum(earlier["steps"])
    plan.description["below_best"] = [course.below_best(task, end) for task in sorted(course.rows)]
    plan = replace(plan, served_before=partial(_served_by, RunFolder(run), plan.sequence))
    if earlier.get("trained_on") == data_form(request.settings):
        plan.description["trained_on"] = earlier["trained_on"]
    _require_same_update(RunFolder(out), plan)
    return run_plan(composer, plan, RunFolder(out))


def tasks_of_update(update: Summary) -> TaskSequence:
    """Those of a finished one, from the run before it and its data."""
    settings = read_settings(update["config"])
    run, data = Path(settings.init or ""), Path(settings.data.path or "")
    try:
        earlier = _with_a_model(RunFolder(run))
        distinct = not update.get("defaults", {}).get("scores_trained_rows")
        rows = _rows(RunFolder(run), earlier, data, settings.data)
        sequence, fingerprint = join(earlier, *rows, data, read_trained_rows(run), distinct)
    except UserError as error:
        raise UserError(f"the run before it or its data cannot be read: {error}") from error
    if fingerprint != update["fingerprints"]["data"]:
        raise UserError("its data have changed.")
    return sequence


def _rows(run: RunFolder, earlier: Summary, data: Path, settings: Data) -> tuple[Kept, Dataset]:
    """The run's kept rows and the new data, both in the form that its model takes."""
    from mindgap.run.trained import file_framing  # imports torch
    from mindgap.store.tensors import read_model

    kept, saved = kept_rows(run, earlier), read_model(run / "model.pt")
    shape = tuple(saved["shape"])
    new = load_dataset(
        "folder",
        data_root(settings.root),
        data,
        test_share=settings.test_share,
        resplit=settings.split is not None,
        columns=settings.headings,
        shape=shape,
        framing=file_framing(saved),
    )

    def in_colour(rows: np.ndarray) -> np.ndarray:
        is_grey = len(shape) == 3 and shape[0] == 3 and rows.shape[1:] == (1, *shape[1:])
        return np.broadcast_to(rows, (len(rows), *shape)) if is_grey else rows

    kept = Kept(*(Rows(side.index, in_colour(side.inputs)) for side in (kept.test, kept.memory)))
    return kept, replace(new, inputs=in_colour(new.inputs), keys=new.row_keys())


def _served_by(run: RunFolder, sequence: TaskSequence) -> list[str]:
    """The run's answer for each test row: as it recorded them, and by its model for the rest."""
    from mindgap.run.load import load_run  # imports torch

    recorded = [line.after for line in verified_predictions(run)]
    rest = np.concatenate([task.test for task in sequence.tasks])[len(recorded) :]
    model = load_run(run.path, False, "An update builds only modules and read-outs that you already have.")
    return recorded + [model.classes[place] for place in model.answers(sequence.dataset.inputs, rest)]


def _with_a_model(run: RunFolder) -> Summary:
    summary = run.finished()
    if not (run / "model.pt").exists():
        raise UserError(f"{run.path} holds no model" + (": it diverged." if summary["status"] == "diverged" else "."))
    return summary


def _require_own_place(out: Path, *inputs: Path) -> None:
    for other in inputs:
        if out.resolve().is_relative_to(other.resolve()):
            raise UserError(f"--out {out} is within {other}, which an update never changes. Choose a new folder.")
    folder = RunFolder(out)
    if out.is_file() or (not folder.description() and folder.foreign(path.name for path in out.glob("[!.]*"))):
        raise UserError(f"--out {out} exists, and is not an update to resume. Choose a new folder.")


def _require_same_update(out: RunFolder, plan: Plan) -> None:
    """A finished update may be in service, or the start of later ones, so it is not run again in its place."""
    if (there := out.summary()) and (changed := changed_inputs(there, plan.description)):
        differing = " and ".join(INPUTS[key] for key in changed)
        raise UserError(f"--out {out.path} holds another run: {differing} differ. Choose a new folder.")


def _request(
    composer: Composer, earlier: Summary, run: Path, data: Path, typed: Sequence[str], begun: Description | None
) -> ResolvedConfig:
    """`begun` describes the update that is in its folder already."""
    refuse_fixed_settings(composer, typed)
    given = composer.explicit_keys(Overrides(typed))
    usual = {"strategy": "steady", "memory": "carried", "steps": earlier["steps"][-1]}
    own = {key: value for key, value in usual.items() if value and key not in given}
    own |= {"benchmark": "folder", "benchmark.cut": "given", "data.path": str(data), "init": str(run)}
    request = request_run(composer, typed, inherited_settings(composer, earlier, run, Overrides(typed, own)) | own)
    if begun and (defaults := begun.get("defaults")):
        request = composer.request(replace(request.wishes, defaults=defaults))
    if not isinstance(steps := request.settings.steps, int) or not steps:
        raise UserError(f"steps={steps}: an update learns one task, so give one whole number ≥ 1.")
    if request.settings.data.split == "shuffled" and "data.split" in given:
        raise UserError("data.split=shuffled: an update keeps each row on its side, so only stable is allowed.")
    return request.changed(steps=[*[0] * len(earlier["steps"]), steps])
