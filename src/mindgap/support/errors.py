"""The exceptions with which a run stops early."""

from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

# Advice that is added to an error when the user seems to have brought text or a language model.
ADVICE_FOR_TEXT_DATA = (
    "mindgap's trainer takes images and arrays. For text, or a model of Hugging Face's transformers, keep your own "
    "training loop and add a Watcher, a Stabilizer or a TrainerWatcher: see docs/guides/own-loop.md."
)


class UserError(ValueError):
    """Raised for input that mindgap cannot use, such as a misspelt setting or a damaged file.

    The message names the cause and, where there is one, the remedy. The `mindgap` command prints it without a
    traceback and exits with code 2. It is a `ValueError`, so `except ValueError` catches it too.

    Example:
        ```python
        import mindgap

        try:
            mindgap.train(["benchmark=folder", "data.path=no_such_folder", "logger=none"])
        except mindgap.UserError as error:
            print(error)  # data.path: .../no_such_folder does not exist.
        ```
    """


class Diverged(ArithmeticError):
    """Raised when a loss, a gradient, an output or a layer's input is no longer finite.

    In your own training loop, `LPR` and `Stabilizer` can raise it. A smaller learning rate usually helps.
    `mindgap.train` does not raise it: it ends the run, and records that the run diverged.

    Args:
        what: The quantity that is NaN or infinite, such as "the loss". The message is "<what> is not finite".
        step: The training step at which it happened, if that is known.

    Attributes:
        step: The training step at which it happened, or None if that is unknown.

    Example:
        ```python
        import torch

        import mindgap

        model = torch.nn.Linear(4, 2)
        lpr = mindgap.LPR(model, torch.optim.SGD(model.parameters(), lr=0.1), omega=0.01)
        try:
            lpr.refresh(torch.full((8, 4), float("nan")))
        except mindgap.Diverged as error:
            print(error)
        ```
    """

    def __init__(self, what: str, step: int | None = None) -> None:
        super().__init__(f"{what} is not finite")
        self.step = step


class Interrupted(Exception):
    """Raised when a run has saved a checkpoint and stopped early, at its `max_time` or at a signal.

    The same command, or the same call of `mindgap.train`, resumes from the checkpoint. After a signal,
    `mindgap.train` first passes the signal on to your own handler, so Ctrl-C normally raises `KeyboardInterrupt`
    instead. The `mindgap` command exits with code 124 at `max_time`, and with 128 plus the number of a signal.

    Args:
        step: The number of training steps that were finished.
        signal_number: The signal that stopped the run, or None if it reached `max_time`.
        files: The files that are needed to resume.

    Attributes:
        step: The number of training steps that were finished.
        signal_number: The signal that stopped the run, or None if it reached `max_time`.
        files: The files to copy into the run's folder on another machine, to resume there.

    Example:
        ```python
        import mindgap

        settings = ["strategy=finetune", "tasks=2", "steps=3", "logger=none"]
        try:
            mindgap.train([*settings, "max_time=0.001"], "run")
        except mindgap.Interrupted as stop:
            print(f"Stopped at step {stop.step}")
            run = mindgap.train(settings, "run")  # resumes, and finishes
        ```
    """

    def __init__(self, step: int, signal_number: int | None, files: Sequence[Path] = ()) -> None:
        # Passing every argument on lets pickle rebuild the exception when a sweep's worker raises it.
        super().__init__(step, signal_number, files)
        self.step = step
        self.signal_number = signal_number
        self.files = files

    def __str__(self) -> str:
        cause = "" if self.signal_number else ", after max_time ran out"
        message = f"Stopped at step {self.step}{cause}. Run the same command again to resume."
        files = [f"{path.name} ({decimal(path.stat().st_size)})" for path in self.files if path.exists()]
        if files:
            message += (
                f" To resume on another machine, copy {' and '.join(files)} from {self.files[0].parent} "
                "into the run's folder there."
            )
        return message
