"""What models answer on one test set. Only the answers are kept, so memory never holds more than a batch's scores."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mindgap.loops.batches import Source
from mindgap.loops.outputs import scores_and_labels, scores_of
from mindgap.loops.reading import leaving_randomness_alone, read, row_keys
from mindgap.methods.calls import IGNORED, ModelBatch
from mindgap.metrics.history import LIVE
from mindgap.models.classifier import observing
from mindgap.store.identity import digest
from mindgap.support.errors import UserError

_NONE = np.empty(0, dtype=np.int64)


@dataclass
class Answers:
    """Each array has an entry for every scored row, or for every scored token."""

    labels: np.ndarray = field(default_factory=lambda: _NONE)
    predicted: dict[str, np.ndarray] = field(default_factory=dict)  # by read-out
    keys: np.ndarray = field(default_factory=lambda: _NONE)  # of the row that it is in
    row_numbers: np.ndarray = field(default_factory=lambda: _NONE)
    rows: int = 0
    classes: int = 0
    per_token: bool = False
    finite: bool = True
    like_probabilities: bool = True  # a single output, read as a logit although it stays between 0 and 1
    fingerprint: str = ""  # of the data, whatever the order of the rows

    def put_in_order_of(self, earlier: "Answers") -> bool:
        """False if the rows are not the same."""
        own, theirs = np.argsort(self.keys, kind="stable"), np.argsort(earlier.keys, kind="stable")
        if not np.array_equal(self.keys[own], earlier.keys[theirs]):
            return False
        order = own[np.argsort(theirs)]
        self.labels, self.keys, self.row_numbers = earlier.labels, earlier.keys, earlier.row_numbers
        self.predicted = {name: predicted[order] for name, predicted in self.predicted.items()}
        return True


def answer(
    models: Mapping[str, nn.Module], test_set: Source, *, identify: bool = False, first_batch_only: bool = False
) -> Answers:
    """`identify` also fills in the keys, the row numbers and the fingerprint, which takes longer."""
    answers, ramps = Answers(), []
    labels, keys, counts, predicted = [], [], [], {name: list[Tensor]() for name in models}
    with ExitStack() as stack:
        stack.enter_context(leaving_randomness_alone(test_set))
        for model in models.values():
            stack.enter_context(observing(model))
        for batch in read(test_set, models[LIVE]):
            for name, model in models.items():
                own_predicted, own_labels = _predict(model, batch, answers)
                predicted[name].append(own_predicted)
            labels.append(own_labels)
            answers.rows += len(batch)
            if identify:
                keys.append(row_keys(batch))
                counts.append(_scored_per_row(batch, len(own_labels)))
                ramps.append(_ramp(batch))
            if first_batch_only:
                break
    if not labels:
        return answers
    answers.labels = torch.cat(labels).numpy()
    answers.predicted = {name: torch.cat(own).numpy() for name, own in predicted.items()}
    if (lowest := answers.labels.min(initial=0)) < 0:
        raise UserError(f"A label is {lowest}. Classes count from 0, and {IGNORED} marks what is not to be scored.")
    if identify:
        answers.row_numbers = np.repeat(np.arange(answers.rows), np.concatenate(counts))
        answers.keys = np.concatenate(keys)[answers.row_numbers]
        # Both forms are part of the stored format: reports pool only runs whose fingerprints are equal.
        plain = not answers.per_token and None not in ramps
        answers.fingerprint = (
            f"{np.bincount(answers.labels).tolist()} {sum(filter(None, ramps)):.6g}"
            if plain
            else digest(np.unique(answers.keys).tolist(), 16)
        )
    return answers


def _predict(model: nn.Module, batch: ModelBatch, answers: Answers) -> tuple[Tensor, Tensor]:
    """The batch's answers and labels. What else the scores show goes into `answers`."""
    batch = batch.to(next(model.parameters(), torch.empty(0)).device)
    output = scores_of(batch.output_of(model))
    scores, labels = scores_and_labels(model, batch, output)
    assert batch.labels is not None
    answers.per_token |= batch.labels.numel() > len(batch)
    answers.classes = max(answers.classes, scores.shape[1])
    if len(scores):
        answers.finite &= bool(scores.amax(dim=1).isfinite().all())
        in_unit_range = output.numel() == batch.labels.numel() and bool(scores.min() >= 0 and scores.max() <= 1)
        if in_unit_range and _ends_in_sigmoid(model, batch):
            scores[:, 0], in_unit_range = 0.5, False
        answers.like_probabilities &= in_unit_range
    return scores.argmax(dim=1).cpu(), labels.cpu()


class _LastSigmoid(TorchFunctionMode):
    result = torch.empty(0)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in ("sigmoid", "sigmoid_", "special_expit"):
            self.result = result
        return result


def _ends_in_sigmoid(model: nn.Module, batch: ModelBatch) -> bool:
    """The values alone cannot tell a probability from a small logit."""
    with _LastSigmoid() as last:
        output = scores_of(batch.output_of(model))
    return torch.equal(last.result.to(output).flatten(), output.flatten())


def _scored_per_row(batch: ModelBatch, total: int) -> np.ndarray:
    assert batch.labels is not None
    scored = (batch.labels != IGNORED).reshape(len(batch), -1).cpu().numpy()
    return (scored if scored.sum() == total else scored[:, 1:]).sum(axis=1)  # nothing predicts a text's first token


def _ramp(batch: ModelBatch) -> float | None:
    """A weighted sum of a lone input tensor. With the count of each label, it is the fingerprint of such rows."""
    if len(tensors := batch.tensors()) != 1:
        return None
    sums = tensors[0].detach().cpu().double().sum(dim=0).flatten()[:4096]
    return float(sums @ torch.arange(1.0, len(sums) + 1).double())
