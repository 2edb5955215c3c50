"""Measure how far a deployed model's accuracy on old data drops while it learns new data, and when it recovers.

The script writes a data file and a checkpoint, which stand in for yours, and then runs `mindgap train` on them.
"""

import subprocess

import numpy as np
import torch
from digits import rotated_digits
from torch import nn


class Net(nn.Sequential):
    """The model. mindgap imports this class, and loads the checkpoint into it."""

    def __init__(self) -> None:
        super().__init__(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))


def save_data(train_sets, test_sets):
    """Write weeks.npz, with each example's input, label and task."""
    arrays = {}
    for split, (old, new) in {"train": train_sets, "test": test_sets}.items():
        old_inputs, old_labels = old
        new_inputs, new_labels = new
        arrays[f"x_{split}"] = torch.cat([old_inputs, new_inputs])
        arrays[f"y_{split}"] = torch.cat([old_labels, new_labels])
        arrays[f"task_{split}"] = np.repeat(["old", "new"], [len(old_labels), len(new_labels)])
    np.savez("weeks.npz", **arrays)


def save_deployed_model(inputs, labels):
    """Train a model on the old data, and write it to deployed.pt with the names of its classes."""
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs), labels).backward()
        optimizer.step()
    torch.save({"state_dict": net.state_dict(), "classes": list("0123456789")}, "deployed.pt")


if __name__ == "__main__":  # needed, because mindgap imports this file to find Net
    train_sets, test_sets = rotated_digits([0, 60])  # upright digits are the old data, and rotated ones the new
    save_data(train_sets, test_sets)
    save_deployed_model(*train_sets[0])

    settings = [
        "benchmark=folder",
        "data.path=weeks.npz",
        "model._target_=deployed_model.Net",
        "init=deployed.pt",
        "steps=[0,300]",  # no steps on the old task, which the model already knows
        "strategy=er",  # experience replay
        "lr=0.1",
    ]
    subprocess.run(["mindgap", "train", *settings], check=True)
