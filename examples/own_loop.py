"""Measure the stability gap in a plain PyTorch loop, first without LPR and then with it.

Afterwards, `mindgap report outputs/own_loop` draws the curves.
"""

import torch
from digits import rotated_digits
from torch import nn

import mindgap

train_sets, test_sets = rotated_digits([0, 90])  # two tasks: upright digits, and digits turned by 90°

for name, omega in {"sgd": 0, "lpr": 0.1}.items():  # omega is the strength of LPR, and 0 turns it off
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    lpr = mindgap.LPR(model, optimizer, omega=omega)
    watcher = mindgap.Watcher(model, test_sets, f"outputs/own_loop/{name}", name=name, every=20)

    for task in (1, 2):
        # Train on all tasks so far. The old task's accuracy drops for a while even so.
        inputs = torch.cat([task_inputs for task_inputs, _ in train_sets[:task]])
        labels = torch.cat([task_labels for _, task_labels in train_sets[:task]])
        for _ in range(200):
            batch = torch.randint(len(labels), (128,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            watcher.step()  # evaluates the model when that is due
        watcher.end_task()
        lpr.refresh(inputs[::8])  # from here on, LPR protects the outputs on these inputs

    print(f"{name}: worst drop {watcher.summary['metrics']['worst_drop']:.1f}")

summary = mindgap.report_tables("outputs/own_loop")["summary"]  # a pandas DataFrame
print(summary[["setting", "stability_gap", "final_acc"]])
