"""What a replayed switch shows, as numbers and in words."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mindgap.explanation.replay import Gradients, PathPoint, Replay
from mindgap.explanation.switch import Switch
from mindgap.metrics.accuracy import RECOVERED_WITHIN
from mindgap.run.interpolation import Explanation, Weights, on_the_line, put_back

SHARES = np.linspace(0, 1, 11).tolist()  # of the straight line
NOTHING_ELSE = 1e-4  # of the incoming gradient's norm: what is left of it by rounding
Kind = Literal["no gap", "detour", "barrier", "conflict", "new classes"]


@dataclass(frozen=True)
class ClassCourse:
    """One class of one earlier task, in percent."""

    task: int
    name: str
    rows: int
    before: float
    lowest: float  # at the switch's lowest point
    end: float
    taken_for: list[tuple[str, int]]  # there, by its rows that were right before


@dataclass(frozen=True)
class Findings:
    switch: Switch
    readout: str
    task_names: list[str]
    accuracy: tuple[float, float, float]  # of the task that is hit hardest: before, at its lowest and at the end
    classes: list[ClassCourse]  # the furthest fall first
    layers: Explanation
    gradients: dict[int, Gradients]  # by step
    path: dict[int, PathPoint]  # by step
    line: dict[float, PathPoint]  # by share
    deviation: float  # of the replay's accuracies from the run's, in points

    @classmethod
    def of(cls, replay: Replay) -> "Findings":
        switch, test, names = replay.switch, replay.data.test, [task.name for task in replay.data.sequence.tasks]
        moments, labels = (switch.start, switch.lowest, switch.end), test.labels.cpu().numpy()
        before, lowest, after = (replay.weights[step] for step in moments)
        rows = test.rows(switch.task)
        first, least, last = (100 * float(np.mean(replay.answers[step][rows] == labels[rows])) for step in moments)

        def loss(weights: Weights) -> float:
            return replay.path[switch.start].old_accuracy - replay.standing(weights, switch.lowest).old_accuracy

        parts = put_back(replay.network, before, lowest, loss)
        layers = Explanation(
            f"task {switch.task}", len(replay.old_rows), switch.lowest, loss(lowest), loss(before), parts, "fall"
        )
        line = {round(share, 2): replay.standing(on_the_line(before, after, share), switch.end) for share in SHARES}
        courses = sorted(_courses(replay, labels), key=lambda own: own.lowest - own.before)
        seen = replay.split.found, replay.path, line, float(replay.deviation)
        return cls(switch, replay.readout, names, (first, least, last), courses, layers, *seen)

    @property
    def line_drop(self) -> float:
        """How far the task sinks along the straight line below the lower of its two ends, in points."""
        accuracies = [own.old_accuracy for own in self.line.values()]
        return min(accuracies[0], accuracies[-1]) - min(accuracies)

    @property
    def kind(self) -> Kind:
        """By whether half of the fall lasts, half needs no update, or the line has half of the part that passes."""
        before, lowest, end = self.accuracy
        if before - lowest <= RECOVERED_WITHIN:
            return "no gap"
        if before - end >= (before - lowest) / 2:
            return "conflict"
        if self.path[min(self.path)].old_accuracy - self.line[0].old_accuracy >= (before - lowest) / 2:
            return "new classes"
        return "barrier" if self.line_drop >= (min(before, end) - lowest) / 2 else "detour"

    @property
    def has_rest(self) -> bool:
        return any(own.rest > NOTHING_ELSE * own.incoming for own in self.gradients.values())

    @property
    def answer(self) -> str:
        switch, (before, lowest, end) = self.switch, self.accuracy
        into, steps = self._task(switch.number + 1), switch.lowest - switch.start
        if self.kind == "no gap":
            return f"There is no gap at the switch into {into}: no earlier task falls by more than a point."
        course = f"After the switch into {into}, {self._task(switch.task)} falls from {before:.1f}% to {lowest:.1f}% "
        course += f"in {steps} step{'s' * (steps > 1)}, and ends at {end:.1f}%. "
        least = min(own.old_accuracy for own in self.line.values())
        line = "on the straight line from the weights before to those after"
        reasons = {
            "detour": f"{'Most of the fall' if before - end > RECOVERED_WITHIN else 'It'} is a detour: {line}, "
            f"it never goes below {least:.1f}%.",
            "barrier": f"It comes back, but over a barrier: even {line}, it sinks to {least:.1f}%.",
            "new classes": "Most of the fall needs no update: once the new task's classes can be answered, the weights "
            f"from before score only {self.line[0].old_accuracy:.1f}%.",
            "conflict": "It is a true conflict for this method: the weights that it ends at have lost the task, so no "
            "other path to them would help.",
        }
        late = [own.old_accuracy for step, own in self.path.items() if 2 * step >= switch.start + switch.end]
        back_and_forth = (np.abs(np.diff(late)).sum() - abs(late[-1] - late[0])) / 2
        doubt = (
            f" But it still swings between {min(late):.0f}% and {max(late):.0f}%, so where it ends is partly chance."
        )
        return course + reasons[self.kind] + doubt * bool(back_and_forth > (before - lowest) / 4)

    @property
    def points(self) -> list[str]:
        first = self.gradients[self.switch.start + 1]
        gradients = "The incoming rows alone make the gradient."
        if self.has_rest and first.rest > NOTHING_ELSE * first.incoming:
            ratio = np.format_float_positional(first.incoming / first.rest, 3, fractional=False, trim="-")
            gradients = f"In the first update, the incoming rows' gradient is {ratio} times as long as all the rest."
        elif self.has_rest:
            gradients = "In the first update, the incoming rows alone make the gradient."
        if self.kind == "no gap":
            return [gradients]
        worst, *others = (own for own in self.classes if own.task == self.switch.task)
        classes = f"Class {worst.name} falls furthest, from {worst.before:.1f}% to {worst.lowest:.1f}%"
        classes += f", and is taken most often for {worst.taken_for[0][0]}." if worst.taken_for else "."
        if others:
            start, then = (f"{own:.1f}%" for own in (others[-1].before, others[-1].lowest))
            classes += f" Class {others[-1].name} " + (
                f"stays at {then}." if start == then else f"goes from {start} to {then}."
            )
        return [classes, self.layers.sentence, gradients]

    def _task(self, number: int) -> str:
        return f"task {number} ({self.task_names[number - 1]})"


def _courses(replay: Replay, labels: np.ndarray) -> list[ClassCourse]:
    switch, names, found = replay.switch, replay.network.classes, []
    answers = [replay.answers[step] for step in (switch.start, switch.lowest, switch.end)]
    for task in range(1, switch.number + 1):
        of_task = replay.data.test.rows(task)
        for label in np.unique(labels[of_task]):
            rows = of_task[labels[of_task] == label]
            before, lowest, end = (own[rows] == label for own in answers)
            given = Counter(names[own] for own in answers[1][rows][before & ~lowest]).most_common(3)
            shares = 100 * float(before.mean()), 100 * float(lowest.mean()), 100 * float(end.mean())
            found.append(ClassCourse(task, names[label], len(rows), *shares, given))
    return found
