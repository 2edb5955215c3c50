"""Scaling and cropping an image to a model's size, pixel for pixel as timm and torchvision do."""

from dataclasses import dataclass

from PIL import Image

CROP_MODES = ("center", "squash", "border")
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
Sides = tuple[int, int]  # height and width


@dataclass(frozen=True)
class ResizeCrop:
    """An image is scaled so that it covers `resize` (center), becomes it (squash) or fits into it (border). Then the
    central `size` is kept."""

    size: Sides
    resize: Sides
    crop_mode: str
    interpolation: str
    fill: tuple[int, ...]  # for each channel, the byte that shows where the image does not reach

    def scaled(self, height: int, width: int) -> Sides:
        if self.crop_mode == "squash":
            return self.resize
        if self.crop_mode == "center" and self.resize[0] == self.resize[1]:  # torchvision rounds down
            side, short = self.resize[0], min(height, width)
            return side * height // short, side * width // short
        ratio = (max if self.crop_mode == "border" else min)(height / self.resize[0], width / self.resize[1])
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def apply(self, image: Image.Image) -> Image.Image:
        scaled = self.scaled(image.height, image.width)
        top, left = map(_start, scaled, self.size)
        canvas = Image.new(image.mode, self.size[::-1], self.fill[: len(image.getbands())])
        canvas.paste(image.resize(scaled[::-1], Image.Resampling[self.interpolation.upper()]), (-left, -top))
        return canvas

    def along(self, axis: int, height: int, width: int) -> Image.Image:
        """What `apply` does along one axis as a matrix: how much each new line takes from each old one."""
        old, scaled, kept = (height, width)[axis], self.scaled(height, width)[axis], self.size[axis]
        identity = Image.new("F", (old, old))
        for line in range(old):
            identity.putpixel((line, line), 1.0)
        start = _start(scaled, kept)
        weights = identity.resize((old, scaled), Image.Resampling[self.interpolation.upper()])
        return weights.crop((0, start, old, start + kept))


def _start(whole: int, kept: int) -> int:
    """Of the central part. It is negative where the image is too small."""
    return round((whole - kept) / 2) if whole >= kept else -((kept - whole) // 2)
