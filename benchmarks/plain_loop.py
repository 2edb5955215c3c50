"""Do one of compare.py's workloads as a plain float32 PyTorch loop on tensors in memory.

    python benchmarks/plain_loop.py WORKLOAD

It prints the seconds of training and evaluation, without the set-up.
"""

import sys
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import rotate
from workloads import CIFAR_BATCH_SIZE, MNIST_BATCH_SIZE, WORKLOADS, Workload, load_splits

from mindgap.models.networks import ResNet18

ANGLES = (0, 60, 120, 180)
CLASSES_PER_TASK = 5
MEMORY_SIZE = 400
IMAGE_SIZE = 32
PADDING = 4


@torch.inference_mode()
def count_correct(model: nn.Module, test_sets: list[tuple[Tensor, Tensor]], batch_size: int) -> list[int]:
    """Return the number of correct predictions on each test set."""
    model.eval()
    counts = []
    for inputs, labels in test_sets:
        predictions = torch.cat([model(batch).argmax(1) for batch in inputs.split(batch_size)])
        counts.append(int((predictions == labels).sum()))
    model.train()
    return counts


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, labels: Tensor) -> None:
    """Make one update with cross-entropy."""
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def time_rotated_mnist(workload: Workload) -> float:
    """Train an MLP on all rotations of MNIST so far, task by task, and return the seconds."""
    (inputs, labels), (test_inputs, test_labels) = load_splits("mnist")
    all_inputs = torch.cat([rotate(inputs, angle) for angle in ANGLES]) / 255
    all_labels = labels.repeat(len(ANGLES))
    test_sets = [(rotate(test_inputs, angle) / 255, test_labels) for angle in ANGLES]
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    evaluation_steps = workload.evaluation_steps

    step = 0
    started = time.perf_counter()
    for task, task_steps in enumerate(workload.steps, start=1):
        batches: list[Tensor] = []
        for _ in range(task_steps):
            if not batches:  # start an epoch, without its last, short batch
                batches = list(torch.randperm(task * len(labels)).split(MNIST_BATCH_SIZE * task)[:-1])
            batch = batches.pop()
            train_step(model, optimizer, all_inputs[batch], all_labels[batch])
            step += 1
            if step in evaluation_steps:
                count_correct(model, test_sets[:task], batch_size=2000)
    return time.perf_counter() - started


def crop_and_flip(padded_images: Tensor, indices: Tensor) -> Tensor:
    """Return a random crop of each of the selected images, with about half of them mirrored."""
    corners = torch.randint(2 * PADDING + 1, (len(indices), 2)).tolist()
    crops = [
        padded_images[index, :, top : top + IMAGE_SIZE, left : left + IMAGE_SIZE]
        for index, (top, left) in zip(indices, corners, strict=True)
    ]
    images = torch.stack(crops)
    return torch.where(torch.rand(len(indices), 1, 1, 1) < 0.5, images.flip(-1), images)


def time_cifar_replay(workload: Workload) -> float:
    """Train a ResNet-18 with replay on tasks of five CIFAR-100 classes, and return the seconds."""
    (inputs, labels), (test_inputs, test_labels) = load_splits("cifar100")
    padded_images = F.pad(inputs, (PADDING, PADDING, PADDING, PADDING))
    test_sets = []
    for task in range(len(workload.steps)):
        in_task = test_labels // CLASSES_PER_TASK == task
        test_sets.append((test_inputs[in_task] / 255, test_labels[in_task]))
    model = nn.Sequential(ResNet18((3, IMAGE_SIZE, IMAGE_SIZE)), nn.Linear(160, 100))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    evaluation_steps = workload.evaluation_steps

    memory = torch.empty(0, dtype=torch.long)  # the indices of the latest examples
    step = 0
    started = time.perf_counter()
    for task, task_steps in enumerate(workload.steps):
        task_indices = torch.where(labels // CLASSES_PER_TASK == task)[0]
        for _ in range(task_steps):
            incoming = task_indices[torch.randperm(len(task_indices))[:CIFAR_BATCH_SIZE]]
            replayed = memory[torch.randperm(len(memory))[:CIFAR_BATCH_SIZE]]
            batch = torch.cat([incoming, replayed])
            train_step(model, optimizer, crop_and_flip(padded_images, batch) / 255, labels[batch])
            memory = torch.cat([memory, incoming])[-MEMORY_SIZE:]
            step += 1
            if step in evaluation_steps:
                count_correct(model, test_sets[: task + 1], batch_size=100)
    return time.perf_counter() - started


if __name__ == "__main__":
    workload = WORKLOADS[sys.argv[1]]
    print(time_cifar_replay(workload) if workload.resnet else time_rotated_mnist(workload))
