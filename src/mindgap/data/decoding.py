"""Reading one image as a viewer shows it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mindgap.support.errors import UserError

EXTENSIONS = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif")
MAX_PIXELS = 150_000_000
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_EXIF_ORIENTATION = 0x0112


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not an image in a format that Pillow reads.") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from error


def read_header(path: Path) -> tuple[bool, int, int]:
    """Whether the image is grey, and its height and width as shown."""
    with _opened(path) as image:
        # Only for JPEG: in a PNG, looking for EXIF decodes the whole file.
        turned = image.format in ("JPEG", "MPO") and image.getexif().get(_EXIF_ORIENTATION, 1) in (5, 6, 7, 8)
        return (image.mode in GREY_MODES, *(image.size if turned else (image.height, image.width)))


def read_image(path: Path) -> Image.Image:
    with _opened(path) as image:
        image.load()
        return ImageOps.exif_transpose(image)


def as_array(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """(C, H, W) bytes: upright, on white where transparent, scaled to cover H × W and cropped about the centre."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values = np.asarray(image, dtype=np.float32) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(np.nan_to_num(values).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
