"""Calling any model on a batch, whatever its arguments, and small helpers for models and optimizers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.hooks import RemovableHandle

from mindgap.models.eval_mode import Weights, eval_mode
from mindgap.support.errors import UserError

IGNORED_LABEL = -100  # the label of a token that is not scored, in torch and in transformers


@dataclass(frozen=True)
class ModelBatch:
    """The arguments of one call `model(*args, **kwargs)`, with the labels that its outputs are compared with."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    labels: Tensor | None = None
    keep_whole: bool = False
    """Whether the batch must never be split into examples, even if its shapes would allow that."""
    is_generated: bool = False
    """Whether the model generated this text itself. The labels then say only which tokens count."""

    def tensors(self) -> list[Tensor]:
        """Return the tensors among the arguments, at any depth of nesting, except for scalars."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor) and leaf.ndim]

    def run_model(self, model: nn.Module) -> Any:
        """Call the model on this batch, and return its output."""
        return model(*self.args, **self.kwargs)

    def fields(self) -> tuple[Any, ...]:
        """Return the batch as plain data for a checkpoint. `ModelBatch(*fields)` rebuilds it."""
        return self.args, dict(self.kwargs), self.labels, self.keep_whole, self.is_generated

    @property
    def can_be_split(self) -> bool:
        """Whether the batch can be split into examples, which needs one entry for each example in every tensor.

        Flattened image patches and packed texts cannot be split.
        """
        tensors = self.tensors()
        return not self.keep_whole and bool(tensors) and all(len(tensor) == len(self) for tensor in tensors)

    @property
    def tokens_per_example(self) -> int:
        """The length of the longest token sequence in the inputs and labels, or 1 if they hold no sequences."""
        tensors = self.tensors()
        if self.labels is not None:
            tensors.append(self.labels)
        lengths = (tensor.shape[1] for tensor in tensors if tensor.ndim == 2 and not tensor.is_floating_point())
        return max(lengths, default=1)

    def split_into_chunks(self, max_examples: int, max_tokens: int | None = None) -> Iterator["ModelBatch"]:
        """Yield the batch in smaller batches, or in one piece if it cannot be split.

        Args:
            max_examples: The most examples in a piece.
            max_tokens: The most tokens in a piece, if given. A piece always has at least one example, however long.
        """
        size = max_examples
        if max_tokens:
            size = min(size, max(1, max_tokens // self.tokens_per_example))
        if len(self) <= size or not self.can_be_split:
            yield self
            return
        for start in range(0, len(self), size):
            yield self[start : start + size]

    def __len__(self) -> int:
        """Return the number of examples, going by the labels, or else by the first input."""
        if self.labels is not None:
            return len(self.labels)
        inputs = self.tensors() or self.args
        return len(inputs[0])

    def __getitem__(self, index: slice | Tensor) -> "ModelBatch":
        """Return a batch of the selected examples."""
        return self.map(lambda value: value[index] if isinstance(value, Tensor) and value.ndim else value)

    def to(self, device: torch.device) -> "ModelBatch":
        """Return the batch with every value that has a `to` method moved to the device."""
        return self.map(lambda value: value.to(device) if hasattr(value, "to") else value)

    def map(self, change: Callable[[Any], Any]) -> "ModelBatch":
        """Return the batch with `change` applied to the labels and to every value nested in the arguments."""
        args, kwargs, labels = tree_map(change, (self.args, self.kwargs, self.labels))
        return replace(self, args=args, kwargs=kwargs, labels=labels)


# A function that calls a model on a batch, and returns (N, positions, classes) scores and (N, positions) labels.
# A classifier has one position for each example, and a language model one for each token. A position whose label is
# `IGNORED`, such as padding, does not count in any loss.
Scoring = Callable[[nn.Module, ModelBatch], tuple[Tensor, Tensor]]


def unwrap_optimizer(optimizer: Any) -> Optimizer:
    """Return the torch optimizer inside accelerate's and Lightning's wrappers, which cannot take hooks themselves."""
    while True:
        wrapped = getattr(optimizer, "optimizer", None)
        if not isinstance(wrapped, Optimizer) or wrapped is optimizer:
            break
        optimizer = wrapped
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"A torch.optim optimizer is required, not a {type(optimizer).__name__}.")
    return optimizer


def step_overflowed(optimizer: Optimizer) -> bool:
    """Return whether the current step changes nothing, because its mixed-precision gradients overflowed.

    GradScaler calls a fused optimizer even then, and tells it through the attribute `found_inf`.
    """
    return bool(getattr(optimizer, "found_inf", False))


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the default device if it has none."""
    return next(model.parameters(), torch.empty(0)).device


@contextmanager
def eager_eval_mode(
    model: nn.Module, hooks: Iterable[RemovableHandle] = (), weights: Weights | None = None
) -> Iterator[None]:
    """Run the model in eval mode, without gradients and without compiled code, and restore it afterwards.

    Args:
        model: The model.
        hooks: Hooks to remove at the end. Compiled code would ignore them.
        weights: Parameters and buffers, by name, to use in place of the model's.
    """
    try:
        with eval_mode(model, weights), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for hook in hooks:
            hook.remove()
