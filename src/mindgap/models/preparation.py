"""From 0..1 images to what a model was trained on."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import TypedDict

from mindgap.models.classifier import Classifier
from mindgap.support.errors import UserError


class Preprocessing(TypedDict, total=False):
    """As files store it. A checkpoint may state only some."""

    size: list[int]  # height and width
    crop: float  # the share of each side that is kept, about the centre
    mean: list[float]
    std: list[float]


class Prepare(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, shape: Sequence[int], size: Sequence[int], mean: Sequence[float], std: Sequence[float], crop: float = 1.0
    ) -> None:
        super().__init__()
        if not _are_numbers(mean) or not _are_numbers(std) or len(mean) != len(std) or min(std) <= 0:
            raise UserError(f"model.mean={mean} model.std={std}: each needs a number for every channel, std above 0.")
        if not _are_numbers([crop]) or not 0 < crop <= 1:
            raise UserError(f"model.crop={crop}: must be a number above 0 and at most 1, such as 0.875.")
        if len(shape) != 3 or shape[0] not in (1, len(mean)):
            wanted = "grey or RGB images" if len(mean) == 3 else f"images of {len(mean)} channel(s)"
            raise UserError(f"This model needs {wanted}, but the data have rows of shape {tuple(shape)}.")
        self.size, self.crop = tuple(size), crop
        self.settings = Preprocessing(size=list(size), crop=crop, mean=list(mean), std=list(std))
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        scaled = tuple(int(side / self.crop) for side in self.size)
        if images.shape[2:] != scaled:
            images = F.interpolate(images, scaled, mode="bilinear", antialias=images.shape[2] > scaled[0])
        if scaled != self.size:
            top, left = (round((whole - kept) / 2) for whole, kept in zip(scaled, self.size, strict=True))
            images = images[:, :, top : top + self.size[0], left : left + self.size[1]]
        return (images - self.mean) / self.std  # broadcasting makes grey images RGB


def _are_numbers(values: object) -> bool:
    return isinstance(values, Sequence) and bool(values) and all(isinstance(value, int | float) for value in values)


def preprocessing(network: Classifier) -> Preprocessing:
    """What the network does to its inputs before its first layer."""
    prepare = getattr(network.backbone, "prepare", None)
    return prepare.settings if isinstance(prepare, Prepare) else {}


def as_settings(preprocessing: Preprocessing) -> list[str]:
    """The overrides that ask for it."""
    values = {"input_size": size[0]} if (size := preprocessing.get("size")) else {}
    values |= {key: value for key, value in preprocessing.items() if key != "size"}  # type: ignore[misc]
    return [f"model.{key}={str(value).replace(' ', '')}" for key, value in values.items()]
