"""A run's test rows and memory, from its folder or else from its data."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mindgap.config.settings import read_settings
from mindgap.run.plan import Planner
from mindgap.store.folder import RunFolder
from mindgap.store.kept import Kept, read_kept
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError


@contextmanager
def kept_rows(run: RunFolder, summary: Summary) -> Iterator[Kept]:
    """Where a run kept no rows, its data are read again."""
    if kept := read_kept(run.path):
        yield kept
        return
    if "lineage" in summary:
        raise UserError(f"{run.path} lacks kept/, which holds the earlier tasks' rows. Copy the whole folder again.")
    from mindgap.data.examples import Examples  # imports torch
    from mindgap.training.keeping import keep_rows

    settings = read_settings(summary["config"])
    try:
        sequence, fingerprint = Planner().tasks(settings, summary["split"])
    except UserError as error:
        raise UserError(f"{run.path} kept no rows, and its data cannot be read: {error}") from error
    if fingerprint != summary["fingerprints"]["data"]:
        raise UserError(
            f"{run.path} kept no rows, and its data have changed. Adopt it with: mindgap train init=RUN steps=0 ..."
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sides = Examples(sequence, "train"), Examples(sequence, "test")
        keep_rows(Path(scratch), *sides, sequence.dataset.inputs.dtype, settings.memory_size, settings.seed)
        kept = read_kept(Path(scratch))
        assert kept is not None
        yield kept
