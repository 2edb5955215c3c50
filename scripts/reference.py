"""Publishes sweeps: `python scripts/reference.py thesis` replaces multirun/reference/thesis from multirun/thesis."""

import argparse
import re
import shutil
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from mindgap.report.contents import Report
from mindgap.report.groups import RunGroup
from mindgap.report.plots import save
from mindgap.report.plots.leading import drop_figure
from mindgap.report.plots.style import PAGE_WIDTH, strategy_colour, style_panel, with_print_style
from mindgap.report.ranking import choose_featured_groups
from mindgap.report.write import write_report

ROOT = Path(__file__).resolve().parents[1]
PALETTE_SIZE = 64
BASELINES = {
    "thesis": "joint",
    "aar_cifar100": "er",
    "aar_lite": "er",
    "aar_mnist": "er lr=0.1",
    "cifar100_online": "er",
    "cifar100_survey": "er",
    "de_lange": "er",
    "fades": "er",
    "steady": "joint",
    "steady_cifar100": "steady",
    "tuned": "er",
    "steady_ablation": "steady lr=1",
}


def finished(sweep: Path) -> list[Path]:
    """Return the folders of the sweep's finished runs."""
    return sorted(summary.parent for summary in sweep.glob("*/*/summary.json"))


def pack(sweep: Path, archive: Path) -> None:
    """Archive what a report and a later sweep need of each finished run, without the files' owners or times."""

    def anonymous(info: tarfile.TarInfo) -> tarfile.TarInfo:
        info.uid, info.gid, info.uname, info.gname, info.mtime = 0, 0, "", "", 0
        return info

    with tarfile.open(archive, "w:xz") as tar:
        for run in finished(sweep):
            for path in filter(Path.exists, (run / "summary.json", run / "history.csv", run / "tuning.json")):
                tar.add(path, path.relative_to(sweep.parent), filter=anonymous)


def shrink(picture: Path) -> None:
    """Save a figure again with a small palette, so that the stored sweeps take little space."""
    image = Image.open(picture).convert("RGB")
    image.quantize(PALETTE_SIZE, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(picture, optimize=True)


def drop_minor_figures(report: Path) -> None:
    """Remove the section "More figures" and its files from a report. `mindgap report` can draw them again."""
    page, _, minor_section = (report / "report.md").read_text("utf-8").partition("\n## More figures\n")
    (report / "report.md").write_text(page, "utf-8")
    for name in re.findall(r"\]\((figures/[^)]+)\)", minor_section):
        (report / name).unlink()


def keep(name: str) -> None:
    """Replace a stored sweep with the report and the runs of the sweep in multirun/NAME."""
    sweep = ROOT / "multirun" / name
    target = ROOT / "multirun" / "reference" / name
    report = Report(finished(sweep), BASELINES[name])
    with tempfile.TemporaryDirectory() as scratch:
        staged = Path(scratch) / name
        write_report(report, staged)
        drop_minor_figures(staged)
        pack(sweep, staged / "runs.tar.xz")
        for picture in staged.glob("figures/*.png"):
            shrink(picture)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(staged, target, ignore=shutil.ignore_patterns(".*", "*.pdf", "*.html", "*.tex"))
    if name == "steady":
        draw_headline(report)
    if name == "fades":
        draw_fades(report)


def draw_headline(report: Report) -> None:
    """Draw the README's figure."""
    figure = drop_figure(choose_featured_groups(report.comparison_groups[0], report.baseline), wide=True)
    figure.suptitle("Rotated MNIST: accuracy lost on earlier tasks after a switch", fontsize=9)
    save(figure, ROOT / "docs" / "figures" / "headline.png")


@with_print_style
def draw_fades(report: Report) -> None:
    """Draw each method's worst drop and final accuracy against the length of the fade."""
    groups_by_strategy: dict[str, dict[int, RunGroup]] = defaultdict(dict)
    for comparison in report.comparison_groups:
        for group in comparison.main_groups:
            groups_by_strategy[group.strategy][comparison.protocol["benchmark.fade"]] = group

    figure = Figure(figsize=(PAGE_WIDTH, 2.4), layout="constrained")
    labels = {"worst_drop": "worst drop (points)", "final_acc": "final accuracy (%)"}
    for axes, (metric, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for strategy, groups in groups_by_strategy.items():
            lengths = sorted(groups)
            means, spreads, _ = zip(*(groups[length].estimate(metric) for length in lengths), strict=True)
            axes.errorbar(
                lengths, means, spreads, marker="o", capsize=2, color=strategy_colour(strategy), label=strategy
            )
        axes.set_xscale("symlog", linthresh=10, linscale=0.5)
        axes.set_xticks(lengths, map(str, lengths))
        style_panel(axes, xlabel="length of the fade (steps)", ylabel=label)
    figure.axes[0].set_ylim(bottom=0)
    figure.axes[0].legend(frameon=False)
    save(figure, ROOT / "docs" / "figures" / "fades.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", choices=BASELINES)
    for name in parser.parse_args().sweeps:
        keep(name)
