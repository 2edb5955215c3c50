"""The only code that knows what earlier releases stored. Files are upgraded as they are read, and never rewritten.

Release 0.N wrote format N. When you change what a file holds, move a class that a config can name, or change a
default, add the step here. An upgraded file keeps its original `format` number.

An upgraded run description can gain two entries:

- `defaults` holds the values that were the defaults when the run began and have changed since. An unfinished run
  resumes with them, so that its own command still describes it.
- `fingerprints.fault` names a bug that may have changed a finished run's result.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mindgap.metrics.accuracy import all_metrics, undefined_metrics
from mindgap.metrics.history import HistoryRow, curves_from_history
from mindgap.support.errors import UserError

FORMAT = 4
_OLDEST_REUSABLE_FORMAT = 3

# The contents of a file as it was read, or a nested dict in it.
Stored = dict[str, Any]
# Returns a run's history, given its summary. The list is empty if the history cannot be read.
HistoryReader = Callable[[Stored], list[HistoryRow]]

# Where the classes that a config of version 0.1 names are found.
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
_RENAMED_CLASSES = {"mindgap.training.strategies.LPR": "mindgap.training.strategies.LPRStrategy"}
# Settings that old configs lack, with the values that describe what those runs did.
_IMPLIED_SETTINGS: Stored = {
    "choices": {"memory": "reservoir"},
    "memory": {"_target_": "mindgap.methods.memory.Reservoir"},
    "protect": {},
    "one_mean": False,
    "compile": False,
    "eval": {"final_test": False},
}
# Up to format 2, images for timm and torchvision models were stretched to size, whatever the library itself does.
_STRETCH_PREPROCESSING: Stored = {"crop": 1.0, "crop_mode": "stretch", "interpolation": "bilinear"}
_DEFAULTS_CHANGED_IN_FORMAT_4 = (
    "model.width",
    "readouts.ncm.normalize",
    "readouts.ema_ncm.normalize",
    "scale",
    "s_min",
    "s_max",
)
# These metrics need single predictions or another test set, so they cannot be computed again from a history.
_METRICS_NOT_IN_HISTORY = ("negative_flips", "flips_per_switch", "final_test_acc")


def check_format(content: Any, path: Path | str) -> None:
    """Raise unless `content`, which was read from `path`, is in a format that this version of mindgap can read."""
    file_format = content.get("format") if isinstance(content, dict) else None
    if not isinstance(file_format, int):
        raise UserError(f"{path} was not written by mindgap.")
    if file_format > FORMAT:
        raise UserError(f"{path} has format {file_format}, and this mindgap reads up to {FORMAT}. Upgrade mindgap.")


# run.json and summary.json


def upgrade_description(run: Stored, read_history: HistoryReader) -> Stored:
    """Upgrade the contents of a `run.json` or `summary.json` in place, and return them."""
    if run["format"] < 3:
        _upgrade_to_format_3(run, read_history)
    if run["format"] < 4:
        _upgrade_to_format_4(run)
    if "by_readout" in run:
        _add_missing_metrics(run, read_history)
    return run


def is_too_old_to_reuse(run: Mapping[str, Any]) -> bool:
    """Return whether this is a finished run of version 0.1 or 0.2. Repeating its command trains it again."""
    return _is_finished(run) and run["format"] < _OLDEST_REUSABLE_FORMAT


def may_test_on_trained_examples(defaults: Mapping[str, Any]) -> bool:
    """Return whether a run with these stored `defaults` keeps the test examples that its model was trained on.

    Runs that began before version 0.3 kept them, and have to resume with the same test sets.
    """
    return bool(defaults.get("scores_trained_rows"))


def outdated_evaluation_keys(run: Mapping[str, Any]) -> set[str]:
    """Return the `eval.*` keys that have the defaults of an earlier release in this run, and not the user's choice."""
    return {key for key in run.get("defaults", ()) if key.startswith("eval.")}


def wrote_predictions(run: Mapping[str, Any]) -> bool:
    """Return whether a finished run with this summary is certain to have written a `predictions.csv`."""
    if _is_watcher(run):  # A Watcher writes one only if its test examples stay the same.
        return False
    return run["format"] > 1 and run["config"]["benchmark"]["source"] == "folder"


def _is_finished(run: Mapping[str, Any]) -> bool:
    return "status" in run


def _is_watcher(run: Mapping[str, Any]) -> bool:
    """Return whether a Watcher recorded the run. Its config is then the user's, and has none of mindgap's settings."""
    return run["benchmark"] == "own_loop"


def _upgrade_to_format_3(run: Stored, read_history: HistoryReader) -> None:
    """Bring a description of format 1 or 2 to format 3, in place."""
    if not _is_watcher(run):
        run["config"] = _upgrade_config_to_format_3(run["config"])
        if run["format"] == 1:
            has_cosine_head = run["config"]["choices"]["loss"] in ("aar", "angular", "balanced")
            run["split"] = "shuffled"
            run["head"] = "cosine" if has_cosine_head else "linear"
        if not _is_finished(run):
            run["defaults"] = _defaults_before_format_3(run)
        elif fault := _find_fault_before_format_3(run):
            _record_fault(run, fault)
    if "by_readout" in run:
        _recompute_metrics(run, read_history)


def _upgrade_config_to_format_3(config: Stored) -> Stored:
    """Return a config of format 1 or 2 with current class paths, and with settings for what those releases did."""
    config = _fill_missing(_update_targets(config), _IMPLIED_SETTINGS)

    # Up to format 2, LPR always acted on the gradient. It has since acted on the update, unless the optimizer is SGD.
    uses_lpr = ".lpr." in config["precondition"]["_target_"]
    if uses_lpr and config["optimizer"]["_target_"] != "torch.optim.SGD":
        config["precondition"]["on_gradient"] = True

    model = config["model"]
    if model["_target_"].endswith(("adopted.from_timm", "adopted.from_torchvision")):
        for key, value in _STRETCH_PREPROCESSING.items():
            if model.get(key) is None:
                model[key] = value
    return config


def _update_targets(node: Any) -> Any:
    """Return a copy of a config in which every `_target_` of a moved or renamed class has its current path."""
    if not isinstance(node, dict):
        return node
    updated = {key: _update_targets(value) for key, value in node.items()}
    target = node.get("_target_")
    if isinstance(target, str):
        module, _, name = target.rpartition(".")
        if module in _MOVED_MODULES:
            updated["_target_"] = f"{_MOVED_MODULES[module]}.{name}"
        else:
            updated["_target_"] = _RENAMED_CLASSES.get(target, target)
    return updated


def _fill_missing(node: Stored, fallback: Stored) -> Stored:
    """Return a copy of the nested dict `node` in which every missing key has its value from `fallback`."""
    filled = fallback | node
    for key, value in fallback.items():
        if isinstance(value, dict):
            filled[key] = _fill_missing(node.get(key, {}), value)
    return filled


def _defaults_before_format_3(run: Stored) -> Stored:
    """Return the defaults, by dotted key, with which an unfinished run of format 1 or 2 has to resume."""
    config = run["config"]
    # "scores_trained_rows" is not a setting. `may_test_on_trained_examples` reads it.
    defaults = {"data.unseen": True, "data.split": run["split"], "scores_trained_rows": True}
    defaults |= _steady_recipe_before_format_3(run)
    if config["model"].get("crop_mode") == "stretch":
        defaults |= {f"model.{key}": config["model"][key] for key in _STRETCH_PREPROCESSING}
    if config["precondition"].get("on_gradient"):
        defaults["precondition.on_gradient"] = True
    return defaults


def _steady_recipe_before_format_3(run: Stored) -> Stored:
    """Return the settings that restore the recipe which `steady` chose for a run of format 1 or 2.

    In format 2, the user's `omega`, `lr` or optimizer could change the recipe, so it is recognised by the presets that
    the run stored. Format 1 had only the recipe for training from scratch. Other strategies need no such settings.
    """
    if run["strategy"] == "steady_classic":
        return {"parts": "none"}
    if run["strategy"] != "steady":
        return {}
    presets = set(run.get("presets", ()))
    if "precondition=none" not in presets:
        return {"recipe": "scratch", "parts": "none"}

    config = run["config"]
    recipe = "trained" if presets & {"protect=all", "average_decay=auto", "loss=ce"} else "single_pass"
    defaults = {
        "recipe": recipe,
        "optimizer": config["choices"]["optimizer"],
        "loss": config["choices"]["loss"],
        "lr": config["lr"],
    }
    if recipe == "single_pass":
        defaults |= {"parts": "none", "optimizer.spread": None, "average_decay": config.get("average_decay")}
    return defaults


def _recompute_metrics(run: Stored, read_history: HistoryReader) -> None:
    """Compute the metrics of a summary of format 1 or 2 again from its history, in place.

    Format 3 added metrics, and counts a task as recovered only if its accuracy stays up. Without a history, the stored
    metrics remain and the added ones are None.
    """
    history = [] if run["status"] == "diverged" else read_history(run)
    for readout, metrics in run["by_readout"].items():
        for key, value in undefined_metrics().items():
            metrics.setdefault(key, value)
        if history:
            recomputed = all_metrics(curves_from_history(history, readout))
            metrics.update({key: value for key, value in recomputed.items() if key not in _METRICS_NOT_IN_HISTORY})
    run["metrics"] = run["by_readout"][run["readout"]]


def _add_missing_metrics(run: Stored, read_history: HistoryReader) -> None:
    """Add the metrics that a summary lacks because they are newer, in place. Without a history, they are None."""
    missing = undefined_metrics().keys() - run["metrics"].keys()
    if not missing:
        return
    history = [] if run["status"] == "diverged" else read_history(run)
    for readout, metrics in run["by_readout"].items():
        computed: Mapping[str, Any] = all_metrics(curves_from_history(history, readout)) if history else {}
        metrics.update({key: computed.get(key) for key in missing})
    run["metrics"] = run["by_readout"][run["readout"]]


def _upgrade_to_format_4(run: Stored) -> None:
    """Bring a description of format 3 to format 4, in place.

    The search for minima replaced the settings `eval.follow` and `eval.exact`, and some defaults changed.
    """
    schedule = run["config"]["eval"]
    earlier_defaults = run.get("defaults", {})
    user_chose_schedule = not {"eval.dense", "eval.follow"}.isdisjoint(run.get("explicit", ()))
    had_default_schedule = schedule.get("follow") or "eval.follow" in earlier_defaults or not user_chose_schedule

    # `eval.follow` added evaluations for as long as accuracy was dropping. A run in which it could have that effect
    # keeps the key, so that reports do not pool it with runs on a fixed schedule.
    followed_drops = schedule.get("follow") and schedule["every"] > 1
    if not followed_drops:
        schedule.pop("follow", None)
    schedule.pop("exact", None)
    schedule |= {"search": False, "search_budget": 1}
    if _is_watcher(run):
        return

    defaults = {key: value for key, value in earlier_defaults.items() if not key.startswith("eval.")}
    # A finished run needs these too, so that an update of it does not inherit the schedule as the user's choice.
    if had_default_schedule:
        defaults |= {f"eval.{key}": schedule[key] for key in ("search", "dense", "follow") if key in schedule}
    if not _is_finished(run):
        defaults |= _training_defaults_before_format_4(run)
    elif fault := _find_fault_before_format_4(run):
        _record_fault(run, fault)
    run["defaults"] = defaults


def _training_defaults_before_format_4(run: Stored) -> Stored:
    """Return the defaults, by dotted key, that an unfinished run was training with and that format 4 changed."""
    explicit = run.get("explicit", ())
    defaults = {}
    for key in _DEFAULTS_CHANGED_IN_FORMAT_4:
        value = _value_at(run["config"], key)
        if key not in explicit and value is not None:
            defaults[key] = value
    if run["strategy"] in ("aar", "angular"):
        defaults["class_weight_length"] = None
        if "lr" not in explicit:
            defaults["lr"] = run["config"]["lr"]
    return defaults


def _value_at(config: Stored, dotted_key: str) -> Any:
    """Return the value at a key such as `model.width` in a nested config, or None if it is missing."""
    node: Any = config
    for name in dotted_key.split("."):
        node = node.get(name) if isinstance(node, dict) else None
    return node


# Bugs that changed results. Reports group runs by a hash of these sentences, so their wording must stay.


def _record_fault(run: Stored, fault: str) -> None:
    """Note a bug in a finished run's summary. The run still opens, but is not reused or pooled with correct runs."""
    run["fingerprints"].setdefault("fault", fault)
    run["notes"] = [*run.get("notes", ()), fault]


def _find_fault_before_format_3(run: Stored) -> str | None:
    """Return a sentence on a bug of version 0.1 or 0.2 that may have changed this run's result, or None."""
    config = run["config"]
    model = config["model"]
    is_narrow_resnet = model["_target_"].endswith("networks.ResNet18") and model.get("width", 20) < 8
    if run["format"] == 1 and is_narrow_resnet and run.get("device") == "cpu":
        return "Version 0.1 could get this narrow ResNet's gradients wrong."
    if config.get("precision") == "16-mixed":
        return "Before version 0.3, a step whose gradient overflowed in 16-mixed was skipped."
    if config["choices"]["optimizer"] == "muon" and config.get("mask_unseen"):
        return "Before version 0.3, Muon's weight decay shrank the head's rows of classes that were still to come."
    averages_weights = any(readout.get("averaged") for readout in config["readouts"].values())
    if averages_weights and run["head"] == "cosine" and config.get("mask_unseen"):
        return "Before version 0.3, a new class's untrained row could take the answers of an averaged cosine head."
    return None


def _find_fault_before_format_4(run: Stored) -> str | None:
    """Return a sentence on a bug that version 0.4 fixed and that may have changed this run's result, or None."""
    if run.get("eval_path") == "screened":
        return "Before version 0.4, screening forecast most of these predictions, so a count may be off by an example."
    config = run["config"]
    if config["choices"]["optimizer"] == "muon" and config.get("precision", "32-true") != "32-true":
        return "Before version 0.4, Muon's own arithmetic ran in 16 bits, which made some of its steps too large."
    return None


# Models, exports and checkpoints


def upgrade_model(saved: Stored, path: Path) -> Stored:
    """Upgrade the contents of the `model.pt` at `path` in place, and return them."""
    check_format(saved, path)
    # A later run that started from a model of format 1 may say so in "built_by".
    if saved.pop("built_by", saved["format"]) == 1:
        saved["native_size"] = True
    takes_images = len(saved["shape"]) == 3
    saved.setdefault("input_range", [0.0, 1.0] if takes_images else None)
    _upgrade_preprocessing(saved)
    saved.setdefault("preprocessing", {})
    saved.setdefault("framed", False)
    saved.setdefault("built_for", None)
    saved.setdefault("layer_parts", {})
    return saved


def upgrade_export(metadata: Stored, path: Path) -> Stored:
    """Upgrade the metadata of the exported model at `path` in place, and return it."""
    check_format(metadata, path)
    _upgrade_preprocessing(metadata)
    return metadata


def _upgrade_preprocessing(saved: Stored) -> None:
    """Record, in place, that a model of format 1 or 2 gets its images stretched to size."""
    if saved["format"] < 3 and (saved["format"] == 1 or saved.get("preprocessing")):
        saved["preprocessing"] = _STRETCH_PREPROCESSING | saved.get("preprocessing", {})


def upgrade_checkpoint(saved: Stored, path: Path) -> Stored:
    """Upgrade the contents of the `checkpoint.pt` at `path` in place, and return them."""
    check_format(saved, path)
    saved.setdefault("facts", {"native_size": True, "data_classes_only": True} if saved["format"] == 1 else {})
    if record := saved.get("record"):
        # Without "was_right" and "flips", flips are counted from the next switch on.
        empty_record: Stored = {"measures": [], "classes": [], "was_right": {}, "flips": {}, "final_test_acc": {}}
        saved["record"] = empty_record | record
        saved["record"].setdefault("search", None)
    if saved["format"] < 3:  # Only a plugin's buffers were saved, and none of its other attributes.
        saved["attributes"] = {"plugins": {}, "trained": [], "wiring": {"settings": {}, "trains": []}}
    for group in (saved.get("optimizer") or {}).get("param_groups", ()):
        if "matrix_rate" in group:  # Only Muon has this setting. It gained `spread` in format 3.
            group.setdefault("spread", None)
    if strategy_state := saved.get("strategy", {}).get("_extra_state"):
        strategy_state.setdefault("skipped", [])
        strategy_state.setdefault("rates", [])
    if evaluation_state := saved.get("Evaluation"):
        evaluation_state.setdefault("before", None)
    return saved


def has_only_data_classes(build_facts: Mapping[str, Any]) -> bool:
    """Return whether a stopped run's head has only its data's classes, whatever classes its `init` model knew.

    Version 0.1 built its networks that way. `build_facts` is the "facts" entry of the run's checkpoint.
    """
    return bool(build_facts.get("data_classes_only"))


def legacy_build_facts(saved_model: Mapping[str, Any]) -> Stored:
    """Return the entries of an old `model.pt` that a run which starts from it must store with its own model too."""
    return {"native_size": True} if saved_model.get("native_size") else {}


def legacy_model_arguments(library: str, build_facts: Mapping[str, Any]) -> Stored:
    """Return the arguments that build a timm or torchvision model in the shape that an old release gave it.

    Version 0.1 built a timm model for its native image size, whatever the size of the run's images. `build_facts` is a
    `model.pt`, or the "facts" entry of a checkpoint.
    """
    return {"img_size": None} if library == "timm" and build_facts.get("native_size") else {}


# Saved states of the user's own loop


def upgrade_watcher(saved: Any) -> Any:
    """Return a saved `Watcher.state_dict()` in the current format."""
    check_format(saved, "The watcher's state")
    saved = {"frozen_samples": {}, **saved}
    if saved["format"] >= 4:
        return saved
    # The first entries of "following" were the state of `eval.follow`, which the search replaced.
    *_, stopped, has_classes = saved["following"]
    return {**saved, "stopped": stopped, "has_classes": has_classes, "record": saved["record"] | {"search": None}}


def upgrade_stabilizer(saved: Any) -> Any:
    """Return a saved `Stabilizer.state_dict()` in the current format.

    Up to format 2, every model had the recipe of a classifier, even a language model.
    """
    check_format(saved, "The stabilizer's state")
    return {"recipe": "classes", "pairing": None, "elastic": True} | saved


# Files that have moved


def switch_file(run: Path) -> Path:
    """Return the path of the file with the run's weights from before its last task. That is usually `switch.pt`."""
    old_path = run / "kept" / "weights.pt"
    return old_path if old_path.exists() else run / "switch.pt"


def verdict_file(run: Path) -> Path:
    """Return the path of the run's `verdict.json`, or else of `check.json`, which held the verdict in old releases."""
    path = run / "verdict.json"
    return path if path.exists() else run / "check.json"
