"""Between bytes, as images are stored, and fractions from 0 to 1, as models take them."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from mindgap.support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

WHITE_16_BIT = 65535
FEWEST_LEVELS = 65  # a 14-bit sensor's values come to this many, unless they are scaled up
Pixels = TypeVar("Pixels", np.ndarray, "Tensor")


def to_fractions(values: Pixels) -> Pixels:
    """Bytes as float32 from 0 to 1. Any other type is left as it is."""
    if isinstance(values, np.ndarray | np.generic):
        return values / np.float32(255) if values.dtype == np.uint8 else values
    import torch  # slow to import, but whoever has a tensor has done so

    return values.float().div_(255) if values.dtype == torch.uint8 else values


def to_bytes(values: Pixels, white: int = 1) -> Pixels:
    """Values from 0 to `white` as the nearest bytes. Those outside are clipped, and NaN is black."""
    if isinstance(values, np.ndarray):
        scaled = np.nan_to_num(values.astype(np.float32, copy=False) * (255 / white), copy=False)
        return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
    return values.float().mul(255 / white).nan_to_num_().round_().clamp_(0, 255).byte()


def is_16_bit(images: np.ndarray) -> bool:
    """Whether they use more than 8 of their 16 bits. Else they are bytes in a wider type."""
    return bool(images.dtype == np.uint16 and images.max() > 255)


def whole_as_bytes(images: np.ndarray) -> np.ndarray:
    """16-bit images, and whole numbers up to 255 in any type, as bytes. Others, even 0s and 1s, stay as they are."""
    if images.dtype == np.uint8:
        return images
    if is_16_bit(images):
        return to_bytes(images, WHITE_16_BIT)
    is_bytes = images.min() >= 0 and 1 < images.max() <= 255 and not (images % 1).any()
    return images.astype(np.uint8) if is_bytes else images


def check_brightness(brightest: float, white: int, source: object) -> None:
    """Deep images become bytes, so those that use little of their range lose their content."""
    if (levels := round(255 * brightest / white) + 1) <= FEWEST_LEVELS:
        raise UserError(
            f"{source}: the brightest value is {brightest:g} of {white:,}, which leaves {levels} of 256 grey levels. "
            f"Scale the images to fill 0–{white:,}."
        )
