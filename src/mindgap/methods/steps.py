"""Hooks that run exactly once around each step of an optimizer."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any, cast

from torch.optim import Optimizer


def _do_nothing() -> None:
    pass


class StepHooks:
    """Callbacks around `optimizer.step()` that run once for each step.

    torch's own hooks run a second time when an optimizer's `step` calls `super().step()`.

    Args:
        optimizer: The optimizer to attach to.
        before: Called when a step begins.
        on_gradients: Called when the gradients are ready: right after `before`, or, if the step has a closure, after
            each call of the closure.
        after: Called when the step is finished.
        first: Call `after` ahead of the hooks that the optimizer already has.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        before: Callable[[], None] = _do_nothing,
        on_gradients: Callable[[], None] | None = None,
        after: Callable[[], None] = _do_nothing,
        first: bool = False,
    ) -> None:
        self._before = before
        self._on_gradients = on_gradients
        self._after = after
        # The stack frame of the outermost running step. A counter of open steps would stay wrong after an exception.
        self._step_frame: FrameType | None = None
        self._pre_hook_handle = optimizer.register_step_pre_hook(self._on_step_start)
        self._post_hook_handle = optimizer.register_step_post_hook(self._on_step_end)
        if first:  # torch has no `prepend` option for these hooks
            post_hooks = cast(OrderedDict, optimizer._optimizer_step_post_hooks)
            post_hooks.move_to_end(self._post_hook_handle.id, last=False)

    def remove(self) -> None:
        """Detach from the optimizer."""
        self._pre_hook_handle.remove()
        self._post_hook_handle.remove()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the stack frame, which cannot be copied. A model that holds its LPR may be copied during a step."""
        return vars(self) | {"_step_frame": None}

    def _on_step_start(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """Run `before` and arrange for `on_gradients`, unless this step is nested in another.

        `args` and `kwargs` are those of `step`, with the optimizer as `args[0]`. The result replaces them, unless None.
        """
        caller = sys._getframe(1)
        if self._step_frame and any(frame is self._step_frame for frame, _ in walk_stack(caller)):
            return None
        self._step_frame = caller
        self._before()

        on_gradients = self._on_gradients
        if on_gradients is None:
            return None
        closure_is_positional = len(args) > 1
        closure = args[1] if closure_is_positional else kwargs.get("closure")
        if not callable(closure):
            on_gradients()
            return None

        # A closure may compute the gradients inside `step`, as Lightning's does. Until it has run, they are stale.
        def closure_with_callback() -> Any:
            loss = closure()
            on_gradients()
            return loss

        if closure_is_positional:
            return (args[0], closure_with_callback, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_with_callback}

    def _on_step_end(self, *_: Any) -> None:
        """Run `after`, if it is the outermost step that has ended."""
        if sys._getframe(1) is self._step_frame:
            self._step_frame = None
            self._after()
