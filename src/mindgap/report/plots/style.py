"""Figures that go into a two-column paper as they are. Lines differ by dashes or markers as well as colour."""

import io
import warnings
import zlib
from collections.abc import Sequence
from colorsys import hsv_to_rgb
from functools import cache
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps, get_cachedir, rc_context, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.lines import Line2D
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from rich.cells import cell_len

from mindgap.support.console import notice
from mindgap.support.files import replacing

COLUMN, PAGE = 3.3, 6.9  # widths in inches
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
MARKERS = "os^DvPX*"
_STRATEGIES = dict(zip(("lpr", "joint", "steady", "ncm", "er", "angular", "finetune"), COLOURS, strict=True))
_STRATEGIES |= {"aar": "#332288", "ace": "#882255", "derpp": "#999933", "agem": "#AA4499", "gem": "#661100"}
_STRATEGIES |= {"mir": "#EE3377", "ewc": "#777777", "lwf": "#A67C52", "steady_classic": "#225522"}
_STRATEGIES |= {"lpr_online": "#33BBBB", "lpr_released": "#7777DD"}
_MANY = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))  # its last tenth is too pale on white
_LETTERS_PER_INCH, _LINE_INCHES = 17, 0.15  # of a legend
_SIZES: dict[Any, Any] = {"font.size": 8, "axes.titlesize": 8, "figure.titlesize": 9, "legend.fontsize": 7}
_SIZES |= {"xtick.labelsize": 7, "ytick.labelsize": 7, "axes.linewidth": 0.6, "legend.frameon": False}
_SAVING: dict[Any, Any] = {
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
    "axes.unicode_minus": False,  # that one sign would embed the font a second time
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}
for_print = rc_context(_SIZES)  # decorates a function that makes a figure


def line_style(index: int, count: int = 0) -> dict[str, Any]:
    if count > len(COLOURS):
        return {"color": _MANY(index / (count - 1)), "linestyle": "-", "linewidth": 0.7}
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)], "linewidth": 1.1}


def strategy_colour(strategy: str) -> str:
    """The same in every figure and report. Markers tell one strategy's settings apart."""
    number = zlib.crc32(strategy.encode("utf-8", "replace"))
    return _STRATEGIES.get(strategy) or to_hex(hsv_to_rgb(number % 360 / 360, 0.85, 0.5 + number // 360 % 4 / 10))


def plain(text: str) -> str:
    """The user's text, safe from being read as mathematics."""
    return text.replace("$", r"\$")


def shortened(text: str, letters: int) -> str:
    """On one line. The middle goes, since names tend to differ at their ends."""
    text = " ".join(text.split())
    return text if len(text) <= letters else f"{text[: letters // 2]}…{text[len(text) - (letters - 1) // 2 :]}"


def tidy(axes: Axes, **labels: Any) -> None:
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.tick_params(labelsize=rcParams["xtick.labelsize"])  # ticks are made later, outside `for_print`


def whole_numbers(most: int) -> MaxNLocator:
    return MaxNLocator(most, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def mark_switches(axes: Axes, steps: Sequence[int] | np.ndarray) -> None:
    if len(steps := np.unique(steps)) <= 25:  # more would grey out the figure
        axes.vlines(steps, 0, 1, transform=axes.get_xaxis_transform(), color="0.6", linewidth=0.5, zorder=0)


def legend_below(figure: Figure, entries: Sequence[tuple[Artist, str]]) -> None:
    """In as many columns as fit. The figure grows by the legend's height, so that its panels keep theirs."""
    room = int(figure.get_figwidth() * _LETTERS_PER_INCH)
    labels = [fill(shortened(label, 2 * room), room - 7) for _, label in entries]
    widest = max(cell_len(line) for label in labels for line in label.split("\n"))
    columns = min(len(labels), max(1, room // (widest + 7)))
    lines = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure.set_figheight(figure.get_figheight() + _LINE_INCHES * lines + 0.1)
    handles = [handle for handle, _ in entries]
    options = {"ncols": columns, "columnspacing": 1.2, "labelspacing": 0.35, "handlelength": 2.4}
    figure.legend(handles, [plain(label) for label in labels], loc="outside lower center", **options)


def task_key(figure: Figure, panels: Sequence[Axes], count: int, names: Sequence[str]) -> list[tuple[Artist, str]]:
    """Legend entries for the tasks. For more tasks than colours there are none, and `panels` get a colour bar."""
    if count <= len(COLOURS):
        labels = [f"task {i + 1}" + (f": {shortened(names[i], 22)}" if i < len(names) else "") for i in range(count)]
        return [(Line2D([], [], **line_style(index, count)), label) for index, label in enumerate(labels)]
    colours = ScalarMappable(Normalize(1, count), _MANY)
    bar = figure.colorbar(colours, ax=list(panels), label="task", ticks=whole_numbers(5), pad=0.02, aspect=30)
    bar.ax.tick_params(labelsize=rcParams["xtick.labelsize"])
    return []


def save(figure: Figure, *paths: Path, private: bool = False) -> None:
    cover_letters(figure)
    dpi = np.clip(1400 / figure.get_figwidth(), 130, 300)
    with warnings.catch_warnings(), rc_context(_SAVING):
        warnings.filterwarnings("ignore", message="Glyph .* missing from")  # cover_letters has said so, once
        if layout := figure.get_layout_engine():  # once, where savefig would lay out and draw again for each file
            layout.execute(figure)
            figure.set_layout_engine(None)
        for path in paths:
            with replacing(path, private) as partial:
                figure.savefig(partial, dpi=dpi, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)


def as_png(figure: Figure) -> bytes:
    """For a page that holds its pictures."""
    cover_letters(figure)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=1300 / figure.get_figwidth())
    return buffer.getvalue()


def cover_letters(figure: Figure) -> None:
    """Find installed fonts for the letters in users' names that the usual font lacks."""
    texts = figure.findobj(Text)
    letters = frozenset(letter for text in texts for letter in text.get_text() if letter.isprintable())
    missing = letters - _among(findfont(FontProperties()), letters)
    for text in (text for text in texts if not missing.isdisjoint(text.get_text())):
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *_fallbacks(missing)])))
        # Drawn as outlines: matplotlib embeds an OpenType font such as Noto CJK as if TrueType, and PDFs show nothing.
        text.set_path_effects([Normal()])


def _among(font_file: str, letters: frozenset[str]) -> frozenset[str]:
    font = get_font(font_file)
    return frozenset(letter for letter in letters if font.get_char_index(ord(letter)))


@cache
def _fallbacks(missing: frozenset[str]) -> list[str]:
    # Last Resort has a box for every letter.
    upright = [f for f in fontManager.ttflist if (f.style, f.weight) == ("normal", 400) and "Last Resort" not in f.name]
    upright.sort(key=lambda font: ("Sans" not in font.name, "Mono" in font.name, font.name))
    by_file = {file: _among(file, missing) for file in {font.fname for font in upright}}
    families = []
    while missing:
        best = max(upright, key=lambda font: len(by_file[font.fname] & missing))
        if not by_file[best.fname] & missing:
            notice(
                f"No installed font has {' '.join(sorted(missing)[:5])}, so figures show boxes there. "
                f"Install one, such as Noto Sans, and delete the font list in {get_cachedir()}."
            )
            break
        families.append(best.name)
        missing -= by_file[best.fname]
    return families
