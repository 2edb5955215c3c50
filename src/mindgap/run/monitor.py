"""Show a sweep's progress. This reads the jobs' folders, so it works the same under every launcher."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean
from typing import NamedTuple

from rich.live import Live

from mindgap.store.folder import RunFolder
from mindgap.support.console import err, format_duration

_REDRAW_SECONDS = 1  # in a terminal
_POLL_SECONDS = 2  # in a log
_MAX_SECONDS_BETWEEN_LINES = 60  # in a log
# The number of workers is estimated over this many polls, so that a worker between two jobs still counts.
_POLLS_TO_COUNT_WORKERS = 30


class SweepStatus(NamedTuple):
    """The two halves of the progress line.

    Attributes:
        counts: Such as "1/10 done, 2 running, 0 failed".
        time_left: Such as ", about 8 min left". It is empty if there is no estimate.
    """

    counts: str
    time_left: str


class Monitor:
    """Follows the folders of a sweep's jobs, and estimates how long the sweep has left."""

    def __init__(self, folders: list[RunFolder]) -> None:
        self._states = {folder: folder.state() for folder in folders}
        self._start_times: dict[RunFolder, float] = {}
        self._durations: dict[RunFolder, float] = {}  # In seconds. That of a running job is an estimate.
        self._recent_running_counts: deque[int] = deque(maxlen=_POLLS_TO_COUNT_WORKERS)

    def status(self) -> SweepStatus:
        """Read the jobs' folders again, and return the sweep's progress."""
        running_estimates = self._poll_folders()
        jobs = Counter(self._states.values())
        self._recent_running_counts.append(jobs["running"])
        counts = f"{jobs['done']}/{len(self._states)} done, {jobs['running']} running, {jobs['failed']} failed"

        jobs_left = jobs["unfinished"] + jobs["running"]
        if not self._durations or jobs_left == 0:
            return SweepStatus(counts, "")
        jobs_without_estimate = jobs_left - len(running_estimates)
        total_seconds = sum(running_estimates) + jobs_without_estimate * mean(self._durations.values())
        workers = max(1, *self._recent_running_counts)
        # The sweep cannot end before its slowest job, however many workers there are.
        seconds_left = max([total_seconds / workers, *running_estimates])
        return SweepStatus(counts, f", about {format_duration(seconds_left)} left")

    def _poll_folders(self) -> list[float]:
        """Update each job's state and duration, and return the seconds left of the running jobs that report them."""
        now = time.monotonic()
        running_estimates = []
        pending_folders = [folder for folder, state in self._states.items() if state != "done"]
        for folder in pending_folders:
            state = folder.state()
            self._states[folder] = state
            if state == "running":
                start_time = self._start_times.setdefault(folder, now)
                seconds_left = (folder.recent_progress() or {}).get("seconds_left")
                if seconds_left is not None:
                    running_estimates.append(seconds_left)
                    self._durations[folder] = now - start_time + seconds_left
            elif state == "done" and folder in self._start_times:
                self._durations[folder] = now - self._start_times[folder]
        return running_estimates

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        """Show the progress from a background thread while the block runs, and print the final counts after it."""
        finished = threading.Event()
        display = self._redraw_until if err.is_terminal else self._print_lines_until
        thread = threading.Thread(target=display, args=[finished], daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            err.print(self.status().counts)

    def _redraw_until(self, finished: threading.Event) -> None:
        """Keep one line of a terminal up to date until `finished` is set."""
        with Live(console=err, transient=True, auto_refresh=False) as live:
            while not finished.wait(_REDRAW_SECONDS):
                status = self.status()
                live.update(status.counts + status.time_left, refresh=True)

    def _print_lines_until(self, finished: threading.Event) -> None:
        """Print a line to a log whenever the counts change, an estimate first appears, or a minute has passed."""
        printed = SweepStatus("", "")
        printed_at = time.monotonic()
        while not finished.wait(_POLL_SECONDS):
            status = self.status()
            has_news = status.counts != printed.counts or bool(status.time_left) != bool(printed.time_left)
            if has_news or time.monotonic() - printed_at > _MAX_SECONDS_BETWEEN_LINES:
                printed = status
                printed_at = time.monotonic()
                err.print(status.counts + status.time_left)
