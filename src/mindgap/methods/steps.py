"""Hooks around an optimizer's step."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any, cast

from torch.optim import Optimizer


def _nothing() -> None:
    pass


class StepHooks:
    """Calls `before` and `after` once for each `optimizer.step()`, and `on_gradients` whenever its gradients are ready.

    torch's own hooks fire again when a subclass calls `super().step()`. With `first`, `after` runs ahead of the hooks
    that the optimizer has already."""

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        before: Callable[[], None] = _nothing,
        on_gradients: Callable[[], None] | None = None,
        after: Callable[[], None] = _nothing,
        first: bool = False,
    ) -> None:
        self._before, self._on_gradients, self._after = before, on_gradients, after
        # The frame of the outermost step. A count of open steps would be left wrong by one that raises.
        self._step: FrameType | None = None
        self._handles = optimizer.register_step_pre_hook(self._enter), optimizer.register_step_post_hook(self._leave)
        if first:  # torch has no `prepend` for these hooks
            cast(OrderedDict, optimizer._optimizer_step_post_hooks).move_to_end(self._handles[1].id, last=False)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_step": None}  # a model that holds its LPR may be copied during a step, and no frame can

    def _enter(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        caller = sys._getframe(1)
        if self._step and any(frame is self._step for frame, _ in walk_stack(caller)):
            return None
        self._step = caller
        self._before()
        if (on_gradients := self._on_gradients) is None:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            on_gradients()
            return None

        # A closure may compute the gradients inside `step`, as Lightning's does. Until it has run, they are stale.
        def extended() -> Any:
            loss = closure()
            on_gradients()
            return loss

        return ((args[0], extended, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": extended})

    def _leave(self, *_: Any) -> None:
        if sys._getframe(1) is self._step:
            self._step = None
            self._after()
