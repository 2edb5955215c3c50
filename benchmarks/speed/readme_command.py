"""The time of the matrix products in the README's command, which nothing in Python can lower."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.speed import sizes
from benchmarks.speed.clock import now
from mindgap.cli.main import run_command
from mindgap.support.process import keep_freed_memory

MATRIX_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "matmul", "linear", "_linear_pointwise"}


class ProductTimer(TorchDispatchMode):
    """Adds up the seconds of all the matrix products that torch computes."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if operator.overloadpacket.__name__ not in MATRIX_PRODUCTS:
            return operator(*args, **(kwargs or {}))
        started = now()
        result = operator(*args, **(kwargs or {}))
        self.seconds += now() - started
        return result


def matrix_products(scale: int) -> float:
    """Run the command, and return the seconds that it spent in matrix products."""
    keep_freed_memory()  # as the command does
    with ProductTimer() as timer:
        exit_code = run_command(
            ["train", *(setting.format(**sizes.sizes_at(scale)) for setting in sizes.README_SETTINGS)]
        )
    if exit_code:
        raise SystemExit(exit_code)
    return timer.seconds
