"""Showing how far a sweep is. It reads the jobs' folders, so it works the same under every launcher."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import mean

from rich.live import Live

from mindgap.store.folder import RunFolder
from mindgap.support.console import duration, err

LINE_EVERY_SECONDS = 60


class Monitor:
    def __init__(self, folders: list[RunFolder]) -> None:
        self.states = {folder: folder.state() for folder in folders}
        self.started: dict[RunFolder, float] = {}
        self.lengths: dict[RunFolder, float] = {}  # seconds per job, measured or foreseen
        self.recently_running: deque[int] = deque(maxlen=30)  # a worker between two jobs still counts

    def status(self) -> tuple[str, str]:
        """The counts, and the time left."""
        now, remaining = time.monotonic(), []
        for folder in [folder for folder, state in self.states.items() if state != "done"]:
            state = self.states[folder] = folder.state()
            if state == "running":
                spent = now - self.started.setdefault(folder, now)
                if (left := (folder.heartbeat() or {}).get("seconds_left")) is not None:
                    remaining.append(left)
                    self.lengths[folder] = spent + left
            elif state == "done" and folder in self.started:
                self.lengths[folder] = now - self.started[folder]
        count = Counter(self.states.values())
        counts = f"{count['done']}/{len(self.states)} done, {count['running']} running, {count['failed']} failed"
        self.recently_running.append(count["running"])
        unknown = count["unfinished"] + count["running"] - len(remaining)
        if not self.lengths or not (unknown or remaining):
            return counts, ""
        shared = (sum(remaining) + unknown * mean(self.lengths.values())) / max(1, *self.recently_running)
        return counts, f", about {duration(max([shared, *remaining]))} left"

    @contextmanager
    def showing(self) -> Iterator[None]:
        finished = threading.Event()
        thread = threading.Thread(target=self._draw if err.is_terminal else self._print, args=[finished], daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
            err.print(self.status()[0])

    def _draw(self, finished: threading.Event) -> None:
        with Live(console=err, transient=True, auto_refresh=False) as live:
            while not finished.wait(1):
                live.update("".join(self.status()), refresh=True)

    def _print(self, finished: threading.Event) -> None:
        shown, shown_at = ("", False), time.monotonic()
        while not finished.wait(2):
            counts, left = self.status()
            if (counts, bool(left)) != shown or time.monotonic() - shown_at > LINE_EVERY_SECONDS:
                shown, shown_at = (counts, bool(left)), time.monotonic()
                err.print(counts + left)
