"""A run's folder: which files it holds, which of them mindgap wrote, and how far the run has got."""

import json
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mindgap.metrics.history import HistoryRow
from mindgap.metrics.measures import MeasureRow
from mindgap.store.csv_columns import CLASS_COLUMNS, COLUMNS_BY_FILE, ClassCount
from mindgap.store.summary import OWN_LOOP, Description, Summary, has_accuracy, read_run_file
from mindgap.support.errors import UserError
from mindgap.support.files import escape_formula, read_csv, unescape_formula, write_csv

# The sub-folder that receives a run's files when it is replaced by a new run.
SUPERSEDED = "superseded"
# A run counts as running for this long after it wrote progress.json. Evaluating a large test set can take minutes.
HEARTBEAT_SECONDS = 300

# The measurements that any finished run can leave, including one that a Watcher recorded in the user's own loop.
MEASUREMENT_FILES = (
    "summary.json",
    "history.csv",
    "scalars.csv",
    "accuracy.png",
    "predictions.csv",
    "measures.csv",
    "measures.png",
    "classes.csv",
)
# What `mindgap check` and `mindgap explain` write.
CHECK_FILES = ("check.json", "check.md", "check.html")
EXPLANATION_FILES = ("explain.json", "explain.html")
# What only mindgap's own trainer leaves.
_MODEL_FILES = ("model.pt", "switch.pt", "trained_rows.npy", "kept")
# Everything that belongs to a finished run.
RESULT_FILES = (*MEASUREMENT_FILES, *CHECK_FILES, *EXPLANATION_FILES, *_MODEL_FILES, "verdict.json", "probes")
# Everything that a run can write, including while it trains.
ALL_RUN_FILES = (*RESULT_FILES, "checkpoint.pt", "progress.json", "error.txt", "wandb", "logs", ".hydra", "run.json")
# Loggers add files to these folders and replace none, so the folders may already exist.
_LOGGER_FOLDERS = ("wandb", "logs")

_MAX_HEADER_BYTES = 200


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, which need not exist yet. `folder / "model.pt"` gives the path of a file in it."""

    path: Path

    class Busy(UserError):
        """Another process has locked the folder."""

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def summary(self) -> Summary | None:
        """Return the contents of `summary.json`, or None if the run has not finished.

        That file is written last, so a folder that has it is complete.
        """
        return self._read_json("summary.json", Summary)

    def description(self) -> Description | None:
        """Return the run's settings and fingerprints, finished or not, or None if the folder holds no run."""
        return self.summary() or self._read_json("run.json", Description)

    def require_summary(self) -> Summary:
        """Return the contents of `summary.json`, and raise a `UserError` if no run has finished here."""
        if summary := self.summary():
            return summary
        description = self.description()
        if not description:
            raise UserError(f"{self.path} is not a run folder: it has neither summary.json nor run.json.")
        if description["benchmark"] == OWN_LOOP:
            remedy = "End the task of every test set, by end_task() or by a callback's `switches`, such as [0]."
        else:
            remedy = "Repeat its command to resume it."
        raise UserError(f"{self.path} has not finished. {remedy}")

    def history(self) -> list[HistoryRow]:
        """Return the rows of `history.csv`, and raise a `UserError` if a finished run's file is incomplete."""
        if summary := self.summary():
            _require_complete_history(self / "history.csv", summary)
        return read_history(self / "history.csv")

    def measures(self) -> list[MeasureRow]:
        """Return the rows of `measures.csv` (test losses and the like), or an empty list if there is no such file."""

        def parse(cells: list[str]) -> MeasureRow:
            step, train_task, eval_task, readout, name, value = cells
            return MeasureRow(int(step), int(train_task), int(eval_task), readout, unescape_formula(name), float(value))

        path = self / "measures.csv"
        return read_csv(path, MeasureRow._fields, parse) if path.exists() else []

    def class_history(self) -> list[ClassCount]:
        """Return the rows of `classes.csv`, or an empty list if there is no such file."""

        def parse(cells: list[str]) -> ClassCount:
            step, readout, class_name, correct, total = cells
            return ClassCount(int(step), readout, unescape_formula(class_name), int(correct), int(total))

        path = self / "classes.csv"
        return read_csv(path, CLASS_COLUMNS, parse) if path.exists() else []

    def recent_progress(self) -> dict[str, float] | None:
        """Return the contents of `progress.json`, or None if no process has written that file recently."""
        path = self / "progress.json"
        try:
            if time.time() - path.stat().st_mtime >= HEARTBEAT_SECONDS:
                return None
            return json.loads(path.read_text() or "{}")
        except (OSError, ValueError):
            return None

    def state(self) -> str:
        """Return "done", "failed", "running" or "unfinished". The last includes a run that has not started."""
        if (self / "summary.json").exists():
            return "done"
        if (self / "error.txt").exists():
            return "failed"
        return "unfinished" if self.recent_progress() is None else "running"

    def record_failure(self, error: BaseException) -> None:
        """Write the error to `error.txt`: first one line, which reports show, and then the traceback.

        Nothing is written if the folder is read-only or holds the user's own files under a run's file names.
        """
        with suppress(OSError, UserError):
            self._require_no_foreign_files()
            self.path.mkdir(parents=True, exist_ok=True)
            headline = f"{type(error).__name__}: {error}".splitlines()[0]
            details = "".join(traceback.format_exception(error))
            (self / "error.txt").write_text(f"{headline}\n\n{details}", "utf-8")

    def foreign_files(self, names: Iterable[str], *, watcher: bool = False) -> list[Path]:
        """Return the paths of those `names` that exist here but were not written by mindgap.

        Args:
            names: The names of the files that the caller is about to write.
            watcher: Whether the caller is a Watcher. It must not replace the files of mindgap's trainer either, so
                those count as foreign too.
        """
        return [self / name for name in names if (self / name).exists() and not self._is_ours(name, watcher)]

    @contextmanager
    def locked(self, wait: bool) -> Iterator[None]:
        """Create the folder if necessary, and keep other processes from running in it.

        The operating system releases the lock if this process dies.

        Args:
            wait: Whether to wait for another process's lock. Otherwise `RunFolder.Busy` is raised.
        """
        self._require_no_foreign_files()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self / ".lock")
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            raise self.Busy(
                f"Another process is running in {self.path}. Wait for it to end, or choose another folder."
            ) from None
        try:
            yield
        finally:
            (self / "progress.json").unlink(missing_ok=True)
            lock.release()

    def supersede(self, names: Sequence[str] = ALL_RUN_FILES) -> Path:
        """Move the named files into a new sub-folder `superseded/N`, which reports skip, and return its path."""
        number = 1
        while (self / SUPERSEDED / str(number)).exists():
            number += 1
        target = self / SUPERSEDED / str(number)
        target.mkdir(parents=True)
        for name in names:
            if (self / name).exists():
                (self / name).rename(target / name)
        return target

    def _read_json(self, name: str, schema: type) -> Any:
        """Return `run.json` or `summary.json` in the current format, or None if the file does not exist."""

        def history_if_readable(summary: Summary) -> list[HistoryRow]:
            # A damaged history must not stop the summary from opening. `history()` reports what is wrong with it.
            try:
                _require_complete_history(self / "history.csv", summary)
                return read_history(self / "history.csv")
            except (OSError, UserError):
                return []

        return read_run_file(self / name, schema, history_if_readable)

    def _require_no_foreign_files(self) -> None:
        """Raise if the folder holds no run, and a new run would replace a file that mindgap did not write."""
        if self.description():
            return
        in_the_way = self.foreign_files(name for name in ALL_RUN_FILES if name not in _LOGGER_FOLDERS)
        if not in_the_way:
            return
        path = in_the_way[0]
        if path.name == "checkpoint.pt":
            raise UserError(
                f"{path} has no run.json beside it to say which run it belongs to. "
                "Restore that file, or choose another folder."
            )
        raise UserError(f"{path} does not belong to a run, and a run there would replace it. Choose another folder.")

    def _is_ours(self, name: str, watcher: bool) -> bool:
        """Return whether mindgap wrote this file, judging by its contents or by those of a file written with it.

        With `watcher`, only the files of a Watcher's run count. A file that cannot be read is not ours.
        """
        try:
            if name in ("run.json", "summary.json"):
                description = self._read_json(name, Description)
                return description is not None and (description["benchmark"] == OWN_LOOP or not watcher)
            if name == "verdict.json":
                was_withdrawn = (self / name).stat().st_size == 0
                return was_withdrawn or self._json_has_keys("verdict.json", {"format", "passed", "headline"})
            if name in CHECK_FILES:
                return self._json_has_keys("check.json", {"format", "passed", "limits"})
            if name in EXPLANATION_FILES:
                return self._json_has_keys("explain.json", {"format", "switch", "answer"})
            if name in ("accuracy.png", "measures.png"):  # These are drawn just before the summary is written.
                return self._is_ours("summary.json", watcher)

            holds_a_run = self._is_ours("run.json", watcher) or self._is_ours("summary.json", watcher)
            if not holds_a_run:
                return self._is_left_by_failed_start(name)
            return name not in COLUMNS_BY_FILE or self._has_expected_header(name)
        except (OSError, ValueError, TypeError):
            return False

    def _json_has_keys(self, name: str, keys: set[str]) -> bool:
        return keys <= set(json.loads((self / name).read_text("utf-8")))

    def _has_expected_header(self, csv_name: str) -> bool:
        """Return whether the CSV file starts with the columns that mindgap writes to a file of that name."""
        with (self / csv_name).open("rb") as file:
            return file.readline(_MAX_HEADER_BYTES).strip() == ",".join(COLUMNS_BY_FILE[csv_name]).encode()

    def _is_left_by_failed_start(self, name: str) -> bool:
        """Return whether this file comes from a mindgap job that ended before it wrote `run.json`.

        A job that cannot be planned leaves only its traceback, and one that is killed early only Hydra's files.
        """
        file_to_search = {"error.txt": "error.txt", ".hydra": ".hydra/hydra.yaml"}.get(name)
        return file_to_search is not None and b"mindgap" in (self / file_to_search).read_bytes()


def write_history(path: Path, rows: Iterable[HistoryRow]) -> None:
    """Write `history.csv`, which has a row for each evaluated step, task and read-out."""
    write_csv(path, HistoryRow._fields, rows)


def write_measures(path: Path, rows: Iterable[MeasureRow]) -> None:
    """Write `measures.csv`. Users choose the measures' names, so those are escaped for spreadsheets."""
    write_csv(path, MeasureRow._fields, (row._replace(name=escape_formula(row.name)) for row in rows))


def read_history(path: Path) -> list[HistoryRow]:
    """Return the rows of a `history.csv`, without checking that they reach the end of the run."""

    def parse(cells: list[str]) -> HistoryRow:
        step, train_task, eval_task, readout, correct, total = cells
        return HistoryRow(int(step), int(train_task), int(eval_task), readout, int(correct), int(total))

    return read_csv(path, HistoryRow._fields, parse)


def _require_complete_history(path: Path, summary: Summary) -> None:
    """Raise unless the `history.csv` at `path` holds all of the run's last evaluation.

    That evaluation has one row for each task and read-out.
    """
    if summary["status"] == "diverged" or not has_accuracy(summary):
        return
    content = path.read_bytes() if path.exists() else b""
    last_step = sum(summary["steps"])
    expected_rows = len(summary["steps"]) * len(summary["by_readout"])
    rows_at_last_step = content.count(b"\n%d," % last_step)
    if rows_at_last_step != expected_rows or not content.endswith(b"\n"):
        problem = "cut short" if content else "missing"
        raise UserError(
            f"{path} is {problem}: the run ended at step {last_step}. "
            "Copy it again, or delete the folder and repeat the run."
        )
