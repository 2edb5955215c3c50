"""Update a deployed model in a plain PyTorch loop, first with replay alone and then with a Stabilizer.

Afterwards, `mindgap report outputs/stabilizer_loop` draws the curves.
"""

import copy

import torch
from digits import rotated_digits
from torch import nn
from torch.nn.functional import cross_entropy

import mindgap

STEPS = 100
BATCH_SIZE = 32


def sample(task, count):
    """Return the inputs and labels of `count` random examples of the task."""
    inputs, labels = task
    indices = torch.randperm(len(labels))[:count]
    return inputs[indices], labels[indices]


def batch_loss(model, task):
    """Return the cross-entropy on a random batch of the task."""
    inputs, labels = sample(task, BATCH_SIZE)
    return cross_entropy(model(inputs), labels)


(old_task, new_task), test_sets = rotated_digits([0, 40])

# A model that is trained on the old task stands in for your deployed one.
torch.manual_seed(0)
deployed = nn.Sequential(nn.Linear(784, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 10))
optimizer = torch.optim.AdamW(deployed.parameters(), lr=1e-3)
for _ in range(500):
    optimizer.zero_grad()
    batch_loss(deployed, old_task).backward()
    optimizer.step()
memory = sample(old_task, 500)  # all that is kept of the old data

for name in ("replay", "stabilizer"):
    model = copy.deepcopy(deployed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    stabilizer = None
    served = model  # the model to predict with
    if name == "stabilizer":
        stabilizer = mindgap.Stabilizer(model, optimizer, replay_size=BATCH_SIZE)
        stabilizer.start_task(memory, steps=STEPS)
        served = stabilizer.served  # a moving average of the model's weights

    watcher = mindgap.Watcher(served, test_sets, f"outputs/stabilizer_loop/{name}", name=name, every=10)
    watcher.end_task()  # the deployed model already knows the first task
    for _ in range(STEPS):
        new_loss = batch_loss(model, new_task)
        replay_loss = stabilizer.replay_loss() if stabilizer else batch_loss(model, memory)
        optimizer.zero_grad()
        (new_loss + replay_loss).backward()
        optimizer.step()  # the Stabilizer does the rest of its work in here
        watcher.step()
    watcher.end_task()

    metrics = watcher.summary["metrics"]
    old_acc, new_acc = metrics["final_acc_per_task"]
    print(f"{name}: worst drop {metrics['worst_drop']:.1f}, old task {old_acc:.1f}%, new task {new_acc:.1f}%")
