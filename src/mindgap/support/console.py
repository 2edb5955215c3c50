"""What mindgap says to the user. Results go to standard output, everything else to standard error."""

from collections.abc import Collection
from itertools import islice

from rich.console import Console

# No markup: paths and class names are the user's text, and may hold brackets.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str) -> None:
    out.print(message, soft_wrap=True)


def notice(message: str) -> None:
    err.print(message, style="yellow", soft_wrap=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def listed(items: Collection[str], most: int = 3) -> str:
    return ", ".join(islice(items, most)) + (f" and {len(items) - most:,} more" if len(items) > most else "")
