"""Draws the trade-off of docs/language.md from the results of language.py."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from mindgap.report.plots.style import COLOURS, COLUMN, for_print, legend_below, save, tidy

ROOT = Path(__file__).resolve().parents[1]
# By label: a pattern of methods, and their style. Curves start at plain fine-tuning.
KINDS = {
    "plain, at 2e-4": ("plain", {"color": COLOURS[6], "marker": "s", "zorder": 3}),
    "blended back": ("plain|blend .*", {"color": COLOURS[4], "marker": ".", "linestyle": "--"}),
    "lower rates": ("plain( lr=.*)?", {"color": COLOURS[0], "marker": "v", "linestyle": ":"}),
    "LoRA": ("plain lora=.*", {"color": COLOURS[3], "marker": "D"}),
    "replay of its samples": ("replay", {"color": COLOURS[1], "marker": "^"}),
    'memory="self"': ("stabilized", {"color": COLOURS[2], "marker": "*", "markersize": 10, "zorder": 3}),
}


@for_print
def trade_off(runs: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(1.4 * COLUMN, 2.6), layout="constrained")
    axes, entries = figure.add_subplot(), []
    for label, (pattern, style) in KINDS.items():
        own = runs[runs.method.str.fullmatch(pattern)].sort_values("final_rise")
        entries.append((axes.plot(own.gain, own.final_rise, **{"linestyle": "", "markersize": 5} | style)[0], label))
    tidy(axes, xlabel="gain on the new task (nats a token)", ylabel="final rise on news (nats a token)")
    legend_below(figure, entries)
    return figure


if __name__ == "__main__":
    results = pd.read_csv(ROOT / "benchmarks/results/language.csv")
    save(trade_off(results.query("seed == 0 and length == 0")), ROOT / "docs/figures/language.png")
