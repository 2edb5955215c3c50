"""Reading a user's test set again and again, and knowing each row again in whatever order it comes."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from mindgap.data.keys import content_key
from mindgap.loops.batches import Source, batches_of
from mindgap.methods.calls import IGNORED, ModelBatch

CHUNK_ROWS = 512
CHUNK_TOKENS = 2048  # a language model has a vocabulary of scores for each


def read(test_set: Source, model: nn.Module) -> Iterator[ModelBatch]:
    """Use it inside `leaving_randomness_alone`."""
    if isinstance(test_set, DataLoader):
        return batches_of(_whole_and_in_order(test_set), model)
    if (first := next(batches_of(test_set, model, rows=1), None)) is None:
        return iter(())
    assert first.labels is not None
    sequences = [first.labels, *(t for t in first.tensors() if t.ndim == 2 and not t.is_floating_point())]
    tokens = max(tensor[0].numel() for tensor in sequences)
    return batches_of(test_set, model, rows=min(CHUNK_ROWS, max(1, CHUNK_TOKENS // tokens)))


def _whole_and_in_order(loader: DataLoader) -> DataLoader:
    """Shuffling would renumber the rows, and a distributed sampler would leave out those of the other processes."""
    sampler = loader.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and sampler._num_samples is None
    if type(loader) is not DataLoader or not (shuffles or isinstance(sampler, DistributedSampler)):
        return loader
    kept = ("batch_size", "collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
    return DataLoader(loader.dataset, **{name: getattr(loader, name) for name in kept})


@contextmanager
def leaving_randomness_alone(test_set: Source) -> Iterator[None]:
    """A loader may draw from any global stream, or from a generator that the training loader shares."""
    owners = test_set, getattr(test_set, "sampler", None)
    generators = [own for owner in owners if isinstance(own := getattr(owner, "generator", None), torch.Generator)]
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *generators)]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


def row_keys(batch: ModelBatch) -> np.ndarray:
    """A number for each row that follows from its inputs and labels, whatever padding its batch needed."""
    assert batch.labels is not None
    rows, tensors = len(batch), batch.tensors()
    parts: list[tuple[Tensor, Tensor | None]] = [(batch.labels, batch.labels != IGNORED)]
    mask = batch.kwargs.get("attention_mask", _mask_among(batch.args))
    for tensor in (tensor for tensor in tensors if tensor.ndim and len(tensor) == rows):
        padded = mask is not None and tensor.shape[: mask.ndim] == mask.shape
        parts.append((tensor, mask.bool() if padded else None))
    contents: list[list[bytes]] = [[] if tensors else [repr(batch.args[0][row]).encode()] for row in range(rows)]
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
