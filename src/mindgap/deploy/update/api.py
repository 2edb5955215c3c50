"""Training a finished run's model on one more task. The new folder holds all that the next update needs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mindgap.config.composer import Composer
from mindgap.config.overrides import Overrides, ResolvedConfig
from mindgap.config.settings import Data, read_settings
from mindgap.data.dataset import Dataset
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import TaskSequence
from mindgap.deploy.gate.run_evidence import shortfalls_at_end
from mindgap.deploy.kept_examples import load_kept_examples
from mindgap.deploy.update.append_task import append_task
from mindgap.deploy.update.inherited import inherited_settings, refuse_fixed_settings
from mindgap.run.init_from import resolve_run_config
from mindgap.run.job import run_plan
from mindgap.run.plan import Plan, data_form, data_forms_in_chain, make_plan, require_dense_steps_within_tasks
from mindgap.store.folder import RunFolder
from mindgap.store.identity import INPUT_DESCRIPTIONS, FlatConfig, changed_inputs
from mindgap.store.kept import KeptExamples, StoredExamples, read_trained_keys
from mindgap.store.migrations import may_test_on_trained_examples
from mindgap.store.predictions import verified_predictions
from mindgap.store.summary import Description, Summary, require_no_task_labels
from mindgap.store.verdict import reason_not_to_deploy
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.process import data_root


def run_update(composer: Composer, run: Path, data: Path, out: Path, overrides: Sequence[str]) -> Summary:
    """Train a finished run's model on new data, and return the update's summary.

    Args:
        composer: Turns overrides into settings.
        run: The folder of the finished run or update. It is never changed.
        data: The new data, which become one more task.
        out: A new folder for the update. If it holds the same update unfinished, that is resumed.
        overrides: The user's `key=value` arguments.
    """
    if not data.exists():
        raise UserError(f"{data} does not exist.")
    parent_folder = RunFolder(run)
    out_folder = RunFolder(out)
    parent = _summary_of_run_with_model(parent_folder)
    _require_usable_out_folder(out, run, data)
    objection = reason_not_to_deploy(parent_folder)
    if objection:
        notice(f"{objection} The update starts from it anyway.")

    config = _resolve_config(composer, parent, run, data, overrides, out_folder.description())
    kept, new = _load_examples(parent_folder, parent, data, config.settings.data)
    test_only_unseen = not may_test_on_trained_examples(config.overrides.defaults)
    sequence, fingerprint = append_task(parent, kept, new, data, read_trained_keys(run), test_only_unseen)

    plan = make_plan(config, sequence, fingerprint, "stable")
    if not out_folder.description():  # A stored update can be resumed and reused, whatever its schedule is.
        require_dense_steps_within_tasks(plan)
    plan = replace(plan, served_before=partial(_predict_with_parent, parent_folder, plan.sequence))
    plan.description["lineage"] = [*parent.get("lineage", ()), parent["id"]]
    plan.description["earlier_data_forms"] = sorted(data_forms_in_chain(parent))
    plan.description.update(shortfalls_at_end(parent_folder, parent))  # type: ignore[typeddict-item]
    # An image has one hash as a file and another as an array, so the record of trained examples stays complete only
    # while the data keep one form.
    if parent.get("trained_on") == data_form(config.settings):
        plan.description["trained_on"] = parent["trained_on"]
    _require_same_update(out_folder, plan)
    return run_plan(composer, plan, out_folder)


def rebuild_update_tasks(summary: Summary) -> TaskSequence:
    """Return the tasks of a finished update, rebuilt from the run before it and from its data.

    Raises:
        UserError: If either is missing or has changed. The message is a clause for the caller to complete.
    """
    settings = read_settings(summary["config"])
    parent_folder = RunFolder(Path(settings.init or ""))
    data = Path(settings.data.path or "")
    test_only_unseen = not may_test_on_trained_examples(summary.get("defaults", {}))
    try:
        parent = _summary_of_run_with_model(parent_folder)
        kept, new = _load_examples(parent_folder, parent, data, settings.data)
        trained_keys = read_trained_keys(parent_folder.path)
        sequence, fingerprint = append_task(parent, kept, new, data, trained_keys, test_only_unseen)
    except UserError as error:
        raise UserError(f"the run before it or its data cannot be read: {error}") from error
    if fingerprint != summary["fingerprints"]["data"]:
        raise UserError("its data have changed.")
    return sequence


def _load_examples(run: RunFolder, summary: Summary, data: Path, settings: Data) -> tuple[KeptExamples, Dataset]:
    """Return the examples that a run kept and the new data, both in the shape that the run's model takes."""
    from mindgap.run.trained import stored_resize_crop  # these import torch
    from mindgap.store.tensors import read_model

    kept = load_kept_examples(run, summary)
    checkpoint = read_model(run / "model.pt")
    shape = tuple(checkpoint["shape"])
    new = load_dataset(
        "folder",
        data_root(settings.root),
        data,
        test_share=settings.test_share,
        resplit=settings.split is not None,
        columns=settings.headings,
        shape=shape,
        resize_crop=stored_resize_crop(checkpoint),
    )
    test = StoredExamples(kept.test.index, _grey_to_colour(kept.test.inputs, shape))
    memory = StoredExamples(kept.memory.index, _grey_to_colour(kept.memory.inputs, shape))
    # The hashes are taken before the conversion, so that they match those that earlier runs recorded.
    new = replace(new, inputs=_grey_to_colour(new.inputs, shape), keys=new.example_keys())
    return KeptExamples(test, memory), new


def _grey_to_colour(inputs: np.ndarray, model_shape: tuple[int, ...]) -> np.ndarray:
    """Repeat the channel of grey images if the model takes colour images. Other inputs are returned as they are."""
    model_takes_colour = len(model_shape) == 3 and model_shape[0] == 3
    if model_takes_colour and inputs.shape[1:] == (1, *model_shape[1:]):
        return np.broadcast_to(inputs, (len(inputs), *model_shape))
    return inputs


def _predict_with_parent(parent: RunFolder, sequence: TaskSequence) -> list[str]:
    """Return the class name that the run before an update predicts for each of the update's test examples.

    The predictions that the run recorded are reused, and its model is run on the remaining examples.
    """
    from mindgap.run.load import load_run  # imports torch

    recorded = [prediction.after for prediction in verified_predictions(parent)]
    test_indices = np.concatenate([task.test for task in sequence.tasks])
    model = load_run(parent.path, False, "An update builds only modules and read-outs that you already have.")
    predicted = model.predict_indices(sequence.dataset.inputs, test_indices[len(recorded) :])
    return recorded + [model.classes[index] for index in predicted]


def _summary_of_run_with_model(run: RunFolder) -> Summary:
    """Return a finished run's summary, and raise if the run saved no model."""
    summary = run.require_summary()
    require_no_task_labels(summary)
    if not (run / "model.pt").exists():
        reason = ", because it diverged" if summary["status"] == "diverged" else ""
        raise UserError(f"{run.path} holds no model{reason}.")
    return summary


def _require_usable_out_folder(out: Path, run: Path, data: Path) -> None:
    """Raise if `out` lies inside the run or the data, or if it holds the user's files and no run to resume."""
    for protected in (run, data):
        if out.resolve().is_relative_to(protected.resolve()):
            raise UserError(f"--out {out} is inside {protected}, which an update never changes. Choose a new folder.")
    folder = RunFolder(out)
    visible_files = (path.name for path in out.glob("[!.]*"))
    if out.is_file() or (not folder.description() and folder.foreign_files(visible_files)):
        raise UserError(f"--out {out} already exists, and is not an update to resume. Choose a new folder.")


def _require_same_update(out: RunFolder, plan: Plan) -> None:
    """Raise if `out` holds a finished run that differs from the planned one.

    A finished update may be in service, or be the start of later updates, so it is never replaced.
    """
    finished = out.summary()
    if not finished:
        return
    changed = changed_inputs(finished, plan.description)
    if changed:
        differences = " and ".join(INPUT_DESCRIPTIONS[key] for key in changed)
        raise UserError(f"--out {out.path} holds another run: {differences} differ. Choose a new folder.")


def _length_of_last_task(run: Summary) -> FlatConfig:
    """Return the `epochs` or the `steps` of a run's last task, or nothing if the run only adopted a model."""
    if not run["steps"][-1]:
        return {}
    epochs = run["config"].get("epochs")
    if epochs is None:
        return {"steps": run["steps"][-1]}
    return {"epochs": epochs[len(run["steps"]) - 1] if isinstance(epochs, list) else epochs}


def _resolve_config(
    composer: Composer, parent: Summary, run: Path, data: Path, overrides: Sequence[str], resumed: Description | None
) -> ResolvedConfig:
    """Combine the user's overrides, the settings of the run before, and an update's defaults.

    Args:
        composer: Turns overrides into settings.
        parent: The summary of the run that is updated.
        run: That run's folder.
        data: The path of the new data.
        overrides: The user's `key=value` arguments.
        resumed: The description of this update, if it was started before. It keeps the defaults that it began with.
    """
    refuse_fixed_settings(composer, overrides)
    user_keys = composer.explicit_keys(Overrides(overrides))
    update_defaults: FlatConfig = {"strategy": "steady", "memory": "carried"} | _length_of_last_task(parent)
    settings = {key: value for key, value in update_defaults.items() if key not in user_keys}
    settings |= {"benchmark": "folder", "benchmark.cut": "given", "data.path": str(data), "init": str(run)}
    inherited = inherited_settings(composer, parent, run, Overrides(overrides, settings))
    config = resolve_run_config(composer, overrides, inherited | settings)
    if resumed and resumed.get("defaults"):
        config = composer.resolve_config(replace(config.overrides, defaults=resumed["defaults"]))

    length_key = "steps" if config.settings.epochs is None else "epochs"
    length = getattr(config.settings, length_key)
    if not isinstance(length, int) or not length:
        raise UserError(f"{length_key}={length}: an update learns one task, so give one whole number ≥ 1.")
    if config.settings.data.split == "shuffled" and "data.split" in user_keys:
        raise UserError(
            "data.split=shuffled: an update must not move examples between the training and test splits. "
            "Use data.split=stable."
        )
    no_steps_on_earlier_tasks = [0] * len(parent["steps"])
    return config.with_values(**{length_key: [*no_steps_on_earlier_tasks, length]})
