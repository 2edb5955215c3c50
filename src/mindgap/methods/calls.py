"""Calling a model on a batch, and hooking into its layers and its optimizer."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.hooks import RemovableHandle

from mindgap.models.eval_mode import Weights, eval_mode
from mindgap.support.errors import UserError

IGNORED = -100  # the label of a token that is not scored, in torch and in transformers


@dataclass(frozen=True)
class ModelBatch:
    """`model(*args, **kwargs)` gives the outputs that `labels` belong to."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    labels: Tensor | None = None
    whole: bool = False  # its rows cannot be taken apart, even where their shapes would allow it
    sampled: bool = False  # the model wrote it, so its labels say only which tokens count

    def tensors(self) -> list[Tensor]:
        """Those among the inputs."""
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor) and leaf.ndim]

    def output_of(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)

    def fields(self) -> tuple[Any, ...]:
        """As plain data, for `ModelBatch(*fields)`."""
        return self.args, dict(self.kwargs), self.labels, self.whole, self.sampled

    @property
    def divisible(self) -> bool:
        """Whether every tensor has an entry for each row. Flattened images and packed texts do not."""
        tensors = self.tensors()
        return not self.whole and bool(tensors) and all(len(tensor) == len(self) for tensor in tensors)

    @property
    def tokens_per_row(self) -> int:
        """1 for inputs and labels that are no sequences."""
        labels = [] if self.labels is None else [self.labels]
        sequences = (t for t in (*labels, *self.tensors()) if t.ndim == 2 and not t.is_floating_point())
        return max((tensor.shape[1] for tensor in sequences), default=1)

    def cut(self, rows: int, tokens: int | None = None) -> Iterator["ModelBatch"]:
        """In pieces of at most so many `rows`, and so many `tokens` unless one row has more."""
        rows = min(rows, max(1, tokens // self.tokens_per_row)) if tokens else rows
        if len(self) <= rows or not self.divisible:
            yield self
        else:
            yield from (self[start : start + rows] for start in range(0, len(self), rows))

    def __len__(self) -> int:
        return len((self.tensors() or self.args)[0] if self.labels is None else self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "ModelBatch":
        return self.map(lambda value: value[rows] if isinstance(value, Tensor) and value.ndim else value)

    def to(self, device: torch.device) -> "ModelBatch":
        return self.map(lambda value: value.to(device) if hasattr(value, "to") else value)

    def map(self, change: Any) -> "ModelBatch":
        args, kwargs, labels = tree_map(change, (self.args, self.kwargs, self.labels))
        return replace(self, args=args, kwargs=kwargs, labels=labels)


# Calls a model, and gives (N, positions, classes) scores with their (N, positions) labels. Some may be IGNORED.
Scoring = Callable[[nn.Module, ModelBatch], tuple[Tensor, Tensor]]


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer inside accelerate's and Lightning's wrappers, which have no hooks of their own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"A torch.optim optimizer is required, not a {type(optimizer).__name__}.")
    return optimizer


def overflowed(optimizer: Optimizer) -> bool:
    """Whether this step is void. GradScaler calls a fused optimizer even then, and tells it so."""
    return bool(getattr(optimizer, "found_inf", False))


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def on_input(layer: nn.Module, collect: Callable[[Tensor], None]) -> RemovableHandle:
    def hook(_: nn.Module, args: tuple, kwargs: dict) -> None:
        inputs = [*args, *kwargs.values()][0]
        with torch.autocast(inputs.device.type, enabled=False):  # a model may turn it on in its own `forward`
            collect(inputs.to(torch.promote_types(inputs.dtype, torch.float32)))

    return layer.register_forward_pre_hook(hook, with_kwargs=True)


@contextmanager
def eager_eval_mode(
    model: nn.Module, hooks: Iterable[RemovableHandle] = (), weights: Weights | None = None
) -> Iterator[None]:
    """`eval_mode`, without compiled code, which would ignore the `hooks`. They are removed afterwards."""
    try:
        with eval_mode(model, weights), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for hook in hooks:
            hook.remove()


def read_memory(
    model: nn.Module,
    memory: Iterable[ModelBatch],
    layers: Mapping[str, nn.Module],
    *,
    run: Callable[[ModelBatch], object],
    collect: Callable[[str, Tensor, ModelBatch], None],
    watch: Callable[[nn.Module, Callable[[Tensor], None]], RemovableHandle] = on_input,
) -> int:
    """One pass over the memory that changes nothing in the model. Returns the number of rows.

    `run` calls the model on a batch. Meanwhile `collect` gets each layer's name and inputs, with that batch."""

    def with_batch(name: str, inputs: Tensor) -> None:
        collect(name, inputs, batch)

    rows = 0
    with eager_eval_mode(model, [watch(layer, partial(with_batch, name)) for name, layer in layers.items()]):
        for batch in memory:
            run(batch)
            rows += len(batch)
    return rows
