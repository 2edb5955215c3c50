"""Use the loss of Adaptive Angular Replay (AAR) in a plain loop, which learns the digits 0 to 4 and then 5 to 9."""

import torch
from digits import rotated_digits
from torch import nn

import mindgap

STEPS_PER_TASK = 150
BATCH_SIZE = 50


def sample(indices):
    """Return up to BATCH_SIZE of the indices, chosen at random."""
    return indices[torch.randperm(len(indices))[:BATCH_SIZE]]


train_sets, test_sets = rotated_digits([0])
inputs, labels = train_sets[0]
tasks = [torch.where(labels < 5)[0], torch.where(labels >= 5)[0]]  # the indices of each task's examples

# AAR needs a cosine head in place of the last linear layer.
model = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), mindgap.CosineHead(100, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
criterion = mindgap.AARLoss(s_min=2, s_max=4)  # These are the scales that `strategy=aar` gives an MLP.

memory = torch.empty(0, dtype=torch.long)  # the indices of the old examples that are kept for replay
for task in tasks:
    for step in range(STEPS_PER_TASK):
        batch = torch.cat([sample(task), sample(memory)])
        # The loss has to know which examples are replayed, and how much of the task is done.
        is_replayed = torch.arange(len(batch)) >= BATCH_SIZE
        loss = criterion(model(inputs[batch]), labels[batch], replayed=is_replayed, progress=step / STEPS_PER_TASK)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    memory = torch.cat([memory, task[::10]])  # keep every tenth example

test_inputs, test_labels = test_sets[0]
predictions = model(test_inputs).argmax(dim=1)
print(f"accuracy {(predictions == test_labels).float().mean():.1%}")
