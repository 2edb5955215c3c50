"""The papers' published results, and the settings that a run needs for its result to stand beside them."""

from mindgap.metrics.history import LIVE
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.store.identity import FlatConfig, is_under_any

# Hage (2025), Tables 3 to 5, by metric and learning rate. The first value of each row is for the baseline, which has no
# ω. The others are for the author's LPR at these values of ω. A short row has no result for the last one.
_THESIS_OMEGAS = (None, 0.01, 0.1, 0.5, 1, 10)
_THESIS_RESULTS = {
    ("stability_gap", 0.01): (0.22, 0.14, 0.10, 0.27, 0.09, 0.15),
    ("stability_gap", 0.1): (14.71, 1.38, 1.55, 1.20, 1.86, 1.79),
    ("stability_gap", 0.5): (48.12, 0.65, 0.96, 1.00, 1.20),
    ("stability_gap", 1): (46.37, 0.63, 1.44, 3.05, 3.36),
    ("final_acc", 0.01): (71.66, 60.05, 50.31, 47.64, 46.90, 44.44),
    ("final_acc", 0.1): (94.74, 90.57, 86.76, 83.27, 81.29, 75.09),
    ("final_acc", 0.5): (96.51, 96.10, 94.66, 93.13, 92.69, 89.79),
    ("final_acc", 1): (78.86, 96.26, 94.58, 93.77, 93.10, 89.36),
    ("task_end_acc_1", 0.1): (91.94, 92.11, 92.09, 91.87, 92.23, 92.29),
    ("task_end_acc_2", 0.1): (92.37, 87.70, 81.77, 77.16, 75.23, 70.02),
    ("task_end_acc_4", 0.1): (93.49, 88.84, 84.02, 77.82, 73.93, 66.12),
}

# The AAR paper, Tables 1 and 2, by metric and benchmark. Each row has a value for each of these strategies.
AAR_STRATEGIES = ("er", "ncm", "ace", "angular", "aar")
_AAR_RESULTS = {
    ("wc_acc", "cifar100"): (6.9, 13.8, 20.5, 30.7, 32.8),
    ("wc_acc", "mini_imagenet"): (8.5, 18.1, 9.9, 18.0, 18.2),
    ("wc_acc", "clrs"): (25.9, 26.6, 30.5, 39.1, 40.5),
    ("final_acc", "cifar100"): (37.3, 44.9, 43.1, 43.6, 45.4),
    ("final_acc", "mini_imagenet"): (33.6, 35.4, 35.9, 36.4, 36.4),
    ("final_acc", "clrs"): (30.0, 36.2, 31.0, 42.3, 42.9),
}

_SHARED_PROTOCOL: FlatConfig = {
    "repeats": 1,
    "mask_unseen": False,
    "one_mean": False,
    "freeze": False,
    "init": None,
    "data.validation": 0,
    "data.image_size": None,
    "eval.final_test": False,
    "choices.optimizer": "sgd",
    "optimizer.momentum": 0,
    "optimizer.weight_decay": 0,
    "choices.schedule": "constant",
    "choices.memory": "reservoir",
    "memory._target_": "mindgap.methods.memory.Reservoir",
}

_THESIS_PROTOCOL = _SHARED_PROTOCOL | {
    "benchmark": "rotated_mnist",
    "precision": "32-true",
    "benchmark.cut": "rotation",
    "benchmark.angles": [0, 60, 120, 180],
    "steps": [500, 750, 1000, 1250],
    "batch_size": 256,
    "augment": False,
    "model.hidden": [400, 400],
    "choices.stream": "joint",
    "choices.loss": "ce",
}
_THESIS_STRATEGY_SETTINGS: dict[str, FlatConfig] = {
    "joint": {"choices.precondition": "none"},
    "lpr_released": {"choices.precondition": "lpr_released", "precondition.rows": 500, "precondition.released": True},
}
_MNIST_EXAMPLE_COUNT = 70000
_MNIST_FINGERPRINT = "fd1bfdaf8d4bdf38"

_AAR_PROTOCOL = _SHARED_PROTOCOL | {
    "benchmark.cut": "class",
    "lr": 0.1,
    "augment": True,
    "choices.model": "resnet18",
    "model.width": 64,
    "batch_size": 50,
    "replay_size": 50,
    "memory_size": 2000,
    "choices.stream": "replay",
    "choices.precondition": "none",
}
_AAR_STEPS_PER_TASK = {"cifar100": [2500] * 20, "mini_imagenet": [5000] * 10, "clrs": [2250] * 5}
_AAR_EXAMPLE_COUNTS = {"cifar100": 60000, "mini_imagenet": 60000, "clrs": 15000}


def published_value(comparison: ComparisonGroup, group: RunGroup, metric: str) -> float | None:
    """Return the mean that a paper gives for this experiment and metric.

    The result is None if the run group follows neither paper's protocol, or if the paper has no such value.
    """
    if follows_thesis_protocol(comparison, group):
        row = _THESIS_RESULTS.get((metric, group.settings["lr"]), ())
        values_by_omega = dict(zip(_THESIS_OMEGAS, row, strict=False))
        return values_by_omega.get(group.settings.get("omega"))
    if follows_aar_protocol(comparison, group):
        row = _AAR_RESULTS.get((metric, comparison.protocol["benchmark"]), ())
        values_by_strategy = dict(zip(AAR_STRATEGIES, row, strict=False))
        return values_by_strategy.get(group.strategy)
    return None


def follows_thesis_protocol(comparison: ComparisonGroup, group: RunGroup) -> bool:
    """Return whether a run group is the thesis's baseline or LPR on its Rotated MNIST, at any learning rate and ω."""
    if group.strategy not in _THESIS_STRATEGY_SETTINGS or group.readout != LIVE:
        return False
    settings = comparison.protocol | group.settings
    if not _matches_protocol(settings, _THESIS_PROTOCOL | _THESIS_STRATEGY_SETTINGS[group.strategy]):
        return False
    # Fashion-MNIST has the same file names and size, so data from the user's own path must have MNIST's fingerprint.
    summary = group.runs[0].summary
    is_downloaded_mnist = summary["config"]["data"]["path"] is None and summary["rows"] == _MNIST_EXAMPLE_COUNT
    return is_downloaded_mnist or settings["data"] == _MNIST_FINGERPRINT


def follows_aar_protocol(comparison: ComparisonGroup, group: RunGroup) -> bool:
    """Return whether a run group is one of the AAR paper's strategies, on one of its benchmarks, with its settings."""
    benchmark = comparison.protocol["benchmark"]
    expected_readout = "ncm" if group.strategy == "ncm" else LIVE
    if (
        group.strategy not in AAR_STRATEGIES
        or group.readout != expected_readout
        or benchmark not in _AAR_STEPS_PER_TASK
    ):
        return False
    loss = "ce" if group.strategy in ("er", "ncm") else group.strategy
    protocol = _AAR_PROTOCOL | {"steps": _AAR_STEPS_PER_TASK[benchmark], "choices.loss": loss}
    if not _matches_protocol(comparison.protocol | group.settings, protocol):
        return False
    return group.runs[0].summary["rows"] == _AAR_EXAMPLE_COUNTS[benchmark]  # "rows" is the stored count of examples


def _matches_protocol(settings: FlatConfig, protocol: FlatConfig) -> bool:
    """Return whether `settings` has every value of `protocol`, and none of the `protect` methods that papers lack."""
    if any(is_under_any(key, ("protect",)) for key in settings):
        return False
    return all(settings.get(key) == required for key, required in protocol.items())
