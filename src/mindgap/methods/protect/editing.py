"""Changing an update after the optimizer has made it, whatever the weight's type and wherever its parts lie."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mindgap.models.shards import gathered, is_sharded, local, overwrite, splits_only_rows


@contextmanager
def editing(
    weight: Tensor, before: Tensor, *, seed: object, rows_apart: bool = True
) -> Iterator[tuple[Tensor, Tensor]]:
    """Both as plain tensors of at least 32 bits. Changes to the first go into the `weight`.

    If the edit takes the `rows_apart`, a sharded weight needs no communication. `seed` decides the rounding."""
    needs_all = is_sharded(weight) and not (rows_apart and splits_only_rows(weight))
    stored, then = map(gathered if needs_all else local, (weight, before))
    if stored.element_size() >= 4:
        yield stored, then
    else:
        yield (now := stored.float()), then.float()
        stored.copy_(_rounded_at_random(now, stored.dtype, zlib.crc32(repr(seed).encode())))
    if needs_all:
        overwrite(weight, stored)


def _rounded_at_random(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Right on average. Rounding to the nearest would lose any change below half the distance between two values."""
    nearest = exact.to(dtype)
    error = exact - nearest
    other = torch.nextafter(nearest, torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    draws = torch.rand(exact.shape, device=exact.device, generator=torch.Generator(exact.device).manual_seed(seed))
    return torch.where(draws < error / (other.float() - nearest), other, nearest)
