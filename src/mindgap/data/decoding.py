"""Reading one image as a viewer shows it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mindgap.data.keys import content_key
from mindgap.data.pixels import to_bytes
from mindgap.data.resize_crop import ResizeCrop
from mindgap.support.errors import UserError

MAX_PIXELS = 150_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_EXIF_ORIENTATION = 0x0112
_OVERSHOOT = 0.5  # of the full scale: resampling leaves floats outside their range
# By mode, the values below 65,535 that may stand for white, each with the brightest value that it allows.
_SMALL_SCALES: dict[str, dict[int, float]] = {"F": {1: 1 + _OVERSHOOT, 255: 280.5}, "I": {255: 255}}


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is turned.
        with path.open("rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image in a format that Pillow reads.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from error


def read_header(path: Path) -> tuple[bool, int, int]:
    """Whether the image is grey, and its height and width as shown."""
    with opened(path) as image:
        # Pillow turns a TIFF itself. A PNG may have its tags after the pixels, and finding those decodes it all.
        early = image.format == "PNG" and b"eXIf" not in path.read_bytes()
        exif = Image.Image.getexif(image) if early else image.getexif()
        turned = image.format != "TIFF" and exif.get(_EXIF_ORIENTATION, 1) in (5, 6, 7, 8)
        return (image.mode in GREY_MODES, *(image.size if turned else (image.height, image.width)))


def read_image(path: Path) -> Image.Image:
    with opened(path) as image:
        image.load()
        return ImageOps.exif_transpose(image)


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a pixel. Pillow's own conversion would clip those at 255."""
    return image.mode.startswith("I") or image.mode == "F"


def full_scale(image: Image.Image) -> tuple[int, float]:
    """The value that stands for white in a deep image, and its brightest value. Only 16-bit files state the first."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    scales = _SMALL_SCALES.get(image.mode, {})
    white = next((scale for scale, limit in scales.items() if high <= limit), 65535)
    if high > 65535 or low < -white * (_OVERSHOOT / 2 if image.mode == "F" else 0):
        raise UserError(f"The image's values run from {low:g} to {high:g}. Scale them to 0–1, 0–255 or 0–65,535.")
    return white, high


def as_array(image: Image.Image, shape: Sequence[int], framing: ResizeCrop | None = None) -> np.ndarray:
    """(C, H, W) bytes: upright, and on white where transparent. Without a `framing`, the image is scaled to cover
    H × W and cropped about the centre."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if is_deep(image):
        image = Image.fromarray(to_bytes(np.asarray(image), white=full_scale(image)[0]))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if channels == 1 and image.mode not in GREY_MODES and np.ptp(np.asarray(image.convert("RGB")), axis=2).any():
        raise UserError(
            "The image has colour, and the model takes grey images. Convert your images to grey if their colour does "
            "not matter, or else train a model on colour images."
        )
    image = image.convert("L" if channels == 1 else "RGB")
    if framing:
        if math.prod(framing.scaled(image.height, image.width)) > MAX_PIXELS:
            raise UserError(f"The image is too narrow to scale: {image.width} × {image.height} pixels.")
        image = framing.apply(image)
    elif image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def image_key(path: Path, image: Image.Image) -> int:
    """From the pixels at their own size, so that no name, tag, lossless format or setting has a say."""
    if image.format in ("JPEG", "MPO"):  # decoders differ in the last bit, so the coded pixels count
        content, start = path.read_bytes(), 2
        while content[start] == 0xFF and (0xE0 <= content[start + 1] <= 0xEF or content[start + 1] == 0xFE):
            start += 2 + int.from_bytes(content[start + 2 : start + 4], "big")  # past a segment of metadata
        return content_key(content[start:])
    return content_key(np.asarray(image, "<f4").tobytes() if is_deep(image) else image.convert("RGBA").tobytes())
