"""Reading a user's test set repeatedly, and recognising each example in whatever order it comes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from mindgap.data.keys import content_key
from mindgap.loops.distributed import process_count, process_rank
from mindgap.loops.evaluation.batches import BatchSource, is_one_batch, read_batches
from mindgap.methods.calls import IGNORED_LABEL, ModelBatch
from mindgap.support.errors import UserError

EVALUATION_CHUNK_SIZE = 512  # examples in one forward pass, where a test set is a single large batch
EVALUATION_CHUNK_TOKENS = 2048  # tokens in one forward pass. Each gets a score for every word of the vocabulary.


@contextmanager
def naming_test_set(task: int) -> Iterator[None]:
    """Put "Test set N: " in front of any UserError that is raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"Test set {task}: {error}") from None


def raw_batches(source: BatchSource, model: nn.Module, chunk_size: int = EVALUATION_CHUNK_SIZE) -> Iterator[Any]:
    """Yield the batches of `source` in the user's own form, cutting a single batch of tensors into chunks.

    Iterating over a DataLoader draws random numbers, so use this inside `preserve_random_state`.
    """
    if isinstance(source, DataLoader):
        yield from sequential_loader(source)
        return
    if not is_one_batch(source, model):
        yield from source
        return
    # Wrapped as a model's only argument, the batch can be cut without knowing which of its items are the labels.
    wrapped = ModelBatch((dict(source) if isinstance(source, Mapping) else source,), {})
    if all(isinstance(leaf, Tensor) for leaf in tree_leaves(wrapped.args)):
        yield from (chunk.args[0] for chunk in wrapped.split_into_chunks(chunk_size))
    else:
        yield source


def read_test_set(source: BatchSource, model: nn.Module, prepare: Callable[[Any], Any]) -> Iterator[ModelBatch]:
    """Yield a test set's batches after `prepare` has been applied to each, with long texts cut into smaller batches."""
    for batch in read_batches(map(prepare, raw_batches(source, model)), model):
        yield from batch.split_into_chunks(len(batch), EVALUATION_CHUNK_TOKENS)


def chunks_for_this_process(batches: Iterator[ModelBatch]) -> Iterator[tuple[ModelBatch, bool]]:
    """Deal the batches out to all processes in chunks, and yield this process's as `(chunk, is_filler)`.

    FSDP needs every process to run the same number of forward passes. So a process that is left out of the last
    round gets another's chunk as a filler, whose results must not be counted.
    """
    processes = process_count()
    chunks = (chunk for batch in batches for chunk in batch.split_into_chunks(ceil(len(batch) / processes)))
    while one_round := list(islice(chunks, processes)):
        if process_rank() < len(one_round):
            yield one_round[process_rank()], False
        else:
            yield one_round[0], True


def sequential_loader(loader: DataLoader) -> DataLoader:
    """Return a loader that gives the whole data set in order, or `loader` itself if it has a custom sampler or class.

    Shuffling would renumber the examples, and a distributed sampler would leave out those of the other processes.
    """
    settings = {
        name: getattr(loader, name)
        for name in ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    }
    if hasattr(loader, "total_batch_size") and hasattr(loader.dataset, "__getitem__"):  # accelerate has prepared it
        return DataLoader(loader.dataset, loader.total_batch_size, **settings)
    sampler = loader.sampler
    only_shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None
    if type(loader) is DataLoader and (only_shuffles or isinstance(sampler, DistributedSampler)):
        return DataLoader(loader.dataset, loader.batch_size, **settings)
    return loader


def example_keys(batch: ModelBatch) -> np.ndarray:
    """Return a 64-bit hash of each example's labels and inputs, which does not depend on the batch's padding."""
    size = len(batch)
    inputs = batch.tensors()

    # Each tensor to hash, with a mask of its entries that are not padding, or None to hash them all.
    masked_tensors: list[tuple[Tensor, Tensor | None]] = []
    if batch.labels is not None:
        masked_tensors.append((batch.labels, batch.labels != IGNORED_LABEL))
    attention_mask = batch.kwargs.get("attention_mask", _positional_attention_mask(batch.args))
    for tensor in inputs:
        if len(tensor) == size:
            is_padded = attention_mask is not None and tensor.shape[: attention_mask.ndim] == attention_mask.shape
            masked_tensors.append((tensor, attention_mask.bool() if is_padded else None))

    contents: list[list[bytes]] = [[] for _ in range(size)]
    if not inputs and not batch.keep_whole:  # the inputs are not tensors, but something like a list of strings
        for index, content in enumerate(contents):
            content.append(repr(batch.args[0][index]).encode())
    for tensor, mask in masked_tensors:
        dense = tensor.detach().cpu().to_dense()
        values = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()  # NumPy has no bfloat16
        keep = None if mask is None else mask.cpu().numpy()
        for index, content in enumerate(contents):
            example = values[index] if keep is None else values[index][keep[index]]
            content.append(example.tobytes())
    return np.array([content_key(*content) for content in contents], np.uint64)


def _positional_attention_mask(args: tuple[object, ...]) -> Tensor | None:
    """Return the mask if a model's positional arguments begin with `(token_ids, mask)`, and None otherwise."""
    if len(args) < 2:
        return None
    ids, mask = args[:2]
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor)) or ids.is_floating_point() or ids.ndim != 2:
        return None
    return mask if ids.shape == mask.shape and ((mask == 0) | (mask == 1)).all() else None
