"""The number in every stored file, and reading what earlier formats stored. Old files are never rewritten."""

from pathlib import Path
from typing import Any

from mindgap.metrics.accuracy import undefined_metrics
from mindgap.support.errors import UserError
from mindgap.support.old_names import TODAY

FORMAT = 2


def check_format(content: Any, path: Path) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise UserError(f"{path} was not written by mindgap.")
    if found > FORMAT:
        raise UserError(f"{path} has format {found}, and this mindgap reads up to {FORMAT}. Upgrade mindgap.")


def with_todays_paths(node: Any) -> Any:
    """A config in which each `_target_` says where its class is now."""
    if not isinstance(node, dict):
        return node
    return {k: TODAY.get(str(v), v) if k == "_target_" else with_todays_paths(v) for k, v in node.items()}


def upgraded(description: Any) -> Any:
    """A run's description or summary, with what later formats added."""
    description["config"] = config = with_todays_paths(description["config"])
    if description["format"] == 1 and description["benchmark"] != "own_loop":
        cosine = config["choices"]["loss"] in ("aar", "angular", "balanced")
        description |= {"split": "shuffled", "head": "cosine" if cosine else "linear"}
    if "by_readout" in description:
        for metrics in (description["metrics"], *description["by_readout"].values()):
            metrics |= undefined_metrics() | metrics
    return description
