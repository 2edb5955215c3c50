"""Running a finished run's model or a checkpoint on the data of `mindgap compare`.

The data are read once for each model, because two models may need images of different sizes.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mindgap.config.composer import Composer
from mindgap.config.overrides import Overrides
from mindgap.data.dataset import Dataset
from mindgap.data.examples import Examples
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import Task, TaskSequence
from mindgap.deploy.gate.compare import ComparedModel, example_ids
from mindgap.deploy.gate.prediction_tables import ClassColumn
from mindgap.models.eval_mode import eval_mode
from mindgap.run.hardware import best_device, true_fp32
from mindgap.run.init_from import find_init_run, resolve_run_config
from mindgap.run.inputs import DataReader
from mindgap.run.load import load_run
from mindgap.run.network import initial_network
from mindgap.run.plan import make_plan
from mindgap.store.kept import read_trained_keys
from mindgap.support.errors import UserError
from mindgap.support.process import data_root

_UNSUPPORTED_SUFFIXES = (".onnx", ".pt2", ".xlsx", ".xls", ".parquet", ".json")


def run_compared_model(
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
                f"{path} is not a run folder, a PyTorch checkpoint or a CSV file of predictions. Give one of those."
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
        columns=data_settings.headings,
        shape=model.shape,
        resize_crop=model.resize_crop,
    )
    with true_fp32():
        predicted = model.to(best_device()).predict_indices(dataset.inputs, np.arange(len(dataset.labels)))
    compared = _to_compared_model(path, dataset, predicted, model.classes, model.network.allowed)
    trained_keys = read_trained_keys(run.path)
    return compared if trained_keys is None else replace(compared, trained_keys=trained_keys)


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
    return _to_compared_model(
        checkpoint, dataset, predicted, network.classes, network.state_dict_with_merged_mask()["allowed"]
    )


def _to_compared_model(
    path: Path, dataset: Dataset, predicted: np.ndarray, classes: list[str], allowed: Tensor
) -> ComparedModel:
    """Convert a model's predicted class indices to names. The mask `allowed` marks the classes that it can predict."""
    predictions = ClassColumn(path, example_ids(dataset), np.array(classes, object)[predicted])
    allowed_classes = [name for name, is_allowed in zip(classes, allowed.tolist(), strict=True) if is_allowed]
    return ComparedModel(predictions, allowed_classes, dataset)
