"""A Stabilizer's memory: examples that the user gives as batches, and that are drawn at random for replay."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from mindgap.loops.distributed import gather_from_all, process_count
from mindgap.loops.evaluation.batches import BatchSource, read_batches
from mindgap.loops.evaluation.label_alignment import has_scored_label
from mindgap.loops.evaluation.test_sets import example_keys
from mindgap.methods.calls import IGNORED_LABEL, ModelBatch
from mindgap.support.errors import UserError

MEMORY_CHUNK_SIZE = 16  # examples in each batch of a memory that comes as whole tensors
MEMORY_CHUNK_TOKENS = 1024  # tokens in one forward pass over the memory, unless a single example has more

# Called with (batch, other, order). Returns whether the model's outputs on `batch`, taken in `order`, equal its
# outputs on `other`.
SameOutputs = Callable[[ModelBatch, ModelBatch, Tensor], bool]


def read_memory_batches(memory: BatchSource, model: nn.Module) -> list[ModelBatch]:
    """Return a user's memory as batches on the CPU, the same in every process. Raise if it has no labelled example."""
    batches = [batch.to(torch.device("cpu")) for batch in read_batches(memory, model, chunk_size=MEMORY_CHUNK_SIZE)]
    if process_count() > 1:
        batches = _pool_across_processes(batches)
    if not any(map(has_scored_label, batches)):
        raise UserError(
            "The memory has no labelled example, so nothing would be protected. Give None for a first task."
        )
    return batches


class ReplayBuffer:
    """Holds a memory in buckets. A bucket is one large batch of examples that have the same shapes and types.

    Examples are numbered consecutively, from the first bucket to the last.

    Attributes:
        buckets: The buckets.
        paddable: Whether the model ignores padding on the right. Texts of any length then share a bucket, and are
            trimmed again when they are drawn.
    """

    def __init__(self, buckets: Sequence[ModelBatch] = (), paddable: bool = True) -> None:
        self.buckets = list(buckets)
        self.paddable = paddable
        self._bucket_starts = [0, *accumulate(map(len, buckets))]  # ends with the total number of examples

    @classmethod
    def from_batches(
        cls, batches: Sequence[ModelBatch], pad_token: int, same_outputs: SameOutputs, rng: np.random.Generator
    ) -> "ReplayBuffer":
        """Join the batches into shuffled buckets, so that every draw mixes examples from all of them.

        Batches are padded and taken apart only where `same_outputs` shows that the model's outputs stay the same. Any
        other batch is marked as `keep_whole`, and becomes a bucket of its own.
        """
        batches = [replace(batch, keep_whole=not _has_independent_examples(batch, same_outputs)) for batch in batches]
        masks = [mask for mask in map(_paddable_mask, batches) if mask is not None]
        longest = max((mask.shape[1] for mask in masks), default=0)

        shortest_text = _shortest_text(batches)
        paddable = shortest_text is None or same_outputs(
            shortest_text, _pad_right(shortest_text, longest, pad_token), torch.tensor([0])
        )
        if paddable:
            batches = [_pad_right(batch, longest, pad_token) for batch in batches]

        groups: dict[object, list[ModelBatch]] = {}
        for index, batch in enumerate(batches):
            group_key = index if batch.keep_whole else _layout(batch)
            groups.setdefault(group_key, []).append(batch)
        buckets = []
        for group in groups.values():
            bucket = _concatenate(group)
            buckets.append(bucket if bucket.keep_whole else bucket[torch.from_numpy(rng.permutation(len(bucket)))])
        return cls(buckets, paddable)

    def __len__(self) -> int:
        return self._bucket_starts[-1]

    def batches_in_order(self, batch_size: int) -> Iterator[ModelBatch]:
        """Yield all examples in the order of their numbers, in batches of at most `batch_size` where they divide."""
        for bucket in self.buckets:
            yield from map(self._trim_if_paddable, bucket.split_into_chunks(batch_size, MEMORY_CHUNK_TOKENS))

    def draw(self, count: int, rng: np.random.Generator) -> Iterator[tuple[ModelBatch, list[int]]]:
        """Draw `count` examples at random, and yield them as `(batch, the examples' numbers)`.

        They come from as few buckets as possible, since each takes a forward pass. A bucket that cannot be taken apart
        is yielded whole, even if that exceeds `count`.
        """
        sizes = np.diff(self._bucket_starts)
        remaining = count
        for bucket_index in rng.choice(len(sizes), len(sizes), replace=False, p=sizes / len(self)):
            bucket = self.buckets[bucket_index]
            if bucket.can_be_split:
                indices = rng.permutation(sizes[bucket_index])[:remaining]
                batch = bucket[torch.from_numpy(indices)]
            else:
                indices = np.arange(len(bucket))
                batch = bucket
            yield self._trim_if_paddable(batch), (self._bucket_starts[bucket_index] + indices).tolist()
            remaining -= len(indices)
            if remaining <= 0:
                return

    def _trim_if_paddable(self, batch: ModelBatch) -> ModelBatch:
        return _trim_right(batch) if self.paddable else batch


def _pool_across_processes(batches: list[ModelBatch]) -> list[ModelBatch]:
    """Return the batches of all processes. Where several were given the same examples, those are taken only once."""
    # Going backwards lets the lowest rank's copy win among memories that are equal.
    distinct = {_content_hash(memory): memory for memory in reversed(gather_from_all(batches))}
    return list(chain.from_iterable(reversed(distinct.values())))


def _content_hash(batches: list[ModelBatch]) -> int:
    """Return a hash of the examples that does not depend on their order."""
    keys = [key for batch in batches for key in example_keys(batch).tolist()]
    return hash(tuple(sorted(keys)))


def _has_independent_examples(batch: ModelBatch, same_outputs: SameOutputs) -> bool:
    """Return whether the batch's examples can be separated and reordered.

    A batch that is marked `keep_whole` only as a precaution, as texts with images are, is tested in reverse order.
    """
    if not batch.keep_whole:
        return batch.can_be_split
    unmarked = replace(batch, keep_whole=False)
    if not unmarked.can_be_split:
        return False
    reverse_order = torch.arange(len(batch)).flip(0)
    return same_outputs(unmarked, unmarked[reverse_order], reverse_order)


def _shortest_text(batches: Sequence[ModelBatch]) -> ModelBatch | None:
    """Return the shortest labelled example among the paddable batches, without its padding. None if there is none."""
    text_batches = (batch for batch in batches if _paddable_mask(batch) is not None)
    texts = (_trim_right(example) for batch in text_batches for example in batch.split_into_chunks(1))
    return min(filter(has_scored_label, texts), key=lambda text: text.tokens_per_example, default=None)


def _has_batch_dimension(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _layout(batch: ModelBatch) -> str:
    """Describe a batch's structure, shapes, types and constants. Batches with equal layouts can be concatenated."""
    leaves, structure = tree_flatten(batch.fields())
    descriptions = [(leaf.shape[1:], leaf.dtype) if _has_batch_dimension(leaf) else leaf for leaf in leaves]
    return repr([structure, *descriptions])


def _concatenate(batches: list[ModelBatch]) -> ModelBatch:
    """Join batches of the same layout into one."""
    _, structure = tree_flatten(batches[0].fields())
    columns = zip(*(tree_leaves(batch.fields()) for batch in batches), strict=True)
    leaves = [torch.cat(column) if _has_batch_dimension(column[0]) else column[0] for column in columns]
    return ModelBatch(*tree_unflatten(leaves, structure))


def _paddable_mask(batch: ModelBatch) -> Tensor | None:
    """Return the attention mask if all the batch's inputs have one value for each token, and None otherwise."""
    mask = batch.kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or "decoder_input_ids" in batch.kwargs or batch.keep_whole:
        return None
    return mask if all(tensor.shape == mask.shape for tensor in batch.tensors()) else None


def _map_token_tensors(batch: ModelBatch, change: Callable[[Tensor, int], Tensor], pad_token: int = 0) -> ModelBatch:
    """Apply `change(tensor, its padding value)` to each per-token tensor of a paddable batch. Leave others as they are.

    The padding value is `pad_token` for the token ids, −100 for the labels, and 0 for anything else.
    """
    mask = _paddable_mask(batch)
    if mask is None:
        return batch
    token_ids = batch.kwargs.get("input_ids", batch.tensors()[0])

    def change_input(value: Any) -> Any:
        if not _has_batch_dimension(value):
            return value
        return change(value, pad_token if value is token_ids else 0)

    changed = replace(batch, labels=None).map(change_input)
    labels = batch.labels
    if labels is not None and labels.shape == mask.shape and not labels.is_floating_point():
        labels = change(labels, IGNORED_LABEL)
    return replace(changed, labels=labels)


def _pad_right(batch: ModelBatch, length: int, pad_token: int) -> ModelBatch:
    """Return a batch of texts padded to `length` tokens. Any other batch is returned as it is."""

    def pad(tensor: Tensor, fill: int) -> Tensor:
        return F.pad(tensor, (0, length - tensor.shape[1]), value=fill)

    return _map_token_tensors(batch, pad, pad_token)


def _trim_right(batch: ModelBatch) -> ModelBatch:
    """Return a batch of texts without the last positions that are padding in every example."""
    mask = _paddable_mask(batch)
    if mask is None:
        return batch
    is_used = mask.any(dim=0)
    if batch.labels is not None and batch.labels.shape == mask.shape:
        is_used = is_used | (batch.labels != IGNORED_LABEL).any(dim=0)
    unused_at_end = int(is_used.flip(0).int().argmax())
    length = len(is_used) - unused_at_end
    return _map_token_tensors(batch, lambda tensor, _: tensor[:, :length])
