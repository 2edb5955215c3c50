"""Checkpoints by time, at task ends and on signals, from which a run goes on exactly as if unbroken."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from mindgap.store.migrations import FORMAT
from mindgap.store.record import Record
from mindgap.store.tensors import START_AGAIN, read_checkpoint, save_tensors
from mindgap.support.console import notice
from mindgap.support.errors import Interrupted, UserError
from mindgap.training.observer import Observer

# submitit warns of pre-emption with SIGUSR2.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class Checkpoints(Observer):
    """Goes after the callbacks whose state it saves. `stop_file`, once it exists, has the effect of Ctrl-C."""

    def __init__(self, record: Record, path: Path, seconds: float, stop_file: Path | None = None) -> None:
        super().__init__(record)
        self.path, self.seconds, self.stop_file = path, seconds, stop_file
        self.signalled: int | None = None
        self._handlers: dict[int, Any] = {}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_fit_start(trainer, pl_module)
        holders: dict[str, Any] = {
            "strategy": self.strategy,
            "optimizer": self.strategy.optimizer,
            "precision": trainer.precision_plugin,
            "record": self.record,
            "random": _RandomState(self.strategy.device),
        }
        self.holders = holders | {c.state_key: c for c in trainer.callbacks}  # type: ignore[attr-defined]
        if self.path.exists():
            self._resume()
        self._saved_at = time.monotonic()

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
        if stop or step in self.timeline.ends or time.monotonic() - self._saved_at >= self.seconds:
            self.strategy.check_losses(step)
            states = {name: holder.state_dict() for name, holder in self.holders.items()}
            save_tensors(self.path, {"format": FORMAT, "facts": self.strategy.model.facts, **states})
            self._saved_at = time.monotonic()
        if stop:
            raise Interrupted(step, int(stop))

    def _on_signal(self, number: int, _: object) -> None:
        self.signalled = number  # only a flag: the handler can run in the middle of an update


class _RandomState:
    """Batches need no state, but a user's model may draw dropout masks."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.backends = {"cpu": torch} | ({} if device.type == "cpu" else {device.type: getattr(torch, device.type)})

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: backend.get_rng_state() for name, backend in self.backends.items()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        for name in self.backends.keys() & state.keys():
            self.backends[name].set_rng_state(state[name])
