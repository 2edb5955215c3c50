"""The elements that a page is made of. A page is a list of them, and `render` turns it into HTML or another format.

All texts are plain, without markup. The renderers escape them.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from mindgap.metrics.glossary import Term

EMPTY_CELL = "–"


class Bold(str):
    """The text of a table's cell that is to be shown in bold."""

    is_bold = True  # for the HTML template


@dataclass(frozen=True)
class Title:
    """The page's title, with an optional remark beside it."""

    text: str
    remark: str = ""


@dataclass(frozen=True)
class Heading:
    """The heading of a section."""

    text: str


@dataclass(frozen=True)
class Paragraph:
    """A paragraph of text."""

    text: str


@dataclass(frozen=True)
class Bullets:
    """A bulleted list. If it is `folded`, the HTML page shows only its title until the reader opens it."""

    lines: Sequence[str]
    title: str = ""
    folded: bool = False


@dataclass(frozen=True)
class Table:
    """A table of formatted cells.

    Attributes:
        title: The heading above the table.
        rows: Each row's cells, by column heading. A row may lack some columns.
        note: Text under the table.
        terms: Definitions of the metrics in the table, which follow the note.
        text_columns: The headings of the columns that hold text and are aligned left, as the first column always is.
        folded: Whether the HTML page shows only the title until the reader opens the table.
        wraps: Whether the cells are long passages, which share the page's width and keep their line breaks.
        split_headings: For some column headings, an upper and a lower part. HTML and LaTeX show the upper part once,
            across the neighbouring columns that share it.
    """

    title: str
    rows: Sequence[dict[str, str]]
    note: str = ""
    terms: Sequence[Term] = ()
    text_columns: Collection[str] = ()
    folded: bool = False
    wraps: bool = False
    split_headings: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @property
    def header(self) -> list[str]:
        """The column headings, in the order in which they first appear in the rows."""
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def upper_header(self) -> list[tuple[str, int]]:
        """The upper parts of the headings, each with the number of columns that it spans. Empty if none is split."""
        if not self.split_headings:
            return []
        upper_parts = [self.split_headings.get(heading, ("", heading))[0] for heading in self.header]
        return [(part, len(list(columns))) for part, columns in groupby(upper_parts)]

    @property
    def lower_header(self) -> list[str]:
        """The column headings without their upper parts."""
        return [self.split_headings.get(heading, ("", heading))[1] for heading in self.header]

    @property
    def body(self) -> list[list[str]]:
        """Each row's cells in the order of the header, with a dash for a missing cell."""
        header = self.header
        return [[row.get(heading, EMPTY_CELL) for heading in header] for row in self.rows]

    @property
    def left_aligned(self) -> list[bool]:
        """For each column, whether it holds text rather than numbers."""
        return [index == 0 or heading in self.text_columns for index, heading in enumerate(self.header)]

    def select_columns(self, headings: Collection[str]) -> "Table":
        """Return a copy with only these columns and their definitions."""
        rows = [{heading: cell for heading, cell in row.items() if heading in headings} for row in self.rows]
        terms = [term for term in self.terms if term.name in headings]
        return replace(self, rows=rows, terms=terms)


@dataclass(frozen=True)
class Picture:
    """A figure with its caption.

    Attributes:
        png: The contents of the PNG file.
        caption: Text under the figure.
        wide: Whether the figure takes the page's whole width, rather than one column.
        stem: The path of its PNG and PDF files from the page's folder, without the extension. Empty if it has none.
    """

    png: bytes
    caption: str
    wide: bool = True
    stem: str = ""


@dataclass(frozen=True)
class Card:
    """One entry of a gallery: an optional thumbnail, a bold `lead`, the `text` after it, and `detail` in small type."""

    png: bytes | None
    lead: str
    text: str
    detail: str


@dataclass(frozen=True)
class Gallery:
    """A grid of cards, under a title and a note."""

    title: str
    note: str
    cards: Sequence[Card]


@dataclass(frozen=True)
class Verdict:
    """The page's conclusion, with the evidence for it and the reasons to doubt it.

    Attributes:
        title: What the verdict is about. It may be empty.
        answer: The conclusion, in a sentence or two.
        points: Supporting facts, shown as bullets.
        cautions: Reasons to doubt the conclusion, shown as highlighted bullets.
        terms: Definitions of the terms that it uses.
        picture: A figure to show beside it.
        status: The outcome of a check, which sets the colour. Empty for a verdict that neither passes nor fails.
    """

    title: str
    answer: str
    points: Sequence[str] = ()
    cautions: Sequence[str] = ()
    terms: Sequence[Term] = ()
    picture: Picture | None = None
    status: Literal["", "passed", "failed", "undecided"] = ""


PageElement = Title | Heading | Paragraph | Bullets | Table | Picture | Gallery | Verdict
Page = Sequence[PageElement]
