"""How the `mindgap` command ends when it gets SIGTERM."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS_UNTIL_REPEAT = 5


class Terminated(SystemExit):
    """Raised when SIGTERM stops a command. It is to that signal what `KeyboardInterrupt` is to Ctrl-C."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `Terminated` inside the block, which unwinds the stack and so removes half-written files.

    A signal's handler runs inside whatever code is executing, and that code may hide its exception. Python discards
    one in `__del__`, for example, and some libraries turn one into an ImportError. So the signal is repeated until the
    block ends, and the block then raises `Terminated` whatever else has happened.
    """
    repeats: list[threading.Timer] = []

    def handle_signal(number: int, frame: object) -> None:
        repeat = threading.Timer(_SECONDS_UNTIL_REPEAT, signal.raise_signal, [number])
        repeat.daemon = True
        repeats.append(repeat)
        repeat.start()
        raise Terminated

    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        for repeat in repeats:
            repeat.cancel()
        if repeats:
            raise Terminated
