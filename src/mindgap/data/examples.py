"""The examples of a task sequence as tensors, fetched and augmented a batch at a time."""

import warnings
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.data.pixels import to_fractions
from mindgap.data.tasks import Task, TaskSequence

RESIDENT_BYTES = 2**30  # beyond this, rows stay in the mapped source and are fetched on demand
CHUNK_VALUES = 2**19


class Examples:
    """One side (`train`, `test` or `unscored`) of all tasks. Rows are numbered in task order, so 1..k are a prefix."""

    def __init__(self, sequence: TaskSequence, side: str) -> None:
        rows = [getattr(task, side) for task in sequence.tasks]
        self.bounds = [0, *accumulate(map(len, rows))]
        self.shape = tuple(sequence.dataset.inputs.shape[1:])
        self._source, self._source_rows = sequence.dataset.inputs, np.concatenate(rows)
        self._names = sequence.dataset.names
        self._pixel_maps = [_pixel_map(task, self.shape) for task in sequence.tasks]
        self.row_values = 0  # how many values a row has inside the model, if that scales it up
        self._resident: Tensor | None = None
        self.labels = torch.from_numpy(sequence.dataset.labels[self._source_rows])

    def rows(self, task: int) -> np.ndarray:
        return np.arange(self.bounds[task - 1], self.bounds[task])

    def tasks_of(self, rows: np.ndarray) -> np.ndarray:
        """They count from 1."""
        return np.searchsorted(self.bounds, rows, side="right")

    def labels_of(self, rows: np.ndarray) -> Tensor:
        return self.labels[_sent(rows, self.labels.device)]

    def names(self) -> list[str]:
        """Each row's path within its data, or its number there."""
        return [str(row) if self._names is None else self._names[row] for row in self._source_rows]

    def to(self, device: torch.device) -> "Examples":
        """Hold the labels on `device`, and the transformed inputs too if they fit."""
        self.labels = self.labels.to(device)
        count = self.bounds[-1]
        limit = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else RESIDENT_BYTES
        if self._resident is None and count * self._source[0].nbytes <= limit:
            self._resident = self._read(np.arange(1)).new_empty((count, *self.shape), device=device)
            for rows in np.array_split(np.arange(count), -(-count // 4096)):
                self._resident[rows[0] : rows[-1] + 1] = self._read(rows)
        return self

    def fetch(self, rows: np.ndarray, draws: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Float inputs (bytes become 0..1) and labels. With `draws`, images are cropped and flipped."""
        index = _sent(rows, self.labels.device)
        inputs = self._read(rows).to(index.device) if self._resident is None else self._resident.index_select(0, index)
        if draws is not None:
            inputs = crop_and_flip(inputs, _sent(draws.astype(np.float32), index.device))
        # One channel can be contiguous with channels-last strides, and convolutions would adopt that layout.
        inputs = inputs.flatten().view(inputs.shape)
        return to_fractions(inputs).float(), self.labels[index]

    def chunks(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.fetch, self.split(rows))

    def split(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Into pieces small enough that activations stay in the cache, and memory use is bounded."""
        size = chunk_rows(max(self._source[0].size, self.row_values), self.labels.device)
        return (rows[start : start + size] for start in range(0, len(rows), size))

    def _read(self, rows: np.ndarray) -> Tensor:
        inputs = np.asarray(self._source[self._source_rows[rows]])
        tasks = self.tasks_of(rows) - 1
        for task in np.unique(tasks):
            if (pixel_map := self._pixel_maps[task]) is not None:
                chosen = inputs[tasks == task]
                moved = chosen.reshape(-1, len(pixel_map)).take(pixel_map, axis=1) * (pixel_map >= 0)
                inputs[tasks == task] = moved.reshape(chosen.shape)
        return torch.from_numpy(inputs)


def chunk_rows(row_values: int, device: torch.device) -> int:
    """How many rows of that size a model gets at once."""
    values = CHUNK_VALUES if device.type == "cpu" else 8 * CHUNK_VALUES
    return max(1, min(values // row_values, 4096 if row_values < 1024 else values // 8192))


def _sent(array: np.ndarray, device: torch.device) -> Tensor:
    """CUDA has read the array by the time that a copy returns. MPS may read it later, when it is gone."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def _pixel_map(task: Task, shape: tuple[int, ...]) -> np.ndarray | None:
    """For each pixel of the task's view, the source pixel it shows, or -1 for black."""
    if not task.angle:
        return task.permutation
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torchvision warns about image codecs that are not used here
        from torchvision.transforms.functional import rotate

    # Nearest-neighbour rotation only moves pixels, so rotating their numbers once does for every image.
    numbers = torch.arange(1, shape[-2] * shape[-1] + 1, dtype=torch.float32).view(1, *shape[-2:])
    return rotate(numbers, task.angle).flatten().long().numpy() - 1


def crop_and_flip(images: Tensor, draws: Tensor, padding: int = 4) -> Tensor:
    """Shift and mirror each of (N, C, H, W) `images` as its three uniform `draws` (down, across, flip) say."""
    count, _, height, width = images.shape
    top, left = (draws[:, :2] * (2 * padding + 1)).long().clamp_(max=2 * padding).unbind(1)
    each, down, across = (torch.arange(size, device=images.device) for size in (count, height, width))
    rows = top[:, None] + down
    columns = left[:, None] + torch.where(draws[:, 2:] < 0.5, across.flip(0), across)
    padded = F.pad(images, [padding] * 4)
    return padded[each[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2).contiguous()
