"""A user's script under DDP. Lightning starts it a second time, and the two meet on loopback."""

import os
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import mindgap
from mindgap.loops import files

os.environ["MASTER_ADDR"] = "127.0.0.1"
INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
TASKS = [TensorDataset(INPUTS, (INPUTS[:, column] > 0).long()) for column in (0, 1)]
RANK = int(os.environ.get("LOCAL_RANK", 0))
write_results = files.write_results


def noting_the_writer(*arguments):
    with open("writers", "a") as file:
        file.write(str(RANK))
    return write_results(*arguments)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


files.write_results = noting_the_writer
sharded = DataLoader(TASKS[1], 10, sampler=DistributedSampler(TASKS[1], num_replicas=2, rank=RANK))
module, callback = Module(), mindgap.WatcherCallback([TASKS[0].tensors, sharded], "run")
for task in TASKS:
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False, "enable_checkpointing": False}
    lightning.Trainer(max_epochs=1, callbacks=[callback], **options).fit(module, DataLoader(task, 8))
correct = [int((module(INPUTS).argmax(1) == task.tensors[1]).sum()) for task in TASKS]
Path(f"correct-{RANK}").write_text(str(correct))
