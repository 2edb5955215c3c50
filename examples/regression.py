"""Update a regression model, first plainly and then with a Stabilizer.

The model knows the younger patients of a diabetes study, and then learns the older ones. The data are those of Efron et
al. (2004), which come with scikit-learn. Afterwards, try:

    mindgap report outputs/regression
    mindgap check outputs/regression/stabilized --max-measure-drop mse=0.05
"""

import copy

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn.functional import mse_loss
from torchmetrics import MeanSquaredError

import mindgap

STEPS = 60
BATCH_SIZE = 32


def standardize(array):
    """Return the array as a tensor in which each column has mean 0 and standard deviation 1."""
    return torch.tensor((array - array.mean(0)) / array.std(0)).float()


def load_tasks():
    """Return the training sets and the test sets. Each is a list of (inputs, targets) for the two groups."""
    features, outcomes = load_diabetes(return_X_y=True)
    inputs = standardize(features)
    is_older = inputs[:, 0] > 0
    targets = standardize(outcomes) + is_older  # as if a second clinic had measured them, on a scale that starts higher
    is_test = torch.arange(len(inputs)) % 3 == 0

    train_sets = []
    test_sets = []
    for in_group in (~is_older, is_older):
        train_sets.append((inputs[in_group & ~is_test], targets[in_group & ~is_test]))
        test_sets.append((inputs[in_group & is_test], targets[in_group & is_test]))
    return train_sets, test_sets


def batch_loss(model, task):
    """Return the mean squared error on a random batch of the task."""
    inputs, targets = task
    batch = torch.randperm(len(targets))[:BATCH_SIZE]
    return mse_loss(model(inputs[batch]).squeeze(1), targets[batch])


(old_task, new_task), test_sets = load_tasks()

# A model that is trained on the old task stands in for your deployed one.
torch.manual_seed(0)
deployed = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(deployed.parameters(), lr=0.005)
for _ in range(STEPS):
    optimizer.zero_grad()
    batch_loss(deployed, old_task).backward()
    optimizer.step()

for name in ("plain", "stabilized"):
    model = copy.deepcopy(deployed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    # For anything but classification, the Stabilizer needs your loss function, and the Watcher needs a metric.
    stabilizer = mindgap.Stabilizer(model, optimizer, loss=mse_loss) if name == "stabilized" else None
    watcher = mindgap.Watcher(
        model,
        test_sets,
        f"outputs/regression/{name}",
        metrics={"mse": MeanSquaredError()},
        name=name,
        task_names=["younger", "older"],
        served=stabilizer.served if stabilizer else None,  # the averaged model, which is the one to predict with
    )
    watcher.end_task()  # the deployed model already knows the first task

    if stabilizer:
        stabilizer.start_task(old_task, steps=STEPS)  # the old data are few, so all of them are the memory
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = batch_loss(model, new_task)
        if stabilizer:
            loss = loss + stabilizer.replay_loss()
        loss.backward()
        optimizer.step()
        watcher.step()
    watcher.end_task()

    mse = watcher.summary["measures"]["mse"]
    print(f"{name}: the old MSE rises by {mse['worst_drop']:.2f} at worst; the new one ends at {mse['final'][1]:.2f}")
