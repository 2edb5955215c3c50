"""The ways in which a run stops early."""

from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

OTHER_DATA = (
    "mindgap's trainer takes images and arrays. For text, or a model of Hugging Face's transformers, keep your own "
    "training loop and add a Watcher, a Stabilizer or a TrainerWatcher: see docs/loops.md."
)


class UserError(ValueError):
    """Bad input. The message names the cause, and the command line shows it without a traceback."""


class Diverged(ArithmeticError):
    """A loss, an output or a layer's input is no longer finite."""

    def __init__(self, what: str, step: int | None = None) -> None:
        super().__init__(f"{what} is not finite")
        self.step = step


class Interrupted(Exception):
    """The run has saved a checkpoint and stopped: at a signal, or without one at its `max_time`."""

    def __init__(self, step: int, signal_number: int | None, files: Sequence[Path] = ()) -> None:
        super().__init__(step, signal_number, files)
        self.step, self.signal_number, self.files = step, signal_number, files

    def __str__(self) -> str:
        text = f"Stopped at step {self.step}{'' if self.signal_number else ', after max_time'}. "
        text += "The same command goes on from there."
        if sizes := [f"{path.name} ({decimal(path.stat().st_size)})" for path in self.files if path.exists()]:
            text += f" To go on elsewhere, copy {' and '.join(sizes)} from {self.files[0].parent}"
            text += " into the run's folder there."
        return text
