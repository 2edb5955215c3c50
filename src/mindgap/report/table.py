"""A report's table in both of its forms, numbers and text, and the helpers that format numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mindgap.metrics.statistics import Estimate
from mindgap.report.page import EMPTY_CELL, Table

if TYPE_CHECKING:
    import pandas as pd  # `mindgap check` imports this module too, and starts faster without pandas


@dataclass(frozen=True)
class ReportTable:
    """One table of a report.

    Attributes:
        name: The name of its CSV file, without the extension.
        frame: The numbers, for the CSV file and for `report_tables`.
        text: The formatted table, for people.
        shown: Whether the pages show it. The CSV file is written either way.
        paper: A version for a paper, which replaces `text` in LaTeX.
    """

    name: str
    frame: "pd.DataFrame"
    text: Table
    shown: bool = True
    paper: Table | None = None


def format_number(value: float | None) -> str:
    """Return a number with two decimals, or a dash for None or NaN."""
    if value is None or math.isnan(value):
        return EMPTY_CELL
    return f"{round(value, 2) + 0:.2f}"  # adding 0 turns -0.00 into 0.00


def format_significant(value: float | None) -> str:
    """Return a number of any size with four significant digits, or a dash for None or NaN."""
    if value is None or math.isnan(value):
        return EMPTY_CELL
    return f"{value + 0:.4g}"  # adding 0 turns -0 into 0


def format_p_value(p: float) -> str:
    """Return a p-value with two significant digits, or a dash for NaN."""
    return EMPTY_CELL if math.isnan(p) else f"{p:.2g}"


def format_estimate(value: Estimate, expected_n: int | None = None) -> str:
    """Return "mean ± spread", followed by the sample size unless that is `expected_n` or 0."""
    text = format_number(value.mean)
    if value.n > 1:
        text += f" ± {format_number(value.spread)}"
    if value.n not in (0, expected_n):
        text += f" (n={value.n})"
    return text


def describe_spread(spread: str) -> str:
    """Return the words for `spread`, which is "sd" or "sem", as they appear in a note under a table."""
    return "mean ± standard error" if spread == "sem" else "mean ± standard deviation"


def estimate_columns(estimates: Mapping[str, Estimate], spread: str) -> dict[str, Any]:
    """Return three CSV columns for each named estimate: its mean, spread and size, such as `x`, `x_sd` and `x_n`."""
    columns: dict[str, Any] = {}
    for name, value in estimates.items():
        columns[name] = value.mean
        columns[f"{name}_{spread}"] = value.spread
        columns[f"{name}_n"] = value.n
    return columns
