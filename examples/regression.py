"""Update a regression model, plainly and with a Stabilizer: from the younger patients of a diabetes study to the older.

The data are those of Efron et al. (2004), which come with scikit-learn. Then:
    mindgap report outputs/regression
    mindgap check outputs/regression/stabilized --max-measure-drop mse=0.05"""

import copy

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn.functional import mse_loss
from torchmetrics import MeanSquaredError

import mindgap

STEPS = 60
inputs, targets = (torch.tensor((own - own.mean(0)) / own.std(0)).float() for own in load_diabetes(return_X_y=True))
is_older, is_test = inputs[:, 0] > 0, torch.arange(len(inputs)) % 3 == 0
targets = targets + is_older  # a second clinic, whose scale starts higher
(old, new), test = (
    [(inputs[side & group], targets[side & group]) for group in (~is_older, is_older)] for side in (~is_test, is_test)
)


def loss_on(model, task):
    rows = torch.randperm(len(task[1]))[:32]
    return mse_loss(model(task[0][rows]).squeeze(1), task[1][rows])


torch.manual_seed(0)
deployed = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(deployed.parameters(), lr=0.005)
for _ in range(STEPS):
    optimizer.zero_grad()
    loss_on(deployed, old).backward()
    optimizer.step()

for name in ("plain", "stabilized"):
    model = copy.deepcopy(deployed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    stabilizer = mindgap.Stabilizer(model, optimizer, loss=mse_loss) if name == "stabilized" else None
    options = {"name": name, "task_names": ["younger", "older"], "served": stabilizer and stabilizer.served}
    watcher = mindgap.Watcher(model, test, f"outputs/regression/{name}", metrics={"mse": MeanSquaredError()}, **options)
    watcher.end_task()  # the deployed model knows the first task
    if stabilizer:
        stabilizer.start_task(old, steps=STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss_on(model, new) + (stabilizer.replay_loss() if stabilizer else 0)).backward()
        optimizer.step()
        watcher.step()
    watcher.end_task()
    mse = watcher.summary["measures"]["mse"]
    print(f"{name}: the old MSE rises by {mse['worst_drop']:.2f} at worst; the new one ends at {mse['final'][1]:.2f}")
