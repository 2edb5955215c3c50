"""Measure how often the gate's verdict is wrong under its default limits, on simulated predictions.

An update that is as good as the old model should pass, and the three harmful updates should not.
"""

from itertools import product

import numpy as np

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import judge
from mindgap.deploy.gate.table import PairedPredictions, Slices

TRIALS = 1000
ACCURACY = 0.85  # of the old model
CHURN = 0.01  # in every update, this fraction of the examples turns wrong by chance, and as many turn right
ACCURACY_DROP = 0.05
DAMAGED_SIZE = 40  # the number of examples in a damaged class or slice
SLICE_COUNT = 20

HARMLESS = "as good as before"
LESS_ACCURATE = "loses 5 points"
DAMAGES_A_CLASS = "loses half a class"
DAMAGES_A_SLICE = "loses half a slice"
CASES = (HARMLESS, LESS_ACCURATE, DAMAGES_A_CLASS, DAMAGES_A_SLICE)


def draw_groups(example_count: int, group_count: int, is_damaged: bool, rng: np.random.Generator) -> np.ndarray:
    """Return each example's class or slice. They are of equal size, but a damaged one has the first examples."""
    damaged_count = DAMAGED_SIZE if is_damaged else 0
    intact_groups = np.resize(np.arange(1 if is_damaged else 0, group_count), example_count - damaged_count)
    return np.concatenate([np.zeros(damaged_count, int), rng.permutation(intact_groups)])


def simulated_update_passes(case: str, example_count: int, class_count: int, rng: np.random.Generator) -> bool:
    """Draw a model's predictions before and after one kind of update, and return whether the gate passes it."""
    labels = draw_groups(example_count, class_count, case == DAMAGES_A_CLASS, rng)
    slices = draw_groups(example_count, SLICE_COUNT, case == DAMAGES_A_SLICE, rng)
    damaged_count = DAMAGED_SIZE if case in (DAMAGES_A_CLASS, DAMAGES_A_SLICE) else 0

    was_right = rng.random(example_count) < ACCURACY
    drop = ACCURACY_DROP if case == LESS_ACCURATE else 0
    chance_to_turn_wrong = np.full(example_count, (CHURN + drop) / ACCURACY)
    chance_to_turn_wrong[:damaged_count] = 0.5
    chance_to_turn_right = CHURN / (1 - ACCURACY)
    flips = rng.random(example_count) < np.where(was_right, chance_to_turn_wrong, chance_to_turn_right)
    is_right = was_right ^ flips

    wrong_classes = (labels + 1) % class_count
    before = np.where(was_right, labels, wrong_classes)
    after = np.where(is_right, labels, wrong_classes)
    tasks = np.ones(example_count, int)
    class_names = [str(label) for label in range(class_count)]
    country = Slices(slices, [str(number) for number in range(SLICE_COUNT)])
    predictions = PairedPredictions([], tasks, labels, before, after, class_names, slices={"country": country})
    return judge(Evidence(["all"], predictions), {}).verdict == "PASSED"


def main() -> None:
    """Print a table of how often each kind of update passes, for several sizes of the test set."""
    print(f"Percent of {TRIALS} trials that pass\n| Test examples | Classes | {' | '.join(CASES)} |")
    for example_count, class_count in product((400, 4000), (2, 7, 77)):
        rng = np.random.default_rng([example_count, class_count])
        cells = []
        for case in CASES:
            passed = [simulated_update_passes(case, example_count, class_count, rng) for _ in range(TRIALS)]
            cells.append(f"{100 * np.mean(passed):.1f}")
        print(f"| {example_count:,} | {class_count} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
