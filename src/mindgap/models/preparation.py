"""From 0..1 images to what a model was trained on."""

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

MAX_CROP = 1.25  # a few of timm's models want a black margin, and so a crop above 1
Word = Annotated[str, Field(pattern="^[a-z]+$")]


class Preprocessing(TypedDict, total=False):
    """As files store it. A checkpoint may state only some."""

    size: Annotated[list[int], Field(min_length=2, max_length=2)]  # height and width
    crop: float  # the image is scaled to size / crop, rounded down, and its centre is kept
    crop_mode: Word  # as in `ResizeCrop`; or stretch, which scales files twice: to the data's own size, then to this
    interpolation: Word
    mean: list[float]
    std: list[float]


def from_settings(model: dict[str, Any]) -> Preprocessing:
    """What a model's settings say of it."""
    given: Any = {key: model[key] for key in Preprocessing.__annotations__ if model.get(key) is not None}
    if side := model.get("input_size"):
        given["size"] = list(side) if isinstance(side, Sequence) else [side, side]
    return given


def as_settings(preprocessing: Preprocessing) -> dict[str, Any]:
    """The model's settings that ask for it. Settings can name code, so only numbers and words pass."""
    try:
        preprocessing = TypeAdapter(Preprocessing).validate_python(preprocessing)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"The stored preprocessing is damaged: {first['loc']}: {first['msg']}.") from None
    size = preprocessing.get("size")
    values = {"input_size": size[0] if size[0] == size[1] else list(size)} if size else {}
    return values | {key: value for key, value in preprocessing.items() if key != "size"}


def as_overrides(preprocessing: Preprocessing) -> list[str]:
    return [f"model.{key}={str(value).replace(' ', '')}" for key, value in as_settings(preprocessing).items()]


def crop_for(size: int, resize: int) -> float:
    """The `crop` that scales to exactly `resize`."""
    crop = round(size / resize, 4)
    return crop if int(size / crop) == resize else round(crop - 1e-4, 4)


def checked(preprocessing: Preprocessing) -> Preprocessing:
    mean, std, crop = preprocessing["mean"], preprocessing["std"], preprocessing.get("crop", 1)
    if not _are_numbers(mean) or not _are_numbers(std) or len(mean) != len(std) or min(std) <= 0:
        raise UserError(f"model.mean={mean} model.std={std}: each needs a number for every channel, std above 0.")
    if not _are_numbers([crop]) or not 0 < crop <= MAX_CROP:
        raise UserError(f"model.crop={crop}: must be a number above 0 and at most {MAX_CROP}, such as 0.875.")
    return preprocessing


def _are_numbers(values: object) -> bool:
    return isinstance(values, Sequence) and bool(values) and all(isinstance(value, int | float) for value in values)


def framing_of(preprocessing: Preprocessing, rows: Sequence[int] | None = None) -> ResizeCrop | None:
    """The model's own. Or, for a network that scales `rows` of that height and width itself, the one that makes such a
    row of a file and keeps all that the model will see."""
    if (mode := preprocessing.get("crop_mode", "stretch")) == "stretch":
        return None
    (height, width), crop = (rows, 1) if rows else (preprocessing["size"], preprocessing["crop"])
    fill = tuple(round(255 * value) * (mode == "border") for value in preprocessing["mean"])
    resize = int(height / crop), int(width / crop)
    return ResizeCrop((height, width), resize, mode, preprocessing["interpolation"], fill)


class Prepare(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, shape: Sequence[int], settings: Preprocessing, framed: bool = False) -> None:
        """Rows that are `framed` were scaled and cropped when their files were decoded."""
        super().__init__()
        self.settings, channels = checked(settings), len(settings["mean"])
        if len(shape) != 3 or shape[0] not in (1, channels):
            wanted = "grey or RGB images" if channels == 3 else f"images of {channels} channel(s)"
            raise UserError(f"This model needs {wanted}, but the data have rows of shape {tuple(shape)}.")
        self.frame: nn.Module = nn.Identity()
        if "size" in settings and not framed:
            framing = framing_of(settings)
            if framing is None:
                self.frame = _Stretch(settings["size"], settings["crop"])
            elif not tuple(shape[1:]) == framing.resize == framing.size:
                self.frame = _Frame(framing, *shape[1:])
        for name, values in (("mean", settings["mean"]), ("std", settings["std"])):
            self.register_buffer(name, _per_channel(values), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (self.frame(images) - self.mean) / self.std  # broadcasting makes grey images RGB


def _per_channel(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


class _Frame(nn.Module):
    """A `ResizeCrop` as two products with Pillow's own weights, which every device and runtime computes alike."""

    down: Tensor
    across: Tensor
    margin: Tensor | None

    def __init__(self, framing: ResizeCrop, height: int, width: int) -> None:
        super().__init__()
        down, across = (torch.from_numpy(np.array(framing.along(axis, height, width))) for axis in (0, 1))
        outside = ~(down.any(dim=1)[:, None] & across.any(dim=1))
        margin = outside * _per_channel(framing.fill) / 255
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("across", across.T.contiguous(), persistent=False)
        self.register_buffer("margin", margin if margin.any() else None, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # Pillow clips what overshoots after each pass. Floats on another scale than 0..1 keep their own range.
        low = images.amin(dim=(1, 2, 3), keepdim=True).clamp(max=0)
        high = images.amax(dim=(1, 2, 3), keepdim=True).clamp(min=1)
        images = (self.down @ (images @ self.across).clamp(low, high)).clamp(low, high)
        return images if self.margin is None else images + self.margin


class _Stretch(nn.Module):
    """Always bilinear, and antialiased only where the height shrinks."""

    def __init__(self, size: Sequence[int], crop: float) -> None:
        super().__init__()
        self.size, self.scaled = tuple(size), tuple(int(side / crop) for side in size)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.scaled:
            images = F.interpolate(images, self.scaled, mode="bilinear", antialias=images.shape[2] > self.scaled[0])
        top, left = (round((whole - kept) / 2) for whole, kept in zip(self.scaled, self.size, strict=True))
        return images[:, :, top : top + self.size[0], left : left + self.size[1]]


def preprocessing(network: Classifier) -> Preprocessing:
    """What is done to an image before the network's first layer."""
    prepare = getattr(network.backbone, "prepare", None)
    return prepare.settings if isinstance(prepare, Prepare) else {}
