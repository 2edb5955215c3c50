"""`mindgap compare`: judge any two models, or two tables of their predictions, on the same labelled examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from mindgap.data.dataset import Dataset
from mindgap.data.labels import task_order
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import Judgement, judge
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.prediction_tables import ClassColumn, encode_classes, is_table, read_class_column
from mindgap.deploy.gate.predictions import PairedPredictions
from mindgap.metrics.accuracy import has_collapsed
from mindgap.support.console import format_list
from mindgap.support.errors import UserError


@dataclass(frozen=True)
class ComparedModel:
    """One of the two models in a comparison. A table of predictions fills in only the first attribute.

    Attributes:
        predictions: The class name that the model predicts for each example.
        classes: Every class that the model can predict.
        dataset: The test data, in the form in which this model received them.
        trained_keys: The content hashes of the examples that the model was trained on.
    """

    predictions: ClassColumn
    classes: Sequence[str] = ()
    dataset: Dataset | None = None
    trained_keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))


def compare(
    old: Path, new: Path, data: Path, limits: Limits, run_model: Callable[[str, Path], ComparedModel]
) -> Judgement:
    """Judge whether a new model is fit to replace an old one.

    Args:
        old: The old model's run folder or checkpoint, or a table of its predictions.
        new: The same for the new model.
        data: The labelled test data. If both models are tables, this is a table of labels.
        limits: The limits that the user set. The others keep their defaults.
        run_model: A function that takes "old" or "new" and that model's path, and runs the model on `data`.
    """
    _require_inputs(old, new, data)
    old_model = ComparedModel(read_class_column(old, "prediction")) if is_table(old) else run_model("old", old)
    new_model = ComparedModel(read_class_column(new, "prediction")) if is_table(new) else run_model("new", new)
    dataset = new_model.dataset or old_model.dataset
    labels = _read_labels(data, dataset)
    name_columns = [labels.names, old_model.predictions.align_with(labels), new_model.predictions.align_with(labels)]

    unseen = np.arange(len(labels.ids))
    if dataset:
        trained_keys = np.concatenate([old_model.trained_keys, new_model.trained_keys])
        unseen = unseen[~np.isin(dataset.example_keys(), trained_keys)]
    if not len(unseen):
        raise UserError(f"The models were trained on every example in {data}. Give examples that neither has seen.")

    model_classes = [*old_model.classes, *new_model.classes]
    (truth, before, after), classes = encode_classes([column[unseen] for column in name_columns], model_classes)
    # If the two models share a class, the data may simply hold only classes that the old one has not learned.
    if not set(old_model.classes) & set(new_model.classes):
        _require_some_known_class(old, before, truth, classes)
    _require_some_known_class(new, after, truth, classes)

    tasks, task_names = _number_tasks(labels, unseen)
    predictions = PairedPredictions(labels.ids[unseen], tasks, truth, before, after, classes)
    judgement = judge(Evidence(task_names, predictions), limits)
    if has_collapsed(after, truth):
        judgement.failures.insert(0, "The new model predicts one class for nearly all examples.")
    judgement.notes.append(f"The old model is {old.name}, and the new one is {new.name}.")
    left_out = len(labels.ids) - len(unseen)
    if left_out:
        judgement.notes.append(f"{left_out:,} examples were left out, because a model was trained on them.")
    if dataset:
        judgement.get_input = lambda index: dataset.inputs[unseen[index]]
    return judgement


def example_ids(dataset: Dataset) -> pd.Index:
    """Return a unique id for each example: its name, or its position if the examples have no names.

    A list of images can name one file in several tasks. The repeats get a suffix, as in "cat.png (2)".
    """
    names = pd.Series(list(dataset.names or map(str, range(len(dataset.labels)))), dtype=object)
    occurrence = names.groupby(names).cumcount() + 1
    with_suffix = names + " (" + occurrence.astype(str) + ")"
    return pd.Index(names.where(occurrence == 1, with_suffix), dtype=object)


def _require_inputs(old: Path, new: Path, data: Path) -> None:
    """Raise unless all three paths exist, and the data are not also given as a model."""
    for path in (old, new, data):
        if not path.exists():
            raise UserError(f"{path} does not exist.")
    if data.samefile(old) or data.samefile(new):
        raise UserError(f"{data} cannot be both a model's predictions and the labels. The order is OLD NEW DATA.")


def _read_labels(data: Path, dataset: Dataset | None) -> ClassColumn:
    """Return the true classes, from the `dataset` if a model has loaded one and otherwise from the table `data`."""
    if dataset:
        tasks = None if dataset.domains is None else np.array(dataset.domain_names, object)[dataset.domains]
        return ClassColumn(data, example_ids(dataset), np.array(dataset.classes, object)[dataset.labels], tasks)
    if not is_table(data):
        raise UserError(
            f"{data} is not a table. To compare two tables of predictions, give a table with the columns id and label."
        )
    return read_class_column(data, "label")


def _require_some_known_class(source: Path, predicted: np.ndarray, truth: np.ndarray, classes: list[str]) -> None:
    """Raise if no predicted class is among the labels, which suggests that the two name their classes differently.

    Both arrays hold indices into `classes`, in which the labels' classes come first.
    """
    if predicted.min() > truth.max():
        predicted_names = [classes[index] for index in np.unique(predicted)]
        label_names = [classes[index] for index in np.unique(truth)]
        raise UserError(
            f"{source} predicts the classes {format_list(predicted_names)}, "
            f"but the labels are {format_list(label_names)}. "
            "Use the same class names in both."
        )


def _number_tasks(labels: ClassColumn, indices: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the task number (from 1) of each example at `indices`, and the names of the tasks.

    Data without tasks count as one task, which is named after their file or folder.
    """
    if labels.tasks is None:
        name = labels.source.name if labels.source.is_dir() else labels.source.stem
        return np.ones(len(indices), int), [name]
    task_of_example = labels.tasks[indices]
    names = task_order(pd.unique(task_of_example))
    return pd.Index(names).get_indexer(task_of_example) + 1, names
