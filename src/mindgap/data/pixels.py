"""Converting pixels between bytes, in which images are stored, and floats from 0 to 1, which models take."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from mindgap.support.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

WHITE_16_BIT = 65535
# Images with no more grey levels than this are refused. A 14-bit sensor's values give this many, unless scaled up.
TOO_FEW_GREY_LEVELS = 65
Pixels = TypeVar("Pixels", np.ndarray, "Tensor")


def to_fractions(values: Pixels) -> Pixels:
    """Convert uint8 pixels to float32 from 0 to 1. Values of any other dtype are returned as they are."""
    if isinstance(values, np.ndarray | np.generic):
        return values / np.float32(255) if values.dtype == np.uint8 else values
    import torch  # slow to import, but a caller with a tensor has imported it already

    return values.float().div_(255) if values.dtype == torch.uint8 else values


def to_bytes(values: Pixels, white: int = 1) -> Pixels:
    """Convert pixels from 0 to `white` to the nearest uint8. Values outside are clipped, and NaN becomes black."""
    if isinstance(values, np.ndarray):
        scaled = np.nan_to_num(values.astype(np.float32, copy=False) * (255 / white), copy=False)
        return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
    return values.float().mul(255 / white).nan_to_num_().round_().clamp_(0, 255).byte()


def is_16_bit(images: np.ndarray) -> bool:
    """Return whether images are uint16 with a value above 255, as opposed to 8-bit images stored in a wider type."""
    return bool(images.dtype == np.uint16 and images.max() > 255)


def integer_images_to_bytes(images: np.ndarray) -> np.ndarray:
    """Convert images to uint8 if they are 16-bit, or hold whole numbers from 0 to 255 in any dtype.

    Other images are returned as they are. That includes images of only 0s and 1s, in which 1 is white.
    """
    if images.dtype == np.uint8:
        return images
    if is_16_bit(images):
        return to_bytes(images, WHITE_16_BIT)
    holds_bytes = images.min() >= 0 and 1 < images.max() <= 255 and not (images % 1).any()
    return images.astype(np.uint8) if holds_bytes else images


def check_brightness(brightest: float, white: int, source: object) -> None:
    """Raise if images use so little of the range from 0 to `white` that they would lose their content as bytes."""
    grey_levels = round(255 * brightest / white) + 1
    if grey_levels <= TOO_FEW_GREY_LEVELS:
        raise UserError(
            f"{source}: the images are too dark. Their brightest value is {brightest:g} of {white:,}, which leaves "
            f"{grey_levels} of 256 grey levels once they are converted to 8 bits. Scale them to fill 0–{white:,}."
        )
