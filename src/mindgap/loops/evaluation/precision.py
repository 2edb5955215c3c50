"""Running a 16-bit model in 32 bits, where the differences to be measured are smaller than its rounding."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

Result = TypeVar("Result")
# Those that autocast lowers, or that refuse mixed types. Any other follows its widest argument.
_WIDENED = {"linear", "addmm", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "embedding", "lstm", "gru"}
_WIDENED |= {"layer_norm", "rms_norm", "group_norm", "batch_norm", "multi_head_attention_forward"}
_WIDENED |= {"scaled_dot_product_attention", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}


class _Widening(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _WIDENED:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs or {}))
        with torch.autocast(self.device.type, enabled=False):  # the model's own `forward` may have turned it on
            return func(*args, **kwargs)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def in_32_bits(run: Callable[[], Result], device: torch.device) -> Result:
    """Layer by layer, so no second copy of the weights is held. A model with kernels of its own keeps its types."""
    with suppress(RuntimeError), _Widening(device):
        return run()
    return run()
