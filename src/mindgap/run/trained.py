"""A finished run's model: how it is saved to `model.pt`, and the module that it is loaded as."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mindgap.data.decoding import image_to_array, read_image
from mindgap.data.examples import examples_per_chunk
from mindgap.data.pixels import integer_images_to_bytes, to_fractions
from mindgap.data.resize_crop import ResizeCrop
from mindgap.methods.prediction import FittedReadouts, MemoryFeatures
from mindgap.methods.readouts import NearestClassMean, Readout
from mindgap.models.classifier import Classifier, CosineHead, unit_length
from mindgap.models.eval_mode import eval_mode
from mindgap.models.preparation import network_preprocessing, resize_crop_for
from mindgap.models.weights import match_stored_head_removal
from mindgap.store.migrations import FORMAT
from mindgap.store.tensors import save_tensors
from mindgap.support.errors import UserError

Inputs = Tensor | np.ndarray | str | Path | Image.Image | Sequence[Any]

SERVED = "served"  # a name for the one read-out that a finished model has

# Training images with values below this were on a scale of about 0..1 or normalised, and not on one of 0..255.
_MAX_UNIT_SCALE_VALUE = 16


def save_model(
    path: Path, live: Classifier, served: Classifier, memory: tuple[Tensor, Tensor], shape: Sequence[int]
) -> None:
    """Write a run's `model.pt`.

    Args:
        path: The file to write.
        live: The network that was trained.
        served: The network that the run predicts with, which is `live` itself or an average of its weights.
        memory: The features and labels of the stored examples that a class-mean read-out needs. They may be empty.
        shape: The shape of one example in the run's data.
    """
    content = {
        "format": FORMAT,
        "classes": live.classes,
        "shape": [live.facts.get("channels", shape[0]), *shape[1:]],  # The network may take grey data as colour.
        "memory": [tensor.cpu() for tensor in memory],
        **live.facts,
        "preprocessing": network_preprocessing(live),
        "state_dict": served.state_dict_with_merged_mask(),
        "live_state_dict": live.state_dict_with_merged_mask(),
    }
    save_tensors(path, content)


def stored_resize_crop(saved: Mapping[str, Any]) -> ResizeCrop | None:
    """Return how an image file is resized and cropped for the model in a `model.pt`. None means it is stretched."""
    # "framed" says that files were cropped straight to the model's input size. Otherwise they got the data's size.
    stored_size = None if saved["framed"] else saved["shape"][1:]
    return resize_crop_for(saved["preprocessing"], stored_size)


def input_range(inputs: np.ndarray) -> list[float]:
    """Return the smallest and the largest value that the network gets from these data. Bytes are scaled to 0..1."""
    return [0.0, 1.0] if inputs.dtype == np.uint8 else [float(inputs.min()), float(inputs.max())]


class LinearForm(NamedTuple):
    """A read-out written as a linear layer on the backbone's features.

    Attributes:
        weight: Of shape (classes, features).
        bias: Of shape (classes,).
        allowed: For each class, whether it can be predicted.
    """

    weight: Tensor
    bias: Tensor
    allowed: Tensor


@torch.no_grad()
def linear_form(network: Classifier, readout: Readout, features: Tensor, labels: Tensor) -> LinearForm:
    """Return a linear layer that ranks the classes as the network's head, or the nearest class mean, does.

    It gives the very same scores too, unless the read-out first scales the features to length 1. `features` and
    `labels` are the examples from which class means are computed.
    """
    if isinstance(readout, NearestClassMean) and len(labels):
        # The scores are linear in the features. So the zero vector gives the bias, and the unit vectors the weights.
        width = network.backbone.width
        unit_vectors_then_zero = torch.eye(width + 1, width, dtype=torch.float64)
        scores = readout.fit(network, features.double(), labels)(unit_vectors_then_zero)
        bias = scores[-1]  # It is -inf for a class without examples.
        weight = (scores[:-1] - bias).T
        return LinearForm(weight.float(), bias.float(), bias.isfinite())
    if isinstance(network.head, CosineHead):
        return LinearForm(unit_length(network.head.weight), torch.zeros(len(network.classes)), network.allowed)
    return LinearForm(network.head.weight, network.head.bias, network.allowed)


class TrainedModel(nn.Module):
    """The model of a finished run, which predicts exactly as the run did at its end.

    Get one from `mindgap.load`, rather than from this constructor. It is a `torch.nn.Module` in evaluation mode, which
    you can move to another device. Use `predict` for class names, and call the model itself for scores. It resizes and
    normalises images by itself, so do not normalise them beforehand.

    Args:
        network: A network with the run's architecture. The saved weights are loaded into it.
        readout: The run's way of turning the network's features into scores, such as its head or class means.
        saved: The contents of the run's `model.pt`.

    Attributes:
        classes (list[str]): The class names, in the order of the scores.
        shape (tuple[int, ...]): The shape of one example: (channels, height, width) for images, or (features,).
        input_range (list[float] | None): The smallest and the largest value in the run's data, with bytes counted as
            0 to 1. It is None for some models of old releases.
        network (torch.nn.Module): The backbone and the head, with the weights that the run predicts with.

    Example:
        ```python
        import torch

        import mindgap

        run = mindgap.train(["strategy=er", "tasks=2", "steps=10", "model.hidden=[32]", "logger=none"])
        model = mindgap.load(run.folder)

        images = torch.rand(4, *model.shape)
        scores = model(images)  # One row for each image, and one column for each class.
        assert model.predict(images) == [model.classes[index] for index in scores.argmax(dim=1)]
        ```
    """

    # The backbone features and labels of the stored examples from which a read-out computes class means.
    features: Tensor
    labels: Tensor

    def __init__(self, network: Classifier, readout: Readout, saved: dict[str, Any]) -> None:
        super().__init__()
        match_stored_head_removal(network, saved["state_dict"])
        network.load_state_dict(saved["state_dict"])
        self.network = network
        self.readout = readout
        self.classes: list[str] = saved["classes"]
        self.shape: tuple[int, ...] = tuple(saved["shape"])
        self.input_range: list[float] | None = saved["input_range"]
        self.resize_crop = stored_resize_crop(saved)
        memory_features, memory_labels = saved["memory"]
        self.register_buffer("features", memory_features)
        self.register_buffer("labels", memory_labels)
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute the class scores of a batch. Unlike `predict`, this does not check the range of the values.

        Args:
            inputs: A batch of shape (N, *shape), on the scale of the run's data. If those were image files or bytes,
                pass floats from 0 to 1, or bytes.

        Returns:
            The scores, of shape (N, number of classes), in the order of `classes`. The highest is the prediction.

        Raises:
            UserError: The batch has another shape.
        """
        self._require_shape(inputs.shape)
        fitted = FittedReadouts(self.network, {SERVED: self.readout}, MemoryFeatures(self.features, self.labels))
        return fitted.predict([self.as_floats(inputs)])[SERVED]

    def predict(self, inputs: Inputs) -> list[str]:
        """Predict the class of each example, reading it as the run read its training data.

        Args:
            inputs: One image file or PIL image, a list of those, or an array, tensor or list of examples in the form
                that the run's data had. Images in an array can have their channels first or last. A model for colour
                images also takes grey ones. A large batch is processed in chunks.

        Returns:
            The name of the predicted class of each example.

        Raises:
            UserError: An image cannot be read, the shape does not fit, a value is not finite, or the values lie far
                outside the range of the run's data, as those of normalised images do.
        """
        batch = self._as_batch(inputs)
        return [self.classes[index] for index in self.predict_indices(batch, np.arange(len(batch)))]

    def predict_indices(self, inputs: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Predict class indices for some examples of an array, without the conversions and checks of `predict`.

        Args:
            inputs: An array of shape (N, *shape), exactly like the run's data. It may be memory-mapped, because only
                one chunk is read at a time.
            indices: The positions in `inputs` of the examples to predict.

        Returns:
            For each of those examples, the index of its predicted class in `classes`.
        """
        chunk_size = self.examples_per_chunk
        predictions = [np.empty(0, np.int64)]  # This lets an empty batch be concatenated.
        with eval_mode(self):
            for start in range(0, len(indices), chunk_size):
                chunk = torch.from_numpy(inputs[indices[start : start + chunk_size]]).to(self.features.device)
                predictions.append(self(chunk).argmax(dim=1).cpu().numpy())
        return np.concatenate(predictions)

    def as_floats(self, inputs: Tensor) -> Tensor:
        """Convert a batch to what the network takes. Calling the model does this for you.

        Args:
            inputs: A batch of bytes or floats.

        Returns:
            The batch as float32. Image bytes are scaled to 0..1, and grey images get three channels for a colour model.
        """
        floats = (to_fractions(inputs) if self._scales_bytes else inputs).float()
        return floats.repeat(1, 3, 1, 1) if self._is_grey_batch_for_colour_model(floats.shape) else floats

    @property
    def examples_per_chunk(self) -> int:
        """The number of examples that `predict` processes at a time, to limit the memory that it needs."""
        values_per_example = max(math.prod(self.shape), self.network.backbone.model_input_values)
        return examples_per_chunk(values_per_example, self.features.device)

    @property
    def _takes_images(self) -> bool:
        return len(self.shape) == 3

    @property
    def _scales_bytes(self) -> bool:
        """Whether bytes stand for 0..1. They do not in vectors, nor if the run had float images of 0..255."""
        return self._takes_images and self.input_range is not None and self.input_range[1] < _MAX_UNIT_SCALE_VALUE

    def _as_batch(self, inputs: Inputs) -> np.ndarray:
        """Convert anything that `predict` takes to a checked array of shape (N, *shape), of bytes or float32."""
        if isinstance(inputs, str | Path | Image.Image):
            inputs = [inputs]
        if isinstance(inputs, Tensor):
            if inputs.is_floating_point():
                inputs = inputs.float()  # NumPy has no bfloat16.
            batch = inputs.numpy(force=True)
        elif isinstance(inputs, np.ndarray):
            batch = inputs
        else:
            batch = np.array([self._as_example(item) for item in inputs])
        if len(batch) == 0:
            return np.empty(0, np.float32)

        if self._takes_images:
            batch = self._standardise_images(batch)
        self._require_shape(batch.shape)
        if not np.isfinite(batch).all():
            raise UserError("The inputs have a value that is not finite.")
        self._require_training_scale(batch)
        return np.array(batch, np.uint8 if batch.dtype == np.uint8 else np.float32)

    def _as_example(self, item: Any) -> np.ndarray:
        """Return one item of a list as an array. An image file or a PIL image is resized as in training."""
        if not isinstance(item, str | Path | Image.Image):
            return np.asarray(item)
        if not self._takes_images:
            raise UserError(f"The model takes vectors of {self.shape[0]} numbers, not images.")
        if isinstance(item, Image.Image):
            return image_to_array(item, self.shape, self.resize_crop)
        image = read_image(Path(item))
        try:
            return image_to_array(image, self.shape, self.resize_crop)
        except UserError as error:
            raise UserError(f"{item}: {error}") from error

    def _standardise_images(self, images: np.ndarray) -> np.ndarray:
        """Return images as (N, channels, height, width), with whole pixel values as bytes if the model scales those."""
        channels, height, width = self.shape
        if images.ndim == 3 and channels == 1:
            images = images[:, None]
        has_channels_last = images.shape[1:] != self.shape and images.shape[1:] == (height, width, channels)
        if has_channels_last:
            images = images.transpose(0, 3, 1, 2)
        return integer_images_to_bytes(images) if self._scales_bytes else images

    def _is_grey_batch_for_colour_model(self, batch_shape: Sequence[int]) -> bool:
        takes_colour = self._takes_images and self.shape[0] == 3
        return takes_colour and tuple(batch_shape[1:]) == (1, *self.shape[1:])

    def _require_shape(self, batch_shape: Sequence[int]) -> None:
        """Raise unless the model can take a batch of this shape."""
        if tuple(batch_shape[1:]) != self.shape and not self._is_grey_batch_for_colour_model(batch_shape):
            sizes = ", ".join(map(str, self.shape))
            raise UserError(f"The model takes a batch of shape (N, {sizes}), not {tuple(batch_shape)}.")

    def _require_training_scale(self, batch: np.ndarray) -> None:
        """Raise if the batch's values are on another scale than the run's data, as normalised images would be."""
        if self.input_range is None:
            return
        trained_min, trained_max = self.input_range
        trained_span = trained_max - trained_min
        extremes = np.array([batch.min(), batch.max()])
        batch_min, batch_max = map(float, to_fractions(extremes) if self._scales_bytes else extremes)

        # Bicubic resizing overshoots a little, and vectors have outliers.
        margin = trained_span / 4 if self._takes_images else trained_span
        is_out_of_range = batch_min < trained_min - margin or batch_max > trained_max + margin
        # Images of 0..1 lie within the range of a model that was trained on 0..255, but use almost none of it.
        is_too_faint = self._takes_images and not self._scales_bytes and 0 < batch_max - batch_min < trained_span / 100
        if is_out_of_range or is_too_faint:
            raise UserError(
                f"These inputs range from {batch_min:.3g} to {batch_max:.3g}, but the run's data ranged from "
                f"{trained_min:.3g} to {trained_max:.3g}. Pass them on that scale, and not normalised already. "
                "To score them as they are, call the model itself."
            )
