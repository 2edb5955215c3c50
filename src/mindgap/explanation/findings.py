"""What `mindgap.explain` finds out about a switch between tasks, as numbers and in words.

The field names of these classes are the keys of `explain.json`.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from mindgap.explanation.gradients import Gradients
from mindgap.explanation.swings import find_troughs, moves_both_ways
from mindgap.explanation.switch import Switch
from mindgap.metrics.accuracy import RECOVERED_WITHIN
from mindgap.run.interpolation import LayerAttribution
from mindgap.support.console import count_of

Kind = Literal["no gap", "detour", "barrier", "conflict", "new classes", "read-out"]

_SMALL_DROP = 5.0  # in points: a smaller drop is not called a conflict or an oscillation
_SMALL_LATE_SWING = 2.0  # in points: a smaller one does not put the final accuracy in doubt
_FEW_EXAMPLES = 5  # a drop of fewer test examples than this may well be chance


class PathPoint(NamedTuple):
    """The test results of one set of weights, on an old task and on up to 1,000 examples of the new task.

    Attributes:
        old_loss: The cross-entropy in nats on the earlier task that drops most. NaN if one of its classes is masked.
        old_accuracy: The accuracy on that task, in percent.
        new_loss: The cross-entropy in nats on the new task. NaN if one of its classes is masked.
        new_accuracy: The accuracy on the new task, in percent.
    """

    old_loss: float
    old_accuracy: float
    new_loss: float
    new_accuracy: float


@dataclass(frozen=True)
class ClassAccuracy:
    """How one class of one earlier task fared after a switch.

    Attributes:
        task: The task's number, counting from 1.
        name: The class's name.
        rows: The number of the class's test examples in that task.
        before: Its accuracy at the switch, in percent.
        lowest: Its accuracy at the switch's lowest point (`Switch.lowest`), in percent.
        end: Its accuracy at the end of the new task, in percent.
        taken_for: The up to three classes that it is most often mistaken for at the lowest point, as pairs of a name
            and a count. Only examples that were right at the switch count.
    """

    task: int
    name: str
    rows: int
    before: float
    lowest: float
    end: float
    taken_for: list[tuple[str, int]]


@dataclass(frozen=True)
class Findings:
    """Why accuracy dropped after one switch between tasks. `mindgap.explain` returns this.

    `answer` and `points` give the result in words, and `kind` gives it as a category. Unless an attribute says
    otherwise, it is about the earlier task whose accuracy drops most, which is `switch.task`.

    Attributes:
        switch: Which switch this is. It leads from task `switch.number` to the next, and has the steps `switch.start`,
            `switch.lowest` and `switch.end`. The lowest point can be a step that the run did not evaluate.
        readout: The name of the read-out that was examined, such as "head" or "ema".
        task_names: The names of all of the run's tasks.
        accuracy: The task's accuracy in percent at the switch, at its lowest point, and at the end of the new task.
        classes: The same three accuracies for each class of every earlier task, with what the class is mistaken for.
            The largest drop comes first.
        layers: How much of the drop is undone by restoring the old head, the old BatchNorm statistics or one old stage
            of the backbone at the lowest point. `layers.sentence` sums it up.
        gradients: By step, the gradient norm of the new task's examples (`incoming`), that of everything else (`rest`),
            and the `cosine` between them. Everything else includes replayed examples, EWC's penalty, GEM's projection,
            and the old examples of `stream=joint`. It covers the first 10 steps after the switch and about 30 more.
        path: By step, the loss and the accuracy on the old and the new task along the path that training took.
        line: The same along the straight line from the weights at the switch (key 0) to those at the end of the new
            task (key 1), in steps of 0.1.
        deviation: The largest difference between an accuracy of the repeated training and the recorded one, in points.
        recorded: By step, the accuracies that the original run recorded during the new task.

    Example:
        ```python
        import mindgap

        run = mindgap.train(["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=10", "logger=none"])
        findings = mindgap.explain(run.folder)
        before, lowest, end = findings.accuracy
        print(findings.kind, f"{before - lowest:.1f} points", findings.classes[0].name)
        ```
    """

    switch: Switch
    readout: str
    task_names: list[str]
    accuracy: tuple[float, float, float]
    classes: list[ClassAccuracy]
    layers: LayerAttribution
    gradients: dict[int, Gradients]
    path: dict[int, PathPoint]
    line: dict[float, PathPoint]
    deviation: float
    recorded: dict[int, float] = field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        """The kind of drop, which is the first of these that applies.

        - "no gap": Accuracy drops by at most one point.
        - "read-out": An update predicts in another way than the model before it, or from another memory, and that alone
          causes at least half of the drop.
        - "conflict": At least half of the drop, and more than one point, remains at the end of the new task. Another
          method may still avoid it.
        - "new classes": The old weights show at least half of the drop as soon as the new classes are unmasked.
        - "barrier": Accuracy recovers, but the straight line between the old and the final weights sinks at least half
          as far below its lower end as the path of training does.
        - "detour": Accuracy recovers, and the straight line does not sink that far.
        """
        before, lowest, end = self.accuracy
        drop = before - lowest
        if drop <= RECOVERED_WITHIN:
            return "no gap"
        if before - self._untrained_accuracy >= drop / 2:
            return "read-out"
        if before - end >= drop / 2 and before - end > RECOVERED_WITHIN:
            return "conflict"
        # The path and the line start from the same weights, but on the line the new classes can be predicted.
        drop_from_unmasking = min(before, self._untrained_accuracy) - self.line[0].old_accuracy
        if drop_from_unmasking >= drop / 2:
            return "new classes"
        temporary_drop = min(before, end) - lowest
        return "barrier" if self.line_drop >= temporary_drop / 2 else "detour"

    @property
    def _untrained_accuracy(self) -> float:
        """The accuracy of the weights at the switch with this run's read-out. Only an update can differ from before."""
        return self.path[min(self.path)].old_accuracy

    @property
    def line_drop(self) -> float:
        """How many points accuracy sinks along the straight line, below the lower of the line's two ends."""
        accuracies = [point.old_accuracy for point in self.line.values()]
        return min(accuracies[0], accuracies[-1]) - min(accuracies)

    @property
    def has_other_gradients(self) -> bool:
        """Whether anything but the new task's examples, such as replay, adds to the gradient at any examined step."""
        return any(gradients.has_rest for gradients in self.gradients.values())

    @property
    def answer(self) -> str:
        """A few sentences that say how far accuracy dropped, and what kind of drop it was."""
        new_task = self._describe_task(self.switch.number + 1)
        old_task = self._describe_task(self.switch.task)
        before, lowest, end = self.accuracy
        if self.kind == "no gap":
            sentences = [
                f"There is no gap after the switch to {new_task}: no earlier task drops by more than one point."
            ]
            if before <= RECOVERED_WITHIN:
                sentences.append(f"But accuracy on {old_task} was only {before:.1f}%, so it had nothing to lose.")
        else:
            steps = count_of(self.switch.lowest - self.switch.start, "step")
            sentences = [
                f"After the switch to {new_task}, accuracy on {old_task} drops from {before:.1f}% to {lowest:.1f}% in "
                f"{steps}, and ends at {end:.1f}%.",
                self._describe_kind(),
                *self._describe_few_examples(),
            ]
        return " ".join([*sentences, *self._describe_swings()])

    @property
    def points(self) -> list[str]:
        """Supporting remarks on the classes, the layers and the gradients. Without a gap, only on the gradients."""
        if self.kind == "no gap":
            return [self._describe_gradients()]
        return [self._describe_classes(), self.layers.sentence, self._describe_gradients()]

    def _describe_task(self, number: int) -> str:
        """Return a task's number with its name, such as "task 2 (60°)"."""
        return f"task {number} ({self.task_names[number - 1]})"

    def _describe_kind(self) -> str:
        """Return the kind of drop in words, with the evidence for it. There has to be a drop."""
        if self.kind == "read-out":
            return (
                "At least half of the drop is there before any training: with this update's read-out and memory, the "
                f"old weights have an accuracy of {self._untrained_accuracy:.1f}%."
            )
        if self.kind == "conflict":
            return self._describe_lasting_drop()
        if self.kind == "new classes":
            return (
                "At least half of the drop comes from the new classes, and not from training: as soon as they can be "
                f"predicted, the old weights have an accuracy of {self.line[0].old_accuracy:.1f}%."
            )

        before, lowest, end = self.accuracy
        lowest_on_line = min(point.old_accuracy for point in self.line.values())
        on_the_line = "on the straight line from the old weights to the final ones"
        if self.kind == "barrier":
            recovers = "recovers" if before - end <= RECOVERED_WITHIN else "partly recovers"
            return f"Accuracy {recovers}, but over a barrier: even {on_the_line}, it sinks to {lowest_on_line:.1f}%."
        if lowest_on_line - lowest <= (before - lowest) / 2:
            subject = "Part of the drop"
        elif before - lowest_on_line > RECOVERED_WITHIN:
            subject = "Most of the drop"
        else:
            subject = "The drop"
        return f"{subject} is a detour: {on_the_line}, accuracy never goes below {lowest_on_line:.1f}%."

    def _describe_lasting_drop(self) -> str:
        """Return a sentence on a drop that mostly remains, in words that suit its size."""
        before, _, end = self.accuracy
        remaining = round(before, 1) - round(end, 1)  # the difference between the numbers that the reader sees
        opening = "The drop is small, but it lasts"
        if remaining >= _SMALL_DROP:
            opening = "For this method the two tasks conflict"
        return (
            f"{opening}: {remaining:.1f} points of the drop remain in the final weights, and no other path to those "
            "weights would win them back."
        )

    def _describe_few_examples(self) -> list[str]:
        """Return a warning if the drop amounts to only a few test examples, or else no sentence."""
        before, lowest, _ = self.accuracy
        total = sum(result.rows for result in self.classes if result.task == self.switch.task)
        lost = round(total * (before - lowest) / 100)
        if not 0 < lost < _FEW_EXAMPLES:
            return []
        return [f"The drop amounts to only {lost} of {count_of(total, 'test example')}, so it may be chance."]

    def _describe_swings(self) -> list[str]:
        """Return a sentence if accuracy oscillates, and one if it still swings in the new task's second half."""
        before, lowest, _ = self.accuracy
        examined = {step: point.old_accuracy for step, point in self.path.items()}
        accuracy_by_step = dict(sorted((self.recorded | examined | {self.switch.start: before}).items()))
        accuracies = list(accuracy_by_step.values())
        sentences = []

        min_swing = round(max(_SMALL_DROP, (before - lowest) / 3))
        troughs = find_troughs(accuracies, min_swing)
        if len(troughs) > 1:
            swinging = accuracies[troughs[0] :]
            sentences.append(
                f"During the new task, accuracy oscillates between {min(swinging):.1f}% and {max(swinging):.1f}%: it "
                f"drops by {min_swing} points or more at least {len(troughs)} times."
            )

        midpoint = (self.switch.start + self.switch.end) / 2
        late = [accuracy for step, accuracy in accuracy_by_step.items() if step >= midpoint]
        if moves_both_ways(late, max(_SMALL_LATE_SWING, (before - lowest) / 4)):
            sentences.append(
                f"Late in the new task, accuracy still swings between {min(late):.1f}% and {max(late):.1f}%, "
                "so its final value is partly chance."
            )
        return sentences

    def _describe_classes(self) -> str:
        """Return sentences on the hardest-hit task's classes: the one that drops most, and the one that drops least."""
        # `self.classes` is sorted by drop, the largest first.
        classes = [result for result in self.classes if result.task == self.switch.task]
        worst = classes[0]
        best = classes[-1]
        all_drop_equally = np.isclose(worst.before - worst.lowest, best.before - best.lowest)
        verb = "drops" if all_drop_equally else "drops most,"
        text = f"Class '{worst.name}' {verb} from {worst.before:.1f}% to {worst.lowest:.1f}%"
        if worst.taken_for:
            confused_class, _ = worst.taken_for[0]
            text += f", and is most often mistaken for '{confused_class}'"
        if len(classes) == 1:
            return f"{text}."
        if all_drop_equally:
            return f"{text}. Every other class of the task drops just as far."

        before = f"{best.before:.1f}%"
        lowest = f"{best.lowest:.1f}%"
        if before == lowest:
            change = f"stays at {lowest}"
        elif best.lowest > best.before:
            change = f"rises from {before} to {lowest}"
        else:
            change = f"drops least, from {before} to {lowest}"
        return f"{text}. Class '{best.name}' {change}."

    def _describe_gradients(self) -> str:
        """Return a sentence on how much of the first gradient after the switch comes from the new task."""
        if not self.has_other_gradients:
            return "The whole gradient comes from the new task's examples."
        first = self.gradients[self.switch.start + 1]
        if not first.has_rest:
            return "In the first step after the switch, the whole gradient comes from the new task's examples."
        ratio = np.format_float_positional(first.incoming / first.rest, precision=3, fractional=False, trim="-")
        return (
            f"In the first step after the switch, the gradient from the new task's examples has {ratio} times the norm "
            "of the gradient from replay and everything else."
        )
