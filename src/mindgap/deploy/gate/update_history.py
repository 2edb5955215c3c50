"""How the accuracy of each task changed during an update."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mindgap.deploy.gate.statistic import Statistic
from mindgap.metrics.history import HistoryRow
from mindgap.metrics.measures import MeasureRow
from mindgap.metrics.statistics import t_interval, unpaired_drop_interval
from mindgap.store.summary import Summary


class UpdateHistory:
    """The evaluations of the model that a run serves. "The update" is the training on the run's last task.

    Attributes:
        summary: The run's summary.
        history: All of the run's evaluations, including those of read-outs that it does not serve.
        measures: All values that the run recorded for measures other than accuracy.
        start_step: The step at which the update began.
        end_step: The step at which the update, and so the run, ended.
        correct: The number of correct test examples, as `correct[task][step]`. Tasks count from 1.
        totals: The number of test examples of each task.
    """

    def __init__(self, summary: Summary, history: list[HistoryRow], measures: Sequence[MeasureRow] = ()) -> None:
        self.summary = summary
        self.history = history
        self.measures = measures
        self.start_step = sum(summary["steps"][:-1])
        self.end_step = sum(summary["steps"])
        self.correct: dict[int, dict[int, int]] = defaultdict(dict)
        self.totals: dict[int, int] = {}
        for evaluation in history:
            if evaluation.readout == summary["readout"]:
                self.correct[evaluation.eval_task][evaluation.step] = evaluation.correct
                self.totals[evaluation.eval_task] = evaluation.total

    @property
    def evaluated_every_step(self) -> bool:
        """Whether there is a full evaluation for each step of the update."""
        steps = range(self.start_step + 1, self.end_step + 1)
        return all(step in self.correct[1] for step in steps)  # Every evaluation includes the first task.

    def final_drop(self, task: int, name: str) -> Statistic:
        """Return a task's drop in accuracy over the update, from the counts alone. Tasks count from 1."""
        total = self.totals[task]
        correct_before = self.correct[task].get(self.start_step)
        correct_after = self.correct[task][self.end_step]
        texts = self._text_count(task)
        interval = unpaired_drop_interval(correct_before or 0, correct_after, total, independent=texts)
        if texts and (standard_error := self.summary["texts"][task - 1]["drop_error"]) is not None:
            interval = t_interval(interval.value, standard_error, texts)
        return Statistic(name, interval, total, correct_before, correct_after, texts=texts)

    def worst_drop(self, task: int, final_drop: Statistic) -> Statistic:
        """Return a task's drop at its lowest evaluation during the update, given its final drop."""
        correct_at = self.correct[task]
        lowest = min((step for step in correct_at if step > self.start_step), key=correct_at.__getitem__)
        interval = unpaired_drop_interval(
            correct_at[self.start_step], correct_at[lowest], final_drop.total, independent=final_drop.texts
        )
        return replace(final_drop, interval=interval, correct_after=correct_at[lowest], step=lowest - self.start_step)

    def pooled_counts(self, task_drops: Sequence[Statistic]) -> Statistic | None:
        """Return the counts of all earlier tasks together, or None if the run did not record how many turned wrong."""
        flips_per_switch = self.summary["metrics"]["flips_per_switch"]
        flip_percentage = flips_per_switch[-1] if flips_per_switch else None
        if flip_percentage is None:
            return None
        total = sum(drop.total for drop in task_drops)
        correct_before = sum(drop.correct_before or 0 for drop in task_drops)
        correct_after = sum(drop.correct_after for drop in task_drops)
        texts = sum(drop.texts or 0 for drop in task_drops) or None
        return Statistic(
            subject="earlier tasks",
            interval=unpaired_drop_interval(correct_before, correct_after, total, independent=texts),
            total=total,
            correct_before=correct_before,
            correct_after=correct_after,
            turned_wrong=round(flip_percentage * total / 100),
            texts=texts,
        )

    def first_accuracy_on_new_task(self) -> float | None:
        """Return the new task's accuracy after the update's first step, if it was evaluated then and later."""
        task = len(self.summary["steps"])
        correct = self.correct[task].get(self.start_step + 1)
        if correct is None or self.end_step == self.start_step + 1:
            return None
        return 100 * correct / self.totals[task]

    def add_earlier_losses(self, drop: Statistic) -> Statistic:
        """Return a class's drop from its best, if earlier updates had left it below that, and otherwise `drop`."""
        earlier = self.summary.get("classes_below_best", {}).get(drop.quantity, {}).get(drop.subject)
        if earlier is None:
            return drop
        return replace(
            drop.measured_from_best(earlier["points"]),
            turned_wrong=drop.turned_wrong + earlier["turned_wrong"],
            turned_right=drop.turned_right + earlier["turned_right"],
        )

    def _text_count(self, task: int) -> int | None:
        """Return the number of texts in a task's test set, if the run counts tokens and has recorded that."""
        return self.summary["texts"][task - 1]["count"] if "texts" in self.summary else None

    def points_below_best(self, task: int, step: int) -> float:
        """Return how many points a task's accuracy at `step` is below its best so far, or 0 if it is at its best.

        The best is taken over the ends of tasks, both in this run and in the chain of updates that led to it.
        """
        correct = self.correct[task]
        task_ends = np.cumsum(self.summary["steps"])[task - 1 :].tolist()
        evaluated_ends = [end for end in task_ends if end <= step and end in correct]
        drops = [100 * (correct[end] - correct[step]) / self.totals[task] for end in evaluated_ends]

        # An update's summary says how far each task was already below its best when the run began.
        below_best_at_start = self.summary.get("below_best", [])
        if task <= len(below_best_at_start):
            drop_since_start = drops[0]
            drops.append(drop_since_start + below_best_at_start[task - 1])
        return max(0.0, *drops)
