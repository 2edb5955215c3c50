"""Measure the stability gap in your own LightningModule, with LPR, mixed precision and gradient accumulation."""

import lightning
import torch
from digits import rotated_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import mindgap


class Classifier(lightning.LightningModule):
    """An ordinary LightningModule, apart from `memory` and the two lines that add LPR."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))
        self.memory = torch.empty(0, 784)  # some inputs of earlier tasks

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, labels = batch
        return nn.functional.cross_entropy(self(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.3)
        # LPR hooks into the optimizer, and damps the updates that would change the outputs on the memory.
        lpr = mindgap.LPR(self, optimizer, omega=0.1)
        lpr.refresh(self.memory)
        return optimizer


train_sets, test_sets = rotated_digits([0, 90])
model = Classifier()
callback = mindgap.WatcherCallback(test_sets, "outputs/own_lightning", name="lpr")

for inputs, labels in train_sets:  # the callback counts each call of `fit` as one task
    loader = DataLoader(TensorDataset(inputs, labels), batch_size=64, shuffle=True)
    trainer = lightning.Trainer(
        callbacks=[callback],
        max_epochs=2,
        precision="bf16-mixed",
        accumulate_grad_batches=2,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)
    model.memory = torch.cat([model.memory, inputs[::8]])  # keep every eighth input

print(f"worst drop {callback.watcher.summary['metrics']['worst_drop']:.1f}")
