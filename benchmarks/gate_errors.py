"""How often the gate is wrong, under its default limits, on simulated answers whose truth is known."""

import numpy as np

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import judge
from mindgap.deploy.gate.predictions import Answers

TRIALS, ACCURACY, CHURN, CLASS_ROWS = 1000, 0.85, 0.01, 40
CASES = ("as good as before", "loses 5 points", "loses half a class")


def passes(case: str, rows: int, classes: int, rng: np.random.Generator) -> bool:
    """The classes are of equal size, but for the first, which has 40 rows where half of it is lost."""
    first = CLASS_ROWS * (case == CASES[2])
    labels = np.concatenate([np.zeros(first, int), np.resize(np.arange(bool(first), classes), rows - first)])
    was_right, loss = rng.random(rows) < ACCURACY, np.full(rows, (CHURN + 0.05 * (case == CASES[1])) / ACCURACY)
    loss[:first] = 0.5
    is_right = was_right ^ (rng.random(rows) < np.where(was_right, loss, CHURN / (1 - ACCURACY)))
    before, after = (np.where(right, labels, (labels + 1) % classes) for right in (was_right, is_right))
    answers = Answers([], np.ones(rows, int), labels, before, after, list(map(str, range(classes))))
    return judge(Evidence(["all"], answers), {}).verdict == "PASSED"


if __name__ == "__main__":
    print(f"Percent of {TRIALS} trials that pass\n| Test rows | Classes | {' | '.join(CASES)} |")
    for rows, classes in ((400, 7), (400, 77), (4000, 7), (4000, 77)):
        rng = np.random.default_rng([rows, classes])
        shares = [100 * np.mean([passes(case, rows, classes, rng) for _ in range(TRIALS)]) for case in CASES]
        print(f"| {rows:,} | {classes} | {' | '.join(f'{share:.1f}' for share in shares)} |", flush=True)
