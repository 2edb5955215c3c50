"""Reading one image file as a viewer would show it: upright, on white where it is transparent, and in 8 bits."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mindgap.data.keys import content_key
from mindgap.data.pixels import WHITE_16_BIT, to_bytes
from mindgap.data.resize_crop import ResizeCrop
from mindgap.support.errors import UserError

MAX_PIXELS = 150_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_EXIF_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
# How far a float image may exceed white, as a share of white. Resampling leaves floats outside their range.
_OVERSHOOT = 0.5
# For float ("F") and 32-bit ("I") images: each value below 65,535 that may stand for white, and the brightest pixel
# that an image on that scale may have.
_BRIGHTEST_BY_WHITE: dict[str, dict[int, float]] = {"F": {1: 1 + _OVERSHOOT, 255: 280.5}, "I": {255: 255}}


class ImageHeader(NamedTuple):
    """What is known of an image without decoding it. The height and width are those of the upright image."""

    is_grey: bool
    height: int
    width: int


class ValueRange(NamedTuple):
    """The scale of an image with more than 8 bits a pixel."""

    white: int  # the value that stands for white: 1, 255 or 65,535
    brightest: float  # the largest value in the image


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image. A failure to read it, also inside the `with` block, becomes a UserError that names the file."""
    try:
        # Given a path instead of a file, Pillow memory-maps an uncompressed TIFF, and scrambles one that is rotated.
        with path.open("rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image in a format that Pillow reads. Replace it or remove it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read: {error}. Replace it or remove it.") from error


def read_header(path: Path) -> ImageHeader:
    """Return whether an image file is grey, and its size when upright, without decoding its pixels."""
    with open_image(path) as image:
        # A PNG's EXIF tags may follow its pixels, so its getexif() decodes the whole image to look for them. If the
        # file has no such chunk, the base class's method gives the same result without decoding.
        is_png_without_exif = image.format == "PNG" and b"eXIf" not in path.read_bytes()
        exif = Image.Image.getexif(image) if is_png_without_exif else image.getexif()
        is_grey = image.mode in GREY_MODES
        # Pillow has already turned a TIFF upright.
        if image.format != "TIFF" and exif.get(_EXIF_ORIENTATION, 1) in _QUARTER_TURNS:
            return ImageHeader(is_grey, height=image.width, width=image.height)
        return ImageHeader(is_grey, height=image.height, width=image.width)


def read_image(path: Path) -> Image.Image:
    """Decode an image file, and turn it upright according to its EXIF tags."""
    with open_image(path) as image:
        image.load()
        return ImageOps.exif_transpose(image)


def has_high_bit_depth(image: Image.Image) -> bool:
    """Return whether an image has more than 8 bits a pixel. Pillow's own conversion would clip its values at 255."""
    return image.mode.startswith("I") or image.mode == "F"


def find_value_range(image: Image.Image) -> ValueRange:
    """Return the value that stands for white in an image with more than 8 bits a pixel, and its brightest value.

    In a 16-bit file, white is 65,535. Float and 32-bit files do not say, so the smallest scale that fits is taken.
    """
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    darkest = float(values.min())
    brightest = float(values.max())
    limits = _BRIGHTEST_BY_WHITE.get(image.mode, {})
    white = next((scale for scale, limit in limits.items() if brightest <= limit), WHITE_16_BIT)
    darkest_allowed = -white * _OVERSHOOT / 2 if image.mode == "F" else 0
    if brightest > WHITE_16_BIT or darkest < darkest_allowed:
        raise UserError(
            f"The image's values run from {darkest:g} to {brightest:g}, so it is unclear which are black and white. "
            "Scale them to 0–1, 0–255 or 0–65,535."
        )
    return ValueRange(white, brightest)


def image_to_array(image: Image.Image, shape: Sequence[int], resize_crop: ResizeCrop | None = None) -> np.ndarray:
    """Convert an image to bytes of `shape` (C, H, W). It is turned upright, and transparent pixels become white.

    Without `resize_crop`, the image is scaled to cover H × W and cropped about its centre.
    """
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if has_high_bit_depth(image):
        image = Image.fromarray(to_bytes(np.asarray(image), white=find_value_range(image).white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if channels == 1 and _has_colour(image):
        raise UserError(
            "The image has colour, but the model takes grey images. Convert your images to grey if their colour does "
            "not matter, or else train a model on colour images."
        )
    image = image.convert("L" if channels == 1 else "RGB")
    if resize_crop:
        if math.prod(resize_crop.scaled_size(image.height, image.width)) > MAX_PIXELS:
            raise UserError(
                f"The image is too narrow to scale to the model's size: it has {image.width} × {image.height} pixels. "
                "Crop it or remove it."
            )
        image = resize_crop.apply(image)
    elif image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _has_colour(image: Image.Image) -> bool:
    """Return whether red, green and blue differ in any pixel. A grey picture that was saved as RGB has no colour."""
    return image.mode not in GREY_MODES and bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).any())


def image_key(path: Path, image: Image.Image) -> int:
    """Return a 64-bit hash of an image's pixels at their original size.

    It does not depend on the file's name or tags, on which lossless format it has, or on any setting.
    """
    if image.format in ("JPEG", "MPO"):  # JPEG decoders differ in the last bit, so hash the compressed pixels.
        return content_key(_strip_jpeg_metadata(path.read_bytes()))
    if has_high_bit_depth(image):
        return content_key(np.asarray(image, "<f4").tobytes())
    return content_key(image.convert("RGBA").tobytes())


def _strip_jpeg_metadata(content: bytes) -> bytes:
    """Return a JPEG file's bytes after its leading application segments (FFE0 to FFEF) and comments (FFFE)."""
    start = 2  # after the start-of-image marker
    while content[start] == 0xFF and (0xE0 <= content[start + 1] <= 0xEF or content[start + 1] == 0xFE):
        segment_length = int.from_bytes(content[start + 2 : start + 4], "big")  # without its two-byte marker
        start += 2 + segment_length
    return content[start:]
