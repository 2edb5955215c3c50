"""What a run has measured so far. Callbacks add to it, and the run folder and the loggers are written from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mindgap.metrics.accuracy import Metrics, all_metrics, flip_rate, has_collapsed, undefined_metrics
from mindgap.metrics.drops import missed_minimum_warning
from mindgap.metrics.history import LIVE, HistoryRow, curves_from_history
from mindgap.metrics.measures import MeasureRow, MeasureSummary, summarise_measures
from mindgap.metrics.search import SKIPPED_STEPS, Search, SearchSummary
from mindgap.store.csv_columns import CLASS_COLUMNS, SCALAR_COLUMNS, ClassCount, Prediction
from mindgap.store.folder import write_history, write_measures
from mindgap.store.predictions import write_predictions
from mindgap.store.summary import OWN_LOOP, Description, Summary
from mindgap.support.files import escape_formula, write_csv


@dataclass(frozen=True)
class EvaluationResult:
    """The outcome of one evaluation on the test sets.

    Attributes:
        step: The number of updates made so far.
        task: The number of the task that is being trained, counted from 1.
        labels: For each evaluated task, the true class indices of its test examples.
        predicted_classes: By read-out, the predicted class indices for each evaluated task. It is empty if the targets
            are not classes.
        measures: For each evaluated task, the values of other measures such as the loss, by read-out and then by name.
    """

    step: int
    task: int
    labels: list[np.ndarray]
    predicted_classes: dict[str, list[np.ndarray]]
    measures: Sequence[dict[str, dict[str, float]]] = ()


@dataclass
class Record:
    """Everything that a run has measured so far.

    A read-out is a way to turn the network into predictions, such as its head, class means or averaged weights. A flip
    is a test example that was predicted correctly at the end of one task, and wrongly at the end of the next.

    Attributes:
        readouts: The names of the read-outs. The first is served, which means that the run predicts with it.
        history: The counts of correct predictions, for each evaluation, task and read-out.
        measures: The values of other measures, such as the test loss, for each evaluation, task and read-out.
        classes: By (step, read-out), two lists with an entry for each class: its number of correct predictions, and
            its number of test examples in the tasks so far.
        higher_is_better: By the name of a measure, whether higher is better. For a measure not listed, lower is better.
        last_task_measures_before: The last task's measures from before that task was trained, by name.
        scalars: Logged values such as the training loss, by step and then by name.
        seconds: The time spent, by activity.
        collapsed_at: The first step at which the live network ended a task predicting one class for nearly everything.
        diverged_at: The step at which a value stopped being finite.
        was_right: By read-out, whether each test example was predicted correctly when the latest task ended.
        flips: The percentage of flips, by the number of the task that caused them and then by read-out.
        final_test_acc: By read-out, the final accuracy on the test split, for a run that evaluates on validation data.
        predictions: The lines of `predictions.csv`.
        search: The search for the lowest accuracies, or None under a fixed evaluation schedule.
        notes: Sentences on what the user should know about these results.
    """

    readouts: list[str] = field(default_factory=lambda: [LIVE])
    history: list[HistoryRow] = field(default_factory=list)
    measures: list[MeasureRow] = field(default_factory=list)
    classes: dict[tuple[int, str], list[list[int]]] = field(default_factory=dict)
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    last_task_measures_before: dict[str, float] = field(default_factory=dict)
    scalars: dict[int, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    collapsed_at: int | None = None
    diverged_at: int | None = None
    was_right: dict[str, np.ndarray] = field(default_factory=dict)
    flips: dict[int, dict[str, float]] = field(default_factory=dict)
    final_test_acc: dict[str, float] = field(default_factory=dict)
    predictions: list[Prediction] = field(default_factory=list)
    search: Search | None = None
    notes: list[str] = field(default_factory=list)

    def add(self, result: EvaluationResult) -> None:
        """Append an evaluation to the history and the measures.

        A second evaluation at the same step replaces the first, because the weights may have been changed in between.
        """
        for rows in (self.history, self.measures):
            while rows and rows[-1].step == result.step:
                rows.pop()
        for eval_task, values_by_readout in enumerate(result.measures, start=1):
            for readout, values in values_by_readout.items():
                for name, value in values.items():
                    self.measures.append(MeasureRow(result.step, result.task, eval_task, readout, name, value))
        for index, labels in enumerate(result.labels):
            for readout, predictions_by_task in result.predicted_classes.items():
                correct = int((predictions_by_task[index] == labels).sum())
                self.history.append(HistoryRow(result.step, result.task, index + 1, readout, correct, len(labels)))

    def count_classes(self, result: EvaluationResult, class_count: int) -> None:
        """Record each class's correct and total counts in this evaluation, over the tasks that have begun."""
        labels = np.concatenate(result.labels[: result.task])
        totals = np.bincount(labels, minlength=class_count).tolist()
        for readout, predictions_by_task in result.predicted_classes.items():
            is_correct = np.concatenate(predictions_by_task[: result.task]) == labels
            correct = np.bincount(labels[is_correct], minlength=class_count).tolist()
            self.classes[result.step, readout] = [correct, totals]

    def end_task(self, result: EvaluationResult) -> None:
        """From the evaluation at a task's end, count the examples that the task turned wrong, and detect a collapse.

        The test examples must be in the same order as at the end of the previous task.
        """
        labels = np.concatenate(result.labels[: result.task])
        predicted = {
            readout: np.concatenate(by_task[: result.task]) for readout, by_task in result.predicted_classes.items()
        }
        is_right = {readout: predictions == labels for readout, predictions in predicted.items()}
        # The examples of the earlier tasks come first, so the slice leaves out the task that just ended.
        self.flips[result.task] = {
            readout: flip_rate(was_right, is_right[readout][: len(was_right)])
            for readout, was_right in self.was_right.items()
        }
        self.was_right = is_right
        if result.step > 0 and self.collapsed_at is None and has_collapsed(predicted[LIVE], labels):
            self.collapsed_at = result.step

    def summary(self, description: Description) -> Summary:
        """Compute the metrics, and return them with the run's description as the contents of `summary.json`."""
        # A repair has no search of its own. Its description is its update's summary, and it keeps that one's search.
        search: Any = self.search.summary() if self.search else description.get("search")
        notes = list(self.notes)
        if self.diverged_at is None and self.history:
            metrics_by_readout = {readout: self._compute_metrics(readout, search) for readout in self.readouts}
            if warning := self._warning_about_missed_drops(search, is_watcher=description["benchmark"] == OWN_LOOP):
                notes.append(warning)
        else:
            metrics_by_readout = {readout: undefined_metrics() for readout in self.readouts}

        served = self.readouts[0]
        summary: Summary = {
            **description,
            "status": "complete",
            "diverged_at": self.diverged_at,
            "collapsed_at": self.collapsed_at,
            "readout": served,
            "metrics": metrics_by_readout[served],
            "by_readout": metrics_by_readout,
            "seconds": {activity: round(seconds, 3) for activity, seconds in self.seconds.items()},
            "notes": notes,
        }
        if self.diverged_at is not None:
            summary["status"] = "diverged"
        elif self.collapsed_at:
            summary["status"] = "collapsed"
        if measures := self._summarise_measures():
            summary["measures"] = measures
        if search:
            summary["search"] = search
        return summary

    def _compute_metrics(self, readout: str, search: SearchSummary | None) -> Metrics:
        """Return all the metrics of one read-out, from its accuracy curves and its flips."""
        last_task = max(row.train_task for row in self.history)
        flips_per_switch = [self.flips.get(task, {}).get(readout) for task in range(2, last_task + 1)]
        searched_steps = search["steps"] if search else []
        accuracy_curves = curves_from_history(self.history, readout, searched_steps)
        return all_metrics(accuracy_curves, flips_per_switch, self.final_test_acc.get(readout))

    def _warning_about_missed_drops(self, search: SearchSummary | None, is_watcher: bool) -> str | None:
        """Return a warning if the lowest accuracy may lie between two evaluated steps, and otherwise None."""
        if search is None:
            setting_to_raise = "dense" if is_watcher else "eval.dense"
            return missed_minimum_warning(curves_from_history(self.history, self.readouts[0]), setting_to_raise)
        tested_every_step = search["stride"] in (None, 1)
        return None if tested_every_step else SKIPPED_STEPS

    def _summarise_measures(self) -> dict[str, MeasureSummary]:
        """Return a summary of each measure, or nothing if the run diverged or some evaluation lacks the measures."""
        covers_history = {row.step for row in self.measures} >= {row.step for row in self.history}
        if not self.measures or not covers_history or self.diverged_at is not None:
            return {}
        return summarise_measures(
            self.measures, self.readouts[0], self.higher_is_better, self.last_task_measures_before
        )

    def write(self, folder: Path, class_names: Sequence[str] = ()) -> None:
        """Write the CSV files into `folder`. Those of measures, classes and predictions are left out if empty."""
        write_history(folder / "history.csv", self.history)
        scalar_rows = [(step, name, value) for step, values in self.scalars.items() for name, value in values.items()]
        write_csv(folder / "scalars.csv", SCALAR_COLUMNS, scalar_rows)
        if self.measures:
            write_measures(folder / "measures.csv", self.measures)
        if self.classes:
            write_csv(folder / "classes.csv", CLASS_COLUMNS, self._class_counts(class_names))
        if self.predictions:
            write_predictions(folder / "predictions.csv", self.predictions)

    def _class_counts(self, class_names: Sequence[str]) -> Iterator[ClassCount]:
        """Yield the rows of `classes.csv`, leaving out the classes that had no test examples yet."""
        escaped_names = [escape_formula(name) for name in class_names]
        for (step, readout), (correct_counts, totals) in self.classes.items():
            for name, correct, total in zip(escaped_names, correct_counts, totals, strict=True):
                if total > 0:
                    yield ClassCount(step, readout, name, correct, total)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs of this record, as plain values for a checkpoint."""
        return {
            "history": [tuple(row) for row in self.history],
            "measures": [tuple(row) for row in self.measures],
            "classes": self.classes,
            "scalars": dict(self.scalars),
            "seconds": dict(self.seconds),
            "collapsed_at": self.collapsed_at,
            "was_right": {readout: flags.tolist() for readout, flags in self.was_right.items()},
            "flips": self.flips,
            "final_test_acc": self.final_test_acc,
            "search": self.search.state_dict() if self.search else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Fill a new record with the result of `state_dict()`."""
        self.history += [HistoryRow(*row) for row in state["history"]]
        self.measures += [MeasureRow(*row) for row in state["measures"]]
        self.classes.update(state["classes"])
        self.scalars.update(state["scalars"])
        self.seconds.update(state["seconds"])
        self.collapsed_at = state["collapsed_at"]
        self.final_test_acc = state["final_test_acc"]
        self.flips = state["flips"]
        self.was_right = {readout: np.array(flags) for readout, flags in state["was_right"].items()}
        if self.search:
            self.search.load_state_dict(state["search"])
