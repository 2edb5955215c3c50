"""Calling the hooks of a run's parts, and refusing what would otherwise be ignored or misread."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from inspect import isfunction
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part, numbers_by_name
from mindgap.support.errors import UserError

HOOKS = ("setup", "start_task", "choose", "loss", "gradients", "remember", "end_task", "logged")
OTHERS_HOOKS = ("on_", "before_", "after_")  # as Lightning and Avalanche name theirs


class Stack(dict[str, Part]):
    """Parts by name, in the order of their calls."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        super().__init__(parts)
        for name, part in self.items():
            if not isinstance(part, Part):
                raise UserError(f"parts.{name}: {type(part).__name__} has to be a subclass of mindgap.Part.")
            _require_hooks(type(part))

    def choose(self, batch: Batch) -> Batch:
        for part in self.values():
            if (chosen := part.choose(batch)) is None:
                continue
            rows = torch.as_tensor(np.array(chosen) if isinstance(chosen, np.ndarray) else chosen)
            count = len(part.context.train.labels)
            whole = not rows.is_floating_point() and rows.dtype != torch.bool
            if rows.ndim != 1 or (len(rows) and not (whole and 0 <= rows.min() <= rows.max() < count)):
                raise _misuse(part, "choose", f"has to return numbers of rows, from 0 to {count - 1}, and no mask")
            batch = part.context.training_batch(batch.incoming.rows, rows.long().cpu().numpy(), batch.step)
        return batch

    def add_losses(self, loss: Tensor, outputs: Tensor, batch: Batch) -> Tensor:
        for part in self.values():
            if (term := part.loss(outputs, batch)) is None:
                continue
            if not isinstance(term, Tensor | int | float) or (term := torch.as_tensor(term)).numel() != 1:
                raise _misuse(part, "loss", "has to return one number. Take the mean over the rows")
            if not term.requires_grad and term != 0:
                raise _misuse(
                    part,
                    "loss",
                    "returns a term without a gradient, which would change nothing. Compute it from `outputs` or "
                    "`model.parameters()`, without `item()`, `detach()` or `state_dict()`",
                )
            loss = loss + term.reshape(())
        return loss

    def gradients(self, batch: Batch) -> None:
        for part in self.values():
            if part.gradients(batch) is not None:  # type: ignore[func-returns-value]
                raise _misuse(part, "gradients", "returns something, which would be ignored. Write to each `.grad`")

    def logged(self, taken: set[str]) -> dict[str, float]:
        found: dict[str, float] = {}
        for part in self.values():
            own = numbers_by_name(part.logged(), f"{type(part).__name__}.logged")
            if twice := own.keys() & {*taken, *found}:
                raise _misuse(part, "logged", f"gives {min(twice)}, which is recorded already. Choose another name")
            found |= own
        return found


def _misuse(part: Part, hook: str, fault: str) -> UserError:
    return UserError(f"{type(part).__name__}.{hook} {fault}.")


def _require_hooks(kind: type[Part]) -> None:
    """A method that looks like a hook, and that no other one names, would never run."""
    own = {
        name: value for base in reversed(kind.__mro__) if base not in Part.__mro__ for name, value in vars(base).items()
    }
    methods = {name: value for name, value in own.items() if isfunction(value) and not hasattr(Part, name)}
    named = {name for value in own.values() if isfunction(value) for name in _names_in(value.__code__)}
    for name in sorted(name for name in methods.keys() - named if not name.startswith("_")):
        if name.startswith(OTHERS_HOOKS) or get_close_matches(name, set(HOOKS) - own.keys(), cutoff=0.7):
            raise UserError(f"{kind.__name__}.{name} would never be called. A part's hooks are {', '.join(HOOKS)}.")
    if own.keys().isdisjoint(HOOKS):
        raise UserError(f"{kind.__name__} would do nothing. Override one of {', '.join(HOOKS)}.")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (own for own in code.co_consts if isinstance(own, CodeType)):
        yield from _names_in(inner)
