"""A user's LightningModule, with mindgap's callback and with Lightning's own validation at the same steps."""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

import mindgap
from benchmarks.speed import sizes
from benchmarks.speed.clock import seconds_of
from benchmarks.speed.plain import Examples, draw, load_split, make_mlp


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = make_mlp()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def training_step(self, batch: Examples) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: Examples) -> None:
        self.log("accuracy", (self(batch[0]).argmax(dim=1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def time_fit(scale: int, with_callback: bool) -> float:
    """Return the seconds of one `fit`."""
    examples = load_split("new", "train")
    batches = DataLoader([draw(examples) for _ in range(sizes.sizes_at(scale)["loop_steps"])], batch_size=None)
    test_sets = [load_split(task, "test") for task in ("old", "new")]
    options = {
        "max_epochs": 1,
        "devices": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    if with_callback:
        callback = mindgap.WatcherCallback(test_sets, "out", switches=[0], every=sizes.EVALUATION_INTERVAL, dense=0)
        trainer = lightning.Trainer(callbacks=[callback], **options)
        return seconds_of(lambda: trainer.fit(Classifier(), batches))
    trainer = lightning.Trainer(val_check_interval=sizes.EVALUATION_INTERVAL, **options)
    return seconds_of(lambda: trainer.fit(Classifier(), batches, DataLoader(test_sets, batch_size=None)))


def with_validation(scale: int) -> float:
    return time_fit(scale, with_callback=False)


def with_callback(scale: int) -> float:
    return time_fit(scale, with_callback=True)
