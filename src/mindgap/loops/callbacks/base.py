"""What the callbacks for Lightning and for Hugging Face share: from a trainer's updates to a Watcher's tasks."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from mindgap.loops.arguments import describe_watched, named_tasks, whole
from mindgap.loops.evaluation.batches import Sampled, Source, batches_of, unwrapped
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.language import sample_memory
from mindgap.loops.stabilizer import REPLAY_ROWS, Stabilizer, attached_to, load_weights
from mindgap.loops.watcher import Watcher
from mindgap.methods.calls import ModelBatch
from mindgap.support.errors import UserError
from mindgap.training.random_state import leaving_randomness_alone

SELF = "self"
LAGGING = 0.1  # the share of an average that is still the weights from before the task


class TrainerCallbackBase(TrainerAdapter):
    """A task ends when the trainer stops, and at each of `switches`, which count the updates of all its runs.

    Args:
        switches: `[0]` says that the model already knows the first task, and `[0, 0]` the first two.
        memory: for each task but the last, some of its training rows; or "self", for text that a language model
            writes itself before each task. With it, a `Stabilizer` replays and protects them.
        stabilizer: that one's settings, such as `{"replay_size": 32}`.
        options: go to the `Watcher`.
    """

    _keeps_state_of_stop = False

    def __init__(
        self,
        test_sets: Sequence[Source] | Mapping[str, Source],
        folder: str | Path,
        *,
        switches: Sequence[int] | None = None,
        memory: Sequence[Source] | str | None = None,
        stabilizer: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._given, names = named_tasks(test_sets, options.get("task_names"))
        inspect.signature(Watcher).bind(None, test_sets, folder, **options)
        describe_watched(
            **{key: options[key] for key in inspect.signature(describe_watched).parameters if key in options}
        )
        tasks, given = len(self._given), () if switches is None else switches
        self._switches = sorted(whole("switches", step) for step in given)
        if min(self._switches, default=0) < 0:
            raise UserError(f"switches={self._switches}: these count updates, so none is below 0.")
        if len(self._switches) > tasks:
            raise UserError(f"switches={self._switches}: there are only {tasks} test sets. Give one for each task.")
        if memory is None and stabilizer is not None:
            raise UserError("stabilizer: has no use without a memory.")
        if memory is not None and "served" in options:
            raise UserError("served: with a memory, the Stabilizer's module is served.")
        self._samples = isinstance(memory, str) and memory == SELF
        is_listed = isinstance(memory, list | tuple) and len(memory) == tasks - 1
        if not (memory is None or self._samples or (is_listed and not any(isinstance(own, str) for own in memory))):
            raise UserError(f"memory: give a list of {tasks - 1}, with rows of each task but the last; or '{SELF}'.")
        self._options: dict[str, Any] = options | {"task_names": names or None}
        self._options.setdefault("name", "custom" if memory is None else "stabilized")
        self._folder, self._memory, self._settings = folder, memory, dict(stabilizer or {})
        self._test_sets: list[Any] = []
        self._stabilizer: Stabilizer | None = None
        self._updates, self._tasks_ended, self._protects = 0, 0, False
        self._before_stop: dict[str, Any] | None = None
        self._live: dict[str, Tensor] | None = None  # once the served weights have taken their place
        self.watcher: Watcher | None = None

    @property
    def served(self) -> nn.Module | None:
        """The module to predict with, once training has begun."""
        if self.watcher is None:
            return None
        return self.watcher.model if self.watcher.served is None else self.watcher.served

    def _as_batches(self, source: Any, for_training: bool) -> Any:
        """In the form that the trainer's own rows have when they reach the model."""
        return source

    def _start(self, model: nn.Module, optimizer: Optimizer | None, state: Mapping[str, Any] | None) -> None:
        """At the start of each of the trainer's runs. One that resumes brings the `state` of its checkpoint."""
        self._optimizer, self._protects, self._before_stop, self._live = optimizer, False, None, None
        self._test_sets[:] = [self._as_batches(self._given[task], False) for task in range(len(self._given))]
        if self._memory is not None:
            assert optimizer is not None
            if self._stabilizer:
                self._stabilizer.remove()
            self._stabilizer = Stabilizer(model, optimizer, **self._settings)
            self._options["served"] = self._stabilizer.served
        is_new = self.watcher is None
        if self.watcher is None:
            self.watcher = Watcher(model, self._test_sets, self._folder, _host=self, **self._options)
        # A later run may train a copy, such as one loaded from a checkpoint.
        self.watcher.model, self.watcher.served = model, self._options.get("served")
        if state:
            self._load(state)
        elif is_new:
            for _ in range(min(self._switches.count(0), len(self._given) - 1)):
                self._end_task()
            guards = self._memory is not None or self._options.get("max_drop")
            if guards and not self._switches and len(self._given) > 1:
                self.watcher.warn(
                    f"This run is task 1 of {len(self._given)}, so no earlier test set is watched or replayed yet. "
                    "If the model already knows task 1, give switches=[0]."
                )

    def _protect(self, updates_left: int) -> None:
        """Before each update."""
        if self._stabilizer and not self._protects:
            to_switches = [switch - self._updates for switch in self._switches if switch > self._updates]
            self._stabilizer.start_task(self._earlier_rows() or None, steps=min([updates_left, *to_switches]))
            self._protects = True

    def _earlier_rows(self) -> list[ModelBatch]:
        assert self.watcher is not None
        assert self._memory is not None
        model = unwrapped(self.watcher.model)
        if self._samples:
            seed = self._settings.get("seed", 0) + self._updates
            return list(batches_of(sample_memory(model, self._options.get("tokenizer"), seed=seed), model))
        batches = []
        for task, rows in enumerate(self._memory[: self._tasks_ended], start=1):
            with leaving_randomness_alone(rows):
                sampled = [own for own in rows if isinstance(own, Sampled)] if isinstance(rows, list) else []
                real = [own for own in rows if not isinstance(own, Sampled)] if sampled else rows
                sources = sampled, self._as_batches(real, True)
                if not (own := [batch for each in sources for batch in batches_of(each, model, rows=REPLAY_ROWS)]):
                    raise UserError(f"memory: that of task {task} is empty, so nothing would be protected.")
            batches += own
        return batches

    def _count_update(self, examples: int | None, is_last: bool) -> bool:
        """Count an update that trained on so many `examples`, and return whether a limit stops the run."""
        assert self.watcher is not None
        self._updates += 1
        self.watcher.step(examples)
        # The last task ends only when the trainer stops, since that may still load other weights.
        if self._updates in self._switches and self._tasks_ended < len(self._given) - 1 and not self.watcher.stopped:
            self._end_task()
        if is_last or self.watcher.stopped:  # ahead of the trainer's last checkpoint
            self._load_served()
        return self.watcher.stopped is not None

    def _stop(self) -> None:
        assert self.watcher is not None
        self._load_served()
        # A run that stops ahead of a switch which it needs was interrupted. At a switch, the task has ended already.
        to_come = sum(switch > self._updates for switch in self._switches)
        interrupted = to_come and self._tasks_ended + to_come >= len(self._given) - 1
        just_switched = self._updates in self._switches[: len(self._given) - 1]
        if self.watcher.stopped or not (interrupted or just_switched):
            self._before_stop = self._state() if self._keeps_state_of_stop else None
            self._note_lag()
            self._end_task()
        if self._stabilizer:
            self._stabilizer.remove()
        if self.watcher.summary is None:
            self.watcher.warn(
                f"{self._tasks_ended} of {len(self._given)} tasks have ended, so there is no result yet. Train on, or "
                "give `switches` the last update of each task but the last, with a 0 for each that the model knew."
            )

    def _note_lag(self) -> None:
        assert self.watcher is not None
        decay = self._stabilizer and self._live and not self.watcher.stopped and self._stabilizer.decay
        if decay and (left := decay ** self.watcher.steps[-1]) > LAGGING:
            self.watcher.note(
                f"Training stopped far ahead of its plan, so the served average is still {left:.0%} the model "
                "before this task. Plan fewer steps, or give stabilizer={'average': False}."
            )

    def _load_served(self) -> None:
        """What the trainer saves is then what was judged. A run that resumes from that gets its live weights back."""
        stabilizer = self._optimizer and attached_to(self._optimizer)
        if stabilizer and stabilizer.served is self._options.get("served"):
            if self._live is None and stabilizer is self._stabilizer:
                self._live = stabilizer.live_weights()
            stabilizer.load_served()

    def _end_task(self) -> None:
        assert self.watcher is not None
        self.watcher.end_task()
        self._tasks_ended, self._protects = self._tasks_ended + 1, False

    def _state(self) -> dict[str, Any]:
        assert self.watcher is not None
        return self._before_stop or {
            "place": (self._updates, self._tasks_ended, self._protects),
            "watcher": self.watcher.state_dict(),
            "stabilizer": self._stabilizer and self._stabilizer.state_dict(),
            "live": self._live,
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        assert self.watcher is not None
        if bool(state["stabilizer"]) != bool(self._stabilizer):
            raise UserError("This checkpoint was saved with another `memory`. Give the callback the same.")
        self.watcher.load_state_dict(state["watcher"])
        if self._stabilizer:
            load_weights(unwrapped(self.watcher.model), state["live"] or {})
            self._stabilizer.load_state_dict(state["stabilizer"])
        self._updates, self._tasks_ended, self._protects = state["place"]
