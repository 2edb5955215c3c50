"""Writing a Watcher's run folder. Users may keep their own files in it, and those are never replaced or moved."""

import os
from itertools import count
from pathlib import Path

from mindgap.run.results import write_results
from mindgap.store.folder import CHECK_FILES, MEASUREMENT_FILES, RunFolder
from mindgap.store.record import Record
from mindgap.store.summary import Description, Summary
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path, write_json

_RUN_FILE = "run.json"
_PREDICTIONS_FILE = "predictions.csv"
_WRITTEN_FILES = (_RUN_FILE, *MEASUREMENT_FILES)
_CHECK_FILES = (*CHECK_FILES, "verdict.json")  # what `mindgap check` adds to a run


class WatcherFiles:
    """Claims a folder for one Watcher's run, and writes to it. An earlier Watcher's run there goes to `superseded/`."""

    def __init__(self, path: str | Path, description: Description) -> None:
        self._folder = RunFolder(absolute_path(path))
        self._description = description
        if self._folder.path.is_file():
            raise UserError(f"{self._folder.path} is a file. A Watcher needs a folder.")
        conflict = self._conflicting_user_file()
        if conflict:
            raise UserError(f"{conflict} was not written by a Watcher, and would be replaced. Choose another folder.")
        self._has_begun = False
        # An earlier run stays until this one is under way, because resuming it may yet be refused.
        if not self._watcher_files():
            self.begin()

    def begin(self) -> None:
        """Move any earlier run away and claim the folder, unless that has been done."""
        if self._has_begun:
            return
        self._has_begun = True
        self._folder.path.mkdir(parents=True, exist_ok=True)
        earlier_run_files = self._watcher_files()
        if earlier_run_files:
            new_place = self._folder.supersede(earlier_run_files)
            notice(f"The earlier run in this folder is now in {new_place}.")
        if not (self._folder / _RUN_FILE).exists():  # Otherwise it is the user's, which is resolved before writing.
            self._claim_folder()

    def write_progress(self, record: Record) -> None:
        """Write what has been recorded so far."""
        self._resolve_conflicts()
        record.write(self._folder.path)

    def write_results(self, record: Record) -> Summary:
        """Write the finished run, and return its summary."""
        self._resolve_conflicts()
        if record.predictions and self._folder.foreign_files([_PREDICTIONS_FILE], watcher=True):
            record.predictions = []
            note = f"{_PREDICTIONS_FILE} was not written, because the folder has another file of that name."
            record.notes.append(note)
            notice(note)
        return write_results(self._folder, record, self._description)

    def _resolve_conflicts(self) -> None:
        """Move to a new subfolder if a user's file or a later Watcher has taken one of this run's file names.

        Raising an error in the middle of training would lose the run.
        """
        self.begin()
        was_taken_over = self._was_taken_over()
        conflict = self._conflicting_user_file()
        if conflict or was_taken_over:
            candidates = (self._folder / f"watcher-{number}" for number in count(1))
            subfolder = next(path for path in candidates if not path.exists())
            subfolder.mkdir()
            if not was_taken_over:  # otherwise the files here belong to the later Watcher
                for name in self._watcher_files():
                    (self._folder / name).rename(subfolder / name)
            cause = conflict or self._folder / _RUN_FILE
            notice(f"{cause} was written by something else, so the Watcher's files are now in {subfolder}.")
            self._folder = RunFolder(subfolder)
        if not (self._folder / _RUN_FILE).exists():
            self._claim_folder()

    def _claim_folder(self) -> None:
        """Write run.json, and remember the file's identity in order to notice if another Watcher replaces it."""
        self._folder.path.mkdir(parents=True, exist_ok=True)
        write_json(self._folder / _RUN_FILE, self._description)
        self._run_file_stat = (self._folder / _RUN_FILE).stat()

    def _was_taken_over(self) -> bool:
        """Return whether a later Watcher has put its own run.json in the place of this one's."""
        if _RUN_FILE not in self._watcher_files():
            return False
        return not os.path.samestat((self._folder / _RUN_FILE).stat(), self._run_file_stat)

    def _conflicting_user_file(self) -> Path | None:
        """Return a file that no Watcher wrote, under a name that the run needs. It can do without predictions.csv."""
        needed_names = [name for name in _WRITTEN_FILES if name != _PREDICTIONS_FILE]
        return next(iter(self._folder.foreign_files(needed_names, watcher=True)), None)

    def _watcher_files(self) -> list[str]:
        """Return the names of the files in the folder that come from any Watcher, or from a check of its run."""
        names = (*_WRITTEN_FILES, *_CHECK_FILES)
        user_files = self._folder.foreign_files(names, watcher=True)
        return [name for name in names if (self._folder / name).exists() and self._folder / name not in user_files]
