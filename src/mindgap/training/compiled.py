"""The forward and backward pass of training, through `torch.compile`."""

import torch
from torch import Tensor, nn

from mindgap.models.kernels import trains_channels_last
from mindgap.support.console import notice
from mindgap.support.errors import UserError

# Past this many variants of a function, torch runs it uncompiled, which rounds otherwise. One process can make many:
# a batch size for each task of each job.
MAX_VARIANTS = 4096


class CompiledPass:
    """Compiles `model` for batches of the given `sizes`. The few others, while a memory fills, run uncompiled.

    The model itself stays as it is, so evaluation, LPR's hooks, probes and checkpoints never meet compiled code."""

    def __init__(self, model: nn.Module, sizes: set[int], device: torch.device) -> None:
        if device.type == "cpu":
            _require_compiler()
        notice("Compiling the model. The first steps can take a minute or two.")
        self.model, self.sizes = model, sizes
        options = None if trains_channels_last(model, device) else {"layout_optimization": False}
        self.compiled = torch.compile(model.forward, dynamic=False, options=options)  # type: ignore[arg-type]

    def __call__(self, inputs: Tensor) -> Tensor:
        if len(inputs) not in self.sizes:
            return self.model(inputs)
        with torch._dynamo.config.patch(cache_size_limit=MAX_VARIANTS, accumulated_cache_size_limit=MAX_VARIANTS):
            return self.compiled(inputs)


def _require_compiler() -> None:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise UserError(
            "compile=true needs a C++ compiler, and none was found. Install g++ or clang, name one in $CXX, "
            "or leave compile out."
        ) from error
