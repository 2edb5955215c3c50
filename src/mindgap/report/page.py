"""What a page is made of: a list of these blocks, whose texts are plain. `render` gives them a form."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mindgap.metrics.glossary import Term


@dataclass(frozen=True)
class Title:
    text: str
    remark: str = ""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    lines: Sequence[str]
    title: str = ""
    folded: bool = False  # behind its title, where a page can fold


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[dict[str, str]]  # by heading
    note: str = ""
    terms: Sequence[Term] = ()  # the metrics that it shows
    words: Collection[str] = ()  # the headings of columns that hold words, as the first does. The rest hold numbers.
    folded: bool = False
    wraps: bool = False  # its cells are passages, which share the page's width and keep their lines

    @property
    def header(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def body(self) -> list[list[str]]:
        header = self.header
        return [[row.get(heading, "–") for heading in header] for row in self.rows]

    @property
    def holds_words(self) -> list[bool]:
        return [not place or heading in self.words for place, heading in enumerate(self.header)]

    def only(self, headings: Collection[str]) -> "Table":
        rows = [{heading: cell for heading, cell in row.items() if heading in headings} for row in self.rows]
        return replace(self, rows=rows, terms=[term for term in self.terms if term.name in headings])


@dataclass(frozen=True)
class Picture:
    png: bytes
    caption: str
    wide: bool = True  # or else it fills one column
    stem: str = ""  # of its PNG and PDF files, from the page's folder, if it has any


@dataclass(frozen=True)
class Card:
    png: bytes | None
    lead: str
    text: str
    detail: str


@dataclass(frozen=True)
class Gallery:
    title: str
    note: str
    cards: Sequence[Card]


@dataclass(frozen=True)
class Verdict:
    """The answer to the page's question, with what backs it and what weakens it."""

    title: str
    answer: str
    points: Sequence[str] = ()
    cautions: Sequence[str] = ()
    terms: Sequence[Term] = ()
    picture: Picture | None = None
    status: Literal["", "passed", "failed", "undecided"] = ""


Page = Sequence[Title | Heading | Paragraph | Bullets | Table | Picture | Gallery | Verdict]
