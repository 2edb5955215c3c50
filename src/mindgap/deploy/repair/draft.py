"""Writing a repair's folder so that it is always either complete or absent."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mindgap.support.errors import UserError


def require_new_folder(out: Path, inputs: Iterable[Path]) -> None:
    """Raise if `out` holds anything, or lies inside one of the repair's inputs."""
    for folder in inputs:
        if out.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"--out {out} is inside {folder}, which a repair never changes. Choose a new folder.")
    if out.is_file() or any(out.glob("*")):
        raise UserError(f"--out {out} already exists. Choose a new folder.")


@contextmanager
def draft_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder that can be renamed to `out`, so that `out` is always either complete or absent.

    The draft holds copies of the user's data. It has a fixed name, so that it is removed even after a kill.
    """
    scratch = out.with_name(f".partial-{out.name}")
    draft = scratch / "next"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(scratch / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another process is writing {out}. Wait for it to end, or choose another folder.") from None
    try:
        with lock:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            yield draft
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
