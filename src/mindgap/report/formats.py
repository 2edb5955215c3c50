"""Tables as terminal output, CSV, Markdown and LaTeX. In each, the user's text stays text."""

import re
from pathlib import Path

import pandas as pd
from rich import box
from rich.table import Table as RichTable

from mindgap.metrics.glossary import in_words
from mindgap.report.table import Table
from mindgap.support.console import out, say
from mindgap.support.files import as_cell, replacing

_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {char: f"${char}$" for char in "<>|"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
_LATEX |= {"±": r"$\pm$", "η": r"$\eta$", "ω": r"$\omega$", "–": "--", "“": "``", "”": "''", "*": "{*}"}


def show(table: Table, only: list[str] | None = None) -> None:
    text = table.text[[name for name in table.text if only is None or name in only]]
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(text):
        grid.add_column(name, justify="right" if index and only else "left", overflow="fold")
    for row in text.itertuples(index=False):
        grid.add_row(*row)
    say(f"\n{table.title}")
    if out.is_terminal:
        out.print(grid)
    else:  # a log has no width to fit, and a name should not be cut in two
        say(text.to_string(index=False, justify="right"))
    say(_footnote(table, list(text)))


def _footnote(table: Table, headings: list[str] | None = None) -> str:
    return f"{table.note} {in_words(t for t in table.terms if headings is None or t.name in headings)}".strip()


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    def safe(value: object) -> object:
        return as_cell(value) if isinstance(value, str) else value

    with replacing(path) as partial:
        frame.map(safe).rename(columns=safe).to_csv(partial, index=False, float_format="%.6g", lineterminator="\n")


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*<>|&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    header, *body = ([escape_markdown(cell) for cell in row] for row in _rows(table))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    return "\n".join([f"## {escape_markdown(table.title)}", "", *lines, "", escape_markdown(_footnote(table)), ""])


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))

    header, *body = (" & ".join(map(escape, row)) + r" \\" for row in _rows(table))
    environment = "table*" if table.text.shape[1] > 3 else "table"  # across both columns
    opening = [
        rf"\begin{{{environment}}}",
        r"\centering\small",
        rf"\caption{{{escape(table.title)}. {escape(_footnote(table))}}}",
    ]
    opening += [rf"\begin{{tabular}}{{l{'r' * (table.text.shape[1] - 1)}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", rf"\end{{{environment}}}", ""])


def _rows(table: Table) -> list[list[str]]:
    return [list(table.text.columns), *table.text.values.tolist()]
