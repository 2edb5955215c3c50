"""Measure, explain and close the stability gap. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindgap.loops.huggingface import TrainerWatcher
    from mindgap.loops.lightning import WatcherCallback
    from mindgap.loops.stabilizer import Stabilizer
    from mindgap.loops.watcher import Watcher
    from mindgap.methods.context import Batch, Context, GradientTransform
    from mindgap.methods.losses import AARLoss, Loss
    from mindgap.methods.lpr.hook import LPR, LPRWarning
    from mindgap.methods.readouts import Readout
    from mindgap.models.classifier import CosineHead
    from mindgap.report.contents import report_tables
    from mindgap.report.logs.curves import metrics_from_csv
    from mindgap.run.api import Run, train
    from mindgap.run.load import load
    from mindgap.run.trained import TrainedModel
    from mindgap.support.errors import Diverged, UserError

__version__ = "0.2.0"
__all__ = [
    "LPR",
    "AARLoss",
    "Batch",
    "Context",
    "CosineHead",
    "Diverged",
    "GradientTransform",
    "LPRWarning",
    "Loss",
    "Readout",
    "Run",
    "Stabilizer",
    "TrainedModel",
    "TrainerWatcher",
    "UserError",
    "Watcher",
    "WatcherCallback",
    "load",
    "metrics_from_csv",
    "report_tables",
    "train",
]
# Imported on first use, so that the command line and reports do not wait for torch.
_MODULES = {
    "run.load": ("load",),
    "support.errors": ("Diverged", "UserError"),
    "report.logs.curves": ("metrics_from_csv",),
    "loops.watcher": ("Watcher",),
    "loops.stabilizer": ("Stabilizer",),
    "loops.huggingface": ("TrainerWatcher",),
    "loops.lightning": ("WatcherCallback",),
    "models.classifier": ("CosineHead",),
    "methods.context": ("Batch", "Context", "GradientTransform"),
    "methods.losses": ("AARLoss", "Loss"),
    "methods.lpr.hook": ("LPR", "LPRWarning"),
    "methods.readouts": ("Readout",),
    "run.trained": ("TrainedModel",),
    "run.api": ("Run", "train"),
    "report.contents": ("report_tables",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"mindgap.{module}"), name)
    raise AttributeError(f"module 'mindgap' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
