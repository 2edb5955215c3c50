"""The examples of a task sequence as tensors, fetched and augmented a batch at a time."""

import math
import warnings
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.data.pixels import to_fractions
from mindgap.data.tasks import Task, TaskSequence

# Inputs up to this size are preloaded into one tensor. On CUDA the limit is a quarter of the free memory instead.
RESIDENT_BYTES = 2**30
_EXAMPLES_PRELOADED_AT_ONCE = 4096
# Limits on a chunk, which is what a model gets in one forward pass outside of training.
CHUNK_VALUES = 2**19  # input values in a chunk on a CPU
_ACCELERATOR_FACTOR = 8  # how many times more an accelerator gets
_SMALL_EXAMPLE_VALUES = 1024  # An example with fewer values, such as an MNIST digit, counts as small.
_MAX_SMALL_EXAMPLES = 4096
_MIN_VALUES_OF_LARGE_EXAMPLE = 8192  # Any larger example is budgeted as at least this many values.
# CUDA has read an array by the time that such a copy returns. MPS may read it later, after it has been freed.
DEVICES_WITH_SAFE_NON_BLOCKING_COPY = ("cuda",)


class Examples:
    """One split of all tasks, as tensors. A plugin gets the training split as `context.train`.

    An example is identified by its index in this split, which plugins know as its *row*: `batch.rows` and
    `context.memory.rows(step)` hold such indices. They run in task order, so the examples of tasks 1 to k are the
    first `bounds[k]`. Tasks count from 1. Under rotation or permutation, an image has one index for each task, and
    `fetch` returns it transformed for that task.

    Args:
        sequence: The tasks.
        split: "train", "test" or "unscored". The last holds the real test examples when a run is scored on
            validation examples.

    Attributes:
        labels: Every example's class, as an index into the class names. An int64 tensor on the run's device.
        bounds: The index at which each task starts, followed by the number of examples. Task k has the indices from
            `bounds[k - 1]` up to, but not including, `bounds[k]`.
        origins: The task that each example comes from, as a NumPy array. It differs from the task in which the example
            arrives only for the training examples that `benchmark.blur` deals out.
        shape: The shape of one input: (C, H, W) for images, or (D,) for feature vectors.
        model_input_values: The number of values in one input after the model has scaled it up, or 0 if it does not. Set
            it so that chunks are sized for what the model really computes on.
    """

    def __init__(self, sequence: TaskSequence, split: str) -> None:
        indices_by_task = [getattr(task, split) for task in sequence.tasks]
        self.bounds = [0, *accumulate(map(len, indices_by_task))]
        self.origins = self.tasks_of(np.arange(self.bounds[-1]))
        for number, task in enumerate(sequence.tasks, start=1):
            if split == "train" and task.train_origins is not None:
                self.origins[self.rows(number)] = task.train_origins
        self.shape = tuple(sequence.dataset.inputs.shape[1:])
        self.model_input_values = 0
        self._dataset_inputs = sequence.dataset.inputs
        self._dataset_names = sequence.dataset.names
        self._dataset_indices = np.concatenate(indices_by_task)  # where each example is in the data set
        self._pixel_maps = [_build_pixel_map(task, self.shape) for task in sequence.tasks]
        self._preloaded_inputs: Tensor | None = None
        self.labels = torch.from_numpy(sequence.dataset.labels[self._dataset_indices])

    def rows(self, task: int) -> np.ndarray:
        """Return the indices of one task's examples.

        Args:
            task: The task, counting from 1.

        Returns:
            Consecutive indices, which `fetch` accepts.
        """
        return np.arange(self.bounds[task - 1], self.bounds[task])

    def tasks_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the task that each of some examples belongs to.

        Args:
            rows: The indices of the examples.

        Returns:
            Each example's task, counting from 1.
        """
        return np.searchsorted(self.bounds, rows, side="right")

    def classes_by_task(self, class_count: int) -> Tensor:
        """Return which classes belong to each task. Examples that `benchmark.blur` dealt to a task do not count.

        Args:
            class_count: The number of classes.

        Returns:
            A boolean tensor of shape (tasks, classes), on the run's device.
        """
        belongs = torch.zeros(len(self.bounds) - 1, class_count, dtype=torch.bool)
        belongs[torch.from_numpy(self.origins) - 1, self.labels.cpu()] = True
        return belongs.to(self.labels.device)

    def labels_of(self, indices: np.ndarray) -> Tensor:
        """Return the labels of some examples, without reading their inputs.

        Args:
            indices: The indices of the examples.

        Returns:
            An int64 tensor on the run's device.
        """
        return self.labels[to_device(indices, self.labels.device)]

    def names(self) -> list[str]:
        """Return a name for every example.

        Returns:
            Each example's path within the data, or its number there if it has no file.
        """
        if self._dataset_names is None:
            return [str(index) for index in self._dataset_indices]
        return [self._dataset_names[index] for index in self._dataset_indices]

    def to(self, device: torch.device) -> "Examples":
        """Move the labels to a device, and preload the inputs there too if they fit.

        Inputs that do not fit stay in the data set, which may be memory-mapped, and are read for each batch.

        Args:
            device: Where the model is.

        Returns:
            This object.
        """
        self.labels = self.labels.to(device)
        count = self.bounds[-1]
        limit_bytes = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else RESIDENT_BYTES
        if self._preloaded_inputs is None and count * self._dataset_inputs[0].nbytes <= limit_bytes:
            first_input = self._read_inputs(np.arange(1))  # for its dtype
            self._preloaded_inputs = first_input.new_empty((count, *self.shape), device=device)
            for indices in np.array_split(np.arange(count), math.ceil(count / _EXAMPLES_PRELOADED_AT_ONCE)):
                self._preloaded_inputs[indices[0] : indices[-1] + 1] = self._read_inputs(indices)
        return self

    def fetch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Return the inputs and the labels of some examples, on the run's device.

        Args:
            rows: The indices of N examples, as a NumPy array.
            draws: Uniform random numbers of shape (N, 3), which choose a random crop and flip for each image. If
                None, the images are not augmented.

        Returns:
            The inputs as float32 of shape (N, *shape), and the N labels. Images that are stored as bytes are scaled
            to run from 0 to 1.
        """
        device = self.labels.device
        index = to_device(rows, device)
        if self._preloaded_inputs is None:
            inputs = self._read_inputs(rows).to(device)
        else:
            inputs = self._preloaded_inputs.index_select(0, index)
        if draws is not None:
            inputs = crop_and_flip(inputs, to_device(draws.astype(np.float32), device))
        # Reset the strides. A batch with one channel can count as contiguous while it has channels-last strides, and
        # convolutions would then adopt that layout.
        inputs = inputs.flatten().view(inputs.shape)
        return to_fractions(inputs).float(), self.labels[index]

    def chunks(self, indices: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Fetch any number of examples, in chunks that are small enough for one forward pass.

        Args:
            indices: The indices of the examples.

        Returns:
            An iterator over the (inputs, labels) of each chunk, in order and without augmentation.
        """
        return map(self.fetch, self.chunk_indices(indices))

    def chunk_indices(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Cut indices into chunks, which bound memory use and let activations stay in the processor's cache.

        Args:
            indices: The indices of the examples.

        Returns:
            An iterator over consecutive slices of `indices`.
        """
        chunk_size = examples_per_chunk(max(self._dataset_inputs[0].size, self.model_input_values), self.labels.device)
        return (indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size))

    def _read_inputs(self, indices: np.ndarray) -> Tensor:
        """Read inputs from the data set in their stored dtype, and rotate or permute each as its task requires."""
        inputs = np.asarray(self._dataset_inputs[self._dataset_indices[indices]])
        tasks = self.origins[indices]
        for task in np.unique(tasks):
            pixel_map = self._pixel_maps[task - 1]
            if pixel_map is not None:
                in_task = tasks == task
                originals = inputs[in_task]
                has_source_pixel = pixel_map >= 0  # The other pixels become black.
                transformed = originals.reshape(-1, len(pixel_map)).take(pixel_map, axis=1) * has_source_pixel
                inputs[in_task] = transformed.reshape(originals.shape)
        return torch.from_numpy(inputs)


def examples_per_chunk(values_per_example: int, device: torch.device) -> int:
    """Return how many examples of this size a model should get in one forward pass outside of training."""
    budget = CHUNK_VALUES if device.type == "cpu" else _ACCELERATOR_FACTOR * CHUNK_VALUES
    is_small = values_per_example < _SMALL_EXAMPLE_VALUES
    max_examples = _MAX_SMALL_EXAMPLES if is_small else budget // _MIN_VALUES_OF_LARGE_EXAMPLE
    return max(1, min(budget // values_per_example, max_examples))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device as a tensor, if possible without waiting until the device has finished its work."""
    return torch.from_numpy(array).to(device, non_blocking=device.type in DEVICES_WITH_SAFE_NON_BLOCKING_COPY)


def _build_pixel_map(task: Task, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return a task's rotation or permutation as a lookup table, or None if it leaves its inputs unchanged.

    For each pixel of the transformed image, the table has the flat index of the original pixel, or -1 for black.
    """
    if not task.angle:
        return task.permutation
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torchvision warns about image codecs that are not used here.
        from torchvision.transforms.functional import rotate

    # Nearest-neighbour rotation only moves pixels, so rotating an image of pixel numbers gives the table for every
    # image. The numbers start at 1, because the corners are filled with 0.
    height, width = shape[-2:]
    pixel_numbers = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
    return rotate(pixel_numbers, task.angle).flatten().long().numpy() - 1


def crop_and_flip(images: Tensor, draws: Tensor, padding: int = 4) -> Tensor:
    """Augment each image with its own random crop and horizontal flip.

    Args:
        images: A batch of shape (N, C, H, W).
        draws: Three uniform numbers for each image, which choose the crop's top edge, its left edge and the flip.
        padding: The width of the black border that is added before cropping back to H × W.
    """
    count, _, height, width = images.shape
    offsets = (draws[:, :2] * (2 * padding + 1)).long().clamp_(max=2 * padding)
    top, left = offsets.unbind(1)
    is_flipped = draws[:, 2:] < 0.5

    # The coordinates in the padded image of each crop's pixel rows (N, H) and pixel columns (N, W).
    left_to_right = torch.arange(width, device=images.device)
    ys = top[:, None] + torch.arange(height, device=images.device)
    xs = left[:, None] + torch.where(is_flipped, left_to_right.flip(0), left_to_right)

    padded = F.pad(images, [padding] * 4)
    image_index = torch.arange(count, device=images.device)
    crops = padded[image_index[:, None, None], :, ys[:, :, None], xs[:, None, :]]  # (N, H, W, C)
    return crops.permute(0, 3, 1, 2).contiguous()
