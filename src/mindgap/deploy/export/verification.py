"""Verifying that an exported file predicts what the run's model does."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mindgap.deploy.export.formats import ExportedModel
from mindgap.deploy.kept_examples import load_kept_examples
from mindgap.models.classifier import MASKED_SCORE
from mindgap.run.trained import TrainedModel
from mindgap.store.folder import RunFolder
from mindgap.store.kept import read_kept
from mindgap.store.predictions import verified_predictions
from mindgap.support.errors import UserError

RANDOM_INPUT_COUNT = 32
# Scores may differ by this fraction of the largest one, because runtimes add and fuse operations in another order.
RELATIVE_TOLERANCE = 5e-4
MIN_BATCH_SIZE = 3  # Models are traced with a batch of 2, so this tests another size.


@torch.no_grad()
def verify_export(exported: ExportedModel, model: TrainedModel, run: Path) -> str:
    """Compare an exported model with the original, and return a message that says how closely they agree.

    The inputs are the run's test examples if they are available, and random ones otherwise.

    Raises:
        UserError: If the scores or the predictions differ by more than rounding explains.
    """
    inputs, recorded_predictions = _load_test_examples(model, run) or (_random_inputs(model), None)
    largest_difference = 0.0
    tie_count = 0
    for batch_slice in _batch_slices(len(inputs), model.examples_per_chunk):
        batch = model.as_floats(torch.from_numpy(np.array(inputs[batch_slice])))
        expected = model(batch)
        actual = exported.score(batch)
        if actual.shape != expected.shape:
            raise _discarded(f"it gives scores of shape {tuple(actual.shape)}, not {tuple(expected.shape)}")

        is_unmasked = expected.isfinite() & (expected != MASKED_SCORE)
        tolerance = RELATIVE_TOLERANCE * _largest_magnitude(expected, is_unmasked)
        if exported.has_same_scores:
            difference = _largest_magnitude(actual - expected, is_unmasked)
            if not difference <= tolerance:  # This form also catches NaN.
                raise _discarded(f"its scores differ from the run's by {difference:.3g}")
            largest_difference = max(largest_difference, difference)
        elif not _have_same_ranking(actual, expected, tolerance):
            raise _discarded("it ranks the classes differently from the run")

        run_predictions = expected.argmax(dim=1) if recorded_predictions is None else recorded_predictions[batch_slice]
        exported_predictions = actual.argmax(dim=1)
        if not _have_top_scores(run_predictions, expected, tolerance):
            raise _inconsistent_run(run)
        if not _have_top_scores(exported_predictions, expected, tolerance):
            raise _discarded("its predictions differ from the run's")
        tie_count += int((exported_predictions != run_predictions).sum())

    if recorded_predictions is None:
        message = (
            "The run's test examples are not available, so the file was compared with mindgap.load on "
            f"{len(inputs)} seeded random inputs. Their predictions match"
        )
    else:
        message = f"Its predictions match the run's on all {len(inputs):,} test examples"
    message += f", except for {tie_count} where two classes tie." if tie_count else "."
    if exported.has_same_scores and largest_difference == 0:
        message += " The scores are identical."
    elif exported.has_same_scores:
        message += f" Scores differ by at most {largest_difference:.1g}."
    return message


def _load_test_examples(model: TrainedModel, run: Path) -> tuple[np.ndarray, Tensor] | None:
    """Return the run's test inputs and the class indices that it predicted for them, or None if either is missing."""
    folder = RunFolder(run)
    kept = read_kept(run)
    summary = folder.require_summary()
    if kept is None and summary["config"]["benchmark"]["source"] == "folder":
        with suppress(UserError):  # The data may have moved or changed.
            kept = load_kept_examples(folder, summary)
    if kept is None:
        return None
    predicted_names = [prediction.after for prediction in verified_predictions(folder)]
    if not predicted_names:
        return None
    index_of = {name: index for index, name in enumerate(model.classes)}
    if len(predicted_names) != len(kept.test.inputs) or not set(predicted_names).issubset(index_of):
        raise _inconsistent_run(run)
    return kept.test.inputs, torch.tensor([index_of[name] for name in predicted_names])


def _random_inputs(model: TrainedModel) -> np.ndarray:
    """Return seeded noise in the model's input range.

    Its brightness and contrast vary, because a model tends to predict one class for all plain noise.
    """
    low, high = model.input_range or (-1.0, 1.0)
    rng = np.random.default_rng(0)
    channels, *spatial_shape = model.shape
    per_channel_shape = (RANDOM_INPUT_COUNT, channels, *(1 for _ in spatial_shape))
    contrast = rng.random(per_channel_shape)
    noise = rng.random((RANDOM_INPUT_COUNT, *model.shape))
    brightness = rng.random(per_channel_shape)
    values = contrast * noise + (1 - contrast) * brightness
    return (low + (high - low) * values).astype(np.float32)


def _batch_slices(count: int, batch_size: int) -> Iterator[slice]:
    """Split `count` examples into batches. The first has one example, because tracing can fail for that size alone."""
    if count:
        yield slice(0, 1)
    batch_size = max(MIN_BATCH_SIZE, batch_size)
    for start in range(1, count, batch_size):
        yield slice(start, min(start + batch_size, count))


def _largest_magnitude(values: Tensor, mask: Tensor) -> float:
    """Return the largest absolute value among those that the boolean mask selects."""
    return float(torch.where(mask, values, 0).abs().max())


def _have_top_scores(predictions: Tensor, scores: Tensor, tolerance: float) -> bool:
    """Return whether each predicted class has its example's top score, if any score may be off by `tolerance`."""
    predicted_scores = scores.gather(1, predictions[:, None])[:, 0]
    return bool((predicted_scores >= scores.amax(dim=1) - 2 * tolerance).all())


def _have_same_ranking(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether two batches of scores order the classes in the same way.

    A softmax can round different scores to the same value, so only a reversal of two clearly different scores counts.
    """
    if actual.isnan().any():
        return False
    sorted_expected, order = expected.sort(dim=1)
    is_reversed = actual.gather(1, order).diff(dim=1) < 0
    is_clearly_different = sorted_expected.diff(dim=1) > 2 * tolerance
    return not (is_reversed & is_clearly_different).any()


def _discarded(reason: str) -> UserError:
    """Return the error for an exported file that does not behave as the original model does."""
    return UserError(f"The exported file was discarded, because {reason}. Another format may work.")


def _inconsistent_run(run: Path) -> UserError:
    """Return the error for a run whose saved model contradicts its recorded predictions."""
    return UserError(
        f"{run}: model.pt does not give the predictions in predictions.csv, so nothing was written. "
        "Copy the run folder again."
    )
