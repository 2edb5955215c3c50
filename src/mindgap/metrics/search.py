"""Finding the steps at which an earlier task reaches a new low, without evaluating every test example at every step.

After an update, a small sample of each earlier task's test examples is scored again. The changes since the task was
last scored in full give an estimate of its accuracy. The sample doubles until it is clear whether the task is at a new
low. Sampling only decides when to evaluate: no estimate is ever recorded.

An example's *margin* is its label's score minus the best other score. It is positive if the prediction is right.
Arrays of margins have the shape (read-outs, examples), and tasks count from 1."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import TypedDict

from mindgap.metrics.accuracy import GAP_WINDOW
from mindgap.support.randomness import generator

TOLERANCE = 0.25  # in points: a low has to beat the lowest so far by more than this
SMALLEST_SAMPLE = 32
STANDARD_ERRORS = 2.5
RANK_OFFSET = 10  # the example that is k-th closest to the decision boundary is drawn with weight 1 / (k + this)
PASSES_PER_UPDATE = 3  # training on an example costs about as much as scoring it three times
SKIPPED_STEPS = (
    "The search's budget did not let it test every step, so a dip may be deeper than reported. "
    "To test them all, set eval.search_budget=null, or a Watcher's search_budget=None."
)

# Gets the numbers of some test examples by task, and gives each task's margins. None asks for a full evaluation.
ScoreSamples = Callable[[Mapping[int, np.ndarray]], Iterable[np.ndarray | None]]


def default_dense(search: bool) -> int:
    """How many steps after a switch are all evaluated. Beside a search, these are only those of `stability_gap`."""
    return GAP_WINDOW if search else 2 * GAP_WINDOW


class SearchSummary(TypedDict):
    tolerance: float
    stride: int | None  # the most steps from one test or evaluation to the next. None if there was no switch.
    share: float | None  # the test examples scored, over those of a full evaluation at every step
    steps: list[int]  # those that were evaluated because a sample showed a new low


class Cost(NamedTuple):
    """Work, in forward passes of one example."""

    per_example: int  # the number of networks that score it
    per_step: int = 0  # before any can be scored, as where class means are computed from the memory


@dataclass
class Baseline:
    """A task's margins when it was last scored in full."""

    margins: np.ndarray

    @cached_property
    def correct(self) -> np.ndarray:
        return (self.margins > 0).sum(axis=1)

    @cached_property
    def weights(self) -> np.ndarray:
        """Most changes are near the decision boundary, so examples there are drawn more often."""
        ranks = [np.searchsorted(np.sort(distances), distances) for distances in np.abs(self.margins)]
        return 1 / (np.min(ranks, axis=0) + RANK_OFFSET)


class Sample:
    """A growing priority sample of one task's test examples, at one step.

    Each example's priority is a uniform draw divided by its weight, and the sample holds those with the lowest."""

    def __init__(self, baseline: Baseline, first_size: int, rng: np.random.Generator) -> None:
        self.baseline = baseline
        self.first_size = first_size
        self.priorities = rng.random(len(baseline.weights)) / baseline.weights
        self.is_drawn = np.zeros(len(baseline.weights), dtype=bool)
        self.margins = np.empty_like(baseline.margins)  # the caller fills in those of the drawn examples
        self.size = 0
        self.cutoff = 0.0

    def grow(self) -> np.ndarray:
        """Double the sample, and return the examples that are new to it."""
        self.size = max(self.first_size, 2 * self.size)
        self.cutoff = np.partition(self.priorities, self.size)[self.size] if not self.is_whole else np.inf
        added = np.flatnonzero((self.priorities < self.cutoff) & ~self.is_drawn)
        self.is_drawn[added] = True
        return added

    @property
    def is_whole(self) -> bool:
        return self.size >= len(self.priorities)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """For each read-out, a lower and an upper bound on the number of right predictions in the whole test set."""
        drawn = np.flatnonzero(self.is_drawn)
        before, now = self.baseline.margins[:, drawn], self.margins[:, drawn]
        changes = (now > 0).astype(float) - (before > 0)
        chances = np.minimum(1, self.baseline.weights[drawn] * self.cutoff)  # of being drawn
        estimate = self.baseline.correct + changes @ (1 / chances)

        # A sample with no change does not prove that there is none. So the variance counts one more change, among
        # the examples whose margin is small enough for the shifts seen. If most did not shift, that tells nothing.
        shifts = np.abs(now - before)
        most_shifted = np.count_nonzero(shifts, axis=1) > len(drawn) / 2
        reach = np.where(most_shifted, shifts.max(axis=1), np.inf)
        could_change = np.abs(before) <= reach[:, None]
        one_more = could_change / np.maximum(1, could_change.sum(axis=1, keepdims=True))
        variance = (np.abs(changes) + one_more) @ ((1 - chances) / chances**2)
        error = STANDARD_ERRORS * np.sqrt(variance)
        return estimate - error, estimate + error


@dataclass
class Search:
    """Call `count_update` after every update, `wants_evaluation` unless one is scheduled, and `see_evaluation` after
    every evaluation. `budget` is the most work that it may add, as a multiple of training's, or None for no limit."""

    budget: float | None
    found: list[int] = field(default_factory=list)  # the steps at which a sample showed a new low
    # Since the latest switch, for each earlier task:
    baselines: dict[int, Baseline] = field(default_factory=dict)  # empty if the test sets cannot be sampled
    lowest: dict[int, np.ndarray] = field(default_factory=dict)  # the fewest right predictions, by read-out
    sample_sizes: dict[int, int] = field(default_factory=dict)  # what the latest test needed
    # At the latest evaluation:
    evaluated_step: int = 0
    evaluated_task: int = 0
    evaluated_examples: int = 0
    # For the budget, in forward passes of one example:
    latest_update_work: float = 0
    training_work: float = 0
    search_work: float = 0
    # For the summary:
    tested_step: int = 0
    stride: int = 0
    examples_scored: int = 0
    examples_at_every_step: int = 0

    def count_update(self, examples: int, passes: float = PASSES_PER_UPDATE) -> None:
        self.latest_update_work = examples * passes
        self.training_work += self.latest_update_work

    def wants_evaluation(self, step: int, task: int, updates_left: int, cost: Cost, score: ScoreSamples) -> bool:
        """Whether to evaluate in full after this update. `task` is in training, for about `updates_left` more."""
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
        """Take note of a full evaluation of so many `examples`. `margins` has those of each task before `task`, if
        their test sets can be sampled."""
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
        self.baselines = {number: Baseline(values) for number, values in enumerate(margins, start=1)}
        for number, baseline in self.baselines.items():
            self.lowest[number] = np.minimum(self.lowest.get(number, baseline.correct), baseline.correct)

    def _is_within_budget(self, updates_left: int) -> bool:
        """Half of what the rest of the task will earn is lent in advance, so that tests are densest after a switch."""
        if self.budget is None:
            return True
        advance = self.latest_update_work * updates_left / 2
        return self.search_work < self.budget * (self.training_work + advance)

    def _note_test(self, step: int, task: int) -> None:
        if task > 1:
            self.stride = max(self.stride, step - self.tested_step)
        self.tested_step = step

    def _finds_new_low(self, step: int, cost: Cost, score: ScoreSamples) -> bool:
        rng = generator(0, "search", step)  # a stream of its own, so that training and resuming are unaffected
        undecided = {}
        for task, baseline in self.baselines.items():
            # Successive steps need samples of similar sizes, and each doubling costs another call of the model.
            first_size = max(SMALLEST_SAMPLE, self.sample_sizes.get(task, 0) // 2)
            undecided[task] = Sample(baseline, first_size, rng)
        self.search_work += cost.per_step
        while undecided:
            added = {task: sample.grow() for task, sample in undecided.items()}
            count = sum(map(len, added.values()))
            self.examples_scored += count
            self.search_work += cost.per_example * count
            for task, margins in zip(added, list(score(added)), strict=True):
                if margins is None:
                    return True
                sample = undecided[task]
                sample.margins[:, added[task]] = margins
                self.sample_sizes[task] = sample.size
                lower, upper = sample.bounds()
                threshold = self.lowest[task] - TOLERANCE / 100 * len(sample.priorities)
                if (upper < threshold).any():
                    return True
                if (lower >= threshold).all():
                    del undecided[task]
                if sample.is_whole:  # a fresher baseline makes the next tests cheaper
                    self.baselines[task] = Baseline(sample.margins)
        return False

    def summary(self) -> SearchSummary:
        share = self.examples_scored / self.examples_at_every_step if self.examples_at_every_step else None
        return {"tolerance": TOLERANCE, "stride": self.stride or None, "share": share, "steps": list(self.found)}

    def state_dict(self) -> dict[str, Any]:
        """Plain values, which `torch.load` accepts by default."""
        state = {name: copy(value) for name, value in vars(self).items() if name != "budget"}
        state["baselines"] = {task: baseline.margins.tolist() for task, baseline in self.baselines.items()}
        state["lowest"] = {task: counts.tolist() for task, counts in self.lowest.items()}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update({name: copy(value) for name, value in state.items()})
        self.baselines = {task: Baseline(np.array(values, np.float32)) for task, values in state["baselines"].items()}
        self.lowest = {task: np.array(counts) for task, counts in state["lowest"].items()}
