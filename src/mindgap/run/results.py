"""The end of a run: its files, and the table that the user sees."""

from pathlib import Path

from rich import box
from rich.table import Table

from mindgap.metrics.accuracy import Metrics
from mindgap.metrics.drops import recoveries, recovery_in_words
from mindgap.metrics.glossary import TERMS, in_words, role, terms
from mindgap.metrics.history import LIVE, curves
from mindgap.store.folder import RunFolder
from mindgap.store.identity import IN_NAME
from mindgap.store.record import Record
from mindgap.store.summary import OWN_LOOP, Description, Platform, Summary, has_accuracy, lows_of, minima_in_words
from mindgap.support.console import notice, out, say
from mindgap.support.files import write_json

SAMPLE_WARNING = "SAMPLE of 5,000 digits: not the paper's experiment"
TASKS_LISTED = 20


def title(description: Description) -> str:
    config = description["config"]
    shown = ", ".join(f"{key}={config[key]}" for key in IN_NAME if key in config)
    text = f"{description['strategy']} on {description['benchmark']}" + (f" ({shown})" if shown else "")
    if not any(description.get("steps", [1])):
        text = f"The adopted model on {description['benchmark']}, with no training"
    if description["benchmark"] != OWN_LOOP and config["data"].get("validation"):  # a Watcher's config is free-form
        text += ", scored on validation rows"
    return text + (f"\n{SAMPLE_WARNING}" if description.get("sample") else "")


def write_results(
    folder: RunFolder, record: Record, description: Description, platform: Platform | None = None
) -> Summary:
    from mindgap.report.plots import accuracy_figure, measures_figure, save  # matplotlib takes a second to import

    summary = record.summary(description)
    summary.update(platform or {})  # type: ignore[typeddict-item]
    record.write(folder.path, description.get("classes", ()))
    heading = title(summary) + ("" if summary["status"] == "complete" else f"\n{summary['status'].upper()}")
    readouts = dict.fromkeys([summary["readout"], LIVE])
    by_readout = {name: curves(record.history, name, lows_of(summary)) for name in readouts}
    if has_accuracy(summary):
        save(accuracy_figure(by_readout, heading, summary["task_names"]), folder / "accuracy.png")
    if "measures" in summary and summary["benchmark"] == OWN_LOOP:
        lines = {role(name, summary["readout"]): [(summary, record.measures, name)] for name in by_readout}
        save(measures_figure(lines, heading), folder / "measures.png")
    write_json(folder / "summary.json", summary)
    return summary


def show(summary: Summary, folder: Path) -> None:
    say(f"\n{title(summary)}")
    if summary["status"] == "diverged":
        say(f"DIVERGED at step {summary['diverged_at']}, so it has no metrics.")
    else:
        _show_metrics(summary)
    if summary["status"] == "collapsed":
        say(f"COLLAPSED at step {summary['collapsed_at']}: one answer for nearly all rows, so the gap means nothing.")
    for note in summary.get("notes", ()):
        notice(note)
    say(f"Run folder: {folder}")


def _show_metrics(summary: Summary) -> None:
    served, by_readout = summary["readout"], summary["by_readout"]
    switched = by_readout[served]["worst_drop"] is not None
    out.print(_task_table(summary["task_names"], by_readout[served], None if served == LIVE else by_readout[LIVE]))
    wanted = ["final_acc", "final_test_acc"]
    if switched:
        wanted = ["worst_drop", *wanted, "transient_drop", "negative_flips", "stability_gap", "wc_acc", "anytime_acc"]
        wanted += ["worst_fall"]
    keys = [key for key in wanted if by_readout[served].get(key) is not None]
    for readout, metrics in by_readout.items():
        figures = ", ".join(f"{TERMS[key].name} {_cell(metrics.get(key))}" for key in keys)
        say(f"{role(readout, served)}: {figures}" if len(by_readout) > 1 else figures)
    if switched:
        say(minima_in_words([summary]))
    also = ["recovery_steps"] * switched + ["live"] * (served != LIVE)
    out.print("", *(in_words([term]) for term in terms(*keys, *also)), sep="\n", style="dim")


def _cell(value: object) -> str:
    return f"{value:.2f}" if isinstance(value, int | float) else "-"


def _task_table(names: list[str], served: Metrics, live: Metrics | None) -> Table:
    """A row for each task, with what later tasks did to it."""
    columns = {"final": served["final_acc_per_task"] or []}
    drops = served["worst_drop_per_task"] or []
    if switched := served["worst_drop"] is not None:
        columns = {"at its end": served["task_end_acc"] or [], **columns, "worst drop": drops}
        columns |= {"live drop": live["worst_drop_per_task"] or []} if live else {}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("task", overflow="fold", max_width=32)
    for heading in [*columns, *["recovery"] * switched]:
        table.add_column(heading, justify="right")
    *earlier, last = range(len(drops))
    if len(drops) > TASKS_LISTED:
        earlier = sorted(sorted(earlier, key=lambda task: -(drops[task] or 0))[: TASKS_LISTED - 1])
        which = "hardest-hit" if switched else "first"
        table.caption = f"The {len(earlier)} {which} of {len(drops)} tasks, and the last. summary.json has all."
    for task in [*earlier, last]:
        name = f"{task + 1}: {names[task]}" if task < len(names) else str(task + 1)
        recovery = [recovery_in_words(recoveries(served, task))] * switched
        table.add_row(name, *(_cell(values[task]) for values in columns.values()), *recovery)
    return table
