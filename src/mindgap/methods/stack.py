"""Calling the hooks of a run's `Part` plugins, and refusing mistakes that would otherwise go unnoticed."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from inspect import isfunction
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.example_indices import as_example_indices
from mindgap.methods.parts import Part, numbers_by_name
from mindgap.support.errors import UserError

HOOKS = ("add_layers", "setup", "start_task", "choose", "loss", "gradients", "remember", "end_task", "logged")
FOREIGN_HOOK_PREFIXES = ("on_", "before_", "after_")  # how Lightning and Avalanche name their hooks
MISSPELLING_SIMILARITY = 0.7  # a method name that is this similar to a hook's is taken for a misspelling


class PartStack(dict[str, Part]):
    """A run's parts by name, in the order in which their hooks are called."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        super().__init__(parts)
        for name, part in self.items():
            if not isinstance(part, Part):
                raise UserError(f"parts.{name}: {type(part).__name__} has to be a subclass of mindgap.Part.")
            _check_hook_names(type(part))

    def choose(self, batch: Batch) -> Batch:
        """Let each part replace the batch's replayed examples, and return the resulting batch."""
        for part in self.values():
            chosen = part.choose(batch)
            if chosen is not None:
                replayed = as_example_indices(chosen, len(part.context.train.labels), f"{type(part).__name__}.choose")
                batch = part.context.training_batch(batch.incoming.rows, replayed, batch.step)
        return batch

    def add_losses(self, loss: Tensor, outputs: Tensor, batch: Batch) -> Tensor:
        """Return the loss plus each part's term."""
        for part in self.values():
            term = part.loss(outputs, batch)
            if term is not None:
                loss = loss + _validate_loss_term(part, term)
        return loss

    def gradients(self, batch: Batch) -> None:
        """Let each part change the gradients in place."""
        for part in self.values():
            if part.gradients(batch) is not None:  # type: ignore[func-returns-value]
                problem = "returns a value, which would be ignored. Change each parameter's `.grad` in place instead"
                raise _hook_error(part, "gradients", problem)

    def logged(self, names_in_use: set[str]) -> dict[str, float]:
        """Return all the values that the parts report. Raise if a name occurs twice, or is already `names_in_use`."""
        all_values: dict[str, float] = {}
        for part in self.values():
            values = numbers_by_name(part.logged(), f"{type(part).__name__}.logged")
            duplicates = values.keys() & {*names_in_use, *all_values}
            if duplicates:
                problem = f"returns {min(duplicates)}, which is recorded already. Choose another name"
                raise _hook_error(part, "logged", problem)
            all_values |= values
        return all_values


def _validate_loss_term(part: Part, term: Any) -> Tensor:
    """Return what `part.loss` returned as a scalar tensor, and raise unless it is 0 or one number with a gradient."""
    if not isinstance(term, Tensor | int | float) or torch.as_tensor(term).numel() != 1:
        raise _hook_error(part, "loss", "has to return one number. Take the mean over the examples")
    term = torch.as_tensor(term)
    if not term.requires_grad and term != 0:
        raise _hook_error(
            part,
            "loss",
            "returns a term without a gradient, which would change nothing. Compute it from `outputs` or "
            "`model.parameters()`, without `item()`, `detach()` or `state_dict()`",
        )
    return term.reshape(())


def _hook_error(part: Part, hook: str, problem: str) -> UserError:
    """Return an error whose sentence starts with the part's class and hook, and goes on with `problem`."""
    return UserError(f"{type(part).__name__}.{hook} {problem}.")


def _check_hook_names(part_class: type[Part]) -> None:
    """Raise if the class overrides no hook, or has a method that resembles a hook but that nothing would call."""
    members: dict[str, Any] = {}  # all that the class and its bases define, apart from `Part` itself
    for base in reversed(part_class.__mro__):
        if base not in Part.__mro__:
            members.update(vars(base))
    methods = {name: member for name, member in members.items() if isfunction(member)}
    mentioned_names = {name for method in methods.values() for name in _names_used_in(method.__code__)}
    missing_hooks = set(HOOKS) - members.keys()

    hook_list = ", ".join(HOOKS)
    for name in sorted(methods):
        if name.startswith("_") or hasattr(Part, name) or name in mentioned_names:
            continue
        is_misspelt_hook = bool(get_close_matches(name, missing_hooks, cutoff=MISSPELLING_SIMILARITY))
        if is_misspelt_hook or name.startswith(FOREIGN_HOOK_PREFIXES):
            raise UserError(f"{part_class.__name__}.{name} would never be called. A part's hooks are {hook_list}.")
    if members.keys().isdisjoint(HOOKS):
        raise UserError(f"{part_class.__name__} would do nothing. Override one of {hook_list}.")


def _names_used_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that the code uses, including those in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used_in(constant)
