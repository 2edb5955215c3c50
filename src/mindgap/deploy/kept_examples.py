"""The test examples and the replay memory of a finished run, which updates, checks and exports all need."""

import numpy as np

from mindgap.config.settings import read_settings
from mindgap.run.plan import Planner
from mindgap.store.folder import RunFolder
from mindgap.store.kept import KeptExamples, StoredExamples, read_kept
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


def load_kept_examples(run: RunFolder, summary: Summary) -> KeptExamples:
    """Return a finished run's test examples and replay memory.

    Updates, and runs that adopt a model with `steps=0`, store copies of them in their `kept/` folder. For any other
    run, they are read from the original data again.

    Raises:
        UserError: If the copies are missing, and the original data cannot replace them.
    """
    kept = read_kept(run.path)
    if kept:
        return kept
    is_update = "lineage" in summary
    if is_update:
        raise UserError(
            f"{run.path} has no kept/ folder, which holds the examples of the earlier tasks. "
            "Copy the whole run folder again."
        )
    try:
        sequence = Planner().reload_tasks(run, summary)
    except UserError as error:
        raise UserError(
            f"{run.path} kept no copies of its examples, and {error} Restore the data, or adopt the run with other "
            f"data: mindgap train benchmark=folder data.path=DATA init={run.path} steps=0"
        ) from error

    from mindgap.training.callbacks.snapshot import examples_to_keep  # imports torch

    examples = {}
    for name, (index, chunks) in examples_to_keep(sequence, read_settings(summary["config"])).items():
        examples[name] = StoredExamples(index, np.concatenate(list(chunks)))
    return KeptExamples(test=examples["test"], memory=examples["memory"])
