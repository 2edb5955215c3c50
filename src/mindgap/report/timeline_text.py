"""The formatted tables and the verdict for a chain of updates."""

from collections.abc import Iterator

import pandas as pd

from mindgap.metrics.glossary import Term
from mindgap.metrics.learning import LearningEvidence, why_not_learned
from mindgap.report.chains import ChainNode
from mindgap.report.page import EMPTY_CELL, Table, Verdict
from mindgap.report.table import ReportTable, format_number
from mindgap.report.timeline import NOT_FOUND, ChainTimeline
from mindgap.support.console import count_of, format_list

# The heading and definition of each metric, by its column in `timeline.csv`.
TIMELINE_TERMS = {
    "worst_drop": Term(
        "worst drop", "the most percentage points of accuracy that any earlier task lost at any step of the update"
    ),
    "live_worst_drop": Term(
        "worst drop, live", "the same for the live network (the one being trained) instead of the served model"
    ),
    "lasting_loss": Term("lasting drop", "the most points that any earlier task is still down when the update ends"),
    "negative_flips": Term(
        "flips", "the percentage of earlier tasks' test examples that were right before the update and wrong after it"
    ),
    "new_before": Term("new task before", "the accuracy on the update's own test examples before it, in percent"),
    "new_after": Term("new task after", "the accuracy on the update's own test examples after it, in percent"),
    "mean_acc": Term("mean accuracy", "the mean accuracy over all tasks so far after the update, in percent"),
}


def timeline_tables(timeline: ChainTimeline) -> list[ReportTable]:
    """Return a chain's table of updates, and its table of tasks if any accuracy is known."""
    if timeline.tasks.empty:
        return [_updates_table(timeline)]
    return [_updates_table(timeline), _tasks_table(timeline)]


def _updates_table(timeline: ChainTimeline) -> ReportTable:
    """Return a table with a row for each model in the chain. The page omits the metrics that have no value."""
    chain = timeline.chain
    updates = timeline.updates
    shown_terms = {key: term for key, term in TIMELINE_TERMS.items() if updates[key].notna().any()}
    cells = pd.DataFrame({"update": [_node_label(node) for node in chain.nodes]})
    for key, term in shown_terms.items():
        cells[term.name] = updates[key].map(format_number)
    text_columns = {
        "folder": updates["run"].fillna(NOT_FOUND),
        "settings": updates["settings"].fillna(EMPTY_CELL),
        "check": updates["check"].fillna("not run"),
        "drops measured by": updates["minima"].fillna(EMPTY_CELL),
    }
    cells = cells.assign(**text_columns)

    note = "Each row is one version of the model, oldest first."
    if len(chain.runs) < len(chain.nodes):
        note += " Where a folder was not found, the accuracies are those that the next update measured at its start."
    text = Table(
        chain.title, cells.to_dict("records"), note, list(shown_terms.values()), text_columns=list(text_columns)
    )
    return ReportTable("timeline", updates, text)


def _node_label(node: ChainNode) -> str:
    """Return a model's name, with a remark if it is the first one, an abandoned attempt or a failed run."""
    remarks = []
    if node.number == 0:
        remarks.append("start")
    if node.run and not node.on_main_line:
        remarks.append(f"other attempt: {node.run.path.name}")
    if node.run and node.run.status != "complete":
        remarks.append(node.run.status)
    return f"{node.name} ({', '.join(remarks)})" if remarks else node.name


def _tasks_table(timeline: ChainTimeline) -> ReportTable:
    """Return a table of how each task's accuracy changed from the first model that knew it to the newest one."""
    main_line_tasks = timeline.tasks[timeline.tasks["in_line"]]
    rows = []
    for (task_number, task_name), history in main_line_tasks.groupby(["task", "task_name"]):
        first = history.iloc[0]
        latest = history.iloc[-1]
        row = {
            "task": f"{task_number}: {task_name}",
            "first accuracy": f"{format_number(first['after'])} after {first['name']}",
            "latest accuracy": format_number(latest["after"]),
            "change": format_number(latest["after"] - first["after"]),
            "worst drop": format_number(history["worst_drop"].max()),
            "flips": format_number(history["flips"].max()),
        }
        rows.append(row)
    note = (
        "Accuracies are in percent, and changes in percentage points. The worst drop and the flips are the task's "
        "largest in any one update. timeline_tasks.csv has every task after every update."
    )
    definitions = [TIMELINE_TERMS["worst_drop"], TIMELINE_TERMS["negative_flips"]]
    text = Table("Results for each task, across all updates", rows, note, definitions)
    return ReportTable("timeline_tasks", timeline.tasks, text)


def judge_timeline(timeline: ChainTimeline) -> Verdict:
    """Return the verdict on a chain: how its newest model does, which updates were worst, and what is uncertain."""
    return Verdict(
        title=timeline.chain.title,
        answer=_describe_newest_model(timeline),
        points=[*_describe_worst_updates(timeline), *_describe_most_forgotten_task(timeline)],
        cautions=list(_list_cautions(timeline)),
        terms=[TIMELINE_TERMS[key] for key in ("worst_drop", "lasting_loss", "negative_flips")],
    )


def _describe_newest_model(timeline: ChainTimeline) -> str:
    """Return the verdict's opening sentences, on the model at the end of the chain's main line."""
    main_line = timeline.main_line
    newest = main_line.iloc[-1]
    sentences = []
    # An update can come after the end of the main line only if it diverged.
    later_updates = timeline.updates[timeline.updates["update"] > newest["update"]]
    if len(later_updates):
        sentences.append(f"The update {later_updates['name'].iloc[0]} diverged, so the chain ends before it.")

    if newest["status"] != "complete":
        sentences.append(f"The newest update, {newest['name']}, {newest['status']}. Do not serve it.")
        return " ".join(sentences)

    sentences.append(
        f"After {count_of(len(main_line) - 1, 'update')}, the model's mean accuracy over all tasks is "
        f"{format_number(newest['mean_acc'])}%. The newest update, {newest['name']}, had a worst drop of "
        f"{format_number(newest['worst_drop'])} points and a lasting drop of {format_number(newest['lasting_loss'])} "
        f"points. Its accuracy on its own test examples is {format_number(newest['new_after'])}%."
    )
    if newest["check"] in ("FAILED", "UNDECIDED"):
        sentences.append(f"The outcome of its check is {newest['check']}.")
    return " ".join(sentences)


def _describe_worst_updates(timeline: ChainTimeline) -> Iterator[str]:
    """Yield a sentence on the update with the largest worst drop, and one on the update with the most flips."""
    main_line = timeline.main_line
    if main_line["worst_drop"].notna().any():
        update = main_line.loc[main_line["worst_drop"].idxmax()]
        yield f"The update {update['name']} had the largest worst drop, {format_number(update['worst_drop'])} points."
    if main_line["negative_flips"].notna().any():
        update = main_line.loc[main_line["negative_flips"].idxmax()]
        yield f"The update {update['name']} had the most flips, {format_number(update['negative_flips'])}%."


def _describe_most_forgotten_task(timeline: ChainTimeline) -> Iterator[str]:
    """Yield a sentence on the task that is furthest below its best accuracy, if any task is below its best.

    Small drops add up over many updates, and no single update shows that.
    """
    if timeline.tasks.empty:
        return
    accuracies_by_task = timeline.tasks[timeline.tasks["in_line"]].groupby(["task", "task_name"])["after"]
    best = accuracies_by_task.max()
    latest = accuracies_by_task.last()
    below_best = best - latest
    if len(below_best) and below_best.max() > 0:
        task = below_best.idxmax()
        _, task_name = task
        yield (
            f"The task furthest below its best accuracy is {task_name}, which went from {format_number(best[task])}% "
            f"to {format_number(latest[task])}%, a drop of {format_number(below_best[task])} points."
        )


def _list_cautions(timeline: ChainTimeline) -> Iterator[str]:
    """Yield a sentence for each kind of problem: failed updates, no learning, branches and missing folders."""
    main_line = timeline.main_line
    failed = timeline.updates[timeline.updates["status"].isin(["collapsed", "diverged"])]
    if len(failed):
        names = [f"{run} ({status})" for run, status in zip(failed["run"], failed["status"], strict=True)]
        yield f"These updates went wrong: {format_list(names)}."

    ancestors = main_line.iloc[:-1]  # The verdict's opening sentences cover the newest model's own check.
    rejected = ancestors[ancestors["check"] == "FAILED"]
    if len(rejected):
        yield f"The newest model builds on updates that failed their check: {format_list(list(rejected['run']))}."

    main_line_tasks = timeline.tasks[timeline.tasks["in_line"]] if len(timeline.tasks) else timeline.tasks
    for update in main_line.dropna(subset=["new_before", "new_after"]).itertuples():
        accuracies_before = main_line_tasks.loc[main_line_tasks["update"] == update.update, "before"].dropna().tolist()
        stood_still = update.new_after <= update.new_before
        reason = why_not_learned(
            LearningEvidence(update.new_after, update.new_before, accuracies_before[:-1], stood_still=stood_still)
        )
        if reason:
            yield f"The update {update.name} did not learn its new task: {reason}."

    attempts = timeline.abandoned_attempts
    attempts = attempts[attempts["status"] != "diverged"]
    if len(attempts):
        yield (
            "Several updates start from the same model. This report follows the longest chain, which ends at "
            f"{main_line['run'].iloc[-1]}. In a tie, it prefers fewer failed checks, and then the newer chain. Other "
            f"attempts: {format_list(list(attempts['run']))}."
        )

    missing = main_line[(main_line["status"] == NOT_FOUND) & (main_line["update"] > 0)]
    if len(missing):
        yield f"No folder was found for {format_list(list(missing['name']))}, so the drops and flips there are unknown."
