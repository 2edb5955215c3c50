"""Taking chosen examples out of a user's test set, in the form of its own batches."""

from collections.abc import Mapping
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map
from torch.utils.data import DataLoader, SequentialSampler

from mindgap.loops.evaluation.batches import Source, is_one_batch
from mindgap.loops.evaluation.test_sets import CHUNK_ROWS, whole_and_in_order


def count_examples(source: Source, model: nn.Module) -> int | None:
    """The size of a test set, or None if its examples cannot be taken one by one."""
    if isinstance(source, DataLoader):
        loader = whole_and_in_order(source)
        is_plain = type(loader) is DataLoader and type(loader.sampler) is SequentialSampler
        # Samples are loaded in this process, where a data set that is set up for its workers would not work.
        if not is_plain or not loader.batch_size or loader.worker_init_fn:
            return None
        return len(loader) * loader.batch_size if loader.drop_last else len(loader.sampler)  # type: ignore[arg-type]
    sizes = [_size_of(batch) for batch in _batches_in_memory(source, model)]
    return sum(sizes) if sizes and all(sizes) else None


def take_examples(source: Source, model: nn.Module, examples: np.ndarray) -> Source:
    """Batches with these `examples`, whose numbers ascend, of a test set that `count_examples` can count."""
    if isinstance(source, DataLoader):
        loader = whole_and_in_order(source)
        return DataLoader(loader.dataset, loader.batch_size, sampler=examples.tolist(), collate_fn=loader.collate_fn)
    batches = _batches_in_memory(source, model)
    sizes = [_size_of(batch) for batch in batches]
    taken, start = [], 0
    for batch, size in zip(batches, sizes, strict=True):
        inside = examples[(start <= examples) & (examples < start + size)] - start
        if len(inside):
            taken.append(_indexed(batch, inside))
        start += size
    # One pass for each of the user's batches would be slow. But no pass gets more examples than in a full evaluation.
    largest = min(max(sizes), CHUNK_ROWS)
    joined = []
    for _, alike in groupby(taken, key=_layout):
        whole = tree_map(_joined, *alike, is_leaf=_is_column)
        numbers = np.arange(_size_of(whole))
        joined += [_indexed(whole, numbers[first : first + largest]) for first in numbers[::largest]]
    return joined


def _batches_in_memory(source: Source, model: nn.Module) -> list[Any]:
    """Empty for a source that can only be iterated over."""
    if is_one_batch(source, model):
        batches = [source]
    elif isinstance(source, list | tuple):
        batches = list(source)
    else:
        return []
    return [dict(batch) if isinstance(batch, Mapping) else batch for batch in batches]


def _is_column(value: Any) -> bool:
    """Whether it has an entry for each example: a tensor, an array, or a list of texts or numbers."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], str | int | float)
    if isinstance(value, Tensor):
        return value.ndim > 0 and value.layout == torch.strided
    return isinstance(value, np.ndarray) and value.ndim > 0


def _size_of(batch: Any) -> int:
    """0 unless the batch consists of columns of one length."""
    lengths = {len(leaf) if _is_column(leaf) else 0 for leaf in tree_leaves(batch, is_leaf=_is_column)}
    return lengths.pop() if len(lengths) == 1 else 0


def _indexed(batch: Any, index: np.ndarray) -> Any:
    def take(column: Any) -> Any:
        return [column[number] for number in index] if isinstance(column, list) else column[index]

    return tree_map(take, batch, is_leaf=_is_column)


def _joined(*columns: Any) -> Any:
    if isinstance(columns[0], list):
        return list(chain(*columns))
    return torch.cat(columns) if isinstance(columns[0], Tensor) else np.concatenate(columns)


def _layout(batch: Any) -> object:
    """Batches with the same layout can be joined."""
    columns, structure = tree_flatten(batch, is_leaf=_is_column)
    return structure, [None if isinstance(column, list) else (column.shape[1:], column.dtype) for column in columns]
