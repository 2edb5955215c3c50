"""Saving checkpoints, from which a run goes on exactly as if it had never stopped."""

import math
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from mindgap.methods.chosen_memory import ChosenMemory
from mindgap.store.migrations import FORMAT
from mindgap.store.record import Record
from mindgap.store.tensors import START_AGAIN, read_checkpoint, save_tensors
from mindgap.support.console import notice
from mindgap.support.errors import Interrupted, UserError
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.plugin_state import PluginState
from mindgap.training.random_state import RandomState

# submitit warns of pre-emption with SIGUSR2, which Windows does not have.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class Checkpoints(StepCallback):
    """Resumes from the run's checkpoint if there is one, and saves one at intervals, at task ends and before stopping.

    It has to come last among the callbacks, so that it saves their state after they have seen the step.

    Args:
        record: The run's record.
        path: The checkpoint file.
        seconds: The interval between checkpoints.
        stop_file: A file whose existence stops the run as Ctrl-C does. A sweep stops its jobs in this way.
        deadline: The value of `time.perf_counter()` at which the run stops.
        probes: The user's own probes by name, whose attributes are checkpointed.

    Attributes:
        signalled: The number of the signal that has asked the run to stop, or None.
    """

    def __init__(
        self,
        record: Record,
        path: Path,
        seconds: float,
        stop_file: Path | None = None,
        deadline: float = math.inf,
        probes: Mapping[str, object] = {},
    ) -> None:
        super().__init__(record)
        self.path = path
        self.interval_seconds = seconds
        self.stop_file = stop_file
        self.deadline = deadline
        self.probes = probes
        self.signalled: int | None = None
        self._reported_problem: str | None = None
        self._previous_handlers: dict[int, Any] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """List the objects whose state is checkpointed, and load the checkpoint if it exists."""
        super().on_fit_start(trainer, pl_module)
        # Each has `state_dict` and `load_state_dict`. Stored checkpoints have these keys.
        self.stateful_objects: dict[str, Any] = {
            "attributes": self._make_plugin_state(),  # This is loaded first, since a plugin may have gained buffers.
            "strategy": self.strategy,
            "optimizer": self.strategy.optimizer,
            "precision": trainer.precision_plugin,
            "record": self.record,
            "random": RandomState(self.strategy.device),
        }
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            self.stateful_objects[callback.state_key] = callback
        if self.path.exists():
            self._resume()
        self._saved_at = time.monotonic()

    def _make_plugin_state(self) -> PluginState:
        """Return the object that checkpoints the attributes of the parts and of the user's other plugins.

        A user's loss or gradient transform is left out if it saves its own state through `get_extra_state`.
        """
        strategy = self.strategy
        plugins: dict[str, object] = {f"parts.{name}": part for name, part in strategy.parts.items()}
        plugins |= {f"probes.{name}": probe for name, probe in self.probes.items()}
        if isinstance(self.data.context.memory, ChosenMemory):
            plugins["memory"] = self.data.context.memory
        for name, component in (("loss", strategy.loss), ("precondition", strategy.precondition)):
            is_built_in = type(component).__module__.startswith("mindgap.")
            saves_itself = type(component).get_extra_state is not nn.Module.get_extra_state
            if not is_built_in and not saves_itself:
                plugins[name] = component
        return PluginState(plugins, strategy, strategy.optimizer, self.data.context, strategy.device)

    def _resume(self) -> None:
        """Load each object's state from the checkpoint, and raise if a state is missing or does not fit."""
        checkpoint = read_checkpoint(self.path)
        for name, stateful in self.stateful_objects.items():
            saved_state = checkpoint.get(name)
            if not saved_state:
                # That is fine for an object without state, such as a logger that was added. It is also fine for the
                # loss scale, which the earlier device may not have needed.
                if stateful.state_dict() and name != "precision":
                    raise UserError(f"{self.path} lacks the state of {name}, so the run cannot go on. {START_AGAIN}")
                continue
            try:
                stateful.load_state_dict(saved_state)
            except (KeyError, RuntimeError, ValueError) as error:
                reason = " ".join(str(error).split())
                raise UserError(f"{self.path} does not fit this run's {name}: {reason} {START_AGAIN}") from error
        notice(f"Resuming from step {self.strategy.step}.")

    def on_train_start(self, *_: Any, **__: Any) -> None:
        """Take over the signals that stop a run. Python allows that only in the main thread."""
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Give the signals back to their previous handlers, and pass on one that came too late for a checkpoint."""
        while self._previous_handlers:
            number, handler = self._previous_handlers.popitem()
            signal.signal(number, handler)
        if unanswered_signal := self.signalled:
            self.signalled = None
            signal.raise_signal(unanswered_signal)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        """Give the signals back. One that `Interrupted` already reports is not passed on."""
        if isinstance(exception, Interrupted) and exception.signal_number == self.signalled:
            self.signalled = None
        self.on_train_end()

    def _on_signal(self, number: int, _: object) -> None:
        """Only note the signal, because this handler can run in the middle of an update."""
        self.signalled = number

    def observe(self, step: int) -> None:
        """Save a checkpoint if one is due. If the run has to stop, save one and raise `Interrupted`."""
        if step == self.timeline.total:
            return
        stop_signal = self._stop_signal()
        is_out_of_time = step > 0 and time.perf_counter() >= self.deadline
        must_stop = stop_signal is not None or is_out_of_time
        is_due = step in self.timeline.ends or time.monotonic() - self._saved_at >= self.interval_seconds
        if must_stop or is_due:
            self._save(step)
        if must_stop:
            files_to_resume = [path for path in (self.path, self.path.with_name("run.json")) if path.exists()]
            raise Interrupted(step, stop_signal, files_to_resume)

    def _stop_signal(self) -> int | None:
        """Return the number of the signal that asks the run to stop, or None. The stop file counts as SIGINT."""
        if self.signalled:
            return int(self.signalled)
        if self.stop_file and self.stop_file.exists():
            return int(signal.SIGINT)
        return None

    def _save(self, step: int) -> None:
        """Write the checkpoint, and warn once if a plugin's state keeps the run from resuming."""
        self.strategy.check_losses(step)  # A run that has diverged is not worth resuming.
        states = {name: stateful.state_dict() for name, stateful in self.stateful_objects.items()}
        problem = states["attributes"].get("problem")
        if problem and problem != self._reported_problem:
            notice(f"This run cannot resume if it is stopped. {problem}")
        self._reported_problem = problem
        save_tensors(self.path, {"format": FORMAT, "facts": self.strategy.model.facts, **states})
        self._saved_at = time.monotonic()
