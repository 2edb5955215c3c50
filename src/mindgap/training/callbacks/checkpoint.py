"""Checkpoints by time, at task ends and on signals, from which a run goes on exactly as if unbroken."""

import math
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from mindgap.store.migrations import FORMAT
from mindgap.store.record import Record
from mindgap.store.tensors import START_AGAIN, read_checkpoint, save_tensors
from mindgap.support.console import notice
from mindgap.support.errors import Interrupted, UserError
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.plugin_state import PluginState
from mindgap.training.random_state import RandomState

# submitit warns of pre-emption with SIGUSR2.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class Checkpoints(StepCallback):
    """Goes after the callbacks whose state it saves. `stop_file`, once it exists, has the effect of Ctrl-C, and so does
    the `deadline`, by `time.perf_counter`. `probes` are the user's own."""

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
        self.path, self.seconds, self.stop_file, self.deadline = path, seconds, stop_file, deadline
        self.probes = {f"probes.{name}": probe for name, probe in probes.items()}
        self._problem: str | None = None
        self.signalled: int | None = None
        self._handlers: dict[int, Any] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_fit_start(trainer, pl_module)
        holders: dict[str, Any] = {
            "attributes": self._attributes(),  # first, since a plugin may have gained buffers
            "strategy": self.strategy,
            "optimizer": self.strategy.optimizer,
            "precision": trainer.precision_plugin,
            "record": self.record,
            "random": RandomState(self.strategy.device),
        }
        self.holders = holders | {c.state_key: c for c in trainer.callbacks}  # type: ignore[attr-defined]
        if self.path.exists():
            self._resume()
        self._saved_at = time.monotonic()

    def _attributes(self) -> PluginState:
        strategy = self.strategy
        plugins: dict[str, object] = {f"parts.{name}": part for name, part in strategy.parts.items()} | self.probes
        for slot in ("loss", "precondition"):
            kind = type(component := getattr(strategy, slot))
            if not kind.__module__.startswith("mindgap.") and kind.get_extra_state is nn.Module.get_extra_state:
                plugins[slot] = component
        return PluginState(plugins, strategy, strategy.optimizer, self.data.context, strategy.device)

    def _resume(self) -> None:
        saved = read_checkpoint(self.path)
        for name, holder in self.holders.items():
            # A logger may be added, and another device may need no loss scale. All else was saved, if it has state.
            if not saved.get(name) and holder.state_dict() and name != "precision":
                raise UserError(f"{self.path} lacks the state of {name}, so the run cannot go on. {START_AGAIN}")
            try:
                if saved.get(name):
                    holder.load_state_dict(saved[name])
            except (KeyError, RuntimeError, ValueError) as error:
                reason = " ".join(str(error).split())
                raise UserError(f"{self.path} does not fit this run's {name}: {reason} {START_AGAIN}") from error
        notice(f"Resuming from step {self.strategy.step}.")

    def on_train_start(self, *_: Any, **__: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in SIGNALS}

    def on_train_end(self, *_: Any, **__: Any) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    on_exception = on_train_end

    def observe(self, step: int) -> None:
        if step == self.timeline.total:
            return
        stop = self.signalled or (signal.SIGINT if self.stop_file and self.stop_file.exists() else None)
        stops = stop or (step > 0 and time.perf_counter() >= self.deadline)
        if stops or step in self.timeline.ends or time.monotonic() - self._saved_at >= self.seconds:
            self._save(step)
        if stops:
            carried = (self.path, self.path.with_name("run.json"))
            raise Interrupted(step, stop and int(stop), [path for path in carried if path.exists()])

    def _save(self, step: int) -> None:
        self.strategy.check_losses(step)
        states = {name: holder.state_dict() for name, holder in self.holders.items()}
        if (problem := states["attributes"].get("problem")) and problem != self._problem:
            notice(f"This run cannot resume. {problem}")
        self._problem = problem
        save_tensors(self.path, {"format": FORMAT, "facts": self.strategy.model.facts, **states})
        self._saved_at = time.monotonic()

    def _on_signal(self, number: int, _: object) -> None:
        self.signalled = number  # only a flag: the handler can run in the middle of an update
