"""Reading a user's test set again and again, and knowing each row again in whatever order it comes."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from mindgap.data.keys import content_key
from mindgap.loops.distributed import process_count, rank
from mindgap.loops.evaluation.batches import Source, batches_of, is_one_batch
from mindgap.methods.calls import IGNORED, ModelBatch

CHUNK_ROWS = 512
CHUNK_TOKENS = 2048  # a language model has a vocabulary of scores for each


def given_batches(source: Source, model: nn.Module, rows: int = CHUNK_ROWS) -> Iterator[Any]:
    """In the user's own form. Use it inside `leaving_randomness_alone`."""
    if not is_one_batch(source, model):
        yield from whole_and_in_order(source) if isinstance(source, DataLoader) else source
        return
    whole = ModelBatch((dict(source) if isinstance(source, Mapping) else source,), {})
    if all(isinstance(leaf, Tensor) for leaf in tree_leaves(whole.args)):
        yield from (piece.args[0] for piece in whole.cut(rows))
    else:
        yield source


def read(source: Source, model: nn.Module, prepare: Callable[[Any], Any]) -> Iterator[ModelBatch]:
    for batch in batches_of(map(prepare, given_batches(source, model)), model):
        yield from batch.cut(len(batch), CHUNK_TOKENS)


def shares(batches: Iterator[ModelBatch]) -> Iterator[tuple[ModelBatch, bool]]:
    """This process's pieces of the batches, and whether each counts. All get as many, since FSDP runs them in step."""
    count = process_count()
    pieces = (piece for batch in batches for piece in batch.cut(ceil(len(batch) / count)))
    while dealt := list(islice(pieces, count)):
        yield (dealt[rank()], True) if rank() < len(dealt) else (dealt[0], False)


def whole_and_in_order(loader: DataLoader) -> DataLoader:
    """Shuffling would renumber the rows, and a distributed sampler would leave out those of the other processes."""
    kept = {
        name: getattr(loader, name)
        for name in ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    }
    if hasattr(loader, "total_batch_size") and hasattr(loader.dataset, "__getitem__"):  # accelerate has prepared it
        return DataLoader(loader.dataset, loader.total_batch_size, **kept)
    sampler = loader.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None
    if type(loader) is not DataLoader or not (shuffles or isinstance(sampler, DistributedSampler)):
        return loader
    return DataLoader(loader.dataset, loader.batch_size, **kept)


def row_keys(batch: ModelBatch) -> np.ndarray:
    """A number for each row that follows from its inputs and labels, whatever padding its batch needed."""
    rows, tensors = len(batch), batch.tensors()
    parts: list[tuple[Tensor, Tensor | None]] = (
        [] if batch.labels is None else [(batch.labels, batch.labels != IGNORED)]
    )
    mask = batch.kwargs.get("attention_mask", _mask_among(batch.args))
    for tensor in (tensor for tensor in tensors if len(tensor) == rows):
        padded = mask is not None and tensor.shape[: mask.ndim] == mask.shape
        parts.append((tensor, mask.bool() if padded else None))
    contents: list[list[bytes]] = [
        [] if tensors or batch.whole else [repr(batch.args[0][row]).encode()] for row in range(rows)
    ]
    for tensor, kept in parts:
        dense = tensor.detach().cpu().to_dense()
        values = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
        flags = None if kept is None else kept.cpu().numpy()
        for row, content in enumerate(contents):
            content.append((values[row] if flags is None else values[row][flags[row]]).tobytes())
    return np.array([content_key(*content) for content in contents], np.uint64)


def _mask_among(args: tuple[object, ...]) -> Tensor | None:
    """That of `(ids, mask)`."""
    ids, mask = (*args, None, None)[:2]
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor)) or ids.is_floating_point() or ids.ndim != 2:
        return None
    return mask if ids.shape == mask.shape and ((mask == 0) | (mask == 1)).all() else None
