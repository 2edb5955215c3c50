"""The style that all figures share, and how they are saved.

Figures are sized to go into a two-column paper as they are. Lines differ by dashes or markers as well as by colour.
"""

import io
import math
import warnings
import zlib
from collections.abc import Sequence
from colorsys import hsv_to_rgb
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from rich.cells import cell_len

from mindgap.report.plots.fonts import add_fallback_fonts
from mindgap.support.files import atomic_write

LegendEntry = tuple[Artist, str]  # what is drawn, and its label

COLUMN_WIDTH = 3.3  # the width of one column of a paper, in inches
PAGE_WIDTH = 6.9  # the width of both columns, in inches

# Okabe and Ito's palette, which people with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX*"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
# For the run groups of one strategy. None is dotted, because dotted lines are kept for live networks.
_GROUP_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (2, 2.5)), (0, (6, 1, 3, 1)))
_STRATEGY_COLOURS = {
    **dict(zip(("lpr", "joint", "steady", "ncm", "er", "angular", "finetune"), COLOURS, strict=True)),
    "aar": "#332288",
    "ace": "#882255",
    "derpp": "#999933",
    "agem": "#AA4499",
    "gem": "#661100",
    "mir": "#EE3377",
    "ewc": "#777777",
    "icarl": "#CC3311",
    "lwf": "#A67C52",
    "steady_classic": "#225522",
    "lpr_online": "#33BBBB",
    "lpr_released": "#7777DD",
}
# For more lines than there are colours. The last tenth of viridis is too pale on white.
_GRADIENT = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 256)))

_MAX_MARKED_SWITCHES = 25  # more lines would grey out the figure
_TITLE_CHARACTERS_PER_LINE = 95
_LEGEND_CHARACTERS_PER_INCH = 17
_LEGEND_HANDLE_CHARACTERS = 7  # the width of an entry's line sample and padding
_LEGEND_LINE_INCHES = 0.15
_LEGEND_MARGIN_INCHES = 0.1

_PRINT_SETTINGS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "legend.frameon": False,
}
_SAVE_SETTINGS: dict[Any, Any] = {
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
    "axes.unicode_minus": False,  # that one sign would embed the font a second time
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}

# A decorator for functions that build a figure. It applies the font sizes and line widths of a printed paper.
with_print_style = rc_context(_PRINT_SETTINGS)


def line_style(index: int, count: int = 0) -> dict[str, Any]:
    """Return the colour, dashes and width of line number `index`, as keyword arguments for `Axes.plot`.

    If `count`, the number of lines, exceeds the number of colours, the lines are thin and follow a colour gradient.
    """
    if count > len(COLOURS):
        return {"color": _GRADIENT(index / (count - 1)), "linestyle": "-", "linewidth": 0.7}
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)], "linewidth": 1.1}


def strategy_colour(strategy: str) -> str:
    """Return a strategy's colour, which is the same in every report. A user's strategy gets one from its name."""
    if strategy in _STRATEGY_COLOURS:
        return _STRATEGY_COLOURS[strategy]
    name_hash = zlib.crc32(strategy.encode("utf-8", "replace"))
    hue = name_hash % 360 / 360
    brightness = 0.5 + name_hash // 360 % 4 / 10  # one of four levels, from 0.5 to 0.8
    return to_hex(hsv_to_rgb(hue, 0.85, brightness))


def run_group_styles(strategies: Sequence[str]) -> list[dict[str, Any]]:
    """Return a colour, dashes and a marker for each of up to seven run groups, given each group's strategy.

    No two groups share a colour or a marker, and no two groups of one strategy share their dashes. A strategy's first
    group has the strategy's own colour.
    """
    strategy_colours = {strategy_colour(strategy) for strategy in strategies}
    spare_colours = [colour for colour in COLOURS if colour not in strategy_colours]
    styles = []
    for index, strategy in enumerate(strategies):
        index_in_strategy = strategies[:index].count(strategy)
        colour = strategy_colour(strategy) if index_in_strategy == 0 else spare_colours.pop(0)
        styles.append({"color": colour, "linestyle": _GROUP_DASHES[index_in_strategy], "marker": MARKERS[index]})
    return styles


def escape_math(text: str) -> str:
    """Escape dollar signs, so that matplotlib does not read a user's text as mathematics."""
    return text.replace("$", r"\$")


def shorten_middle(text: str, max_length: int) -> str:
    """Return the text on one line, with at most `max_length` characters.

    The middle is cut out, because names tend to differ at their ends.
    """
    text = " ".join(text.split())
    if len(text) <= max_length:
        return text
    start_length = max_length // 2
    end_length = (max_length - 1) // 2
    return f"{text[:start_length]}…{text[len(text) - end_length :]}"


def set_wrapped_title(figure: Figure, title: str) -> None:
    """Give a page-wide figure a title, wrapping each of its lines to fit."""
    lines = [fill(line, _TITLE_CHARACTERS_PER_LINE) for line in title.splitlines()]
    figure.suptitle(escape_math("\n".join(lines)))


def style_panel(axes: Axes, **labels: Any) -> None:
    """Give a panel the shared style: a faint grid, and no top or right border. `labels` are passed to `Axes.set`."""
    axes.set(**labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    # Matplotlib creates ticks only when it draws, by which time the print settings no longer apply.
    axes.tick_params(labelsize=rcParams["xtick.labelsize"])


def integer_ticks(max_intervals: int) -> MaxNLocator:
    """Return a tick locator that picks round integers, with at most `max_intervals` intervals between them."""
    return MaxNLocator(max_intervals, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def round_number_ticks(max_intervals: int) -> MaxNLocator:
    """Return a tick locator that spaces ticks by 1, 2 or 5 times a power of ten."""
    return MaxNLocator(max_intervals, steps=[1, 2, 5, 10])


def mark_switches(axes: Axes, steps: Sequence[int] | np.ndarray) -> None:
    """Draw a grey vertical line at each step where the task switches, unless there are too many."""
    distinct_steps = np.unique(steps)
    if len(distinct_steps) <= _MAX_MARKED_SWITCHES:
        axes.vlines(distinct_steps, 0, 1, transform=axes.get_xaxis_transform(), color="0.6", linewidth=0.5, zorder=0)


def add_legend_below(figure: Figure, entries: Sequence[LegendEntry]) -> None:
    """Add a legend under the figure, in as many columns as fit.

    The figure grows by the legend's height, so that its panels keep their size.
    """
    characters_per_line = int(figure.get_figwidth() * _LEGEND_CHARACTERS_PER_INCH)
    label_width = characters_per_line - _LEGEND_HANDLE_CHARACTERS
    labels = [fill(shorten_middle(label, 2 * characters_per_line), label_width) for _, label in entries]
    label_lines = [line for label in labels for line in label.split("\n")]

    column_width = max(cell_len(line) for line in label_lines) + _LEGEND_HANDLE_CHARACTERS
    column_count = min(len(labels), max(1, characters_per_line // column_width))
    line_count = math.ceil(len(label_lines) / column_count)
    figure.set_figheight(figure.get_figheight() + _LEGEND_LINE_INCHES * line_count + _LEGEND_MARGIN_INCHES)
    figure.legend(
        [handle for handle, _ in entries],
        [escape_math(label) for label in labels],
        loc="outside lower center",
        ncols=column_count,
        columnspacing=1.2,
        labelspacing=0.35,
        handlelength=2.4,
    )


def task_legend_or_colour_bar(
    figure: Figure, panels: Sequence[Axes], task_count: int, task_names: Sequence[str]
) -> list[LegendEntry]:
    """Return a legend entry for each task.

    With more tasks than colours, add a colour bar beside `panels` instead, and return no entries.
    """
    if task_count > len(COLOURS):
        colours = ScalarMappable(Normalize(1, task_count), _GRADIENT)
        bar = figure.colorbar(colours, ax=list(panels), label="task", ticks=integer_ticks(5), pad=0.02, aspect=30)
        bar.ax.tick_params(labelsize=rcParams["xtick.labelsize"])
        return []

    entries: list[LegendEntry] = []
    for index in range(task_count):
        label = f"task {index + 1}"
        if index < len(task_names):
            label += f": {shorten_middle(task_names[index], 22)}"
        entries.append((Line2D([], [], **line_style(index, task_count)), label))
    return entries


def save(figure: Figure, *paths: Path, private: bool = False) -> None:
    """Write a figure to each path atomically, in the format of its extension.

    Only the owner can read the files if they are `private`.
    """
    add_fallback_fonts(figure)
    dpi = np.clip(1400 / figure.get_figwidth(), 130, 300)  # about 1,400 pixels wide
    with warnings.catch_warnings(), rc_context(_SAVE_SETTINGS):
        warnings.filterwarnings("ignore", message="Glyph .* missing from")  # add_fallback_fonts has given a notice
        # Lay the figure out once. Otherwise `savefig` would lay it out and draw it again for each file.
        layout_engine = figure.get_layout_engine()
        if layout_engine:
            layout_engine.execute(figure)
            figure.set_layout_engine(None)
        for path in paths:
            metadata = {"CreationDate": None} if path.suffix == ".pdf" else None  # the same figure gives the same bytes
            with atomic_write(path, private) as temporary_path:
                figure.savefig(temporary_path, dpi=dpi, metadata=metadata)


def as_png(figure: Figure) -> bytes:
    """Return a figure as a PNG that is 1,300 pixels wide, for a page that embeds its pictures."""
    add_fallback_fonts(figure)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=1300 / figure.get_figwidth())
    return buffer.getvalue()
