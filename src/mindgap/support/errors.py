"""The ways in which a run stops early."""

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
    """The run was asked to stop, and has saved a checkpoint."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(step, signal_number)
        self.step, self.signal_number = step, signal_number
