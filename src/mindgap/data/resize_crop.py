"""Scaling and cropping an image to a model's input size, pixel for pixel as timm and torchvision do."""

from dataclasses import dataclass

from PIL import Image

CROP_MODES = ("center", "squash", "border")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
HeightWidth = tuple[int, int]


@dataclass(frozen=True)
class ResizeCrop:
    """A model's preprocessing: scale an image to about `resize`, and then keep the central `size` of it.

    Attributes:
        size: The height and width of the result.
        resize: The height and width to scale to, before cropping.
        crop_mode: "center" keeps the aspect ratio and covers `resize`. "border" keeps the aspect ratio and fits
            inside `resize`. "squash" stretches the image to exactly `resize`.
        interpolation: One of `INTERPOLATIONS`.
        fill: For each channel, the byte that fills any area that the scaled image does not cover.
    """

    size: HeightWidth
    resize: HeightWidth
    crop_mode: str
    interpolation: str
    fill: tuple[int, ...]

    def scaled_size(self, height: int, width: int) -> HeightWidth:
        """Return the height and width to which an image of this size is scaled, before it is cropped."""
        if self.crop_mode == "squash":
            return self.resize
        target_height, target_width = self.resize
        if self.crop_mode == "center" and target_height == target_width:  # torchvision rounds down in this case.
            short_side = min(height, width)
            return target_height * height // short_side, target_width * width // short_side
        ratios = (height / target_height, width / target_width)
        ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def apply(self, image: Image.Image) -> Image.Image:
        """Return the image scaled and cropped to `size`."""
        crop_height, crop_width = self.size
        scaled_height, scaled_width = self.scaled_size(image.height, image.width)
        scaled = image.resize((scaled_width, scaled_height), Image.Resampling[self.interpolation.upper()])
        top = _centred_crop_start(scaled_height, crop_height)
        left = _centred_crop_start(scaled_width, crop_width)
        canvas = Image.new(image.mode, (crop_width, crop_height), self.fill[: len(image.getbands())])
        canvas.paste(scaled, (-left, -top))
        return canvas

    def axis_matrix(self, axis: int, height: int, width: int) -> Image.Image:
        """Return the scaling and cropping of a `height` × `width` image along one axis, as a matrix.

        Entry (i, j) is the weight of input line j in output line i, where lines are pixel rows for axis 0 and pixel
        columns for axis 1. The matrix is a float image, because it is found by resizing an identity matrix.
        """
        input_length = (height, width)[axis]
        scaled_length = self.scaled_size(height, width)[axis]
        crop_length = self.size[axis]
        identity = Image.new("F", (input_length, input_length))
        for line in range(input_length):
            identity.putpixel((line, line), 1.0)
        weights = identity.resize((input_length, scaled_length), Image.Resampling[self.interpolation.upper()])
        start = _centred_crop_start(scaled_length, crop_length)
        return weights.crop((0, start, input_length, start + crop_length))


def _centred_crop_start(length: int, crop_length: int) -> int:
    """Return where a centred crop starts along one axis. It is negative if the crop is longer than the image."""
    if length >= crop_length:
        return round((length - crop_length) / 2)
    return -((crop_length - length) // 2)
