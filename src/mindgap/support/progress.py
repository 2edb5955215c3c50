"""Showing which stage of a long command is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from mindgap.support.console import err


@contextmanager
def stage(description: str) -> Iterator[Callable[[float], None]]:
    """Show a progress bar in a terminal, or else print one line. Yield a function that takes the share that is done."""
    if not err.is_terminal:
        err.print(f"{description}…", soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task(description, total=None)
        yield lambda share: progress.update(task, total=1, completed=share)
