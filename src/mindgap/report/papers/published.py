"""The papers' figures, and the settings under which ours can stand beside them."""

from typing import Any

from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.store.identity import under
from mindgap.store.summary import Summary

# Hage (2025), Tables 3 to 5. Each row is the baseline, then the author's LPR at each of these ω.
_OMEGAS = (None, 0.01, 0.1, 0.5, 1, 10)
_THESIS = {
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
# The AAR paper, Tables 1 and 2.
AAR_STRATEGIES = ("er", "ncm", "ace", "angular", "aar")
_AAR = {
    ("wc_acc", "cifar100"): (6.9, 13.8, 20.5, 30.7, 32.8),
    ("wc_acc", "mini_imagenet"): (8.5, 18.1, 9.9, 18.0, 18.2),
    ("wc_acc", "clrs"): (25.9, 26.6, 30.5, 39.1, 40.5),
    ("final_acc", "cifar100"): (37.3, 44.9, 43.1, 43.6, 45.4),
    ("final_acc", "mini_imagenet"): (33.6, 35.4, 35.9, 36.4, 36.4),
    ("final_acc", "clrs"): (30.0, 36.2, 31.0, 42.3, 42.9),
}

_MNIST_FINGERPRINT = "fd1bfdaf8d4bdf38"
_COMMON: dict[str, Any] = {"repeats": 1, "mask_unseen": False, "freeze": False, "init": None, "data.validation": 0}
_COMMON |= {"choices.optimizer": "sgd", "optimizer.momentum": 0, "optimizer.weight_decay": 0}
_COMMON |= {"choices.schedule": "constant", "data.image_size": None}
_COMMON |= {"choices.memory": "reservoir", "memory._target_": "mindgap.methods.memory.Reservoir"}
_COMMON |= {"one_mean": False, "eval.final_test": False}
_THESIS_PROTOCOL = _COMMON | {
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
_AAR_PROTOCOL = _COMMON | {"benchmark.cut": "class", "lr": 0.1, "augment": True, "choices.model": "resnet18"}
_AAR_PROTOCOL |= {"batch_size": 50, "replay_size": 50, "memory_size": 2000}
_AAR_PROTOCOL |= {"choices.stream": "replay", "choices.precondition": "none"}
_AAR_STEPS_AND_ROWS = {
    "cifar100": ([2500] * 20, 60000),
    "mini_imagenet": ([5000] * 10, 60000),
    "clrs": ([2250] * 5, 15000),
}


def published(block: ComparisonGroup, setting: RunGroup, metric: str) -> float | None:
    """The paper's mean, if the setting follows its protocol."""
    values, summary = block.protocol | setting.values, setting.runs[0].summary
    if setting.readout != ("ncm" if setting.strategy == "ncm" else "head"):
        return None
    if setting.strategy in ("joint", "lpr_released"):
        return _from_thesis(values, summary, setting.strategy, metric)
    row = _AAR.get((metric, values["benchmark"]))
    if not row or setting.strategy not in AAR_STRATEGIES:
        return None
    steps, rows = _AAR_STEPS_AND_ROWS[values["benchmark"]]
    loss = "ce" if setting.strategy in ("er", "ncm") else setting.strategy
    same = _follows(values, _AAR_PROTOCOL | {"steps": steps, "choices.loss": loss}) and summary["rows"] == rows
    return row[AAR_STRATEGIES.index(setting.strategy)] if same else None


def _from_thesis(values: dict[str, Any], summary: Summary, strategy: str, metric: str) -> float | None:
    own: dict[str, Any] = {"choices.precondition": "none"}
    if strategy == "lpr_released":
        own = {"choices.precondition": strategy, "precondition.rows": 500, "precondition.released": True}
    if not _follows(values, _THESIS_PROTOCOL | own):
        return None
    downloaded = summary["config"]["data"]["path"] is None and summary["rows"] == 70000
    if not downloaded and values["data"] != _MNIST_FINGERPRINT:  # Fashion-MNIST has the same files
        return None
    return dict(zip(_OMEGAS, _THESIS.get((metric, values["lr"]), ()), strict=False)).get(values.get("omega"))


def _follows(values: dict[str, Any], protocol: dict[str, Any]) -> bool:
    protected = any(under(key, ("protect",)) for key in values)
    return not protected and all(values.get(key) == wanted for key, wanted in protocol.items())
