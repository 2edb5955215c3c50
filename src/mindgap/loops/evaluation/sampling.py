"""Taking chosen examples out of a user's test set, in the same form as its batches.

The search for minima uses this to score a sample instead of the whole test set. A *column* of a batch is a tensor,
an array or a list that has one entry for each example.
"""

from collections.abc import Mapping
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map
from torch.utils.data import DataLoader, SequentialSampler

from mindgap.loops.evaluation.batches import BatchSource, is_one_batch
from mindgap.loops.evaluation.test_sets import EVALUATION_CHUNK_SIZE, sequential_loader


def count_examples(source: BatchSource, model: nn.Module) -> int | None:
    """Return the size of a test set, or None if its examples cannot be taken out one by one."""
    if isinstance(source, DataLoader):
        loader = sequential_loader(source)
        is_plain = type(loader) is DataLoader and type(loader.sampler) is SequentialSampler
        # Samples are loaded in this process, where a data set that is set up for its workers would not work.
        if not is_plain or not loader.batch_size or loader.worker_init_fn:
            return None
        return len(loader) * loader.batch_size if loader.drop_last else len(loader.sampler)  # type: ignore[arg-type]
    sizes = [_batch_size(batch) for batch in _stored_batches(source, model)]
    return sum(sizes) if sizes and all(sizes) else None


def take_examples(source: BatchSource, model: nn.Module, indices: np.ndarray) -> BatchSource:
    """Return batches of the examples at these ascending `indices`, from a test set that `count_examples` can count."""
    if isinstance(source, DataLoader):
        loader = sequential_loader(source)
        return DataLoader(loader.dataset, loader.batch_size, sampler=indices.tolist(), collate_fn=loader.collate_fn)

    batches = _stored_batches(source, model)
    sizes = [_batch_size(batch) for batch in batches]
    selections = []
    start = 0
    for batch, size in zip(batches, sizes, strict=True):
        indices_in_batch = indices[(start <= indices) & (indices < start + size)] - start
        if len(indices_in_batch):
            selections.append(_select(batch, indices_in_batch))
        start += size
    # A forward pass for each selection would be slow. But no pass gets more examples than in a full evaluation.
    return _rebatch(selections, batch_size=min(max(sizes), EVALUATION_CHUNK_SIZE))


def _rebatch(batches: list[Any], batch_size: int) -> list[Any]:
    """Join neighbouring batches that have the same layout, and cut them again into batches of `batch_size`."""
    rebatched = []
    for _, joinable in groupby(batches, key=_layout):
        joined = tree_map(_concatenate, *joinable, is_leaf=_is_column)
        indices = np.arange(_batch_size(joined))
        for start in indices[::batch_size]:
            rebatched.append(_select(joined, indices[start : start + batch_size]))
    return rebatched


def _stored_batches(source: BatchSource, model: nn.Module) -> list[Any]:
    """Return the batches of a source that holds them all, or an empty list if it can only be iterated over."""
    if is_one_batch(source, model):
        batches = [source]
    elif isinstance(source, list | tuple):
        batches = list(source)
    else:
        return []
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]


def _is_column(value: Any) -> bool:
    """Return whether `value` has an entry for each example: a tensor, an array, or a list of strings or numbers."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], str | int | float)
    if isinstance(value, Tensor):
        return value.ndim > 0 and value.layout == torch.strided
    return isinstance(value, np.ndarray) and value.ndim > 0


def _batch_size(batch: Any) -> int:
    """Return the number of examples in a batch, or 0 unless it consists only of columns of the same length."""
    lengths = {len(leaf) if _is_column(leaf) else 0 for leaf in tree_leaves(batch, is_leaf=_is_column)}
    return lengths.pop() if len(lengths) == 1 else 0


def _select(batch: Any, indices: np.ndarray) -> Any:
    """Return a batch of the same structure with only the examples at `indices`."""

    def select_from(column: Any) -> Any:
        return [column[index] for index in indices] if isinstance(column, list) else column[indices]

    return tree_map(select_from, batch, is_leaf=_is_column)


def _concatenate(*columns: Any) -> Any:
    if isinstance(columns[0], list):
        return list(chain(*columns))
    return torch.cat(columns) if isinstance(columns[0], Tensor) else np.concatenate(columns)


def _layout(batch: Any) -> object:
    """Return a batch's structure, shapes and types. Batches with equal layouts can be concatenated."""
    columns, structure = tree_flatten(batch, is_leaf=_is_column)
    return structure, [None if isinstance(column, list) else (column.shape[1:], column.dtype) for column in columns]
