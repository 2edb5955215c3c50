"""Showing a plan's tasks, classes, counts and examples."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from mindgap.report.plots import plain, save
from mindgap.run.plan import Plan
from mindgap.support.console import notice, out, say
from mindgap.support.randomness import generator

EXAMPLES, TASKS_DRAWN, CLASSES_NAMED = 10, 20, 12


def preview(plan: Plan, picture: Path) -> None:
    for note in plan.notes:
        notice(note)
    dataset = plan.sequence.dataset
    shape = " × ".join(map(str, dataset.inputs.shape[1:]))
    say(f"{plan.description['benchmark']}: {len(dataset.labels):,} rows of {shape}, {len(dataset.classes)} classes")
    out.print(_task_table(plan))
    picture.parent.mkdir(parents=True, exist_ok=True)
    save(_examples_figure(plan), picture, private=True)
    say(f"Examples: {picture}")


def _task_table(plan: Plan) -> Table:
    dataset, scored = plan.sequence.dataset, "validation" if plan.settings.data.validation else "test"
    table = Table("task", "name", "steps", "train", scored, f"classes (train/{scored} rows)", box=box.SIMPLE_HEAD)
    for number, (task, steps) in enumerate(zip(plan.sequence.tasks, plan.steps, strict=True), start=1):
        train, test = (np.bincount(dataset.labels[r], minlength=len(dataset.classes)) for r in (task.train, task.test))
        counts = [f"{dataset.classes[c]} ({train[c]}/{test[c]})" for c in np.flatnonzero(train + test)]
        more = [f"and {len(counts) - CLASSES_NAMED} more"] if len(counts) > CLASSES_NAMED else []
        name = task.name if len(task.name) <= 24 else f"{task.name[:23]}…"
        cells = (number, name, steps, len(task.train), len(task.test), ", ".join(counts[:CLASSES_NAMED] + more))
        table.add_row(*map(str, cells))
    return table


def _examples_figure(plan: Plan) -> Figure:
    from mindgap.data.examples import Examples  # imports torch, so only after the table is shown

    examples, tasks = Examples(plan.sequence, "train"), min(TASKS_DRAWN, len(plan.steps))
    figure = Figure(figsize=(11, 0.2 + 1.25 * tasks), layout="constrained")
    for task, row in enumerate(figure.subplots(tasks, EXAMPLES, squeeze=False), start=1):
        inputs, labels = examples.fetch(generator(0, "inspect").permutation(examples.rows(task))[:EXAMPLES])
        row[0].set_ylabel(f"task {task}")
        for axes in row:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, values, label in zip(row, inputs.numpy(), labels.tolist(), strict=False):
            axes.set_title(plain(plan.sequence.dataset.classes[label][:16]), fontsize=8)
            if values.ndim == 1:
                axes.plot(values, linewidth=0.6)
                continue
            if values.min() < 0 or values.max() > 1:
                values = (values - values.min()) / (np.ptp(values) or 1)
            axes.imshow(values[:3].transpose(1, 2, 0) if len(values) >= 3 else values[0], cmap="gray", vmin=0, vmax=1)
    return figure
