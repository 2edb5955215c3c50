"""Small runs without a folder, for tests that look at single updates."""

import torch
from helpers import Finished
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from mindgap.config.composer import Composer
from mindgap.run.assemble import assemble
from mindgap.run.plan import Planner

COMPOSER = Composer()


def assembled(*overrides):
    return assemble(Planner().plan(COMPOSER.resolve_config(Finished.small(*overrides))))


def fit(strategy, data, *callbacks, scale=None):
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))] if scale else []
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=1, plugins=plugins, callbacks=list(callbacks), **quiet)
    trainer.fit(strategy, datamodule=data)
    return strategy
