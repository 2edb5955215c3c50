"""Detecting a module that computes with another module's weights.

Trainers and torch.compile replace a model's `forward` by a closure over that model. A later `deepcopy` keeps the same
closure, so the copy silently runs the original.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mindgap.methods.averaging import BorrowedForward
from mindgap.methods.calls import eager_eval_mode
from mindgap.models.shards import sharded_modules
from mindgap.support.errors import UserError


def uses_live_weights(served: nn.Module, live: nn.Module, run: Callable[[nn.Module], object]) -> bool:
    """Return whether `run(served)` computes with any parameter that belongs only to the `live` model."""
    live_only_ids = set(map(id, live.parameters())) - set(map(id, served.parameters()))
    with eager_eval_mode(live), eager_eval_mode(served), _ParameterRecorder() as recorder:
        run(served)
    return not live_only_ids.isdisjoint(recorder.used_ids)


def require_own_weights(model: nn.Module, run: Callable[[nn.Module], object]) -> None:
    """Raise if `run(model)` computes with parameters, but with none of the model's own.

    Two kinds of model do so by design and are not checked: a sharded one, and a served copy that runs the live model.
    """
    if sharded_modules(model):
        return
    if any(isinstance(vars(module).get("forward"), BorrowedForward) for module in model.modules()):
        return
    with eager_eval_mode(model), _ParameterRecorder() as recorder:
        run(model)
    if recorder.used_ids and recorder.used_ids.isdisjoint(map(id, model.parameters())):
        raise UserError(
            "This model computes with another one's weights. That happens when a model is copied after its `forward` "
            "was replaced. Copy a model before a trainer or torch.compile has prepared it, or load it again."
        )


class _ParameterRecorder(TorchFunctionMode):
    """Collects the `id` of every parameter that a torch operation computes with while this mode is active."""

    def __init__(self) -> None:
        super().__init__()
        self.used_ids: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Asking for a weight's device or type returns no tensor, and does not count.
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self.used_ids.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter))
        return result
