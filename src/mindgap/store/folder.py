"""A run's folder: which files it holds, and what state they show."""

import json
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mindgap.metrics.history import Row
from mindgap.store.history import check_whole, read_history
from mindgap.store.summary import Description, Summary, read_checked
from mindgap.support.errors import UserError

SUPERSEDED = "superseded"
HEARTBEAT_SECONDS = 300  # one look at a large test set can take minutes
# What any finished run leaves, a Watcher's too; what training adds to that; and what is there while it runs.
OBSERVATIONS = ("summary.json", "history.csv", "scalars.csv", "accuracy.png", "predictions.csv")
CHECKS = ("check.json", "check.md", "check.html")
RESULTS = (*OBSERVATIONS, *CHECKS, "model.pt", "probes", "kept")
OUTPUTS = (*RESULTS, "checkpoint.pt", "progress.json", "error.txt", "wandb", "logs", ".hydra", "run.json")
_ONLY_ADDED_TO = ("wandb", "logs")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    class Busy(UserError):
        """Another process holds the folder."""

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def summary(self) -> Summary | None:
        """It is written last, so it exists only if the run has ended."""
        return read_checked(self / "summary.json", Summary)

    def description(self) -> Description | None:
        return self.summary() or read_checked(self / "run.json", Description)

    def finished(self) -> Summary:
        if summary := self.summary():
            return summary
        raise UserError(
            f"{self.path} " + ("has not finished. Resume it first." if self.description() else "is no run.")
        )

    def history(self) -> list[Row]:
        if summary := self.summary():
            check_whole(self / "history.csv", summary)
        return read_history(self / "history.csv")

    def heartbeat(self) -> dict[str, float] | None:
        try:
            fresh = time.time() - (self / "progress.json").stat().st_mtime < HEARTBEAT_SECONDS
            return json.loads((self / "progress.json").read_text() or "{}") if fresh else None
        except (OSError, ValueError):
            return None

    def state(self) -> str:
        if (self / "summary.json").exists():
            return "done"
        if (self / "error.txt").exists():
            return "failed"
        return "unfinished" if self.heartbeat() is None else "running"

    def record_failure(self, error: BaseException) -> None:
        """The first line is what a report shows. A folder that is not a run's own stays as it is."""
        with suppress(OSError, UserError):
            self.refuse_if_foreign()
            self.path.mkdir(parents=True, exist_ok=True)
            headline = f"{type(error).__name__}: {error}".splitlines()[0]
            (self / "error.txt").write_text(f"{headline}\n\n{''.join(traceback.format_exception(error))}", "utf-8")

    def refuse_if_foreign(self, names: Sequence[str] = OUTPUTS) -> None:
        """Raise if a run would replace one of `names` here, although no run has described itself in this folder."""
        if self.description():
            return
        for path in (self / name for name in names if name not in _ONLY_ADDED_TO):
            # A job that could not even be planned leaves only its traceback, and one killed early only Hydra's files.
            sign = {"error.txt": path, ".hydra": path / "hydra.yaml"}.get(path.name)
            if not path.exists() or (sign and sign.is_file() and b"mindgap" in sign.read_bytes()):
                continue
            if path.name == "checkpoint.pt":
                raise UserError(
                    f"{path} has no run.json to say which run it is of. Restore that, or choose another folder."
                )
            raise UserError(f"{path} is no run's file, and a run there would replace it. Choose another folder.")

    @contextmanager
    def locked(self, wait: bool) -> Iterator[None]:
        """One process at a time. The system releases the lock when its holder dies."""
        self.refuse_if_foreign()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self / ".lock")
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            raise self.Busy(f"Another process is running in {self.path}.") from None
        try:
            yield
        finally:
            (self / "progress.json").unlink(missing_ok=True)
            lock.release()

    def supersede(self, names: Sequence[str] = OUTPUTS) -> Path:
        """Move the run's files into a sub-folder that reports skip."""
        target = next(path for number in count(1) if not (path := self / SUPERSEDED / str(number)).exists())
        target.mkdir(parents=True)
        for name in names:
            if (self / name).exists():
                (self / name).rename(target / name)
        return target
