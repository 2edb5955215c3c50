"""Editing a weight after the optimizer's step, even if it has only 16 bits or is sharded over several processes."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mindgap.models.shards import gather_full_tensor, is_sharded, local_shard, overwrite, splits_only_rows

FLOAT32_BYTES = 4


@contextmanager
def edit_weight(
    weight: Tensor, old_weight: Tensor, *, seed: object, rows_are_independent: bool = True
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a weight's new and old values as plain tensors of at least 32 bits, and write back changes to the first.

    Args:
        weight: The parameter, after the optimizer's step.
        old_weight: A copy of it from before the step.
        seed: Any value whose `repr` seeds the random rounding of a 16-bit weight.
        rows_are_independent: Whether the edit treats each row of the weight separately. If so, a process edits only its
            own shard, and needs no communication.
    """
    needs_whole_weight = is_sharded(weight) and not (rows_are_independent and splits_only_rows(weight))
    to_plain_tensor = gather_full_tensor if needs_whole_weight else local_shard
    values = to_plain_tensor(weight)
    old_values = to_plain_tensor(old_weight)
    if values.element_size() >= FLOAT32_BYTES:
        yield values, old_values
    else:
        precise_values = values.float()
        yield precise_values, old_values.float()
        values.copy_(_round_stochastically(precise_values, values.dtype, zlib.crc32(repr(seed).encode())))
    if needs_whole_weight:
        overwrite(weight, values)


def _round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round each value up or down to `dtype` at random, so that it is right on average.

    Rounding to the nearest value would lose every change of less than half the distance between two values.
    """
    nearest = exact.to(dtype)
    error = exact - nearest
    towards_exact = torch.full_like(nearest, torch.inf).copysign(error).to(dtype)
    second_nearest = torch.nextafter(nearest, towards_exact)
    draws = torch.rand(exact.shape, device=exact.device, generator=torch.Generator(exact.device).manual_seed(seed))
    chance_of_second = error / (second_nearest.float() - nearest)
    return torch.where(draws < chance_of_second, second_nearest, nearest)
