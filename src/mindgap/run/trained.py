"""A finished run's model: `model.pt`, and the module that it loads as."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mindgap.data.decoding import as_array, read_image
from mindgap.data.examples import chunk_rows
from mindgap.data.pixels import to_fractions, whole_as_bytes
from mindgap.data.resize_crop import ResizeCrop
from mindgap.methods.readouts import NearestClassMean, Readout
from mindgap.models.classifier import Classifier, CosineHead, unit_length
from mindgap.models.eval_mode import eval_mode
from mindgap.models.preparation import framing_of, preprocessing
from mindgap.models.weights import follow_layout
from mindgap.store.migrations import FORMAT
from mindgap.store.tensors import save_tensors
from mindgap.support.errors import UserError

Inputs = Tensor | np.ndarray | str | Path | Image.Image | Sequence[Any]


def save_trained(
    path: Path, live: Classifier, read_out: Classifier, memory: tuple[Tensor, Tensor], shape: Sequence[int]
) -> None:
    """`read_out` is the network that the run predicts with: `live` itself, or its average."""
    shape = [live.facts.get("channels", shape[0]), *shape[1:]]
    content = {"format": FORMAT, "classes": live.classes, "shape": shape, "memory": [m.cpu() for m in memory]}
    content |= live.facts | {"preprocessing": preprocessing(live)}
    save_tensors(path, content | {"state_dict": read_out.settled_state(), "live_state_dict": live.settled_state()})


def file_framing(saved: Mapping[str, Any]) -> ResizeCrop | None:
    """How an image file becomes a row for the model in this `model.pt`."""
    return framing_of(saved.get("preprocessing", {}), None if saved.get("framed") else saved["shape"][1:])


def input_range(inputs: np.ndarray) -> list[float]:
    """The least and the greatest value that the network gets."""
    return [0.0, 1.0] if inputs.dtype == np.uint8 else [float(inputs.min()), float(inputs.max())]


@torch.no_grad()
def linear_form(network: Classifier, readout: Readout, features: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """A weight and a bias that rank the classes as the head or the class means do, and which classes can be answers.

    They give the very scores too, unless the read-out first scales the features to length 1."""
    if isinstance(readout, NearestClassMean) and len(labels):
        width = network.backbone.width
        scores = readout.fit(network, features.double(), labels)(torch.eye(width + 1, width, dtype=torch.float64))
        return (scores[:-1] - scores[-1]).T.float(), scores[-1].float(), scores[-1].isfinite()
    if isinstance(network.head, CosineHead):
        return unit_length(network.head.weight), torch.zeros(len(network.classes)), network.allowed
    return network.head.weight, network.head.bias, network.allowed


class TrainedModel(nn.Module):
    """Predicts as the run's read-out did. Calling it on floats of shape (N, *shape), 0..1 for images, gives scores."""

    features: Tensor
    labels: Tensor

    def __init__(self, network: Classifier, readout: Readout, saved: dict[str, Any]) -> None:
        super().__init__()
        follow_layout(network, saved["state_dict"])
        network.load_state_dict(saved["state_dict"])
        self.network, self.readout = network, readout
        self.classes: list[str] = saved["classes"]
        self.shape: tuple[int, ...] = tuple(saved["shape"])
        self.input_range: list[float] | None = saved["input_range"]
        self.framing = file_framing(saved)
        self.register_buffer("features", saved["memory"][0])
        self.register_buffer("labels", saved["memory"][1])
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        self._require_shape(inputs.shape)
        features = self.network.backbone(self.as_floats(inputs))
        return self.readout.fit(self.network, self.features, self.labels)(features)

    def as_floats(self, inputs: Tensor) -> Tensor:
        floats = (to_fractions(inputs) if self._takes_fractions else inputs).float()
        return floats.repeat(1, 3, 1, 1) if self._are_grey_for_colour(floats.shape) else floats

    @property
    def chunk_rows(self) -> int:
        return chunk_rows(max(math.prod(self.shape), self.network.backbone.row_values), self.features.device)

    def predict(self, inputs: Inputs) -> list[str]:
        """Class names for a batch, or for image files or PIL images. Each is read as in training."""
        batch = self._as_batch(inputs).numpy()
        return [self.classes[place] for place in self.answers(batch, np.arange(len(batch)))]

    def answers(self, inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The places in `classes` for some rows of an array in the run's own form, which may lie on disk."""
        places = [np.empty(0, np.int64)]
        with eval_mode(self):
            for start in range(0, len(rows), self.chunk_rows):
                chunk = torch.from_numpy(inputs[rows[start : start + self.chunk_rows]]).to(self.features.device)
                places.append(self(chunk).argmax(dim=1).cpu().numpy())
        return np.concatenate(places)

    @property
    def _takes_fractions(self) -> bool:
        """Whether bytes stand for 0..1. They do not in vectors, nor if the run had float images of 0..255."""
        return len(self.shape) == 3 and self.input_range is not None and self.input_range[1] < 16

    def _as_batch(self, inputs: Inputs) -> Tensor:
        if isinstance(inputs, str | Path | Image.Image):
            inputs = [inputs]
        if isinstance(inputs, Tensor):
            inputs = (inputs.float() if inputs.is_floating_point() else inputs).numpy(force=True)
        elif not isinstance(inputs, np.ndarray):
            inputs = np.array([self._as_row(item) for item in inputs])
        if not len(inputs):
            return torch.empty(0)
        if len(self.shape) == 3:
            inputs = self._as_images(inputs)
        self._require_shape(inputs.shape)
        if not np.isfinite(inputs).all():
            raise UserError("The inputs have a value that is not finite.")
        self._check_scale(inputs)
        return torch.from_numpy(np.array(inputs, np.uint8 if inputs.dtype == np.uint8 else np.float32))

    def _as_row(self, item: Any) -> np.ndarray:
        if not isinstance(item, str | Path | Image.Image):
            return np.asarray(item)
        if len(self.shape) != 3:
            raise UserError(f"The model takes vectors of {self.shape[0]} numbers, not images.")
        if isinstance(item, Image.Image):
            return as_array(item, self.shape, self.framing)
        image = read_image(Path(item))
        try:
            return as_array(image, self.shape, self.framing)
        except UserError as error:
            raise UserError(f"{item}: {error}") from error

    def _as_images(self, images: np.ndarray) -> np.ndarray:
        images = images[:, None] if images.ndim == 3 and self.shape[0] == 1 else images
        if images.shape[1:] != self.shape and images.shape[1:] == (*self.shape[1:], self.shape[0]):
            images = images.transpose(0, 3, 1, 2)
        return whole_as_bytes(images) if self._takes_fractions else images

    def _are_grey_for_colour(self, shape: Sequence[int]) -> bool:
        return len(self.shape) == 3 and self.shape[0] == 3 and tuple(shape[1:]) == (1, *self.shape[1:])

    def _require_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape[1:]) != self.shape and not self._are_grey_for_colour(shape):
            raise UserError(f"The model takes a batch of shape (N, {str(self.shape)[1:]}, not {tuple(shape)}.")

    def _check_scale(self, inputs: np.ndarray) -> None:
        if self.input_range is None:
            return
        (low, high), extremes = self.input_range, np.array([inputs.min(), inputs.max()])
        least, most = map(float, to_fractions(extremes) if self._takes_fractions else extremes)
        span, are_images = high - low, len(self.shape) == 3
        slack = span / 4 if are_images else span  # bicubic resizing overshoots, and vectors have outliers
        too_faint = are_images and not self._takes_fractions and 0 < most - least < span / 100
        if least < low - slack or most > high + slack or too_faint:
            raise UserError(
                f"These inputs lie in {least:.3g}..{most:.3g}, but the run's lay in {low:.3g}..{high:.3g}. Pass them "
                "as the run's data were, not normalised already. To score them as they are, call the model itself."
            )
