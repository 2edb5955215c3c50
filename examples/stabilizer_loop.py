"""Update a deployed model in a plain loop, with replay alone and with a Stabilizer.

Then: mindgap report outputs/stabilizer_loop"""

import copy

import torch
from digits import rotated_digits
from torch import nn
from torch.nn.functional import cross_entropy

import mindgap

STEPS = 100
(old, new), test = rotated_digits([0, 40])


def draw(task, count):
    rows = torch.randperm(len(task[1]))[:count]
    return task[0][rows], task[1][rows]


def loss_on(model, task):
    inputs, labels = draw(task, 32)
    return cross_entropy(model(inputs), labels)


torch.manual_seed(0)
deployed = nn.Sequential(nn.Linear(784, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 10))
optimizer = torch.optim.AdamW(deployed.parameters(), lr=1e-3)
for _ in range(500):
    optimizer.zero_grad()
    loss_on(deployed, old).backward()
    optimizer.step()
memory = draw(old, 500)

for name in ("replay", "stabilizer"):
    model = copy.deepcopy(deployed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    stabilizer = None
    if name == "stabilizer":
        stabilizer = mindgap.Stabilizer(model, optimizer, replay_size=32)
        stabilizer.start_task(memory, steps=STEPS)
    served = stabilizer.served if stabilizer else model
    watcher = mindgap.Watcher(served, test, f"outputs/stabilizer_loop/{name}", name=name, every=10)
    watcher.end_task()  # the deployed model knows the first task
    for _ in range(STEPS):
        loss = loss_on(model, new) + (stabilizer.replay_loss() if stabilizer else loss_on(model, memory))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        watcher.step()
    watcher.end_task()
    metrics = watcher.summary["metrics"]
    on_old, on_new = metrics["final_acc_per_task"]
    print(f"{name}: worst drop {metrics['worst_drop']:.1f}, old task {on_old:.1f}%, new task {on_new:.1f}%")
