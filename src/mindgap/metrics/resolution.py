"""Whether the evaluation schedule saw the bottom of a dip."""

import numpy as np

from mindgap.metrics.accuracy import RECOVERED_WITHIN, drops_after_switches
from mindgap.metrics.history import Curves


def unresolved_dip(curves: Curves) -> str | None:
    """A warning if a task was still falling at the last of the step-by-step looks after a switch, and never lower."""
    for task, (since, drops) in enumerate(drops_after_switches(curves), start=2):
        dense = int((since == np.arange(1, len(since) + 1)).sum())
        if 0 < dense < len(since):
            deepest = np.nan_to_num(drops, nan=-np.inf).max(axis=1)
            if deepest.argmax() == dense - 1 and deepest.max() > RECOVERED_WITHIN:
                return (
                    f"The dip may be deeper than reported: in task {task} its lowest point is the last dense look, at "
                    f"step {dense}, and the next look is {since[dense] - dense} steps later. Raise eval.dense."
                )
    return None
