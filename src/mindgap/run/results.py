"""The end of a run: its files, and the table that the user sees."""

from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from mindgap.metrics.history import curves
from mindgap.store.folder import RunFolder
from mindgap.store.identity import IN_NAME
from mindgap.store.record import Record
from mindgap.store.summary import Description, Platform, Summary
from mindgap.support.console import notice, out, say
from mindgap.support.files import write_json

SAMPLE_WARNING = "SAMPLE of 5,000 digits: not the paper's experiment"


def title(description: Description) -> str:
    config = description["config"]
    shown = ", ".join(f"{key}={config[key]}" for key in IN_NAME if key in config)
    text = f"{description['strategy']} on {description['benchmark']}" + (f" ({shown})" if shown else "")
    if config.get("data", {}).get("validation"):
        text += ", scored on validation rows"
    return text + (f"\n{SAMPLE_WARNING}" if description.get("sample") else "")


def write_results(
    folder: RunFolder, record: Record, description: Description, platform: Platform | None = None
) -> Summary:
    from mindgap.store.plots import accuracy_figure, save  # matplotlib takes a second to import

    summary = record.summary(description)
    summary.update(platform or {})  # type: ignore[typeddict-item]
    record.write(folder.path)
    heading = title(summary) + ("" if summary["status"] == "complete" else f"\n{summary['status'].upper()}")
    figure = accuracy_figure(curves(record.history, summary["readout"]), heading, summary["task_names"])
    save(figure, folder / "accuracy.png")
    write_json(folder / "summary.json", summary)
    return summary


def show(summary: Summary, folder: Path) -> None:
    say(f"\n{title(summary)}")
    if summary["status"] == "diverged":
        say(f"DIVERGED at step {summary['diverged_at']}, so it has no metrics.")
    else:
        out.print(_task_table(summary["metrics"]))
        by_readout: Any = summary["by_readout"]
        for readout, metrics in by_readout.items():
            names = {
                "final_acc": "final accuracy",
                "stability_gap": "gap",
                "worst_drop": "worst drop",
                "wc_acc": "WC-ACC",
            }
            say(f"{readout}: " + ", ".join(f"{words} {_cell(metrics[key])}" for key, words in names.items()))
    if summary["status"] == "collapsed":
        say(f"COLLAPSED at step {summary['collapsed_at']}: one answer for nearly all rows, so the gap means nothing.")
    for note in summary.get("notes", ()):
        notice(note)
    say(f"Run folder: {folder}")


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _task_table(metrics: Any) -> Table:
    table = Table(box=box.SIMPLE_HEAD, caption="Gap, drop and steps: of earlier tasks, as this one is trained.")
    for heading in ("task", "at its end", "final", "gap", "worst drop", "recovery", "safe after"):
        table.add_column(heading, justify="right")
    for index, (own, final) in enumerate(zip(metrics["task_end_acc"], metrics["final_acc_per_task"], strict=True)):
        cells = [str(index + 1), _cell(own), _cell(final)]
        if index:
            recoveries = metrics["recovery_steps"][index - 1]
            steps = None if None in recoveries else max(recoveries), metrics["safe_after"][index - 1]
            cells += [_cell(metrics[key][index - 1]) for key in ("gap_per_switch", "worst_drop_per_switch")]
            cells += ["never" if count is None else f"{count} steps" for count in steps]
        table.add_row(*cells)
    return table
