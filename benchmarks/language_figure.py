"""Draw the manual's figure of forgetting against learning in a language model, from the results of language.py."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from mindgap.report.plots.style import COLOURS, COLUMN_WIDTH, add_legend_below, save, style_panel, with_print_style

ROOT = Path(__file__).resolve().parents[1]
# For each entry of the legend: a regular expression for its methods, and its style. Lines start at plain fine-tuning.
SERIES = {
    "plain, at 2e-4": ("plain", {"color": COLOURS[6], "marker": "s", "zorder": 3}),
    "blended back": ("plain|blend .*", {"color": COLOURS[4], "marker": ".", "linestyle": "--"}),
    "lower rates": ("plain( lr=.*)?", {"color": COLOURS[0], "marker": "v", "linestyle": ":"}),
    "LoRA": ("plain lora=.*", {"color": COLOURS[3], "marker": "D"}),
    "replay of its samples": ("replay", {"color": COLOURS[1], "marker": "^"}),
    'memory="self"': ("stabilized", {"color": COLOURS[2], "marker": "*", "markersize": 10, "zorder": 3}),
}


@with_print_style
def plot_trade_off(runs: pd.DataFrame) -> Figure:
    """Return a figure of each run's rise in loss on news against its gain on the new task."""
    figure = Figure(figsize=(1.4 * COLUMN_WIDTH, 2.6), layout="constrained")
    axes = figure.add_subplot()
    legend_entries = []
    for label, (pattern, style) in SERIES.items():
        matching = runs[runs.method.str.fullmatch(pattern)].sort_values("final_rise")
        full_style = {"linestyle": "", "markersize": 5} | style
        (line,) = axes.plot(matching.gain, matching.final_rise, **full_style)
        legend_entries.append((line, label))
    style_panel(axes, xlabel="gain on the new task (nats a token)", ylabel="final rise on news (nats a token)")
    add_legend_below(figure, legend_entries)
    return figure


if __name__ == "__main__":
    results = pd.read_csv(ROOT / "benchmarks/results/language.csv")
    save(plot_trade_off(results.query("seed == 0 and length == 0")), ROOT / "docs/figures/language.png")
