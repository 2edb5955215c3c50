"""Tables as terminal output, CSV, Markdown and LaTeX. In each, the user's text stays text."""

import re
from pathlib import Path

import pandas as pd
from rich import box
from rich.table import Table as RichTable

from mindgap.report.table import Table
from mindgap.support.console import out, say
from mindgap.support.files import replacing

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
    say(table.note)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    def safe(value: object) -> object:  # a spreadsheet would run these as formulas
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    with replacing(path) as partial:
        frame.map(safe).to_csv(partial, index=False, float_format="%.6g", lineterminator="\n")


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*<>|&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(table: Table) -> str:
    header, *body = ([escape_markdown(cell) for cell in row] for row in _rows(table))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    return "\n".join([f"## {escape_markdown(table.title)}", "", *lines, "", escape_markdown(table.note), ""])


def latex(table: Table) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))

    header, *body = (" & ".join(map(escape, row)) + r" \\" for row in _rows(table))
    opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{escape(table.title)}. {escape(table.note)}}}"]
    opening += [rf"\begin{{tabular}}{{l{'r' * (table.text.shape[1] - 1)}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _rows(table: Table) -> list[list[str]]:
    return [list(table.text.columns), *table.text.values.tolist()]
