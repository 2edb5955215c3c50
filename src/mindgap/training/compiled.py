"""Running the forward and backward pass of training through `torch.compile`."""

import torch
from torch import Tensor, nn

from mindgap.models.kernels import is_channels_last_safe
from mindgap.support.console import notice
from mindgap.support.errors import UserError

# Past this many compiled variants of a function, torch runs it uncompiled, which rounds differently. One process can
# need many, since each task of each job in a sweep may have its own batch size.
MAX_COMPILED_VARIANTS = 4096


class CompiledForward:
    """A model's forward pass, compiled for batches of the given sizes.

    The few batches of other sizes, as while the memory fills, run uncompiled. The model itself stays as it is, so
    evaluation, LPR's hooks, probes and checkpoints never meet compiled code.
    """

    def __init__(self, model: nn.Module, batch_sizes: set[int], device: torch.device) -> None:
        if device.type == "cpu":
            _require_cpp_compiler()
        notice("Compiling the model. The first steps can take a minute or two.")
        self.model = model
        self.batch_sizes = batch_sizes
        # Left to itself, the compiler may switch to the channels-last layout.
        options = None if is_channels_last_safe(model, device) else {"layout_optimization": False}
        self.compiled = torch.compile(model.forward, dynamic=False, options=options)  # type: ignore[arg-type]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return the model's outputs for a batch."""
        if len(inputs) not in self.batch_sizes:
            return self.model(inputs)
        with torch._dynamo.config.patch(
            cache_size_limit=MAX_COMPILED_VARIANTS, accumulated_cache_size_limit=MAX_COMPILED_VARIANTS
        ):
            return self.compiled(inputs)


def _require_cpp_compiler() -> None:
    """Raise a `UserError` unless torch can find the C++ compiler that it needs to compile for a CPU."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise UserError(
            "compile=true needs a C++ compiler, and none was found. Install g++ or clang, name one in $CXX, "
            "or leave compile out."
        ) from error
