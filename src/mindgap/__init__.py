"""Measure, explain and close the stability gap. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindgap.deploy.api import check as check
    from mindgap.deploy.api import compare as compare
    from mindgap.deploy.api import export as export
    from mindgap.deploy.api import repair as repair
    from mindgap.deploy.api import update as update
    from mindgap.deploy.verdict import Verdict as Verdict
    from mindgap.explanation.api import explain as explain
    from mindgap.loops.callbacks.huggingface import TrainerWatcher as TrainerWatcher
    from mindgap.loops.callbacks.lightning import WatcherCallback as WatcherCallback
    from mindgap.loops.language import sample_memory as sample_memory
    from mindgap.loops.lpr import LPR as LPR
    from mindgap.loops.stabilizer import Stabilizer as Stabilizer
    from mindgap.loops.watcher import Watcher as Watcher
    from mindgap.methods.chosen_memory import ChosenMemory as ChosenMemory
    from mindgap.methods.context import Batch as Batch
    from mindgap.methods.context import Context as Context
    from mindgap.methods.context import GradientTransform as GradientTransform
    from mindgap.methods.losses import AARLoss as AARLoss
    from mindgap.methods.losses import Loss as Loss
    from mindgap.methods.lpr.dense import LPRWarning as LPRWarning
    from mindgap.methods.parts import Part as Part
    from mindgap.methods.parts import Probe as Probe
    from mindgap.methods.readouts import Readout as Readout
    from mindgap.models.classifier import CosineHead as CosineHead
    from mindgap.report.contents import report_tables as report_tables
    from mindgap.report.logs.curves import metrics_from_csv as metrics_from_csv
    from mindgap.run.api import Run as Run
    from mindgap.run.api import train as train
    from mindgap.run.load import load as load
    from mindgap.run.trained import TrainedModel as TrainedModel
    from mindgap.support.errors import Diverged as Diverged
    from mindgap.support.errors import Interrupted as Interrupted
    from mindgap.support.errors import UserError as UserError

__version__ = "0.4.0"

# The module that defines each public name. It is imported when the name is first used, so that the command line and
# reports do not wait for torch.
_MODULE_BY_NAME = {
    "check": "deploy.api",
    "compare": "deploy.api",
    "export": "deploy.api",
    "repair": "deploy.api",
    "update": "deploy.api",
    "Verdict": "deploy.verdict",
    "explain": "explanation.api",
    "TrainerWatcher": "loops.callbacks.huggingface",
    "sample_memory": "loops.language",
    "WatcherCallback": "loops.callbacks.lightning",
    "LPR": "loops.lpr",
    "Stabilizer": "loops.stabilizer",
    "Watcher": "loops.watcher",
    "ChosenMemory": "methods.chosen_memory",
    "Batch": "methods.context",
    "Context": "methods.context",
    "GradientTransform": "methods.context",
    "AARLoss": "methods.losses",
    "Loss": "methods.losses",
    "LPRWarning": "methods.lpr.dense",
    "Part": "methods.parts",
    "Probe": "methods.parts",
    "Readout": "methods.readouts",
    "CosineHead": "models.classifier",
    "report_tables": "report.contents",
    "metrics_from_csv": "report.logs.curves",
    "Run": "run.api",
    "train": "run.api",
    "load": "run.load",
    "TrainedModel": "run.trained",
    "Diverged": "support.errors",
    "Interrupted": "support.errors",
    "UserError": "support.errors",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import a public name from its module, and return it."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'mindgap' has no attribute {name!r}")
    return getattr(import_module(f"mindgap.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
