"""A memory that a user gives as batches, from which rows are drawn at random."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from mindgap.methods.calls import IGNORED, ModelBatch


class Rehearsal:
    """Rows of one shape are held as one batch, a shelf. Rows are numbered from the first shelf to the last."""

    def __init__(self, shelves: Sequence[ModelBatch] = ()) -> None:
        self.shelves = list(shelves)
        self._starts = [0, *accumulate(map(len, shelves))]

    @classmethod
    def of(cls, batches: Sequence[ModelBatch], pad_token: int, generator: np.random.Generator) -> "Rehearsal":
        """Shuffled, with text padded to one length, so that every draw mixes the rows of all batches."""
        longest = max((mask.shape[1] for batch in batches if (mask := _mask(batch)) is not None), default=0)
        alike: dict[str, list[ModelBatch]] = {}
        for batch in batches:
            padded = _per_token(batch, lambda own, fill: F.pad(own, (0, longest - own.shape[1]), value=fill), pad_token)
            alike.setdefault(_form(padded), []).append(padded)
        shelves = map(_joined, alike.values())
        return cls([shelf[torch.from_numpy(generator.permutation(len(shelf)))] for shelf in shelves])

    def __len__(self) -> int:
        return self._starts[-1]

    def in_order(self, rows: int) -> Iterator[ModelBatch]:
        for shelf in self.shelves:
            yield from (_trimmed(shelf[start : start + rows]) for start in range(0, len(shelf), rows))

    def draw(self, count: int, generator: np.random.Generator) -> Iterator[tuple[ModelBatch, list[int]]]:
        """`count` rows and their numbers, from as few shelves as will do, since each takes a forward pass."""
        sizes = np.diff(self._starts)
        for index in generator.choice(len(sizes), len(sizes), replace=False, p=sizes / len(self)):
            rows = generator.permutation(sizes[index])[:count]
            yield _trimmed(self.shelves[index][torch.from_numpy(rows)]), (self._starts[index] + rows).tolist()
            if not (count := count - len(rows)):
                return


def _leaves(batch: ModelBatch) -> tuple[list[Any], Any]:
    return tree_flatten((batch.args, dict(batch.kwargs), batch.labels))


def _has_rows(leaf: Any, batch: ModelBatch) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0 and len(leaf) == len(batch)


def _form(batch: ModelBatch) -> str:
    """Equal for batches that can be joined."""
    leaves, structure = _leaves(batch)
    return repr([structure, *((own.shape[1:], own.dtype) if _has_rows(own, batch) else own for own in leaves)])


def _joined(batches: list[ModelBatch]) -> ModelBatch:
    columns = zip(*(_leaves(batch)[0] for batch in batches), strict=True)
    leaves = [torch.cat(column) if _has_rows(column[0], batches[0]) else column[0] for column in columns]
    return ModelBatch(*tree_unflatten(leaves, _leaves(batches[0])[1]))


def _mask(batch: ModelBatch) -> Tensor | None:
    """The attention mask of text whose tensors all have a value for each token, so that it can be padded."""
    mask = batch.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or "decoder_input_ids" in batch.kwargs:
        return None
    return mask if all(tensor.shape == mask.shape for tensor in batch.tensors()) else None


def _per_token(batch: ModelBatch, change: Callable[[Tensor, int], Tensor], pad_token: int = 0) -> ModelBatch:
    """Apply `change` to each tensor of a text, with the value that pads it."""
    if (mask := _mask(batch)) is None:
        return batch
    fills = {id(batch.labels): IGNORED, id(batch.kwargs.get("input_ids", batch.tensors()[0])): pad_token}
    leaves, structure = _leaves(batch)
    leaves = [change(own, fills.get(id(own), 0)) if getattr(own, "shape", 0) == mask.shape else own for own in leaves]
    return ModelBatch(*tree_unflatten(leaves, structure))


def _trimmed(batch: ModelBatch) -> ModelBatch:
    """Without the columns at the end that are padding in every row."""
    if (mask := _mask(batch)) is None:
        return batch
    used = mask.any(dim=0)
    if batch.labels is not None and batch.labels.shape == mask.shape:
        used = used | (batch.labels != IGNORED).any(dim=0)
    length = len(used) - int(used.flip(0).int().argmax())
    return _per_token(batch, lambda own, _: own[:, :length])
