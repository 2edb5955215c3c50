"""A Watcher's files. Users keep their own in the same folder, and those are never replaced or moved."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from mindgap.loops.arguments import BENCHMARK
from mindgap.metrics.history import Row
from mindgap.run.results import write_results
from mindgap.store.folder import OBSERVATIONS, RunFolder
from mindgap.store.predictions import Prediction
from mindgap.store.record import Record
from mindgap.store.summary import Description, Summary, read_checked
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import absolute, write_json

_NAMES = ("run.json", *OBSERVATIONS)
_HEADERS = {"history.csv": Row._fields, "scalars.csv": ("step", "name", "value"), "predictions.csv": Prediction._fields}


class WatcherFiles:
    def __init__(self, path: str | Path, description: Description) -> None:
        self.folder, self.description = RunFolder(absolute(path)), description
        if self.folder.path.is_file():
            raise UserError(f"{self.folder.path} is a file. A Watcher needs a folder.")
        if taken := self._taken():
            raise UserError(f"{taken} is no Watcher's file, and this one would replace it. Choose another folder.")
        self.folder.path.mkdir(parents=True, exist_ok=True)
        if earlier := self._own():
            notice(f"The earlier run in this folder is now in {self.folder.supersede(earlier)}.")
        write_json(self.folder / "run.json", description)

    def write_so_far(self, record: Record) -> None:
        self._make_way()
        record.write(self.folder.path)

    def write_results(self, record: Record) -> Summary:
        self._make_way()
        if record.predictions and self._is_foreign("predictions.csv"):
            record.predictions = []
            record.notes.append("predictions.csv was not written, because the folder has another file of that name.")
            notice(record.notes[-1])
        return write_results(self.folder, record, self.description)

    def _make_way(self) -> None:
        """To refuse in the middle of training would lose the run."""
        if taken := self._taken():
            free = next(path for number in count(1) if not (path := self.folder / f"watcher-{number}").exists())
            free.mkdir()
            for name in self._own():
                (self.folder / name).rename(free / name)
            notice(f"{taken} was written by something else, so the Watcher's files are now in {free}.")
            self.folder = RunFolder(free)
        if not (self.folder / "run.json").exists():
            self.folder.path.mkdir(parents=True, exist_ok=True)
            write_json(self.folder / "run.json", self.description)

    def _taken(self) -> Path | None:
        """A file that is in the way. A run can do without its predictions."""
        return next((self.folder / n for n in _NAMES if n != "predictions.csv" and self._is_foreign(n)), None)

    def _own(self) -> list[str]:
        return [name for name in _NAMES if (self.folder / name).exists() and not self._is_foreign(name)]

    def _is_foreign(self, name: str) -> bool:
        path = self.folder / name
        if not path.exists():
            return False
        if name == "accuracy.png":  # drawn just before the summary is written
            return not self._describes_a_watcher("summary.json")
        if name not in _HEADERS:
            return not self._describes_a_watcher(name)
        if not (path.is_file() and any(map(self._describes_a_watcher, ("run.json", "summary.json")))):
            return True
        with path.open("rb") as file:
            return file.readline(200).strip() != ",".join(_HEADERS[name]).encode()

    def _describes_a_watcher(self, name: str) -> bool:
        with suppress(UserError, OSError):
            description = read_checked(self.folder / name, Description)
            return description is not None and description["benchmark"] == BENCHMARK
        return False
