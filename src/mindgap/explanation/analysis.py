"""Turning what a rerun recorded into findings about classes, layers and the straight line between the weights."""

from collections import Counter

import numpy as np

from mindgap.explanation.findings import ClassAccuracy, Findings, PathPoint
from mindgap.explanation.rerun import Rerun
from mindgap.run.interpolation import LayerAttribution, Weights, interpolate_weights, restore_each_layer_group

LINE_SHARES = np.linspace(0, 1, 11).tolist()  # where the straight line is evaluated
MAX_CONFUSED_CLASSES = 3


def analyse_rerun(rerun: Rerun) -> Findings:
    """Return the findings of a finished rerun. This evaluates some further weights, but does not train."""
    switch = rerun.switch
    indices = rerun.old_indices
    labels = rerun.data.test.labels.cpu().numpy()[indices]

    def accuracy_at(step: int) -> float:
        return _percent(rerun.predictions[step][indices] == labels)

    return Findings(
        switch=switch,
        readout=rerun.readout,
        task_names=[task.name for task in rerun.data.sequence.tasks],
        accuracy=(accuracy_at(switch.start), accuracy_at(switch.lowest), accuracy_at(switch.end)),
        classes=sorted(_class_accuracies(rerun), key=lambda accuracy: accuracy.lowest - accuracy.before),
        layers=_attribute_drop_to_layers(rerun, accuracy_at(switch.start)),
        gradients=rerun.gradient_split.by_step,
        path=rerun.path,
        line=_evaluate_straight_line(rerun),
        deviation=float(rerun.deviation),
        recorded=_recorded_accuracies(rerun),
    )


def _recorded_accuracies(rerun: Rerun) -> dict[int, float]:
    """Return the accuracies that the original run recorded for the earlier task during the new one, by step."""
    switch = rerun.switch
    steps = rerun.recorded.steps
    during_new_task = (switch.start < steps) & (steps <= switch.end)
    accuracies = rerun.recorded.accuracy[during_new_task, switch.task - 1]
    return dict(zip(steps[during_new_task].tolist(), accuracies.tolist(), strict=True))


def _attribute_drop_to_layers(rerun: Rerun, accuracy_before: float) -> LayerAttribution:
    """At the lowest point, restore the old weights of one layer at a time, and return how much of the drop remains."""
    switch = rerun.switch
    old_weights = rerun.weights[switch.start]
    lowest_weights = rerun.weights[switch.lowest]

    def measure_drop(weights: Weights) -> float:
        return accuracy_before - rerun.evaluate(weights, switch.lowest).old_accuracy

    layers = restore_each_layer_group(rerun.network, old_weights, lowest_weights, measure_drop)
    drop = measure_drop(lowest_weights)
    drop_with_old_weights = measure_drop(old_weights)
    subject = f"task {switch.task}"
    return LayerAttribution(subject, len(rerun.old_indices), switch.lowest, drop, drop_with_old_weights, layers)


def _evaluate_straight_line(rerun: Rerun) -> dict[float, PathPoint]:
    """Return the test results between the weights at the switch (0) and those at the new task's end (1)."""
    before = rerun.weights[rerun.switch.start]
    after = rerun.weights[rerun.switch.end]
    return {
        round(share, 2): rerun.evaluate(interpolate_weights(before, after, share), rerun.switch.end)
        for share in LINE_SHARES
    }


def _class_accuracies(rerun: Rerun) -> list[ClassAccuracy]:
    """Return the accuracies of each class in each earlier task: at the switch, at the lowest point and at the end."""
    switch = rerun.switch
    class_names = rerun.network.classes
    labels = rerun.data.test.labels.cpu().numpy()
    accuracies = []
    for task in range(1, switch.number + 1):
        task_indices = rerun.data.test.rows(task)
        for label in np.unique(labels[task_indices]):
            indices = task_indices[labels[task_indices] == label]
            predicted_at_lowest = rerun.predictions[switch.lowest][indices]
            right_before = rerun.predictions[switch.start][indices] == label
            right_at_lowest = predicted_at_lowest == label
            right_at_end = rerun.predictions[switch.end][indices] == label
            mistakes = Counter(class_names[index] for index in predicted_at_lowest[right_before & ~right_at_lowest])
            accuracies.append(
                ClassAccuracy(
                    task=task,
                    name=class_names[label],
                    rows=len(indices),
                    before=_percent(right_before),
                    lowest=_percent(right_at_lowest),
                    end=_percent(right_at_end),
                    taken_for=mistakes.most_common(MAX_CONFUSED_CLASSES),
                )
            )
    return accuracies


def _percent(flags: np.ndarray) -> float:
    """Return the percentage of a boolean array that is true."""
    return 100 * int(flags.sum()) / len(flags)
