"""Running a 16-bit model in 32 bits, to measure differences that are smaller than its rounding errors."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

Result = TypeVar("Result")

# The operations that autocast lowers to 16 bits, or that refuse mixed types. Any other follows its widest argument.
_UPCAST_OPERATIONS = {
    *("linear", "addmm", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "embedding", "lstm", "gru"),
    *("layer_norm", "rms_norm", "group_norm", "batch_norm"),
    *("multi_head_attention_forward", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}


def run_in_32_bits(run: Callable[[], Result], device: torch.device) -> Result:
    """Call `run` with its torch operations upcast to float32, and return its result.

    Weights are upcast one operation at a time, so there is never a second copy of them all. If that fails, as it can
    for a model with custom kernels, `run` is called again in the model's own types.
    """
    with suppress(RuntimeError), _UpcastMode(device):
        return run()
    return run()


class _UpcastMode(TorchFunctionMode):
    """Converts the 16-bit arguments of the listed operations to float32, and runs those without autocast."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _UPCAST_OPERATIONS:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, _upcast, (args, kwargs or {}))
        with torch.autocast(self.device.type, enabled=False):  # the model's own `forward` may have turned it on
            return func(*args, **kwargs)


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
