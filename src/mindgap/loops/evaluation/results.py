"""What models answered on one test set. Only answers and sums are kept, and never more than a batch's scores."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from mindgap.metrics.measures import ACCURACY, LOSS, PERPLEXITY
from mindgap.store.identity import digest
from mindgap.store.predictions import Prediction

_NONE = np.empty(0, dtype=np.int64)


@dataclass
class BatchResult:
    """Of one batch. Where the targets are no classes, it has no labels and no answers."""

    rows: int
    labels: np.ndarray = field(default_factory=lambda: _NONE)  # of the rows or tokens that are scored
    predicted: dict[str, np.ndarray] = field(default_factory=dict)  # by read-out
    margins: dict[str, np.ndarray] = field(default_factory=dict)  # by read-out, where an example has one label
    sums: dict[tuple[str, str], float] = field(default_factory=lambda: defaultdict(float))  # by read-out and measure
    scored: np.ndarray = field(default_factory=lambda: _NONE)  # how many labels each row has
    keys: np.ndarray = field(default_factory=lambda: _NONE)  # of the rows
    ramp: float | None = None
    classes: int = 0
    per_token: bool = False
    language: bool = False
    finite: bool = True
    fits: bool = True  # the model has a class for every label


@dataclass
class Answers:
    """Each array has an entry for every scored row, or for every scored token."""

    labels: np.ndarray
    predicted: dict[str, np.ndarray]  # by read-out
    measures: dict[str, dict[str, float]]  # by read-out, then name
    keys: np.ndarray  # of the row that it is in
    row_numbers: np.ndarray
    classes: int
    per_token: bool
    language: bool
    finite: bool
    fingerprint: str  # of the data, whatever the order of the rows
    examples: int = 0  # how many were read
    margins: np.ndarray | None = None  # (read-outs, examples) in the order of reading, where an example has one label

    @classmethod
    def of(cls, pieces: Sequence[BatchResult], readouts: Sequence[str]) -> "Answers":
        labels, scored, keys = (
            np.concatenate([getattr(p, name) for p in pieces]) for name in ("labels", "scored", "keys")
        )
        per_token, language = any(p.per_token for p in pieces), any(p.language for p in pieces)
        measures, count = {name: dict[str, float]() for name in readouts}, len(labels) or sum(p.rows for p in pieces)
        for readout, name in dict.fromkeys(key for piece in pieces for key in piece.sums):
            measures[readout][name] = mean = sum(piece.sums[readout, name] for piece in pieces) / count
            if name == LOSS and language:
                measures[readout][PERPLEXITY] = math.exp(min(mean, 700))
        row_numbers = np.repeat(np.arange(len(scored)), scored) if len(keys) else _NONE
        ramps = [piece.ramp for piece in pieces]
        # Both forms are part of the stored format: reports pool only runs whose fingerprints are equal.
        if len(labels) and not per_token and None not in ramps:
            fingerprint = f"{np.bincount(labels).tolist()} {sum(filter(None, ramps)):.6g}"
        else:
            fingerprint = digest(np.unique(keys[row_numbers] if len(labels) else keys).tolist(), 16)
        margins = None
        if all(piece.margins for piece in pieces):
            margins = np.stack([np.concatenate([piece.margins[name] for piece in pieces]) for name in readouts])
        return cls(
            labels=labels,
            predicted={name: np.concatenate([p.predicted[name] for p in pieces]) for name in pieces[0].predicted},
            measures=measures,
            keys=keys[row_numbers].view(np.int64),
            row_numbers=row_numbers,
            classes=max(piece.classes for piece in pieces),
            per_token=per_token,
            language=language,
            finite=all(piece.finite for piece in pieces),
            fingerprint=fingerprint,
            examples=sum(piece.rows for piece in pieces),
            margins=margins,
        )

    def also_as(self, readout: str, same: str) -> None:
        """Add a read-out, in front, that is the same network as another."""
        self.measures = {readout: dict(self.measures[same]), **self.measures}
        self.predicted = {readout: self.predicted[same], **self.predicted} if self.predicted else {}

    def figures(self, readout: str) -> dict[str, float]:
        """The measures, and the accuracy in percent if there is one."""
        accuracy = {ACCURACY: 100 * float(np.mean(self.predicted[readout] == self.labels))} if self.predicted else {}
        return accuracy | self.measures[readout]

    def put_in_order_of(self, earlier: "Answers") -> bool:
        """False if the rows are not the same."""
        own, theirs = np.argsort(self.keys, kind="stable"), np.argsort(earlier.keys, kind="stable")
        if not np.array_equal(self.keys[own], earlier.keys[theirs]):
            return False
        order = own[np.argsort(theirs)]
        self.labels, self.keys, self.row_numbers = earlier.labels, earlier.keys, earlier.row_numbers
        self.predicted = {name: predicted[order] for name, predicted in self.predicted.items()}
        return True

    def predictions(self, task: int, readout: str, before: np.ndarray | None, names: Sequence[str]) -> list[Prediction]:
        labels, after = ([names[place] for place in own] for own in (self.labels, self.predicted[readout]))
        then = [""] * len(labels) if before is None else [names[place] for place in before]
        return [Prediction(task, *row) for row in zip(map(str, self.row_numbers), labels, then, after, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return tree_map_only(np.ndarray, torch.from_numpy, vars(self) | {"margins": None})

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Answers":
        return cls(**tree_map_only(torch.Tensor, lambda own: own.cpu().numpy(), state))
