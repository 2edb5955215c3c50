"""What a run has observed so far. Callbacks write to it; the run folder and the loggers are written from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mindgap.metrics.accuracy import all_metrics, flip_rate, has_collapsed, undefined_metrics
from mindgap.metrics.drops import unresolved_dip
from mindgap.metrics.history import LIVE, HistoryRow, curves
from mindgap.metrics.measures import Measured, summarise
from mindgap.metrics.search import SKIPPED_STEPS, Search
from mindgap.store.folder import CLASSES, SCALARS, write_history, write_measures
from mindgap.store.predictions import Prediction, write_predictions
from mindgap.store.summary import OWN_LOOP, Description, Summary
from mindgap.support.files import as_cell, write_csv


@dataclass(frozen=True)
class EvaluationResult:
    """One evaluation after `step` updates, while `task` is in training. Each list has an array for each scored task."""

    step: int
    task: int
    labels: list[np.ndarray]
    answers: dict[str, list[np.ndarray]]  # by read-out. Empty if the targets are no classes.
    measures: Sequence[dict[str, dict[str, float]]] = ()  # by read-out, then name


@dataclass
class Record:
    readouts: list[str] = field(default_factory=lambda: [LIVE])  # the first is the one the run predicts with
    history: list[HistoryRow] = field(default_factory=list)
    measures: list[Measured] = field(default_factory=list)
    # By step and read-out: for each class, its right rows and all of its rows in the tasks so far.
    classes: dict[tuple[int, str], list[list[int]]] = field(default_factory=dict)
    directions: dict[str, bool] = field(default_factory=dict)  # whether higher is better. By default it is not.
    new_before: dict[str, float] = field(default_factory=dict)  # the last task's measures, before its training
    scalars: dict[int, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))  # by step, then name
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    collapsed_at: int | None = None
    diverged_at: int | None = None
    was_right: dict[str, np.ndarray] = field(default_factory=dict)  # by read-out: each test row, at the latest task end
    flips: dict[int, dict[str, float]] = field(default_factory=dict)  # by the task that caused them, then read-out
    final_test_acc: dict[str, float] = field(default_factory=dict)  # by read-out
    predictions: list[Prediction] = field(default_factory=list)
    search: Search | None = None  # None under a fixed schedule
    notes: list[str] = field(default_factory=list)  # what the user should know about these figures

    def add(self, look: EvaluationResult) -> None:
        """A second look at one step replaces the first, since the weights may have been changed between them."""
        for rows in (self.history, self.measures):
            while rows and rows[-1].step == look.step:
                rows.pop()
        self.measures += [
            Measured(look.step, look.task, task, readout, name, value)
            for task, by_readout in enumerate(look.measures, start=1)
            for readout, values in by_readout.items()
            for name, value in values.items()
        ]
        self.history.extend(
            HistoryRow(look.step, look.task, index + 1, name, int((answers[index] == labels).sum()), len(labels))
            for index, labels in enumerate(look.labels)
            for name, answers in look.answers.items()
        )

    def count_classes(self, look: EvaluationResult, classes: int) -> None:
        labels = np.concatenate(look.labels[: look.task])
        totals = np.bincount(labels, minlength=classes).tolist()
        for name, answers in look.answers.items():
            right = labels[np.concatenate(answers[: look.task]) == labels]
            self.classes[look.step, name] = [np.bincount(right, minlength=classes).tolist(), totals]

    def end_task(self, look: EvaluationResult) -> None:
        """Count the flips and notice a collapse. The rows are in the order of the last such look."""
        labels = np.concatenate(look.labels[: look.task])
        answers = {name: np.concatenate(own[: look.task]) for name, own in look.answers.items()}
        is_right = {name: own == labels for name, own in answers.items()}
        self.flips[look.task] = {n: flip_rate(old, is_right[n][: len(old)]) for n, old in self.was_right.items()}
        self.was_right = is_right
        if look.step and self.collapsed_at is None and has_collapsed(answers[LIVE], labels):
            self.collapsed_at = look.step

    def summary(self, description: Description) -> Summary:
        by_readout, notes = {name: undefined_metrics() for name in self.readouts}, list(self.notes)
        # A repair is described by its update's summary, and keeps that search.
        search: Any = self.search.summary() if self.search else description.get("search")
        if self.diverged_at is None and self.history:
            tasks = range(2, max(row.train_task for row in self.history) + 1)
            lows = search["steps"] if search else []
            for name in self.readouts:
                flips = [self.flips.get(task, {}).get(name) for task in tasks]
                by_readout[name] = all_metrics(curves(self.history, name, lows), flips, self.final_test_acc.get(name))
            if search is None:
                setting = "dense" if description["benchmark"] == OWN_LOOP else "eval.dense"
                notes += filter(None, [unresolved_dip(curves(self.history, self.readouts[0]), setting)])
            elif search["stride"] not in (None, 1):
                notes.append(SKIPPED_STEPS)
        at_every_look = {row.step for row in self.measures} >= {row.step for row in self.history}
        measured = self.measures and at_every_look and self.diverged_at is None
        measures = summarise(self.measures, self.readouts[0], self.directions, self.new_before) if measured else {}
        summary: Summary = {
            **description,
            "status": "diverged" if self.diverged_at is not None else "collapsed" if self.collapsed_at else "complete",
            "diverged_at": self.diverged_at,
            "collapsed_at": self.collapsed_at,
            "readout": self.readouts[0],
            "metrics": by_readout[self.readouts[0]],
            "by_readout": by_readout,
            "seconds": {name: round(value, 3) for name, value in self.seconds.items()},
            "notes": notes,
        }
        if measures:
            summary["measures"] = measures
        if search:
            summary["search"] = search
        return summary

    def write(self, folder: Path, class_names: Sequence[str] = ()) -> None:
        write_history(folder / "history.csv", self.history)
        rows = [(step, *item) for step, values in self.scalars.items() for item in values.items()]
        write_csv(folder / "scalars.csv", SCALARS, rows)
        if self.measures:
            write_measures(folder / "measures.csv", self.measures)
        if self.classes:
            names = list(map(as_cell, class_names))
            counts = ((*key, *own) for key, lists in self.classes.items() for own in zip(names, *lists, strict=True))
            write_csv(folder / "classes.csv", CLASSES, (row for row in counts if row[-1]))
        if self.predictions:
            write_predictions(folder / "predictions.csv", self.predictions)

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": [tuple(row) for row in self.history],
            "measures": [tuple(row) for row in self.measures],
            "classes": self.classes,
            "scalars": dict(self.scalars),
            "seconds": dict(self.seconds),
            "collapsed_at": self.collapsed_at,
            "was_right": {name: flags.tolist() for name, flags in self.was_right.items()},
            "flips": self.flips,
            "final_test_acc": self.final_test_acc,
            "search": self.search.state_dict() if self.search else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history += [HistoryRow(*row) for row in state["history"]]
        self.measures += [Measured(*row) for row in state["measures"]]
        self.classes.update(state["classes"])
        self.scalars.update(state["scalars"])
        self.seconds.update(state["seconds"])
        self.collapsed_at = state["collapsed_at"]
        self.final_test_acc, self.flips = state["final_test_acc"], state["flips"]
        self.was_right = {name: np.array(flags) for name, flags in state["was_right"].items()}
        if self.search:
            self.search.load_state_dict(state["search"])
