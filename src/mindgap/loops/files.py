"""A Watcher's files. Users keep their own in the same folder, and those are never replaced or moved."""

import os
from itertools import count
from pathlib import Path

from mindgap.run.results import write_results
from mindgap.store.folder import CHECKS, OBSERVATIONS, RunFolder
from mindgap.store.record import Record
from mindgap.store.summary import Description, Summary
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import absolute, write_json

_NAMES = ("run.json", *OBSERVATIONS)
_VERDICTS = (*CHECKS, "verdict.json")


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
        self._claim()

    def write_so_far(self, record: Record) -> None:
        self._make_way()
        record.write(self.folder.path)

    def write_results(self, record: Record) -> Summary:
        self._make_way()
        if record.predictions and self.folder.foreign(["predictions.csv"], watcher=True):
            record.predictions = []
            record.notes.append("predictions.csv was not written, because the folder has another file of that name.")
            notice(record.notes[-1])
        return write_results(self.folder, record, self.description)

    def _make_way(self) -> None:
        """To refuse in the middle of training would lose the run."""
        claim = self.folder / "run.json"  # a later Watcher has put its own in the place of this one's
        rival = claim if "run.json" in self._own() and not os.path.samestat(claim.stat(), self._claimed) else None
        if taken := self._taken() or rival:
            free = next(path for number in count(1) if not (path := self.folder / f"watcher-{number}").exists())
            free.mkdir()
            for name in [] if rival else self._own():
                (self.folder / name).rename(free / name)
            notice(f"{taken} was written by something else, so the Watcher's files are now in {free}.")
            self.folder = RunFolder(free)
        if not (self.folder / "run.json").exists():
            self._claim()

    def _claim(self) -> None:
        self.folder.path.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / "run.json", self.description)
        self._claimed = (self.folder / "run.json").stat()

    def _taken(self) -> Path | None:
        """A file that is in the way. A run can do without its predictions."""
        return next(iter(self.folder.foreign((n for n in _NAMES if n != "predictions.csv"), watcher=True)), None)

    def _own(self) -> list[str]:
        foreign = self.folder.foreign(names := (*_NAMES, *_VERDICTS), watcher=True)
        return [name for name in names if (self.folder / name).exists() and self.folder / name not in foreign]
