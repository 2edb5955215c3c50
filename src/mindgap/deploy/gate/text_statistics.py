"""The statistics of a language model's tokens. The tokens of one text are alike, so each text counts as one draw."""

import math
from collections.abc import Sequence

import numpy as np

from mindgap.deploy.gate.measures import MeasureChange
from mindgap.deploy.gate.statistic import Statistic
from mindgap.deploy.gate.table import PairedTexts
from mindgap.metrics.measures import LOSS
from mindgap.metrics.statistics import clustered_standard_error, t_interval, unpaired_drop_interval


def token_accuracy_drop(subject: str, table: PairedTexts, indices: np.ndarray) -> Statistic:
    """Return the drop in the accuracy on the tokens of the texts at `indices`."""
    counts = table.token_counts[indices]
    before = table.right_before[indices]
    after = table.right_after[indices]
    total, correct_before, correct_after = int(counts.sum()), int(before.sum()), int(after.sum())
    interval = unpaired_drop_interval(correct_before, correct_after, total, independent=len(indices))
    standard_error = clustered_standard_error(100 * (before - after), counts)
    if standard_error is not None:
        interval = t_interval(interval.value, standard_error, len(indices))
    turned_wrong = int(table.turned_wrong[indices].sum())
    return Statistic(
        subject,
        interval,
        total,
        correct_before,
        correct_after,
        indices,
        turned_wrong,
        turned_right=turned_wrong + correct_after - correct_before,
        texts=len(indices),
    )


def loss_changes(table: PairedTexts, task_names: Sequence[str], has_new_task: bool) -> list[MeasureChange]:
    """Return both models' mean loss for a token on each task."""
    changes = []
    for task, name in enumerate(task_names, start=1):
        in_task = table.tasks == task
        counts = table.token_counts[in_task]
        before = float(table.loss_before[in_task].sum() / counts.sum())
        after = float(table.loss_after[in_task].sum() / counts.sum())
        interval = None
        if math.isfinite(after - before):
            standard_error = clustered_standard_error((table.loss_after - table.loss_before)[in_task], counts)
            interval = None if standard_error is None else t_interval(after - before, standard_error, len(counts))
        changes.append(
            MeasureChange(
                LOSS,
                name,
                higher_is_better=False,
                before=before if math.isfinite(before) else None,
                after=after if math.isfinite(after) else None,
                role="new task" if has_new_task and task == len(task_names) else "task",
                interval=interval,
                total=len(counts),
            )
        )
    return changes
