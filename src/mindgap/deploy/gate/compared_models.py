"""A run's or a checkpoint's answers on all rows of some data, each read in the form that its model takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mindgap.config.composer import Composer, Overrides
from mindgap.data.dataset import Dataset
from mindgap.data.examples import Examples
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import Task, TaskSequence
from mindgap.deploy.gate.compare import Side, ids_of
from mindgap.deploy.gate.prediction_tables import Column
from mindgap.models.eval_mode import eval_mode
from mindgap.run.init_from import init_run, request_run
from mindgap.run.inputs import DataReader
from mindgap.run.load import load_run
from mindgap.run.network import initial_network
from mindgap.run.plan import plan_of
from mindgap.store.kept import read_trained_rows
from mindgap.support.errors import UserError
from mindgap.support.process import data_root

_SIDES = ("old.", "new.")
_OTHER_FILES = (".onnx", ".pt2", ".xlsx", ".xls", ".parquet", ".json")


def side_of_model(composer: Composer, typed: Sequence[str], data: Path, trust: bool, name: str, path: Path) -> Side:
    """Settings that begin with `old.` or `new.` are for that model alone."""
    own = [text.replace(f"{name}.", "", 1) for text in typed if text.lstrip("+").startswith(f"{name}.")]
    typed = [*(text for text in typed if not text.lstrip("+").startswith(_SIDES)), *own]
    if not (run := init_run(path)):
        if path.is_dir() or path.suffix.lower() in _OTHER_FILES:
            raise UserError(f"{path} is no run's folder, PyTorch checkpoint or CSV file of answers. Give one of those.")
        return _of_checkpoint(composer, typed, data, path)
    if unused := [text for text in own if not text.lstrip("+").startswith("data.")]:
        raise UserError(f"{name}.{unused[0]}: {path} is a run, which has its own model and settings.")
    settings = composer.request(
        Overrides([text for text in typed if text.lstrip("+").startswith("data.")])
    ).settings.data
    model = load_run(run.path, trust)
    root, columns = data_root(settings.root), settings.headings
    dataset = load_dataset(
        "folder", root, data, split="none", columns=columns, shape=model.shape, framing=model.framing
    )
    answers = _column(path, dataset, model.classes, model.answers(dataset.inputs, np.arange(len(dataset.labels))))
    side = Side(answers, _answerable(model.classes, model.network.allowed), dataset)
    return side if (trained := read_trained_rows(run.path)) is None else replace(side, trained=trained)


def _of_checkpoint(composer: Composer, typed: Sequence[str], data: Path, path: Path) -> Side:
    adopting = {"benchmark": "folder", "data.path": str(data), "init": str(path), "steps": 0, "strategy": "finetune"}
    request = request_run(composer, typed, adopting)
    dataset, fingerprint = DataReader().read(request.settings, "none")
    rows = np.arange(len(dataset.labels))
    sequence = TaskSequence(dataset, [Task("", rows, rows)], False)
    network = initial_network(plan_of(request, sequence, fingerprint, "none"), "linear")
    if not network.has_loaded_head:
        raise UserError(f"{path} has no head that answers the classes of {data}. Check model= and init_classes=.")
    examples = Examples(sequence, "test")
    examples.row_values = network.backbone.row_values
    with eval_mode(network):
        places = torch.cat([network(inputs).argmax(dim=1) for inputs, _ in examples.chunks(rows)]).numpy()
    answerable = _answerable(network.classes, network.settled_state()["allowed"])
    return Side(_column(path, dataset, network.classes, places), answerable, dataset)


def _column(path: Path, dataset: Dataset, classes: list[str], places: np.ndarray) -> Column:
    return Column(path, ids_of(dataset), np.array(classes, object)[places])


def _answerable(classes: list[str], allowed: Tensor) -> list[str]:
    return [name for name, flag in zip(classes, allowed.tolist(), strict=True) if flag]
