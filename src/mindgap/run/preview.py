"""Show a planned run's tasks, classes and examples, for `mindgap inspect`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich import box
from rich.table import Table

from mindgap.data.dataset import Dataset
from mindgap.data.tasks import Task
from mindgap.data.timeline import Timeline
from mindgap.methods.memory import Order
from mindgap.report.plots import escape_math, save
from mindgap.report.plots.style import line_style
from mindgap.run.plan import Plan
from mindgap.support.console import notice, out, say
from mindgap.support.randomness import generator

_EXAMPLES_PER_TASK = 10
_MAX_TASKS_DRAWN = 20
_MAX_STEPS_DRAWN = 3000
_STREAM_INCHES = 2.2
_ROW_INCHES = 1.25
_MAX_CLASSES_LISTED = 12
_MAX_TASK_NAME_LENGTH = 24
_MAX_CLASS_NAME_LENGTH = 16


def preview(plan: Plan, picture: Path) -> None:
    """Print a table of the plan's tasks, and save a figure of the stream and of some training examples to `picture`."""
    for note in plan.notes:
        notice(note)
    dataset = plan.sequence.dataset
    shape = " × ".join(map(str, dataset.inputs.shape[1:]))
    benchmark = plan.description["benchmark"]
    say(f"{benchmark}: {len(dataset.labels):,} examples of shape {shape}, in {len(dataset.classes)} classes")
    out.print(_task_table(plan))
    picture.parent.mkdir(parents=True, exist_ok=True)
    save(_examples_figure(plan), picture, private=True)
    say(f"Stream and examples: {picture}")


def _task_table(plan: Plan) -> Table:
    """Return a table with each task's name, number of steps, numbers of examples and classes."""
    split = "validation" if plan.settings.data.validation else "test"
    table = Table("task", "name", "steps", "train", split, f"classes (train/{split} examples)", box=box.SIMPLE_HEAD)
    for number, (task, steps) in enumerate(zip(plan.sequence.tasks, plan.steps, strict=True), start=1):
        name = task.name
        if len(name) > _MAX_TASK_NAME_LENGTH:
            name = name[: _MAX_TASK_NAME_LENGTH - 1] + "…"
        cells = (number, name, steps, len(task.train), len(task.test), _list_classes(task, plan.sequence.dataset))
        table.add_row(*map(str, cells))
    return table


def _list_classes(task: Task, dataset: Dataset) -> str:
    """Return a task's classes with their numbers of training and test examples, as in "cat (50/20), dog (48/20)"."""
    train_counts = np.bincount(dataset.labels[task.train], minlength=len(dataset.classes))
    test_counts = np.bincount(dataset.labels[task.test], minlength=len(dataset.classes))
    entries = [
        f"{dataset.classes[label]} ({train_counts[label]}/{test_counts[label]})"
        for label in np.flatnonzero(train_counts + test_counts)
    ]
    if len(entries) > _MAX_CLASSES_LISTED:
        entries = [*entries[:_MAX_CLASSES_LISTED], f"and {len(entries) - _MAX_CLASSES_LISTED} more"]
    return ", ".join(entries)


def _examples_figure(plan: Plan) -> Figure:
    """Return a figure of the stream, above a row of random training examples for each task."""
    from mindgap.data.examples import Examples  # This imports torch, so it waits until the table is shown.

    examples = Examples(plan.sequence, "train")
    class_names = plan.sequence.dataset.classes
    task_count = min(_MAX_TASKS_DRAWN, len(plan.steps))
    heights = (_STREAM_INCHES, _ROW_INCHES * task_count)
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    layout = figure.add_gridspec(2, 1, height_ratios=heights)
    stream_panel, example_panels = figure.add_subfigure(layout[0]), figure.add_subfigure(layout[1])
    _draw_stream(stream_panel.subplots(), plan, examples.bounds, examples.origins)
    grid = example_panels.subplots(task_count, _EXAMPLES_PER_TASK, squeeze=False)
    for task, panels in enumerate(grid, start=1):
        indices = generator(0, "inspect").permutation(examples.rows(task))[:_EXAMPLES_PER_TASK]
        inputs, labels = examples.fetch(indices)
        panels[0].set_ylabel(f"task {task}")
        for axes in panels:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, example, label in zip(panels, inputs.numpy(), labels.tolist(), strict=False):
            axes.set_title(escape_math(class_names[label][:_MAX_CLASS_NAME_LENGTH]), fontsize=8)
            _draw_example(axes, example)
    return figure


def _draw_stream(axes: Axes, plan: Plan, bounds: list[int], origins: np.ndarray) -> None:
    """Draw which tasks the incoming examples of each step come from, which shows a blur or a fade.

    `bounds` and `origins` are those of the training examples.
    """
    settings = plan.settings
    timeline = Timeline(plan.steps)
    one_pass = settings.steps == "one_pass"
    fade = settings.benchmark.fade or 0
    order = Order(settings.seed, timeline, bounds, settings.batch_size, settings.repeats, one_pass, fade)
    task_count = len(plan.steps)
    axes.set(xlabel="step", ylabel="incoming examples (%)", xlim=(0, max(1, timeline.total)), ylim=(0, 100))
    if timeline.total == 0:
        return

    steps = np.unique(np.linspace(0, timeline.total - 1, _MAX_STEPS_DRAWN).astype(int))
    shares = []
    for step in steps:
        batch_origins = origins[order.incoming(timeline.before(int(step)))]
        shares.append(100 * np.bincount(batch_origins - 1, minlength=task_count) / len(batch_origins))
    colours = [line_style(index, task_count)["color"] for index in range(task_count)]
    labels = [f"task {number}" for number in range(1, task_count + 1)]
    # The last value is repeated, so that the last step has a width too.
    edges = np.append(steps, timeline.total)
    axes.stackplot(edges, np.array([*shares, shares[-1]]).T, step="post", colors=colours, labels=labels, linewidth=0)
    axes.vlines(timeline.switches, 0, 100, color="black", linewidth=0.8)
    if task_count <= _MAX_TASKS_DRAWN:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), ncols=1 + task_count // 8, frameon=False, fontsize=8)


def _draw_example(axes: Axes, example: np.ndarray) -> None:
    """Draw a feature vector as a line, or an image of shape (channels, height, width) in colour or grey."""
    if example.ndim == 1:
        axes.plot(example, linewidth=0.6)
        return
    if example.min() < 0 or example.max() > 1:
        example = (example - example.min()) / (np.ptp(example) or 1)
    image = example[:3].transpose(1, 2, 0) if len(example) >= 3 else example[0]
    axes.imshow(image, cmap="gray", vmin=0, vmax=1)
