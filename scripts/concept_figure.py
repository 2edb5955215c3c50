"""Draw the annotated figure of docs/start/concepts.md, from a stored run of replay on De Lange's Split-MNIST."""

import tarfile
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[1]
SWITCH = 1860  # The last task begins here.
TASK_END = 2320
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#555555"


def old_task_accuracy() -> pd.Series:
    """Return the accuracy on the digits 4 and 5 by step, from shortly before the last switch."""
    with tarfile.open(ROOT / "multirun/reference/de_lange/runs.tar.xz") as archive:
        names = [name for name in archive.getnames() if "/ncm_" in name and name.endswith("history.csv")]
        history = pd.read_csv(archive.extractfile(min(names)))
    # The head of an `ncm` run is plain replay.
    history = history.query("readout == 'head' and eval_task == 3 and step >= @SWITCH - 120").set_index("step")
    return 100 * history["correct"] / history["total"]


def draw_span(axes: Axes, step: float, top: float, bottom: float, label: str) -> None:
    """Draw a vertical arrow between two accuracies, with a label on its right."""
    arrow = {"arrowstyle": "<->", "color": ORANGE, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (step, top), (step, bottom), arrowprops=arrow)
    axes.text(step + 6, (top + bottom) / 2, label, color=ORANGE, va="center")


def main() -> None:
    """Write docs/figures/concepts.png."""
    accuracy = old_task_accuracy()
    at_switch = accuracy[SWITCH]
    at_end = accuracy[TASK_END]
    lowest = accuracy.loc[SWITCH:].min()

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(accuracy, color=BLUE, label="Evaluated during training")
    axes.plot([SWITCH, TASK_END], [at_switch, at_end], "o", color="black", label="Evaluated only between tasks")
    axes.hlines([at_switch, lowest], SWITCH, TASK_END + 30, color=GREY, linestyle=":", linewidth=0.8)
    axes.text(SWITCH - 6, at_switch + 1.5, "Earlier tasks", ha="right")
    axes.text(SWITCH + 6, at_switch + 1.5, "A new task, the digits 8 and 9, with replay of the earlier ones")
    axes.axvline(SWITCH, color=GREY, linewidth=0.8, zorder=0)
    axes.text(SWITCH - 6, lowest, "The switch", ha="right", va="center", color=GREY)

    draw_span(axes, SWITCH + 170, at_switch, lowest, f"Worst drop:\n{at_switch - lowest:.1f} points")
    draw_span(axes, TASK_END + 22, at_end, lowest, f"Transient drop:\n{at_end - lowest:.1f} points")
    draw_span(axes, TASK_END + 22, at_switch, at_end, f"Lasting drop:\n{at_switch - at_end:.1f} points")

    axes.set(xlabel="Training step", ylabel="Accuracy on the digits 4 and 5 (%)")
    axes.set(xlim=(SWITCH - 120, TASK_END + 150), ylim=(lowest - 7, 102))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", ncols=2, frameon=False)
    figure.savefig(ROOT / "docs/figures/concepts.png", dpi=130)


if __name__ == "__main__":
    main()
