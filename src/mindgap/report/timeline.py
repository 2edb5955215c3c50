"""The numbers of a chain of updates: what each update did overall, and to each task."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mindgap.metrics.accuracy import flip_rate
from mindgap.metrics.history import LIVE
from mindgap.report.chains import Chain, ChainNode
from mindgap.report.groups import format_setting
from mindgap.report.runs import FoundRun
from mindgap.store.folder import RunFolder
from mindgap.store.identity import FlatConfig, deciding_settings, is_under_any
from mindgap.store.predictions import Prediction, verified_predictions
from mindgap.store.summary import origin_of_minima
from mindgap.store.verdict import read_verdict
from mindgap.support.errors import UserError

NOT_FOUND = "not found"  # the status of a model whose folder is missing

# The metrics of an update, in the order of the columns of `timeline.csv`. "lasting_loss" is the stored name of the
# accuracy drop that is left when the update ends.
_METRIC_COLUMNS = (
    "worst_drop",
    "live_worst_drop",
    "lasting_loss",
    "negative_flips",
    "new_before",
    "new_after",
    "mean_acc",
)
_MAX_LISTED_SETTINGS = 6
_UNLISTED_SETTINGS = ("strategy", "benchmark", "model", "memory", "steps", "epochs")  # not among an update's changes


class ChainTimeline:
    """The tables of numbers for one chain of updates.

    In both tables, the column `in_line` says whether a model is on the chain's main line, which leads to its newest
    model, rather than an abandoned attempt.

    Args:
        chain: The first model and its updates.
        root: The folder that runs are named relative to.

    Attributes:
        chain: The first model and its updates.
        updates: A row for each model in the chain, as in `timeline.csv`.
        tasks: A row for each task of each model, as in `timeline_tasks.csv`.
        notes: Messages for the reader about files that could not be read.
    """

    def __init__(self, chain: Chain, root: Path) -> None:
        self.chain = chain
        self.notes: list[str] = []
        update_rows = []
        task_rows = []
        for node in chain.nodes:
            task_results = self._task_results(node)
            node_columns = {
                "update": node.number,
                "name": node.name,
                "in_line": node.on_main_line,
                "run": node.run.relative_name(root) if node.run else None,
            }
            task_rows += [node_columns | row for row in task_results.to_dict("records")]
            update_rows.append(node_columns | self._update_details(node, root) | _update_metrics(node, task_results))
        self.updates = pd.DataFrame(update_rows).astype(dict.fromkeys(_METRIC_COLUMNS, float))
        self.tasks = pd.DataFrame(task_rows)

    @property
    def main_line(self) -> pd.DataFrame:
        """The rows of `updates` from the first model to the newest, without the abandoned attempts."""
        return self.updates[self.updates["in_line"]]

    @property
    def abandoned_attempts(self) -> pd.DataFrame:
        """The rows of `updates` for the models that the newest one does not descend from."""
        return self.updates[~self.updates["in_line"]]

    def _update_details(self, node: ChainNode, root: Path) -> dict[str, Any]:
        """Return the columns of `timeline.csv` that say how a model was made, and whether it passed its check."""
        update = node.run if node.number > 0 else None
        return {
            "parent": node.parent.relative_name(root) if node.parent else None,
            "status": node.run.status if node.run else NOT_FOUND,
            "settings": _describe_settings(update, node.parent) if update else None,
            "check": self._check_outcome(node.run) if node.run else None,
            "minima": origin_of_minima(update.summary) if update else None,
        }

    def _check_outcome(self, run: FoundRun) -> str | None:
        """Return the outcome of the run's last `mindgap check`, such as "PASSED", or None if there is none to read."""
        try:
            last_check = read_verdict(run.path)
        except UserError as error:
            self.notes.append(str(error))
            return None
        return last_check.headline.partition(":")[0] if last_check else None

    def _task_results(self, node: ChainNode) -> pd.DataFrame:
        """Return a row for each task of one model: its accuracy before and after the update, worst drop and flips.

        What is unknown is NaN. That is everything but `after` for a chain's first model or a missing folder.
        """
        task_count = len(node.accuracies)
        run_with_names = node.run or self.chain.main_line[-1].run  # the newest run names all earlier tasks too
        assert run_with_names is not None
        task_names = run_with_names.summary["task_names"][:task_count]
        results = pd.DataFrame({"task": range(1, task_count + 1), "task_name": task_names})
        results = results.assign(
            before=math.nan, after=np.array(node.accuracies, float), worst_drop=math.nan, flips=math.nan
        )
        if node.number == 0 or node.run is None or task_count == 0:
            return results

        metrics: Any = node.run.summary["metrics"]
        results["before"] = np.array([*metrics["task_end_acc"][:-1], None], float)
        results["worst_drop"] = np.array(metrics["worst_drop_per_task"], float)
        try:
            was_correct, is_correct = _correct_before_and_after(node.run)
        except UserError as error:
            self.notes.append(
                f"{error} For that update, the timeline lacks each task's flips and the new task's accuracy before it."
            )
            return results
        # The last task is the update's own. It has no flips, and only the predictions give its accuracy before.
        results["flips"] = [*map(flip_rate, was_correct[:-1], is_correct), math.nan]
        results.loc[task_count - 1, "before"] = 100 * was_correct[-1].mean()
        return results


def _describe_settings(update: FoundRun, parent: FoundRun | None) -> str:
    """Return an update's strategy and steps, and the settings that the user chose differently from its parent's."""
    summary = update.summary
    update_settings = deciding_settings(summary["config"])
    parent_settings = deciding_settings(parent.summary["config"]) if parent else {}
    changes = []
    for key in summary.get("explicit", ()):  # the keys that the user set
        value = _chosen_value(update_settings, key)
        if (
            not is_under_any(key, _UNLISTED_SETTINGS)
            and value is not None
            and value != _chosen_value(parent_settings, key)
        ):
            changes.append(f"{key}={format_setting(value)}")

    words = [summary["strategy"], f"steps={summary['steps'][-1]}", *changes[:_MAX_LISTED_SETTINGS]]
    if "repair" in summary:
        repair = summary["repair"]
        words.append("repaired by distillation" if repair.get("distilled") else f"repaired to {repair['share']:.0%}")
    return " ".join(words)


def _chosen_value(flat_settings: FlatConfig, key: str) -> Any:
    """Return the name of the component chosen for `key`, as "ce" is for "loss", or else the setting's plain value."""
    return flat_settings.get(f"choices.{key}", flat_settings.get(key))


def _update_metrics(node: ChainNode, task_results: pd.DataFrame) -> dict[str, Any]:
    """Return one model's metrics in `timeline.csv`, with None for those that are unknown or do not apply."""
    metrics: dict[str, Any] = dict.fromkeys(_METRIC_COLUMNS)
    metrics["mean_acc"] = task_results["after"].mean()
    if node.number == 0:
        return metrics

    if len(task_results):
        metrics["new_before"] = task_results["before"].iloc[-1]
        metrics["new_after"] = task_results["after"].iloc[-1]
        earlier_tasks = task_results.iloc[:-1]
        metrics["lasting_loss"] = (earlier_tasks["before"] - earlier_tasks["after"]).clip(lower=0).max()
    if node.run:
        summary = node.run.summary
        metrics["worst_drop"] = summary["metrics"].get("worst_drop")
        metrics["negative_flips"] = summary["metrics"].get("negative_flips")
        if summary["readout"] != LIVE:
            metrics["live_worst_drop"] = summary["by_readout"][LIVE]["worst_drop"]
    return metrics


def _correct_before_and_after(update: FoundRun) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return which test examples were predicted correctly before an update, and which after it.

    Each list has one boolean array for each task.

    Raises:
        UserError: If `predictions.csv` is missing or does not agree with the run's accuracies.
    """
    predictions = verified_predictions(RunFolder(update.path))
    if not predictions:
        raise UserError(f"{update.path / 'predictions.csv'} is missing.")
    was_correct = []
    is_correct = []
    for _, examples in pd.DataFrame(predictions, columns=Prediction._fields).groupby("task"):
        was_correct.append((examples["before"] == examples["label"]).to_numpy())
        is_correct.append((examples["after"] == examples["label"]).to_numpy())
    return was_correct, is_correct
