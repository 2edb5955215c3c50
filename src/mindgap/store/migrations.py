"""The only code that knows what earlier releases stored. Files are upgraded as they are read, and never rewritten.

When you change what a file holds, move a class that a config can name, or change a default, add the step here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mindgap.metrics.accuracy import transient_drop, undefined_metrics, worst_drop_per_task
from mindgap.metrics.history import Row, curves
from mindgap.support.errors import UserError

FORMAT = 3
Stored = dict[str, Any]

_MOVED_MODULES = {
    "mindgap.core.schedules": "mindgap.methods.schedules",
    "mindgap.parts.adaptive": "mindgap.methods.lpr.adaptive",
    "mindgap.parts.adopted": "mindgap.models.adopted",
    "mindgap.parts.context": "mindgap.methods.context",
    "mindgap.parts.losses": "mindgap.methods.losses",
    "mindgap.parts.networks": "mindgap.models.networks",
    "mindgap.parts.preconditioners": "mindgap.methods.lpr.transforms",
    "mindgap.parts.readouts": "mindgap.methods.readouts",
    "mindgap.parts.streams": "mindgap.methods.streams",
}
_RENAMED = {"mindgap.training.strategies.LPR": "mindgap.training.strategies.LPRStrategy"}
# What a run did before it had these settings.
_IMPLIED: Stored = {
    "choices": {"memory": "reservoir"},
    "memory": {"_target_": "mindgap.methods.memory.Reservoir"},
    "protect": {},
    "one_mean": False,
    "compile": False,
    "eval": {"final_test": False},
}


def check_format(content: Any, path: Path | str) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise UserError(f"{path} was not written by mindgap.")
    if found > FORMAT:
        raise UserError(f"{path} has format {found}, and this mindgap reads up to {FORMAT}. Upgrade mindgap.")


def upgrade_description(run: Stored, history: Callable[[], list[Row]]) -> Stored:
    """`run.json` or `summary.json`."""
    if run["format"] == FORMAT:
        return run
    if run["benchmark"] != "own_loop":
        run["config"] = config = _filled(_moved(run["config"]), _IMPLIED)
        if run["format"] == 1:
            cosine = config["choices"]["loss"] in ("aar", "angular", "balanced")
            run |= {"split": "shuffled", "head": "cosine" if cosine else "linear"}
        if "status" not in run:
            run["defaults"] = _recipe_then(run)
    if "by_readout" in run:
        _add_metrics(run, history)
    return run


def upgrade_model(saved: Stored, path: Path) -> Stored:
    """`model.pt`."""
    check_format(saved, path)
    if saved.pop("built_by", saved["format"]) == 1:
        saved["native_size"] = True
    saved.setdefault("input_range", [0.0, 1.0] if len(saved["shape"]) == 3 else None)
    return saved


def upgrade_checkpoint(saved: Stored, path: Path) -> Stored:
    """`checkpoint.pt`."""
    check_format(saved, path)
    saved.setdefault("facts", {"native_size": True, "data_classes_only": True} if saved["format"] == 1 else {})
    if record := saved.get("record"):  # without the first two, flips count from the next switch on
        saved["record"] = {"was_right": {}, "flips": {}, "final_test_acc": {}} | record
    if extra := saved.get("strategy", {}).get("_extra_state"):
        extra.setdefault("skipped", [])
    if evaluation := saved.get("Evaluation"):
        evaluation.setdefault("before", None)
    return saved


def _moved(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if isinstance(target := node.get("_target_"), str):
        module, _, name = target.rpartition(".")
        moved = f"{_MOVED_MODULES[module]}.{name}" if module in _MOVED_MODULES else _RENAMED.get(target, target)
        node = node | {"_target_": moved}
    return {key: _moved(value) for key, value in node.items()}


def _filled(node: Stored, implied: Stored) -> Stored:
    nested = {key: _filled(node.get(key, {}), value) for key, value in implied.items() if isinstance(value, dict)}
    return implied | node | nested


def _recipe_then(run: Stored) -> Stored:
    """Up to format 2, a user's `omega`, `lr` or optimizer could change `steady`'s recipe. Format 1 had only one."""
    if run["strategy"] != "steady":
        return {}
    presets, choices = set(run.get("presets", ())), run["config"]["choices"]
    if "precondition=none" not in presets:
        return {"recipe": "scratch"}
    recipe = "trained" if presets & {"protect=all", "average_decay=auto", "loss=ce"} else "single_pass"
    return {"recipe": recipe, "optimizer": choices["optimizer"], "loss": choices["loss"]}


def _add_metrics(run: Stored, history: Callable[[], list[Row]]) -> None:
    rows = history() if run["format"] == 1 and run["status"] != "diverged" else []
    for readout, metrics in run["by_readout"].items():
        metrics |= undefined_metrics() | metrics
        if rows:
            own = curves(rows, readout)
            metrics |= {"worst_drop_per_task": worst_drop_per_task(own), "transient_drop": transient_drop(own)}
    run["metrics"] = run["by_readout"][run["readout"]]
