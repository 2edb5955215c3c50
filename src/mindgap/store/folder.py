"""A run's folder: which files it holds, and what state they show."""

import json
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mindgap.metrics.history import HistoryRow
from mindgap.metrics.measures import Measured
from mindgap.store.predictions import Prediction
from mindgap.store.summary import OWN_LOOP, Description, Summary, has_accuracy, read_checked
from mindgap.support.errors import UserError
from mindgap.support.files import as_cell, from_cell, read_csv, write_csv

SUPERSEDED = "superseded"
HEARTBEAT_SECONDS = 300  # one look at a large test set can take minutes
# What any finished run leaves, a Watcher's too; what training adds to that; and what is there while it runs.
OBSERVATIONS: tuple[str, ...] = ("summary.json", "history.csv", "scalars.csv", "accuracy.png", "predictions.csv")
OBSERVATIONS += ("measures.csv", "measures.png", "classes.csv")
CHECKS = ("check.json", "check.md", "check.html")
EXPLANATIONS = ("explain.json", "explain.html")
_MODEL = ("model.pt", "switch.pt", "trained_rows.npy", "kept")
RESULTS = (*OBSERVATIONS, *CHECKS, *EXPLANATIONS, *_MODEL, "verdict.json", "probes")
OUTPUTS = (*RESULTS, "checkpoint.pt", "progress.json", "error.txt", "wandb", "logs", ".hydra", "run.json")
_ONLY_ADDED_TO = ("wandb", "logs")
SCALARS = ("step", "name", "value")
CLASSES = ("step", "readout", "class", "correct", "total")
_HEADERS: dict[str, Sequence[str]] = {
    "history.csv": HistoryRow._fields,
    "scalars.csv": SCALARS,
    "predictions.csv": Prediction._fields,
    "measures.csv": Measured._fields,
    "classes.csv": CLASSES,
}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    class Busy(UserError):
        """Another process holds the folder."""

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def summary(self) -> Summary | None:
        """It is written last, so it exists only if the run has ended."""
        return self._read("summary.json", Summary)

    def description(self) -> Description | None:
        return self.summary() or self._read("run.json", Description)

    def _read(self, name: str, shape: type) -> Any:
        def history(summary: Summary) -> list[HistoryRow]:
            with suppress(OSError, UserError):  # whoever needs the file itself says what is wrong with it
                check_whole(self / "history.csv", summary)
                return read_history(self / "history.csv")
            return []

        return read_checked(self / name, shape, history)

    def finished(self) -> Summary:
        if summary := self.summary():
            return summary
        if not (description := self.description()):
            raise UserError(f"{self.path} is no run.")
        remedy = "Resume it first."
        if description["benchmark"] == OWN_LOOP:
            remedy = "Each test set's task has to end: by end_task(), or by a callback's `switches`, such as [0]."
        raise UserError(f"{self.path} has not finished. {remedy}")

    def history(self) -> list[HistoryRow]:
        if summary := self.summary():
            check_whole(self / "history.csv", summary)
        return read_history(self / "history.csv")

    def measures(self) -> list[Measured]:
        def row(cells: list[str]) -> Measured:
            step, task, eval_task, readout, name, value = cells
            return Measured(int(step), int(task), int(eval_task), readout, from_cell(name), float(value))

        return read_csv(path, Measured._fields, row) if (path := self / "measures.csv").exists() else []

    def class_history(self) -> list[tuple[int, str, str, int, int]]:
        def row(cells: list[str]) -> tuple[int, str, str, int, int]:
            step, readout, name, correct, total = cells
            return int(step), readout, from_cell(name), int(correct), int(total)

        return read_csv(path, CLASSES, row) if (path := self / "classes.csv").exists() else []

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

    def foreign(self, names: Iterable[str], *, watcher: bool = False) -> list[Path]:
        """Those of `names` that lie here and are someone else's. To a `watcher`, so are the files of a trained run."""
        return [self / name for name in names if (self / name).exists() and not self._is_ours(name, watcher)]

    def _is_ours(self, name: str, watcher: bool) -> bool:
        with suppress(OSError, ValueError, TypeError):
            if name in ("run.json", "summary.json"):
                description = self._read(name, Description)
                return description is not None and (description["benchmark"] == OWN_LOOP or not watcher)
            if name == "verdict.json":
                return {"format", "passed", "headline"} <= set(json.loads((self / name).read_text("utf-8")))
            if name in CHECKS:
                return {"format", "passed", "limits"} <= set(json.loads((self / "check.json").read_text("utf-8")))
            if name in EXPLANATIONS:
                return {"format", "switch", "answer"} <= set(json.loads((self / "explain.json").read_text("utf-8")))
            if name in ("accuracy.png", "measures.png"):  # drawn just before the summary is written
                return self._is_ours("summary.json", watcher)
            if not (self._is_ours("run.json", watcher) or self._is_ours("summary.json", watcher)):
                # A job that could not even be planned leaves only its traceback, and one killed early Hydra's files.
                sign = {"error.txt": "error.txt", ".hydra": ".hydra/hydra.yaml"}.get(name)
                return sign is not None and b"mindgap" in (self / sign).read_bytes()
            if name in _HEADERS:
                with (self / name).open("rb") as file:
                    return file.readline(200).strip() == ",".join(_HEADERS[name]).encode()
            return True
        return False

    def refuse_if_foreign(self) -> None:
        """Raise if a run would replace someone else's file here."""
        for path in [] if self.description() else self.foreign(n for n in OUTPUTS if n not in _ONLY_ADDED_TO):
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


def write_history(path: Path, rows: Iterable[HistoryRow]) -> None:
    write_csv(path, HistoryRow._fields, rows)


def write_measures(path: Path, rows: Iterable[Measured]) -> None:
    write_csv(path, Measured._fields, (row._replace(name=as_cell(row.name)) for row in rows))


def read_history(path: Path) -> list[HistoryRow]:
    def row(cells: list[str]) -> HistoryRow:
        step, task, eval_task, readout, correct, total = cells
        return HistoryRow(int(step), int(task), int(eval_task), readout, int(correct), int(total))

    return read_csv(path, HistoryRow._fields, row)


def check_whole(path: Path, summary: Summary) -> None:
    """Raise unless the file reaches the run's last look, which scores every task by every read-out."""
    if summary["status"] == "diverged" or not has_accuracy(summary):
        return
    steps, content = summary["steps"], path.read_bytes() if path.exists() else b""
    last_look = content.count(b"\n%d," % sum(steps))
    if last_look != len(steps) * len(summary["by_readout"]) or not content.endswith(b"\n"):
        raise UserError(
            f"{path} is {'cut short' if content else 'missing'}: the run ended at step {sum(steps)}. "
            "Copy it again, or delete the folder and repeat the run."
        )
