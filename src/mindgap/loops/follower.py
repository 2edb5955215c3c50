"""What the callbacks for Lightning and for Hugging Face share: from a trainer's updates to a Watcher's tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from mindgap.loops.arguments import check_test_sets, describe_watched, whole
from mindgap.loops.batches import Source
from mindgap.loops.watcher import Watcher
from mindgap.support.errors import UserError


class Follower:
    """A task ends when the trainer stops, and at each of `switches`, which count the updates of all its runs."""

    def __init__(
        self, test_sets: Sequence[Source], folder: str | Path, *, switches: Sequence[int] = (), **options: Any
    ) -> None:
        check_test_sets(test_sets)
        describe_watched(**{key: value for key, value in options.items() if key != "served"})
        self._switches = [whole("switches", step) for step in switches]
        if min(self._switches, default=0) < 0:
            raise UserError(f"switches={self._switches}: these count updates, so none is below 0.")
        self._test_sets, self._folder, self._options = test_sets, folder, options
        self._updates, self._tasks_ended = 0, 0
        self.watcher: Watcher | None = None

    def _start(self, model: nn.Module) -> None:
        if self.watcher is None:
            self.watcher = Watcher(model, self._test_sets, self._folder, **self._options)
            for _ in range(self._switches.count(0)):
                self._end_task()
        self.watcher.model = model  # a later run may train a copy, such as one loaded from a checkpoint

    def _count_update(self) -> None:
        assert self.watcher is not None
        self._updates += 1
        self.watcher.step()
        if self._updates in self._switches:
            self._end_task()

    def _stop(self) -> None:
        if self._updates not in self._switches:
            self._end_task()

    def _end_task(self) -> None:
        assert self.watcher is not None
        self.watcher.end_task()
        self._tasks_ended += 1
