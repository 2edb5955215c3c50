"""Printing for the user. Results go to standard output, and everything else goes to standard error."""

from collections.abc import Collection
from itertools import islice

from rich.console import Console

# Markup is off, because paths and class names are the user's text and may contain brackets.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str) -> None:
    """Print a result to standard output."""
    out.print(message, soft_wrap=True)


def notice(message: str) -> None:
    """Print a warning or a status message to standard error, in yellow."""
    err.print(message, style="yellow", soft_wrap=True)


def format_duration(seconds: float) -> str:
    """Format a length of time in a unit that suits it, such as "45 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_list(items: Collection[str], limit: int = 3) -> str:
    """Join the first `limit` items and count the rest, as in "a, b, c and 2 more"."""
    shown = ", ".join(islice(items, limit))
    if len(items) > limit:
        return f"{shown} and {len(items) - limit:,} more"
    return shown


def shorten(text: str, length: int) -> str:
    """Return the text, or its start and an ellipsis if it has more than `length` characters."""
    return text if len(text) <= length else f"{text[: length - 1]}…"


def count_of(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 image" or "1,200 images". The plural must be the noun plus "s"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
