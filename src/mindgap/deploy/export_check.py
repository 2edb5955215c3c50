"""Whether an exported file answers as its run did."""

from collections.abc import Iterator
from itertools import chain, count, pairwise, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mindgap.deploy.export_formats import Written
from mindgap.models.classifier import MASKED
from mindgap.run.trained import TrainedModel
from mindgap.store.kept import read_kept
from mindgap.store.predictions import read_predictions
from mindgap.support.errors import UserError

RANDOM_ROWS = 32
TOLERANCE = 5e-4  # of the largest score: runtimes add and fuse in another order


@torch.no_grad()
def verify(written: Written, model: TrainedModel, run: Path) -> str:
    """Raise unless the file passes, and otherwise say what it was compared with."""
    inputs, answers = _kept_rows(model, run) or (_random_rows(model), None)
    largest, ties = 0.0, 0
    for rows in _batches(len(inputs), model.chunk_rows):
        batch = model.as_floats(torch.from_numpy(np.array(inputs[rows])))
        expected, found = model(batch), written.scores(batch)
        if found.shape != expected.shape:
            raise _failed(f"it gives scores of shape {tuple(found.shape)}, not {tuple(expected.shape)}")
        answerable = expected.isfinite() & (expected != MASKED)
        tolerance = TOLERANCE * float(torch.where(answerable, expected, 0).abs().max())
        if written.same_scores:
            difference = float(torch.where(answerable, found - expected, 0).abs().max())
            if not difference <= tolerance:
                raise _failed(f"its scores differ from the run's by {difference:.3g}")
            largest = max(largest, difference)
        elif not _ranks_alike(found, expected, tolerance):
            raise _failed("it ranks the classes otherwise than the run")
        recorded, given = expected.argmax(dim=1) if answers is None else answers[rows], found.argmax(dim=1)
        if not _are_best(recorded, expected, tolerance):
            raise UserError(f"{run}: model.pt does not give the answers in predictions.csv, so nothing was written.")
        if not _are_best(given, expected, tolerance):
            raise _failed("it gives other answers than the run")
        ties += int((given != recorded).sum())
    source = f"the run's own answers on its {len(inputs):,} test rows"
    if answers is None:
        source = f"mindgap.load's answers on {len(inputs)} seeded random inputs (the run kept no test rows)"
    but = f", but for {ties} where two classes tie" if ties else ""
    return f"It gives {source}{but}." + (f" Scores differ by at most {largest:.1g}." if written.same_scores else "")


def _kept_rows(model: TrainedModel, run: Path) -> tuple[np.ndarray, Tensor] | None:
    if (kept := read_kept(run)) is None or not (run / "predictions.csv").is_file():
        return None
    inputs, names = kept.test_inputs(), [line.after for line in read_predictions(run / "predictions.csv")]
    number = {name: index for index, name in enumerate(model.classes)}
    if len(names) != len(inputs) or not number.keys() >= set(names):
        raise UserError(f"{run / 'predictions.csv'} does not match the run's test rows and classes. Restore it.")
    return inputs, torch.tensor([number[name] for name in names])


def _random_rows(model: TrainedModel) -> np.ndarray:
    """Noise of varied brightness and contrast, since a model gives plain noise one answer."""
    low, high = model.input_range or (-1.0, 1.0)
    rng, per_channel = np.random.default_rng(0), (RANDOM_ROWS, model.shape[0], *[1] * (len(model.shape) - 1))
    contrast = rng.random(per_channel)
    values = contrast * rng.random((RANDOM_ROWS, *model.shape)) + (1 - contrast) * rng.random(per_channel)
    return (low + (high - low) * values).astype(np.float32)


def _batches(rows: int, size: int) -> Iterator[slice]:
    """A single row first, since tracing can go wrong for that length alone."""
    starts = takewhile(lambda start: start < rows, chain([0], count(1, max(3, size))))
    return (slice(*bounds) for bounds in pairwise([*starts, rows]))


def _are_best(classes: Tensor, scores: Tensor, tolerance: float) -> bool:
    return bool((scores.gather(1, classes[:, None])[:, 0] >= scores.amax(dim=1) - 2 * tolerance).all())


def _ranks_alike(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """A softmax may round different scores to the same, so only a reversal counts."""
    ordered, order = expected.sort(dim=1)
    reversed_ = found.gather(1, order).diff(dim=1) < 0
    return not (found.isnan().any() or (reversed_ & (ordered.diff(dim=1) > 2 * tolerance)).any())


def _failed(how: str) -> UserError:
    return UserError(f"The exported file was discarded, because {how}. Another format may work.")
