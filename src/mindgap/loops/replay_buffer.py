"""A memory that a user gives as batches, from which rows are drawn at random."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from mindgap.methods.calls import IGNORED, ModelBatch

PASS_TOKENS = 1024  # in one forward pass over the memory, unless a single row has more
# Whether the model answers the rows of one batch as it does those of another, when they are taken in the given order.
Agree = Callable[[ModelBatch, ModelBatch, Tensor], bool]


class ReplayBuffer:
    """Rows of one shape are held as one batch, a shelf. Rows are numbered from the first shelf to the last.

    If `elastic`, the model ignores padding on the right, so texts of any length share a shelf."""

    def __init__(self, shelves: Sequence[ModelBatch] = (), elastic: bool = True) -> None:
        self.shelves, self.elastic = list(shelves), elastic
        self._starts = [0, *accumulate(map(len, shelves))]

    @classmethod
    def of(
        cls, batches: Sequence[ModelBatch], pad_token: int, agree: Agree, generator: np.random.Generator
    ) -> "ReplayBuffer":
        """Shuffled, so that every draw mixes the rows of all batches, as far as that changes no row's outputs."""
        batches = [replace(batch, whole=not _has_free_rows(batch, agree)) for batch in batches]
        longest = max((mask.shape[1] for batch in batches if (mask := _mask(batch)) is not None), default=0)

        def padded(batch: ModelBatch) -> ModelBatch:
            return _per_token(batch, lambda own, fill: F.pad(own, (0, longest - own.shape[1]), value=fill), pad_token)

        texts = (_trimmed(row) for batch in batches if _mask(batch) is not None for row in batch.cut(1))
        shortest = min((row for row in texts if _scored(row)), key=lambda row: row.tokens_per_row, default=None)
        elastic = shortest is None or agree(shortest, padded(shortest), torch.tensor([0]))
        alike: dict[object, list[ModelBatch]] = {}
        for place, batch in enumerate(map(padded, batches) if elastic else batches):
            alike.setdefault(place if batch.whole else _form(batch), []).append(batch)
        shelves = map(_joined, alike.values())
        shuffled = [s if s.whole else s[torch.from_numpy(generator.permutation(len(s)))] for s in shelves]
        return cls(shuffled, elastic)

    def __len__(self) -> int:
        return self._starts[-1]

    def in_order(self, rows: int) -> Iterator[ModelBatch]:
        for shelf in self.shelves:
            yield from map(self._served, shelf.cut(rows, PASS_TOKENS))

    def draw(self, count: int, generator: np.random.Generator) -> Iterator[tuple[ModelBatch, list[int]]]:
        """`count` rows and their numbers, from as few shelves as will do, since each takes a forward pass."""
        sizes = np.diff(self._starts)
        for index in generator.choice(len(sizes), len(sizes), replace=False, p=sizes / len(self)):
            shelf = self.shelves[index]
            rows = generator.permutation(sizes[index])[:count] if shelf.divisible else np.arange(len(shelf))
            drawn = shelf[torch.from_numpy(rows)] if shelf.divisible else shelf
            yield self._served(drawn), (self._starts[index] + rows).tolist()
            if (count := count - len(rows)) <= 0:
                return

    def _served(self, batch: ModelBatch) -> ModelBatch:
        return _trimmed(batch) if self.elastic else batch


def _scored(batch: ModelBatch) -> bool:
    return batch.labels is not None and bool((batch.labels != IGNORED).any())


def _has_free_rows(batch: ModelBatch, agree: Agree) -> bool:
    """A batch whose rows may belong together is tried in reverse."""
    if not batch.whole or not (freed := replace(batch, whole=False)).divisible:
        return batch.divisible
    order = torch.arange(len(batch)).flip(0)
    return agree(freed, freed[order], order)


def _leaves(batch: ModelBatch) -> tuple[list[Any], Any]:
    return tree_flatten(batch.fields())


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def _form(batch: ModelBatch) -> str:
    """Equal for batches that can be joined."""
    leaves, structure = _leaves(batch)
    return repr([structure, *((own.shape[1:], own.dtype) if _has_rows(own) else own for own in leaves)])


def _joined(batches: list[ModelBatch]) -> ModelBatch:
    columns = zip(*(_leaves(batch)[0] for batch in batches), strict=True)
    leaves = [torch.cat(column) if _has_rows(column[0]) else column[0] for column in columns]
    return ModelBatch(*tree_unflatten(leaves, _leaves(batches[0])[1]))


def _mask(batch: ModelBatch) -> Tensor | None:
    """The attention mask of text whose tensors all have a value for each token, so that it can be padded."""
    mask = batch.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or "decoder_input_ids" in batch.kwargs or batch.whole:
        return None
    return mask if all(tensor.shape == mask.shape for tensor in batch.tensors()) else None


def _per_token(batch: ModelBatch, change: Callable[[Tensor, int], Tensor], pad_token: int = 0) -> ModelBatch:
    """Apply `change` to each tensor of a text, with the value that pads it."""
    if (mask := _mask(batch)) is None:
        return batch
    tokens, labels = batch.kwargs.get("input_ids", batch.tensors()[0]), batch.labels
    changed = replace(batch, labels=None).map(
        lambda own: change(own, pad_token if own is tokens else 0) if _has_rows(own) else own
    )
    per_token = labels is not None and labels.shape == mask.shape and not labels.is_floating_point()
    return replace(changed, labels=change(labels, IGNORED) if labels is not None and per_token else labels)


def _trimmed(batch: ModelBatch) -> ModelBatch:
    """Without the columns at the end that are padding in every row."""
    if (mask := _mask(batch)) is None:
        return batch
    used = mask.any(dim=0)
    if batch.labels is not None and batch.labels.shape == mask.shape:
        used = used | (batch.labels != IGNORED).any(dim=0)
    length = len(used) - int(used.flip(0).int().argmax())
    return _per_token(batch, lambda own, _: own[:, :length])
