"""Finding the steps at which an earlier task reaches a new low, without evaluating every test example at every step.

After an update, a small sample of each earlier task's test examples is scored again. The changes since the task was
last scored in full give an estimate of its accuracy. The sample doubles until it is clear whether the task is at a new
low. Sampling only decides when to evaluate: no estimate is ever recorded.

An example's *margin* is its label's score minus the best other score. It is positive if the prediction is right.
Arrays of margins have the shape (read-outs, examples), and tasks count from 1. To *test* a step is to sample at it,
and to *evaluate* it is to score all test examples.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import TypedDict

from mindgap.support.randomness import generator

TOLERANCE = 0.25  # in points: a low has to beat the lowest so far by more than this
SMALLEST_SAMPLE = 32
STANDARD_ERRORS = 2.5  # the half-width of the bounds on an estimate
RANK_OFFSET = 10  # the example that is k-th closest to the decision boundary is drawn with weight 1 / (k + this)
PASSES_PER_UPDATE = 3  # training on an example costs about as much as scoring it three times
SKIPPED_STEPS = (
    "The search for minima skipped some steps to stay within its budget, so a drop may be deeper than reported. "
    "To test every step, set eval.search_budget=null, or pass search_budget=None to a Watcher."
)
# The gate looks for this note in stored runs, so its wording is part of the format.
UNSEEN_UPDATES = "Some batches made several updates. Each batch counts as one step, so a drop within one is not seen."

# Takes the indices of some test examples by task, and returns their margins for each of those tasks.
# None in place of a task's margins asks for a full evaluation.
ScoreSamples = Callable[[Mapping[int, np.ndarray]], Iterable[np.ndarray | None]]


class SearchSummary(TypedDict):
    """What the search did during a run, as summary.json stores it."""

    tolerance: float  # the points by which a step may lie below the lowest recorded accuracy without being evaluated
    stride: int | None  # the most steps from one test or evaluation to the next. None if there was no switch.
    share: float | None  # the test examples scored, as a fraction of those of a full evaluation at every step
    steps: list[int]  # the steps that were evaluated because a sample showed a new low


class Cost(NamedTuple):
    """The work that scoring takes, counted in forward passes of one example."""

    per_example: int  # the number of networks that score each example
    per_step: int = 0  # the work before any example can be scored, such as computing class means from the memory


@dataclass
class Baseline:
    """A task's margins when it was last scored in full."""

    margins: np.ndarray

    @cached_property
    def correct(self) -> np.ndarray:
        """The number of right predictions, for each read-out."""
        return (self.margins > 0).sum(axis=1)

    @cached_property
    def weights(self) -> np.ndarray:
        """Each example's sampling weight, which is highest near the decision boundary, where most changes happen."""
        ranks = [np.searchsorted(np.sort(distances), distances) for distances in np.abs(self.margins)]
        return 1 / (np.min(ranks, axis=0) + RANK_OFFSET)


class Sample:
    """A growing priority sample of one task's test examples, at one step.

    Each example's priority is a uniform draw divided by its weight, and the sample holds those with the lowest.
    """

    def __init__(self, baseline: Baseline, first_size: int, rng: np.random.Generator) -> None:
        self.baseline = baseline
        self.first_size = first_size
        self.priorities = rng.random(len(baseline.weights)) / baseline.weights
        self.is_drawn = np.zeros(len(baseline.weights), dtype=bool)
        self.margins = np.empty_like(baseline.margins)  # the caller fills in those of the drawn examples
        self.size = 0
        self.cutoff = 0.0  # the sample holds the examples whose priority is below this

    def grow(self) -> np.ndarray:
        """Double the sample, and return the indices of the examples that are new to it."""
        self.size = max(self.first_size, 2 * self.size)
        self.cutoff = np.inf if self.is_whole else np.partition(self.priorities, self.size)[self.size]
        added = np.flatnonzero((self.priorities < self.cutoff) & ~self.is_drawn)
        self.is_drawn[added] = True
        return added

    @property
    def is_whole(self) -> bool:
        """Whether the sample has grown to the whole test set."""
        return self.size >= len(self.priorities)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a lower and an upper bound on the number of right predictions in the whole test set, by read-out."""
        drawn = np.flatnonzero(self.is_drawn)
        old_margins = self.baseline.margins[:, drawn]
        new_margins = self.margins[:, drawn]
        changes = (new_margins > 0).astype(float) - (old_margins > 0)  # 1 if it turned right, -1 if it turned wrong
        draw_chances = np.minimum(1, self.baseline.weights[drawn] * self.cutoff)
        estimate = self.baseline.correct + changes @ (1 / draw_chances)

        # A sample with no change does not prove that there is none. So the variance counts one extra change, spread
        # over the examples whose margin is no larger than the largest shift seen. If most margins did not shift at
        # all, the shifts seen are no guide, and any example could have changed.
        shifts = np.abs(new_margins - old_margins)
        most_have_shifted = np.count_nonzero(shifts, axis=1) > len(drawn) / 2
        largest_shift = np.where(most_have_shifted, shifts.max(axis=1), np.inf)
        could_change = np.abs(old_margins) <= largest_shift[:, None]
        extra_change = could_change / np.maximum(1, could_change.sum(axis=1, keepdims=True))
        variance = (np.abs(changes) + extra_change) @ ((1 - draw_chances) / draw_chances**2)
        error = STANDARD_ERRORS * np.sqrt(variance)
        return estimate - error, estimate + error


@dataclass
class Search:
    """Decides by sampling which steps between the scheduled evaluations deserve a full evaluation.

    After every update, call `count_update`, and then `wants_evaluation` unless an evaluation is scheduled anyway.
    After every evaluation, call `see_evaluation`. The names of the fields are the keys of the checkpointed state.
    """

    budget: float | None  # the most work that the search may add, as a multiple of training's; None for no limit
    found: list[int] = field(default_factory=list)  # the steps at which a sample showed a new low
    # Since the latest switch, for each earlier task:
    baselines: dict[int, Baseline] = field(default_factory=dict)  # empty if the test sets cannot be sampled
    lowest: dict[int, np.ndarray] = field(default_factory=dict)  # the fewest right predictions, by read-out
    sample_sizes: dict[int, int] = field(default_factory=dict)  # the size that the latest test's sample reached
    # At the latest evaluation:
    evaluated_step: int = 0
    evaluated_task: int = 0
    evaluated_examples: int = 0
    # For the budget, in forward passes of one example:
    latest_update_work: float = 0
    training_work: float = 0
    search_work: float = 0
    # For the summary:
    tested_step: int = 0  # the latest step that was tested or evaluated
    stride: int = 0  # the most steps between two such steps, after the first switch
    examples_scored: int = 0
    examples_at_every_step: int = 0  # what a full evaluation at every step would have scored

    def count_update(self, examples: int, passes: float = PASSES_PER_UPDATE) -> None:
        """Add one update to the training work: so many `examples`, each at the cost of `passes` forward passes."""
        self.latest_update_work = examples * passes
        self.training_work += self.latest_update_work

    def wants_evaluation(self, step: int, task: int, updates_left: int, cost: Cost, score: ScoreSamples) -> bool:
        """Return whether to evaluate in full after this update, because an earlier task may be at a new low.

        Args:
            step: The number of updates so far.
            task: The task that is being trained.
            updates_left: About how many more updates that task has.
            cost: The work that scoring takes, which is charged to the budget.
            score: Computes the current margins of sampled test examples.
        """
        if task == 1:
            return False
        # With no evaluation since the switch there is no low to beat yet, so the step is evaluated without a test.
        if task == self.evaluated_task:
            if not self._is_within_budget(updates_left):
                return False
            self._note_test(step, task)
            if self.baselines:
                if not self._finds_new_low(step, cost, score):
                    return False
                self.found.append(step)
        self.search_work += cost.per_step + cost.per_example * self.evaluated_examples
        return True

    def see_evaluation(self, step: int, task: int, examples: int, margins: Sequence[np.ndarray] = ()) -> None:
        """Record a full evaluation, which becomes the baseline that later samples are compared with.

        Args:
            step: The number of updates so far.
            task: The task that is being trained.
            examples: The number of test examples that the evaluation scored.
            margins: The margins of each earlier task, or nothing if their test sets cannot be sampled.
        """
        if step > self.evaluated_step:
            self.examples_scored += examples
            self.examples_at_every_step += examples * (step - self.evaluated_step)
        self._note_test(step, task)
        if task != self.evaluated_task:
            self.lowest = {}
            self.sample_sizes = {}
        self.evaluated_step = step
        self.evaluated_task = task
        self.evaluated_examples = examples
        self.baselines = {}
        for earlier_task, task_margins in enumerate(margins, start=1):
            baseline = Baseline(task_margins)
            self.baselines[earlier_task] = baseline
            self.lowest[earlier_task] = np.minimum(self.lowest.get(earlier_task, baseline.correct), baseline.correct)

    def _is_within_budget(self, updates_left: int) -> bool:
        """Return whether the search may do more work now.

        Half of the budget for the task's remaining updates is available early, so tests are densest after a switch.
        """
        if self.budget is None:
            return True
        advance = self.latest_update_work * updates_left / 2
        return self.search_work < self.budget * (self.training_work + advance)

    def _note_test(self, step: int, task: int) -> None:
        """Record that `step` was tested or evaluated, and update the longest stretch between two such steps."""
        if task > 1:
            self.stride = max(self.stride, step - self.tested_step)
        self.tested_step = step

    def _finds_new_low(self, step: int, cost: Cost, score: ScoreSamples) -> bool:
        """Double each earlier task's sample until one task is clearly at a new low, or all clearly are not."""
        rng = generator(0, "search", step)  # a separate stream, so that training and resuming are unaffected
        undecided: dict[int, Sample] = {}
        for task, baseline in self.baselines.items():
            # Successive steps need samples of similar sizes, and each doubling costs another call of the model.
            first_size = max(SMALLEST_SAMPLE, self.sample_sizes.get(task, 0) // 2)
            undecided[task] = Sample(baseline, first_size, rng)
        self.search_work += cost.per_step
        while undecided:
            added = {task: sample.grow() for task, sample in undecided.items()}
            added_count = sum(len(indices) for indices in added.values())
            self.examples_scored += added_count
            self.search_work += cost.per_example * added_count
            for task, margins in zip(added, list(score(added)), strict=True):
                if margins is None:  # the scorer asks for a full evaluation
                    return True
                sample = undecided[task]
                sample.margins[:, added[task]] = margins
                self.sample_sizes[task] = sample.size
                lower, upper = sample.bounds()
                test_set_size = len(sample.priorities)
                threshold = self.lowest[task] - TOLERANCE / 100 * test_set_size
                if (upper < threshold).any():
                    return True
                if (lower >= threshold).all():
                    del undecided[task]
                if sample.is_whole:  # a fresher baseline makes the next tests cheaper
                    self.baselines[task] = Baseline(sample.margins)
        return False

    def summary(self) -> SearchSummary:
        """Return how densely the search tested, how much it scored, and at which steps it found lows."""
        share = self.examples_scored / self.examples_at_every_step if self.examples_at_every_step else None
        return {"tolerance": TOLERANCE, "stride": self.stride or None, "share": share, "steps": list(self.found)}

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint, as plain values that `torch.load` accepts by default."""
        state = {name: copy(value) for name, value in vars(self).items() if name != "budget"}
        state["baselines"] = {task: baseline.margins.tolist() for task, baseline in self.baselines.items()}
        state["lowest"] = {task: counts.tolist() for task, counts in self.lowest.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        vars(self).update({name: copy(value) for name, value in state.items()})
        self.baselines = {task: Baseline(np.array(values, np.float32)) for task, values in state["baselines"].items()}
        self.lowest = {task: np.array(counts) for task, counts in state["lowest"].items()}
