"""Choosing the device for a finished model, and making it compute in true float32."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter

import torch

# The objects in `torch.backends` that have an `fp32_precision` setting, from torch 2.9 on.
_BACKENDS_WITH_PRECISION = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")
_EXACT_CUDNN_FLAGS = {"allow_tf32": False, "deterministic": True, "benchmark": False}


def best_device() -> torch.device:
    """Return the device on which to run a finished model: a GPU if there is one, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.backends.mps.is_available():
        return torch.device("mps")
    return torch.device("cpu")


@contextmanager
def true_fp32() -> Iterator[None]:
    """Turn TF32 off and make cuDNN deterministic, and restore the caller's settings on exit.

    torch has an old interface for TF32 (`allow_tf32` and the matmul precision) and a new one (`fp32_precision`).
    Reading the old one raises a RuntimeError while the two disagree, so both are set.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs this to be deterministic.
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        backends = []
        for name in _BACKENDS_WITH_PRECISION:
            with suppress(AttributeError):  # This torch has only the old interface.
                backend = attrgetter(name)(torch.backends)
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backends.append(backend)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        for flag, value in _EXACT_CUDNN_FLAGS.items():
            with suppress(RuntimeError):
                undo.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)

        torch.set_float32_matmul_precision("highest")
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
