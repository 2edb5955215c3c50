"""A report's table as numbers and as text, and the ways to write numbers."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mindgap.metrics.statistics import Estimate
from mindgap.report.page import Table

if TYPE_CHECKING:
    import pandas as pd  # `check` shares this file, and starts faster without it


@dataclass(frozen=True)
class ReportTable:
    name: str  # of its CSV file
    frame: "pd.DataFrame"  # the numbers, for that file and for Python
    text: Table  # for people
    shown: bool = True  # in the pages. Its CSV file is written either way.
    paper: Table | None = None  # in place of `text`, for LaTeX


def number(value: float | None, digits: int = 2) -> str:
    return "–" if value is None or math.isnan(value) else f"{round(value, digits) + 0:.{digits}f}"  # never -0.00


def significant(value: float | None) -> str:
    """For a number of any size."""
    return "–" if value is None or math.isnan(value) else f"{value + 0:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def p_value(p: float) -> str:
    return "–" if math.isnan(p) else f"{p:.2g}"


def cell(value: Estimate, usual_n: int | None = None) -> str:
    """`mean ± spread`, followed by n unless that is the `usual_n`."""
    text = number(value.mean) + (f" ± {number(value.spread)}" if value.n > 1 else "")
    return text if value.n in (0, usual_n) else f"{text} (n={value.n})"


def columns(name: str, value: Estimate, spread: str) -> dict[str, Any]:
    return {name: value.mean, f"{name}_{spread}": value.spread, f"{name}_n": value.n}
