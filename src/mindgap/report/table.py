"""A table as numbers and as text, and the ways to write numbers."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mindgap.metrics.statistics import Estimate


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    note: str
    frame: pd.DataFrame  # the numbers, for CSV and Python
    text: pd.DataFrame  # for people


def number(value: float | None, digits: int = 2) -> str:
    return "–" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def p_value(p: float) -> str:
    return "–" if math.isnan(p) else f"{p:.2g}"


def cell(value: Estimate, usual_n: int | None = None) -> str:
    """`mean ± spread`, followed by n unless that is the `usual_n`."""
    text = number(value.mean) + (f" ± {number(value.spread)}" if value.n > 1 else "")
    return text if value.n in (0, usual_n) else f"{text} (n={value.n})"


def columns(name: str, value: Estimate, spread: str) -> dict[str, Any]:
    return {name: value.mean, f"{name}_{spread}": value.spread, f"{name}_n": value.n}
