"""A chain of updates in numbers and in words."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mindgap.metrics.accuracy import flip_rate
from mindgap.metrics.glossary import TERMS, Term
from mindgap.metrics.history import LIVE
from mindgap.report.chains import Chain, ChainNode
from mindgap.report.overview import run_name
from mindgap.report.page import Table, Verdict
from mindgap.report.runs import FoundRun
from mindgap.report.table import ReportTable, counted, number
from mindgap.store.folder import RunFolder
from mindgap.store.identity import settings, under
from mindgap.store.predictions import Prediction, verified_predictions
from mindgap.store.summary import origin_of_minima
from mindgap.store.verdict import read_verdict
from mindgap.support.console import listed
from mindgap.support.errors import UserError

MOST_SETTINGS = 6
_COLUMNS = {
    "worst_drop": Term("worst drop", "the most points of accuracy that any earlier task lost at a step of the update"),
    "live_worst_drop": Term("live drop", f"the same for {TERMS['live'].meaning}"),
    "lasting_loss": Term("lasting loss", "the most points that any earlier task is still down when the update ends"),
    "negative_flips": Term("flips", "the percentage of earlier test rows that the update turned from right to wrong"),
    "new_before": Term("new before", "the accuracy on the update's own test rows before it, in percent"),
    "new_after": Term("new after", "the accuracy on the update's own test rows after it, in percent"),
    "mean_acc": Term("mean accuracy", "the mean over all tasks so far after the update, in percent"),
}


class ChainTimeline:
    """`updates` has a row for each of the chain's weeks, and `tasks` one for each task of each week."""

    def __init__(self, chain: Chain, root: Path) -> None:
        self.chain, self.notes = chain, list[str]()
        updates, tasks = [], []
        for week in chain.weeks:
            own = self._tasks(week)
            names = {"update": week.number, "name": week.name, "in_line": week.in_line}
            names["run"] = run_name(week.run, root) if week.run else None
            tasks += [names | row for row in own.to_dict("records")]
            names["parent"] = run_name(week.parent, root) if week.parent else None
            names["status"] = week.run.status if week.run else "not found"
            names |= {"settings": _settings(week), "check": self._verdict_of(week.run)}
            names["minima"] = origin_of_minima(week.run.summary) if week.number and week.run else None
            updates.append(names | _figures(week, own))
        self.updates = pd.DataFrame(updates).astype(dict.fromkeys(_COLUMNS, float))
        self.tasks = pd.DataFrame(tasks)

    def _verdict_of(self, run: FoundRun | None) -> str | None:
        try:
            last = run and read_verdict(run.path)
        except UserError as error:
            self.notes.append(str(error))
            return None
        return last.headline.partition(":")[0] if last else None

    def _tasks(self, week: ChainNode) -> pd.DataFrame:
        names = (week.run or self.chain.line[-1].run).summary["task_names"]  # type: ignore[union-attr]
        frame = pd.DataFrame({"task": range(1, len(week.accuracy) + 1), "task_name": names[: len(week.accuracy)]})
        frame = frame.assign(before=math.nan, after=np.array(week.accuracy, float), worst_drop=math.nan, flips=math.nan)
        if week.number and week.run and week.accuracy:
            metrics: Any = week.run.summary["metrics"]
            frame["before"] = np.array([*metrics["task_end_acc"][:-1], None], float)
            frame["worst_drop"] = np.array(metrics["worst_drop_per_task"], float)
            try:
                was_right, is_right = _right_answers(week.run)
            except UserError as error:
                self.notes.append(f"{error} The timeline lacks that update's flips by task, and its “new before”.")
            else:
                frame["flips"] = [*map(flip_rate, was_right[:-1], is_right), math.nan]
                frame.loc[len(frame) - 1, "before"] = 100 * was_right[-1].mean()
        return frame

    def tables(self) -> list[ReportTable]:
        used = {key: term for key, term in _COLUMNS.items() if self.updates[key].notna().any()}
        text = pd.DataFrame({"update": list(map(_label, self.chain.weeks))})
        text = text.assign(**{term.name: self.updates[key].map(number) for key, term in used.items()})
        text["folder"] = self.updates["run"].fillna("not found")
        text = text.assign(settings=self.updates["settings"].fillna("–"), check=self.updates["check"].fillna("not run"))
        text["drops from"] = self.updates["minima"].fillna("–")
        note = "A row for each model, oldest first."
        if len(self.chain.runs) < len(self.chain.weeks):
            note += " Where a folder was not found, the accuracy is what the next update measured at its start."
        table = Table(
            self.chain.title,
            text.to_dict("records"),
            note,
            list(used.values()),
            words=["folder", "settings", "check", "drops from"],
        )
        by_update = ReportTable("timeline", self.updates, table)
        return [by_update, self._by_task()] if len(self.tasks) else [by_update]

    def _by_task(self) -> ReportTable:
        rows = []
        for (task, name), own in self.tasks[self.tasks["in_line"]].groupby(["task", "task_name"]):
            first, now = own.iloc[0], own.iloc[-1]
            line = {"task": f"{task}: {name}", "first known": f"{number(first['after'])} after {first['name']}"}
            line |= {"now": number(now["after"]), "change": number(now["after"] - first["after"])}
            rows.append(line | {"worst drop": number(own["worst_drop"].max()), "flips": number(own["flips"].max())})
        note = "Accuracy in percent, and its change in points. The worst drop and the flips are those of the task's "
        note += "worst update. timeline_tasks.csv has every task after every update."
        used = [_COLUMNS["worst_drop"], _COLUMNS["negative_flips"]]
        return ReportTable("timeline_tasks", self.tasks, Table("Task by task, across all updates", rows, note, used))

    def verdict(self) -> Verdict:
        line = self.updates[self.updates["in_line"]]
        newest, count = line.iloc[-1], counted(len(line) - 1, "update")
        if newest["status"] == "complete":
            answer = (
                f"After {count}, the model scores {number(newest['mean_acc'])}% on average over all tasks. The newest, "
                f"{newest['name']}, had a worst drop of {number(newest['worst_drop'])} points and a lasting loss of "
                f"{number(newest['lasting_loss'])}, and scores {number(newest['new_after'])}% on its own test rows."
            )
            if newest["check"] in ("FAILED", "UNDECIDED"):
                answer += f" Its check says {newest['check']}."
        else:
            answer = f"The newest update, {newest['name']}, {newest['status']}. Do not serve it."
        if len(later := self.updates[self.updates["update"] > newest["update"]]):
            answer = f"The update {later['name'].iloc[0]} diverged, so the chain ends before it. {answer}"
        used = [_COLUMNS[key] for key in ("worst_drop", "lasting_loss", "negative_flips")]
        return Verdict(self.chain.title, answer, list(self._extremes(line)), list(self._cautions(line)), used)

    def _extremes(self, line: pd.DataFrame) -> Iterator[str]:
        for key, words in (("worst_drop", "The deepest dip: {} points"), ("negative_flips", "The most flips: {}%")):
            if line[key].notna().any():
                worst = line.loc[line[key].idxmax()]
                yield f"{words.format(number(worst[key]))}, in {worst['name']}."
        if len(self.tasks):  # small losses add up, and no single update shows that
            by_task = self.tasks[self.tasks["in_line"]].groupby(["task", "task_name"])["after"]
            fallen = by_task.max() - by_task.last()
            if len(fallen) and fallen.max() > 0:
                task = fallen.idxmax()
                best, now = number(by_task.max()[task]), number(by_task.last()[task])
                yield f"Furthest below its best is {task[1]}: from {best}% to {now}%, a loss of {number(fallen.max())}."

    def _cautions(self, line: pd.DataFrame) -> Iterator[str]:
        updates = self.updates
        if len(failed := updates[updates["status"].isin(["collapsed", "diverged"])]):
            yield f"Updates that went wrong: {listed(list(failed['run'] + ' (' + failed['status'] + ')'))}."
        if len(idle := line[line["new_after"] <= line["new_before"]]):
            yield f"No better than before on their own test rows: {listed(list(idle['name']))}."
        if len(others := updates[~updates["in_line"] & (updates["status"] != "diverged")]):
            yield (
                f"The chain branches. This follows the longest and then newest line, to {line['run'].iloc[-1]}. "
                f"Other attempts: {listed(list(others['run']))}."
            )
        if len(gone := line[(line["status"] == "not found") & (line["update"] > 0)]):
            yield f"No folder was found for {listed(list(gone['name']))}, so those dips and flips are unknown."


def _label(week: ChainNode) -> str:
    status = week.run.status if week.run and week.run.status != "complete" else ""
    attempt = f"other attempt: {week.run.path.name}" if week.run and not week.in_line else ""
    remarks = [words for words in ("start" * (not week.number), attempt, status) if words]
    return week.name + (f" ({', '.join(remarks)})" if remarks else "")


def _settings(week: ChainNode) -> str | None:
    """The strategy, and what was chosen otherwise than for the model before."""
    if not (week.number and week.run):
        return None
    summary = week.run.summary
    now, then = (settings(run.summary["config"]) if run else {} for run in (week.run, week.parent))
    chosen = [
        key
        for key in summary.get("explicit", ())
        if not under(key, ("strategy", "benchmark", "model", "memory", "steps"))
    ]
    values = {key: now.get(f"choices.{key}", now.get(key)) for key in chosen}
    changed = [f"{k}={v}" for k, v in values.items() if v is not None and v != then.get(f"choices.{k}", then.get(k))]
    repaired = [f"repaired to {summary['repair']['share']:.0%}"] if "repair" in summary else []
    return " ".join([summary["strategy"], f"steps={summary['steps'][-1]}", *changed[:MOST_SETTINGS], *repaired])


def _figures(week: ChainNode, tasks: pd.DataFrame) -> dict[str, Any]:
    figures: dict[str, Any] = dict.fromkeys(_COLUMNS) | {"mean_acc": tasks["after"].mean()}
    if week.number and len(tasks):
        figures |= {"new_before": tasks["before"].iloc[-1], "new_after": tasks["after"].iloc[-1]}
        figures["lasting_loss"] = (tasks["before"] - tasks["after"])[:-1].clip(lower=0).max()
    if week.number and week.run:
        summary = week.run.summary
        figures |= {key: summary["metrics"].get(key) for key in ("worst_drop", "negative_flips")}
        figures["live_worst_drop"] = None if summary["readout"] == LIVE else summary["by_readout"][LIVE]["worst_drop"]
    return figures


def _right_answers(run: FoundRun) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each task, which test rows were right before the update, and which after it."""
    if not (predictions := verified_predictions(RunFolder(run.path))):
        raise UserError(f"{run.path / 'predictions.csv'} is missing.")
    by_task = [own for _, own in pd.DataFrame(predictions, columns=Prediction._fields).groupby("task")]
    was_right, is_right = ([(own[side] == own["label"]).to_numpy() for own in by_task] for side in ("before", "after"))
    return was_right, is_right
