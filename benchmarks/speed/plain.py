"""References in plain PyTorch, which do the core of a command's work without mindgap."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed import sizes
from benchmarks.speed.clock import DEVICE

Examples = tuple[Tensor, Tensor]


def load_split(task: str, split: str) -> Examples:
    """Return the inputs and the labels of one split of the "old" or the "new" task."""
    arrays = np.load(f"{task}.npz")
    in_split = arrays["split"] == split
    return torch.from_numpy(arrays["x"][in_split]).to(DEVICE) / 255, torch.from_numpy(arrays["y"][in_split]).to(DEVICE)


def make_mlp(head: type[nn.Module] = nn.Linear) -> nn.Module:
    """Return the same network that mindgap trains here."""
    torch.manual_seed(0)
    width = sizes.HIDDEN_WIDTH
    hidden_layers = [nn.Linear(int(np.prod(sizes.IMAGE_SHAPE)), width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden_layers, head(width, sizes.CLASS_COUNT)).to(DEVICE)


def draw(examples: Examples) -> Examples:
    """Return a random batch of the examples."""
    inputs, labels = examples
    indices = torch.randint(len(labels), (sizes.BATCH_SIZE,))
    return inputs[indices], labels[indices]


def memory_of(examples: Examples) -> Examples:
    """Return as many of the examples as a replay memory holds."""
    inputs, labels = examples
    return inputs[: sizes.MEMORY_SIZE], labels[: sizes.MEMORY_SIZE]


def take_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Make one update that lowers the loss."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def accuracies(model: nn.Module, test_sets: list[Examples]) -> list[float]:
    """Return the model's accuracy on each test set."""
    return [float((model(inputs).argmax(dim=1) == labels).float().mean()) for inputs, labels in test_sets]


def train_with_replay(tasks: list[str], steps: int) -> None:
    """Learn these tasks in turn, evaluate all tasks so far at regular steps, and save the weights."""
    model = make_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    memory = memory_of(load_split("old", "train"))
    for task in tasks:
        examples = load_split(task, "train")
        test_sets = [load_split(name, "test") for name in dict.fromkeys(["old", task])]
        for step in range(1, steps + 1):
            inputs, labels = map(torch.cat, zip(draw(examples), draw(memory), strict=True))
            take_step(optimizer, F.cross_entropy(model(inputs), labels))
            if step % sizes.EVALUATION_INTERVAL == 0 or step == steps:
                accuracies(model, test_sets)
    torch.save(model.state_dict(), "plain.pt")


def train(scale: int) -> None:
    """Learn both tasks."""
    train_with_replay(["old", "new"], sizes.sizes_at(scale)["steps"])


def update(scale: int) -> None:
    """Learn the new task."""
    train_with_replay(["new"], sizes.sizes_at(scale)["steps"])


def sweep(scale: int) -> None:
    """Make several short runs."""
    for _ in range(sizes.sizes_at(scale)["jobs"]):
        train_with_replay(["old", "new"], sizes.STEPS_OF_A_JOB)


def tune(scale: int) -> None:
    """Make a short run for each trial, and one for the winner."""
    sweep(scale)
    train_with_replay(["old", "new"], sizes.STEPS_OF_A_JOB)


def predict(scale: int) -> None:
    """Predict the test examples of both tasks."""
    accuracies(make_mlp(), [load_split(task, "test") for task in ("old", "new")])


def export(scale: int) -> None:
    """Export the network, open it again, and run both on the test examples."""
    model = make_mlp().cpu()
    inputs = torch.cat([load_split(task, "test")[0] for task in ("old", "new")]).cpu()
    program = torch.export.export(copy.deepcopy(model), (inputs[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.export.save(program, "plain.pt2")
    with torch.no_grad():
        torch.testing.assert_close(torch.export.load("plain.pt2").module()(inputs), model(inputs))
