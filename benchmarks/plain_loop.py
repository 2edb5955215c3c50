"""The benchmark's work as a plain fp32 PyTorch loop on tensors in memory. Prints its seconds, without set-up."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms.functional import rotate
from workloads import WORKLOADS, Workload, read

from mindgap.models.networks import ResNet18


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10)
    )


@torch.inference_mode()
def evaluate(model: nn.Module, tests: list[tuple[Tensor, Tensor]], chunk: int) -> list[int]:
    model.eval()
    counts = [int((torch.cat([model(part).argmax(1) for part in x.split(chunk)]) == y).sum()) for x, y in tests]
    model.train()
    return counts


def update(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def rotated_mnist(work: Workload) -> float:
    (inputs, labels), (test_inputs, test_labels) = read("mnist")
    angles = (0, 60, 120, 180)
    pool, pool_labels = torch.cat([rotate(inputs, angle) for angle in angles]) / 255, labels.repeat(4)
    tests = [(rotate(test_inputs, angle) / 255, test_labels) for angle in angles]
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step, looks, started = 0, work.looks, time.perf_counter()
    for task, steps in enumerate(work.steps, start=1):
        batches: list[Tensor] = []
        for _ in range(steps):
            batches = batches or list(torch.randperm(task * len(labels)).split(256 * task)[:-1])
            rows = batches.pop()
            update(model, optimizer, pool[rows], pool_labels[rows])
            if (step := step + 1) in looks:
                evaluate(model, tests[:task], 2000)
    return time.perf_counter() - started


def cifar_replay(work: Workload) -> float:
    (inputs, labels), (test_inputs, test_labels) = read("cifar100")
    padded, tasks = F.pad(inputs, [4] * 4), range(len(work.steps))
    tests = [(test_inputs[test_labels // 5 == k] / 255, test_labels[test_labels // 5 == k]) for k in tasks]
    model = nn.Sequential(ResNet18((3, 32, 32)), nn.Linear(160, 100))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    memory, step, looks, started = torch.empty(0, dtype=torch.long), 0, work.looks, time.perf_counter()
    for task in tasks:
        current = torch.where(labels // 5 == task)[0]
        for _ in range(work.steps[task]):
            incoming = current[torch.randperm(len(current))[:50]]
            rows = torch.cat([incoming, memory[torch.randperm(len(memory))[:50]]])
            corners = torch.randint(9, (len(rows), 2)).tolist()
            images = torch.stack(
                [padded[r, :, y : y + 32, x : x + 32] for r, (y, x) in zip(rows, corners, strict=True)]
            )
            images = torch.where(torch.rand(len(rows), 1, 1, 1) < 0.5, images.flip(-1), images)
            update(model, optimizer, images / 255, labels[rows])
            memory = torch.cat([memory, incoming])[-400:]
            if (step := step + 1) in looks:
                evaluate(model, tests[: task + 1], 100)
    return time.perf_counter() - started


if __name__ == "__main__":
    chosen = WORKLOADS[sys.argv[1]]
    print((cifar_replay if chosen.resnet else rotated_mnist)(chosen))
