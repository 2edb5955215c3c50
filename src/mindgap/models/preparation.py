"""Preprocessing: resizing, cropping and normalising images with values in 0..1 into what a model was trained on."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor, nn
from typing_extensions import TypedDict

from mindgap.data.resize_crop import ResizeCrop
from mindgap.models.classifier import Classifier
from mindgap.support.errors import UserError

MAX_CROP = 1.25  # A few of timm's models want a black margin, and so a crop above 1.
CROP_DECIMALS = 4
LowercaseWord = Annotated[str, Field(pattern="^[a-z]+$")]


class Preprocessing(TypedDict, total=False):
    """A model's preprocessing, as mindgap's files store it. A checkpoint may state only some of the keys.

    Attributes:
        size: The height and the width of the image that the model gets.
        crop: The image is scaled to `size / crop`, rounded down, and its central `size` is kept.
        crop_mode: "center" scales the image's shorter edge to that size, "border" the longer one, and "squash" both.
            "stretch" scales image files twice: to the data's common size, and then bilinearly to this one.
        interpolation: The name of one of Pillow's filters, such as "bicubic".
        mean: A value for each channel, which is subtracted from images in 0..1.
        std: A value for each channel, by which the images are then divided.
    """

    size: Annotated[list[int], Field(min_length=2, max_length=2)]
    crop: float
    crop_mode: LowercaseWord
    interpolation: LowercaseWord
    mean: list[float]
    std: list[float]


def preprocessing_from_settings(model: dict[str, Any]) -> Preprocessing:
    """Return the preprocessing that a run's `model.*` settings ask for. What they leave unset is left out."""
    requested: Any = {key: model[key] for key in Preprocessing.__annotations__ if model.get(key) is not None}
    if input_size := model.get("input_size"):
        requested["size"] = list(input_size) if isinstance(input_size, Sequence) else [input_size, input_size]
    return requested


def preprocessing_to_settings(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the `model.*` settings that ask for this preprocessing.

    The preprocessing may come from a file, and settings can name code to run. So anything but numbers and plain words
    raises a `UserError`.
    """
    try:
        preprocessing = TypeAdapter(Preprocessing).validate_python(preprocessing)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(f"The stored preprocessing is damaged: {first_error['loc']}: {first_error['msg']}.") from None
    settings: dict[str, Any] = {}
    if "size" in preprocessing:
        height, width = preprocessing["size"]
        settings["input_size"] = height if height == width else [height, width]
    return settings | {key: value for key, value in preprocessing.items() if key != "size"}


def preprocessing_to_overrides(preprocessing: Preprocessing) -> list[str]:
    """Return the command-line overrides that ask for this preprocessing, such as "model.input_size=224"."""
    return [
        f"model.{key}={str(value).replace(' ', '')}" for key, value in preprocessing_to_settings(preprocessing).items()
    ]


def crop_fraction(size: int, resize: int) -> float:
    """Return the `crop` setting that matches `Resize(resize)` followed by `CenterCrop(size)`.

    It is `size / resize` to four decimals, rounded such that `int(size / crop)` is exactly `resize`.
    """
    crop = round(size / resize, CROP_DECIMALS)
    if int(size / crop) == resize:
        return crop
    return round(crop - 10**-CROP_DECIMALS, CROP_DECIMALS)


def check_preprocessing(preprocessing: Preprocessing) -> None:
    """Raise a `UserError` if the mean, the standard deviation or the crop is invalid."""
    mean = preprocessing["mean"]
    std = preprocessing["std"]
    if not _is_list_of_numbers(mean) or not _is_list_of_numbers(std) or len(mean) != len(std) or min(std) <= 0:
        raise UserError(
            f"model.mean={mean} model.std={std}: each needs one number for every channel, and std must be above 0."
        )
    crop = preprocessing.get("crop", 1)
    if not isinstance(crop, int | float) or not 0 < crop <= MAX_CROP:
        raise UserError(f"model.crop={crop}: must be a number above 0 and at most {MAX_CROP}, such as 0.875.")


def _is_list_of_numbers(values: object) -> bool:
    """Return whether this is a sequence of one or more numbers."""
    return isinstance(values, Sequence) and bool(values) and all(isinstance(value, int | float) for value in values)


def resize_crop_for(preprocessing: Preprocessing, example_size: Sequence[int] | None = None) -> ResizeCrop | None:
    """Return how to resize and crop an image for a model, or None if its crop mode is "stretch" or is not set.

    Args:
        preprocessing: The model's preprocessing.
        example_size: The height and the width of the data's examples, if the network resizes those itself. The result
            then turns an image file into such an example, and keeps all of the image that the model will see.
    """
    crop_mode = preprocessing.get("crop_mode", "stretch")
    if crop_mode == "stretch":
        return None
    if example_size:
        height, width = example_size
        crop = 1.0
    else:
        height, width = preprocessing["size"]
        crop = preprocessing["crop"]
    # "border" pads with the mean colour, and the other modes with black.
    fill = tuple(round(255 * mean) if crop_mode == "border" else 0 for mean in preprocessing["mean"])
    resize = (int(height / crop), int(width / crop))
    return ResizeCrop((height, width), resize, crop_mode, preprocessing["interpolation"], fill)


class Prepare(nn.Module):
    """The first step of a network, which resizes, crops and normalises a batch of images with values in 0..1.

    Args:
        shape: The (channels, height, width) of one image in the data.
        settings: The preprocessing. Without a `size`, the images are only normalised.
        framed: Whether the images were already resized and cropped when their files were decoded.

    Attributes:
        frame: The module that resizes and crops, which is the identity if there is no need to.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int], settings: Preprocessing, framed: bool = False) -> None:
        super().__init__()
        check_preprocessing(settings)
        self.settings = settings
        channels = len(settings["mean"])
        if len(shape) != 3 or shape[0] not in (1, channels):
            expected = "grey or RGB images" if channels == 3 else f"images of {channels} channel(s)"
            raise UserError(f"This model needs {expected}, but the data's examples have the shape {tuple(shape)}.")
        needs_resizing = "size" in settings and not framed
        self.frame = _make_resizer(settings, shape[1], shape[2]) if needs_resizing else nn.Identity()
        self.register_buffer("mean", _per_channel(settings["mean"]), persistent=False)
        self.register_buffer("std", _per_channel(settings["std"]), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the preprocessed (N, channels, height, width) images. Broadcasting turns grey images into RGB."""
        return (self.frame(images) - self.mean) / self.std


def _make_resizer(preprocessing: Preprocessing, height: int, width: int) -> nn.Module:
    """Return a module that resizes and crops images of this height and width as the preprocessing says."""
    resize_crop = resize_crop_for(preprocessing)
    if resize_crop is None:
        return _BilinearStretch(preprocessing["size"], preprocessing["crop"])
    if (height, width) == resize_crop.resize == resize_crop.size:
        return nn.Identity()
    return _MatrixResizeCrop(resize_crop, height, width)


def _per_channel(values: Sequence[float]) -> Tensor:
    """Return the values as a (channels, 1, 1) tensor, which broadcasts over images."""
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


class _MatrixResizeCrop(nn.Module):
    """Resizes and crops as Pillow does, by two matrix products, which every device and runtime computes alike.

    Attributes:
        vertical: Pillow's interpolation weights, of shape (new height, old height).
        horizontal: The same for the other axis, of shape (old width, new width).
        padding: The fill colour where the image does not reach and 0 elsewhere, or None if that would be all 0.
    """

    vertical: Tensor
    horizontal: Tensor
    padding: Tensor | None

    def __init__(self, resize_crop: ResizeCrop, height: int, width: int) -> None:
        super().__init__()
        vertical = torch.from_numpy(np.array(resize_crop.axis_matrix(0, height, width)))
        horizontal = torch.from_numpy(np.array(resize_crop.axis_matrix(1, height, width)))
        is_covered = vertical.any(dim=1)[:, None] & horizontal.any(dim=1)
        padding = torch.where(is_covered, 0.0, _per_channel(resize_crop.fill) / 255)
        self.register_buffer("vertical", vertical, persistent=False)
        self.register_buffer("horizontal", horizontal.T.contiguous(), persistent=False)
        self.register_buffer("padding", padding if padding.any() else None, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Resize and crop a batch of (N, channels, height, width) images."""
        # Pillow clips what overshoots after each pass. Floats on another scale than 0..1 keep their own range.
        low = images.amin(dim=(1, 2, 3), keepdim=True).clamp(max=0)
        high = images.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1)
        images = (images @ self.horizontal).clamp(low, high)
        images = (self.vertical @ images).clamp(low, high)
        return images if self.padding is None else images + self.padding


class _BilinearStretch(nn.Module):
    """The crop mode "stretch": scales images bilinearly to `size / crop`, and keeps the central `size`."""

    def __init__(self, size: Sequence[int], crop: float) -> None:
        super().__init__()
        self.size = tuple(size)
        self.scaled_size = tuple(int(length / crop) for length in size)

    def forward(self, images: Tensor) -> Tensor:
        """Resize and crop a batch of (N, channels, height, width) images, with antialiasing if the height shrinks."""
        height, width = self.size
        scaled_height, scaled_width = self.scaled_size
        if images.shape[2:] != self.scaled_size:
            shrinks = images.shape[2] > scaled_height
            images = F.interpolate(images, self.scaled_size, mode="bilinear", antialias=shrinks)
        top = round((scaled_height - height) / 2)
        left = round((scaled_width - width) / 2)
        return images[:, :, top : top + height, left : left + width]


def network_preprocessing(network: Classifier) -> Preprocessing:
    """Return what mindgap does to an image before the network's first layer, which may be nothing (an empty dict)."""
    prepare = getattr(network.backbone, "prepare", None)
    return prepare.settings if isinstance(prepare, Prepare) else {}
