"""Running a finished run's model or a checkpoint on the data of `mindgap compare`.

The data are read once for each model, because two models may need images of different sizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mindgap.config.command_line import read_command_line
from mindgap.config.composer import Composer
from mindgap.config.overrides import Overrides
from mindgap.data.dataset import Dataset
from mindgap.data.examples import Examples
from mindgap.data.sources import is_npz_file, load_dataset
from mindgap.data.tasks import Task, TaskSequence
from mindgap.deploy.gate.compare import Comparison
from mindgap.deploy.gate.inputs.options import TableOptions
from mindgap.deploy.gate.inputs.sources import InputTable, is_table, open_frame
from mindgap.models.devices import best_device, true_fp32
from mindgap.models.eval_mode import eval_mode
from mindgap.run.api import preserve_process_state, require_override_list
from mindgap.run.init_from import find_init_run, resolve_run_config
from mindgap.run.inputs import DataReader
from mindgap.run.load import load_run
from mindgap.run.network import initial_network
from mindgap.run.plan import data_forms_in_chain, make_plan
from mindgap.store.folder import RunFolder
from mindgap.store.kept import read_trained_keys
from mindgap.support.errors import UserError
from mindgap.support.process import data_root

_UNSUPPORTED_SUFFIXES = (".onnx", ".pt2", ".xlsx", ".xls", ".gz", ".feather", ".npy")


@dataclass(frozen=True)
class ComparedModel:
    """One of the two models in a comparison, after it has been run.

    Attributes:
        predictions: The class name that the model predicts for each example.
        classes: Every class that the model can predict.
        dataset: The test data, in the form in which this model received them.
        trained_keys: The content hashes of the examples that the model was trained on.
    """

    predictions: np.ndarray
    classes: list[str]
    dataset: Dataset
    trained_keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))


@dataclass(frozen=True)
class ScoredData:
    """The results of running one or both of the compared models.

    Attributes:
        tables: The labels under "data", and the predictions of each model that was run under "old" or "new".
        model_classes: The classes that each of those models can predict.
        unscored_ids: The ids of the examples that were left out.
        notes: A sentence for each reason why examples were left out.
        get_input: A function that returns the input of the example in a given row of the tables.
    """

    tables: dict[str, InputTable]
    model_classes: dict[str, list[str]]
    unscored_ids: pd.Index
    notes: list[str]
    get_input: Callable[[int], np.ndarray]


def run_compared_models(comparison: Comparison) -> ScoredData:
    """Run each of the two models that is not a table, and keep the test examples that neither was trained on."""
    sources = {"old": comparison.old, "new": comparison.new}
    paths = {role: source for role, source in sources.items() if not is_table(source)}
    data = comparison.data
    if not isinstance(data, Path):
        raise UserError(
            f"{next(iter(paths.values()))} is neither a table (CSV, TSV, JSON Lines or Parquet) nor logs of "
            "lm-evaluation-harness. If it is a model, give the path of its test data too: OLD NEW DATA."
        )
    _require_options_for_models(comparison.options, has_table=len(paths) == 1)
    require_override_list(comparison.overrides)
    with preserve_process_state():
        composer, overrides, _ = read_command_line(comparison.overrides, config_dir=comparison.config_dir)
        models = {
            role: _run_model(composer, overrides, data, comparison.trust, role, path) for role, path in paths.items()
        }

    dataset = list(models.values())[-1].dataset
    indices, notes = _choose_test_examples(dataset, np.concatenate([model.trained_keys for model in models.values()]))
    if len(indices) == 0:
        raise UserError(
            f"The models were trained on every test example in {data}. Give examples that neither has seen."
        )
    ids = _example_ids(dataset)

    def to_table(name: Path, columns: dict[str, np.ndarray]) -> InputTable:
        frame = pd.DataFrame({"id": ids, **columns}).iloc[indices].set_index("id")
        return open_frame(frame, str(name), is_from_mindgap=True)

    tables = {role: to_table(paths[role], {"prediction": model.predictions}) for role, model in models.items()}
    data_columns = {"label": np.array(dataset.classes, object)[dataset.labels]}
    if dataset.domains is not None:
        data_columns["task"] = np.array(dataset.domain_names, object)[dataset.domains]
    tables["data"] = to_table(data, data_columns)
    model_classes = {role: model.classes for role, model in models.items()}
    return ScoredData(tables, model_classes, ids.delete(indices), notes, lambda row: dataset.inputs[indices[row]])


def _require_options_for_models(options: TableOptions, has_table: bool) -> None:
    """Raise if a flag would have no effect, because it describes a table."""
    if options.score or options.separator or options.label or not options.has_classes:
        raise UserError(
            "A model predicts one class for each example of DATA. --score, --separator, --label and the metrics for "
            "numbers or answers need two tables."
        )
    if not has_table and (options.id or options.prediction or options.slices):
        raise UserError(
            "--id, --prediction and --slice name columns, but OLD and NEW are models. Compare their tables."
        )


def _choose_test_examples(dataset: Dataset, trained_keys: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the examples to score, and a sentence for each reason why others are left out."""
    indices = np.arange(len(dataset.labels))
    notes = []
    if dataset.is_test is not None and dataset.is_test.any():
        indices = np.flatnonzero(dataset.is_test)
        notes.append(f"The data have their own split, so only their {len(indices):,} test examples count.")
    was_trained_on = np.isin(dataset.example_keys()[indices], trained_keys)
    if was_trained_on.any():
        notes.append(f"{was_trained_on.sum():,} examples were left out, because a model was trained on them.")
    return indices[~was_trained_on], notes


def _example_ids(dataset: Dataset) -> pd.Index:
    """Return a unique id for each example: its name, or its position if the examples have no names.

    A list of images can name one file in several tasks. The repeats get a suffix, as in "cat.png (2)".
    """
    names = pd.Series(list(dataset.names or map(str, range(len(dataset.labels)))), dtype=object)
    occurrence = names.groupby(names).cumcount() + 1
    with_suffix = names + " (" + occurrence.astype(str) + ")"
    return pd.Index(names.where(occurrence == 1, with_suffix), dtype=object)


def _run_model(
    composer: Composer, overrides: Sequence[str], data: Path, trust: bool, role: str, path: Path
) -> ComparedModel:
    """Run one of the two compared models on every example in `data`.

    Args:
        composer: Turns overrides into settings.
        overrides: The user's `key=value` arguments. A key that starts with `old.` or `new.` is for that model alone.
        data: The labelled test data.
        trust: Whether to run any code that a run's config names.
        role: Which model this is: "old" or "new".
        path: The model's run folder or checkpoint.
    """
    shared = [text for text in overrides if not _key_starts_with(text, ("old.", "new."))]
    specific = [text.replace(f"{role}.", "", 1) for text in overrides if _key_starts_with(text, f"{role}.")]

    run = find_init_run(path)
    if not run:
        if path.is_dir() or path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise UserError(
                f"{path} is not a run folder, a PyTorch checkpoint, a table of predictions (CSV, JSON Lines or "
                "Parquet) or logs of lm-evaluation-harness. Give one of those."
            )
        return _run_checkpoint(composer, shared + specific, data, path)

    for text in specific:
        if not _key_starts_with(text, "data."):
            raise UserError(f"{role}.{text} cannot be set, because {path} is a run with its own model and settings.")
    data_overrides = [text for text in shared + specific if _key_starts_with(text, "data.")]
    data_settings = composer.resolve_config(Overrides(data_overrides)).settings.data
    model = load_run(run.path, trust)
    dataset = load_dataset(
        "folder",
        data_root(data_settings.root),
        data,
        split="none",
        resplit=data_settings.split is not None,
        columns=data_settings.headings,
        shape=model.shape,
        resize_crop=model.resize_crop,
    )
    with true_fp32():
        predicted = model.to(best_device()).predict_indices(dataset.inputs, np.arange(len(dataset.labels)))
    if not data_settings.unseen:
        _require_recognisable_training_examples(run, data)
    compared = _to_compared_model(dataset, predicted, model.classes, model.network.allowed)
    trained_keys = read_trained_keys(run.path)
    return compared if trained_keys is None else replace(compared, trained_keys=trained_keys)


def _require_recognisable_training_examples(run: RunFolder, data: Path) -> None:
    """Raise if the run's training examples cannot be told from the others, because the data have another form."""
    form = "arrays" if is_npz_file(data) else "files"
    if other_forms := data_forms_in_chain(run.require_summary()) - {form}:
        raise UserError(
            f"{run.path} was trained on {other_forms.pop()}, so its training examples cannot be recognised among the "
            f"{form} of {data}. If it was trained on none of them, add data.unseen=true."
        )


def _key_starts_with(override: str, prefix: str | tuple[str, ...]) -> bool:
    """Return whether the key of a `key=value` override starts with `prefix`, ignoring Hydra's leading plus signs."""
    return override.lstrip("+").startswith(prefix)


def _run_checkpoint(composer: Composer, overrides: Sequence[str], data: Path, checkpoint: Path) -> ComparedModel:
    """Load a checkpoint as `mindgap train init=CHECKPOINT steps=0` would, and run it on every example in `data`."""
    adoption_settings = {
        "benchmark": "folder",
        "data.path": str(data),
        "init": str(checkpoint),
        "steps": 0,
        "strategy": "finetune",
    }
    config = resolve_run_config(composer, overrides, adoption_settings)
    dataset, fingerprint = DataReader().read(config.settings, "none")
    all_indices = np.arange(len(dataset.labels))
    sequence = TaskSequence(dataset, [Task("", train=all_indices, test=all_indices)], class_incremental=False)
    network = initial_network(make_plan(config, sequence, fingerprint, "none"), "linear")
    if not network.has_loaded_head:
        raise UserError(
            f"{checkpoint} has no head that predicts the classes of {data}. Check model= and init_classes=."
        )

    examples = Examples(sequence, "test")
    examples.model_input_values = network.backbone.model_input_values  # so that the batches are sized for this network
    device = best_device()
    network.to(device)
    with eval_mode(network), true_fp32():
        chunk_predictions = [network(inputs.to(device)).argmax(dim=1) for inputs, _ in examples.chunks(all_indices)]
    predicted = torch.cat(chunk_predictions).cpu().numpy()
    return _to_compared_model(dataset, predicted, network.classes, network.state_dict_with_merged_mask()["allowed"])


def _to_compared_model(dataset: Dataset, predicted: np.ndarray, classes: list[str], allowed: Tensor) -> ComparedModel:
    """Convert a model's predicted class indices to names. The mask `allowed` marks the classes that it can predict."""
    predictions = np.array(classes, object)[predicted]
    allowed_classes = [name for name, is_allowed in zip(classes, allowed.tolist(), strict=True) if is_allowed]
    return ComparedModel(predictions, allowed_classes, dataset)
