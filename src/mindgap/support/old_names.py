"""Where the first release kept things. Run folders, users' YAML files, imports and pickles name them so for ever.

When you move something that is listed here, change its value. When you move something newer that a config can name,
add it under the path that it was released with."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# {the released module: {today's module: the names that moved there}}, both below `mindgap.`
MOVED = {
    "cli.load": {"run.load": "load"},
    "core.errors": {"support.errors": "Diverged UserError"},
    "core.logged": {"report.logs.curves": "metrics_from_csv"},
    "core.schedules": {"methods.schedules": "Constant WarmupCooldown"},
    "core.timeline": {"data.timeline": "Position Timeline"},
    "experiment.watcher": {"loops.watcher": "Watcher"},
    "experiment.watcher_callback": {"loops.lightning": "WatcherCallback"},
    "parts.adaptive": {"methods.lpr.adaptive": "AdaptiveLPR"},
    "parts.adopted": {"models.adopted": "Adopted from_timm from_torchvision"},
    "parts.classifier": {"models.classifier": "Backbone Classifier CosineHead"},
    "parts.context": {"methods.context": "Batch Context GradientTransform"},
    "parts.kernels": {"models.kernels": "QuickLinear"},
    "parts.losses": {"methods.losses": "AARLoss ACELoss AngularLoss BalancedLoss Loss SmoothedLoss"},
    "parts.lpr": {"methods.lpr.hook": "LPR LPRWarning"},
    "parts.networks": {"models.networks": "BasicBlock MLP ResNet18 default_backbone"},
    "parts.preconditioners": {"methods.lpr.transforms": "OnlineLPR TaskwiseLPR"},
    "parts.readouts": {"methods.readouts": "NearestClassMean Readout"},
    "parts.streams": {"methods.streams": "current joint replay"},
    "parts.trained": {"run.trained": "TrainedModel"},
}
TODAY = {
    f"mindgap.{old}.{name}": f"mindgap.{new}.{name}"
    for old, homes in MOVED.items()
    for new, names in homes.items()
    for name in names.split()
} | {"mindgap.training.strategies.LPR": "mindgap.training.strategies.LPRStrategy"}
AS_RELEASED = {new: old for old, new in TODAY.items()}
_MODULES = {f"mindgap.{old}" for old in MOVED} | {"mindgap.core", "mindgap.experiment", "mindgap.parts"}


def find_moved(module: str, name: str) -> object:
    """A module's `__getattr__`, for the names that have left it."""
    if f"{module}.{name}" not in TODAY:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, new_name = TODAY[f"{module}.{name}"].rpartition(".")
    return getattr(import_module(home), new_name)


class _OldModules:
    """A finder and its loader. It does without importlib.abc, which would slow down every start."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: find_moved(module.__name__, name)


def keep_old_modules_importable() -> None:
    sys.meta_path.append(_OldModules())
