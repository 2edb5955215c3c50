"""How the accuracy of each task changed during an update."""

from collections import defaultdict

import numpy as np

from mindgap.metrics.history import HistoryRow
from mindgap.store.summary import Summary


class UpdateHistory:
    """The evaluations of the model that a run serves. "The update" is the training on the run's last task.

    Attributes:
        summary: The run's summary.
        history: All of the run's evaluations, including those of read-outs that it does not serve.
        start_step: The step at which the update began.
        end_step: The step at which the update, and so the run, ended.
        correct: The number of correct test examples, as `correct[task][step]`. Tasks count from 1.
        totals: The number of test examples of each task.
    """

    def __init__(self, summary: Summary, history: list[HistoryRow]) -> None:
        self.summary = summary
        self.history = history
        self.start_step = sum(summary["steps"][:-1])
        self.end_step = sum(summary["steps"])
        self.correct: dict[int, dict[int, int]] = defaultdict(dict)
        self.totals: dict[int, int] = {}
        for evaluation in history:
            if evaluation.readout == summary["readout"]:
                self.correct[evaluation.eval_task][evaluation.step] = evaluation.correct
                self.totals[evaluation.eval_task] = evaluation.total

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
