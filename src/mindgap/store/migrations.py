"""The only code that knows what earlier releases stored. Files are upgraded as they are read, and never rewritten.

When you change what a file holds, move a class that a config can name, or change a default, add the step here."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mindgap.metrics.accuracy import all_metrics, undefined_metrics
from mindgap.metrics.history import HistoryRow, curves
from mindgap.support.errors import UserError

FORMAT = 4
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
# Up to format 2, timm's and torchvision's models got their images so, whatever their library does.
_STRETCHED: Stored = {"crop": 1.0, "crop_mode": "stretch", "interpolation": "bilinear"}
# Settings whose defaults changed after format 3.
_NEW_DEFAULTS = ("model.width", "readouts.ncm.normalize", "readouts.ema_ncm.normalize", "scale", "s_min", "s_max")
_FROM_ROWS = ("negative_flips", "flips_per_switch", "final_test_acc")  # the metrics that a history does not give


def check_format(content: Any, path: Path | str) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise UserError(f"{path} was not written by mindgap.")
    if found > FORMAT:
        raise UserError(f"{path} has format {found}, and this mindgap reads up to {FORMAT}. Upgrade mindgap.")


def upgrade_description(run: Stored, history: Callable[[Stored], list[HistoryRow]]) -> Stored:
    """`run.json` or `summary.json`."""
    if run["format"] < 3:
        _to_format_3(run, history)
    if run["format"] < 4:
        _to_format_4(run)
    return run


def _to_format_3(run: Stored, history: Callable[[Stored], list[HistoryRow]]) -> None:
    if run["benchmark"] != "own_loop":
        run["config"] = config = _filled(_moved(run["config"]), _IMPLIED)
        if run["format"] == 1:
            cosine = config["choices"]["loss"] in ("aar", "angular", "balanced")
            run |= {"split": "shuffled", "head": "cosine" if cosine else "linear"}
        if _damped_a_rescaled_gradient(config):
            config["precondition"]["on_gradient"] = True
        if config["model"]["_target_"].endswith(("adopted.from_timm", "adopted.from_torchvision")):
            config["model"] |= {key: value for key, value in _STRETCHED.items() if config["model"].get(key) is None}
        run["defaults"] = {} if "status" in run else _defaults_to_go_on(run)
        if "status" in run and (fault := _fault(run)):
            _mark_as_outdated(run, fault)
    if "by_readout" in run:
        _add_metrics(run, history)


def _to_format_4(run: Stored) -> None:
    """The search replaced `eval.follow` and `eval.exact`, and some defaults changed."""
    schedule = run["config"]["eval"]
    explicit = set(run.get("explicit", ()))
    had_default_schedule = (
        schedule.get("follow")
        or "eval.follow" in run.get("defaults", ())
        or not explicit & {"eval.dense", "eval.follow"}
    )
    followed = schedule.get("follow") and schedule["every"] > 1
    if not followed:  # a run that followed falls keeps the key, so that reports keep it apart
        schedule.pop("follow", None)
    schedule.pop("exact", None)
    schedule |= {"search": False, "search_budget": 1}
    if run["benchmark"] == "own_loop":
        return
    defaults = {key: value for key, value in run.get("defaults", {}).items() if not key.startswith("eval.")}
    if had_default_schedule:
        defaults |= {f"eval.{key}": schedule[key] for key in ("search", "dense", "follow") if key in schedule}
    if "status" not in run:
        stored = {key: _value_at(run["config"], key) for key in _NEW_DEFAULTS if key not in explicit}
        defaults |= {key: value for key, value in stored.items() if value is not None}
        if run["strategy"] in ("aar", "angular"):
            defaults["class_weight_length"] = None
            if "lr" not in explicit:
                defaults["lr"] = run["config"]["lr"]
    elif fault := _fault_before_format_4(run):
        _mark_as_outdated(run, fault)
    run["defaults"] = defaults


def _value_at(config: Stored, key: str) -> Any:
    node: Any = config
    for name in key.split("."):
        node = node.get(name) if isinstance(node, dict) else None
    return node


def _mark_as_outdated(run: Stored, fault: str) -> None:
    """Such a run opens, but is not reused."""
    run["fingerprints"].setdefault("fault", fault)
    run["notes"] = [*run.get("notes", ()), fault]


def upgrade_model(saved: Stored, path: Path) -> Stored:
    """`model.pt`."""
    check_format(saved, path)
    if saved.pop("built_by", saved["format"]) == 1:
        saved["native_size"] = True
    saved.setdefault("input_range", [0.0, 1.0] if len(saved["shape"]) == 3 else None)
    return _with_preprocessing(saved)


def upgrade_export(facts: Stored, path: Path) -> Stored:
    """The metadata of an exported file."""
    check_format(facts, path)
    return _with_preprocessing(facts)


def _with_preprocessing(saved: Stored) -> Stored:
    if saved["format"] < 3 and (saved["format"] == 1 or saved.get("preprocessing")):
        saved["preprocessing"] = _STRETCHED | saved.get("preprocessing", {})
    return saved


def upgrade_checkpoint(saved: Stored, path: Path) -> Stored:
    """`checkpoint.pt`."""
    check_format(saved, path)
    saved.setdefault("facts", {"native_size": True, "data_classes_only": True} if saved["format"] == 1 else {})
    if record := saved.get("record"):  # without the first two, flips count from the next switch on
        saved["record"] = {"measures": [], "classes": [], "was_right": {}, "flips": {}, "final_test_acc": {}} | record
        saved["record"].setdefault("search", None)
    if saved["format"] < 3:  # a plugin had only its buffers kept
        saved["attributes"] = {"plugins": {}, "trained": [], "wiring": {"settings": {}, "trains": []}}
    if extra := saved.get("strategy", {}).get("_extra_state"):
        extra.setdefault("skipped", [])
        extra.setdefault("rates", [])
    if evaluation := saved.get("Evaluation"):
        evaluation.setdefault("before", None)
    return saved


def upgrade_watcher(saved: Any) -> Any:
    """`Watcher.state_dict()`."""
    check_format(saved, "The watcher's state")
    if saved["format"] >= 4:
        return saved
    *_, stopped, has_classes = saved["following"]
    return {**saved, "stopped": stopped, "has_classes": has_classes, "record": saved["record"] | {"search": None}}


def upgrade_stabilizer(saved: Any) -> Any:
    """`Stabilizer.state_dict()`. Up to format 2, a language model had the recipe of a classifier."""
    check_format(saved, "The stabilizer's state")
    return {"recipe": "classes", "pairing": None, "elastic": True} | saved


def switch_file(run: Path) -> Path:
    """`switch.pt`."""
    return earlier if (earlier := run / "kept" / "weights.pt").exists() else run / "switch.pt"


def verdict_file(run: Path) -> Path:
    """`verdict.json`."""
    return own if (own := run / "verdict.json").exists() else run / "check.json"


def wrote_predictions(run: Mapping[str, Any]) -> bool:
    """Whether the run left a `predictions.csv`. A Watcher does only if its rows stay the same."""
    if run["benchmark"] == "own_loop":
        return False
    return run["format"] > 1 and run["config"]["benchmark"]["source"] == "folder"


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


def _defaults_to_go_on(run: Stored) -> Stored:
    defaults = {"data.unseen": True, "data.split": run["split"], "scores_trained_rows": True} | _recipe_then(run)
    if (model := run["config"]["model"]).get("crop_mode") == "stretch":
        defaults |= {f"model.{key}": model[key] for key in _STRETCHED}
    return defaults | ({"precondition.on_gradient": True} if run["config"]["precondition"].get("on_gradient") else {})


def _damped_a_rescaled_gradient(config: Stored) -> bool:
    """Up to format 2, LPR acted on the gradient whatever the optimizer."""
    return ".lpr." in config["precondition"]["_target_"] and config["optimizer"]["_target_"] != "torch.optim.SGD"


def _fault(run: Stored) -> str | None:
    """What a later fix would change of this finished run's results."""
    config, model = run["config"], run["config"]["model"]
    is_narrow = model["_target_"].endswith("networks.ResNet18") and model.get("width", 20) < 8
    if run["format"] == 1 and is_narrow and run.get("device") == "cpu":
        return "Version 0.1 could get this narrow ResNet's gradients wrong."
    if config.get("precision") == "16-mixed":
        return "Before version 0.3, a step whose gradient overflowed in 16-mixed was skipped."
    if config["choices"]["optimizer"] == "muon" and config.get("mask_unseen"):
        return "Before version 0.3, Muon's weight decay shrank the head's rows of classes that were still to come."
    is_averaged = any(readout.get("averaged") for readout in config["readouts"].values())
    if is_averaged and run["head"] == "cosine" and config.get("mask_unseen"):
        return "Before version 0.3, a new class's untrained row could take the answers of an averaged cosine head."
    return None


def _fault_before_format_4(run: Stored) -> str | None:
    if run.get("eval_path") == "screened":
        return "Before version 0.4, screening forecast most of these predictions, so a count may be off by an example."
    config = run["config"]
    if config["choices"]["optimizer"] == "muon" and config.get("precision", "32-true") != "32-true":
        return "Before version 0.4, Muon's own arithmetic ran in 16 bits, which made some of its steps too large."
    return None


def _recipe_then(run: Stored) -> Stored:
    """Up to format 2, a user's `omega`, `lr` or optimizer could change `steady`'s recipe. Format 1 had only one."""
    if run["strategy"] != "steady":
        return {"parts": "none"} if run["strategy"] == "steady_classic" else {}
    presets, choices = set(run.get("presets", ())), run["config"]["choices"]
    if "precondition=none" not in presets:
        return {"recipe": "scratch", "parts": "none"}
    recipe = "trained" if presets & {"protect=all", "average_decay=auto", "loss=ce"} else "single_pass"
    then = {"recipe": recipe, "optimizer": choices["optimizer"], "loss": choices["loss"], "lr": run["config"]["lr"]}
    if recipe == "single_pass":
        then |= {"parts": "none", "optimizer.spread": None, "average_decay": run["config"].get("average_decay")}
    return then


def _add_metrics(run: Stored, history: Callable[[Stored], list[HistoryRow]]) -> None:
    """Some were added, and recovery has come to mean that a task stays back."""
    rows = history(run) if run["status"] != "diverged" else []
    for readout, metrics in run["by_readout"].items():
        metrics |= undefined_metrics() | metrics
        if rows:
            metrics |= {
                key: value for key, value in all_metrics(curves(rows, readout)).items() if key not in _FROM_ROWS
            }
    run["metrics"] = run["by_readout"][run["readout"]]
