"""The end of a run: write its result files, and print its closing summary."""

from pathlib import Path

from rich import box
from rich.table import Table

from mindgap.metrics.accuracy import Metrics
from mindgap.metrics.drops import list_recovery_times, recovery_in_words
from mindgap.metrics.glossary import readout_label
from mindgap.metrics.history import LIVE, curves_from_history
from mindgap.store.folder import RunFolder
from mindgap.store.identity import SETTINGS_IN_NAME
from mindgap.store.record import Record
from mindgap.store.summary import (
    OWN_LOOP,
    Description,
    Platform,
    Summary,
    has_accuracy,
    minima_in_words,
    origin_of_minima,
    searched_steps_of,
)
from mindgap.support.console import notice, out, say
from mindgap.support.files import write_json

SAMPLE_WARNING = "SAMPLE of 5,000 digits: not the paper's experiment"
_MAX_TASKS_LISTED = 20


def run_title(description: Description) -> str:
    """Return the heading of a run's table and figures, such as "lpr on rotated_mnist (lr=0.5, omega=0.01, seed=0)"."""
    config = description["config"]
    is_adoption = "steps" in description and not any(description["steps"])
    if is_adoption:
        text = f"The adopted model on {description['benchmark']}, with no training"
    else:
        text = f"{description['strategy']} on {description['benchmark']}"
        if shown_settings := [f"{key}={config[key]}" for key in SETTINGS_IN_NAME if key in config]:
            text += f" ({', '.join(shown_settings)})"
    # A Watcher's config is whatever the user passed, so its "data" may be anything.
    if description["benchmark"] != OWN_LOOP and config["data"].get("validation"):
        text += ", evaluated on validation examples"
    if description.get("sample"):
        text += f"\n{SAMPLE_WARNING}"
    return text


def write_results(
    folder: RunFolder, record: Record, description: Description, platform: Platform | None = None
) -> Summary:
    """Write a finished run's CSV files, figures and `summary.json`, and return the summary."""
    summary = record.summary(description)
    summary.update(platform or {})  # type: ignore[typeddict-item]
    record.write(folder.path, description.get("classes", ()))
    _save_figures(folder, record, summary)
    write_json(folder / "summary.json", summary)  # It comes last, because it marks the run as finished.
    return summary


def _save_figures(folder: RunFolder, record: Record, summary: Summary) -> None:
    """Draw `accuracy.png`, and `measures.png` for a Watcher. Both show the served model and the live network."""
    from mindgap.report.plots import accuracy_figure, measures_figure, save  # matplotlib takes a second to import.

    heading = run_title(summary)
    if summary["status"] != "complete":
        heading += f"\n{summary['status'].upper()}"
    served = summary["readout"]
    readouts = [LIVE] if served == LIVE else [served, LIVE]

    if has_accuracy(summary):
        curves_by_readout = {
            readout: curves_from_history(record.history, readout, searched_steps_of(summary)) for readout in readouts
        }
        save(accuracy_figure(curves_by_readout, heading, summary["task_names"]), folder / "accuracy.png")
    if "measures" in summary and summary["benchmark"] == OWN_LOOP:
        runs_by_label = {readout_label(readout, served): [(summary, record.measures, readout)] for readout in readouts}
        save(measures_figure(runs_by_label, heading), folder / "measures.png")


def print_summary(summary: Summary, folder: Path) -> None:
    """Print a run's closing summary: a table of its tasks, the overall result, any warnings and its folder."""
    say(f"\n{run_title(summary)}")
    if summary["status"] == "diverged":
        say(f"The run DIVERGED at step {summary['diverged_at']}, so it has no metrics.")
    else:
        _show_metrics(summary)
    if summary["status"] == "collapsed":
        say(
            f"The run COLLAPSED at step {summary['collapsed_at']}: it predicted one class for nearly all examples, so "
            "its drops mean nothing."
        )
    for note in summary.get("notes", ()):
        notice(note)
    say(f"Run folder: {folder}")


def _show_metrics(summary: Summary) -> None:
    """Print the task table and the overall result, and warn if the evaluation may have missed the lowest accuracy."""
    served = summary["metrics"]
    live = None if summary["readout"] == LIVE else summary["by_readout"][LIVE]
    out.print(_task_table(summary["task_names"], served, live, is_update=bool(summary.get("lineage"))))
    if live is None:
        say(f"Overall: {_overall_result(served)}")
    else:
        say(f"Served model ({summary['readout']}): {_overall_result(served)}")
        say(f"Live network (as trained): {_overall_result(live)}")

    # A search that skipped steps needs no notice here, because the run's notes already say so.
    if served["worst_drop"] is not None and origin_of_minima(summary) == "fixed schedule":
        notice(minima_in_words([summary]))


def _overall_result(metrics: Metrics) -> str:
    """Return the main metrics in words, as in "final accuracy 96.27%, worst drop 2.91 points."."""
    phrases = [f"final accuracy {_format_number(metrics['final_acc'])}%"]
    if metrics["final_test_acc"] is not None:  # The other figures then come from validation examples.
        phrases.append(f"final test accuracy {metrics['final_test_acc']:.2f}%")
    if metrics["worst_drop"] is not None:
        phrases.append(f"worst drop {metrics['worst_drop']:.2f} points")
    return ", ".join(phrases) + "."


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _task_table(task_names: list[str], served: Metrics, live: Metrics | None, is_update: bool) -> Table:
    """Return a table with a row for each task, which shows what the later tasks did to its accuracy.

    Args:
        task_names: The tasks' names. A Watcher's tasks may have none.
        served: The metrics of the read-out that the run predicts with.
        live: The metrics of the network as it is trained, or None if that is the served one.
        is_update: Whether the run updates an earlier one. It then first saw the earlier tasks just before the update,
            which may be long after they were learned.
    """
    drops = served["worst_drop_per_task"] or []
    has_drops = served["worst_drop"] is not None  # A run of one task has none, and nor has one without training.
    columns = {}
    if has_drops and is_update:
        earlier_tasks_before = (served["task_end_acc"] or [])[:-1]
        columns["accuracy\nbefore update"] = [*earlier_tasks_before, None]
    elif has_drops:
        columns["accuracy\nwhen learned"] = served["task_end_acc"] or []
    columns["final\naccuracy"] = served["final_acc_per_task"] or []
    if has_drops:
        columns["worst\ndrop"] = drops
        if live:
            columns["worst drop\n(live)"] = live["worst_drop_per_task"] or []

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("task", overflow="fold", max_width=32)
    for heading in columns:
        table.add_column(heading, justify="right")
    if has_drops:
        table.add_column("recovery", justify="right")

    listed_tasks = _choose_tasks_to_list(drops)
    if len(listed_tasks) < len(drops):
        which = "hardest-hit" if has_drops else "first"
        table.caption = (
            f"These are the {len(listed_tasks) - 1} {which} of {len(drops)} tasks, and the last. "
            "summary.json has them all."
        )
    for task in listed_tasks:
        name = f"{task + 1}: {task_names[task]}" if task < len(task_names) else str(task + 1)
        cells = [_format_number(values[task]) for values in columns.values()]
        if has_drops:
            cells.append(recovery_in_words(list_recovery_times(served, task)))
        table.add_row(name, *cells)
    return table


def _choose_tasks_to_list(worst_drops: list[float | None]) -> list[int]:
    """Return the indices of the tasks for the table: all if they fit, or else those that dropped most and the last."""
    *earlier_tasks, last_task = range(len(worst_drops))
    hardest_hit_first = sorted(earlier_tasks, key=lambda task: -(worst_drops[task] or 0))
    return [*sorted(hardest_hit_first[: _MAX_TASKS_LISTED - 1]), last_task]
