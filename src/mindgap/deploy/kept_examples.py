"""A run's test rows and memory, from its folder or else from its data."""

import numpy as np

from mindgap.config.settings import read_settings
from mindgap.run.plan import Planner
from mindgap.store.folder import RunFolder
from mindgap.store.kept import Kept, Rows, read_kept
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


def kept_rows(run: RunFolder, summary: Summary) -> Kept:
    """Only adoptions and updates keep copies of rows."""
    if kept := read_kept(run.path):
        return kept
    if "lineage" in summary:
        raise UserError(f"{run.path} lacks kept/, which holds the earlier tasks' rows. Copy the whole folder again.")
    try:
        sequence = Planner().tasks_of(run, summary)
    except UserError as error:
        raise UserError(
            f"{run.path} kept no rows, and {error} Put them back, or adopt the run with other data: "
            f"mindgap train benchmark=folder data.path=DATA init={run.path} steps=0"
        ) from error
    from mindgap.training.callbacks.snapshot import rows_to_keep  # imports torch

    sides = rows_to_keep(sequence, read_settings(summary["config"]))
    return Kept(**{side: Rows(index, np.concatenate(list(chunks))) for side, (index, chunks) in sides.items()})
