"""Where a failed update's loss comes from."""

import numpy as np

from mindgap.deploy.gate.limits import Outcome
from mindgap.deploy.gate.predictions import Answers
from mindgap.deploy.gate.scoring import Scorer
from mindgap.run.interpolation import MAX_ROWS, Explanation, Weights, put_back
from mindgap.support.randomness import generator


def explain(scorer: Scorer, answers: Answers, failed: Outcome) -> Explanation:
    rows = np.sort(generator(0, "explanation").permutation(failed.worst.members)[:MAX_ROWS])
    at_lowest = failed.name == "max_dip" and "lowest" in scorer.switch
    earlier, updated = scorer.before, scorer.switch["lowest"] if at_lowest else scorer.after

    def is_right(weights: Weights) -> np.ndarray:
        return scorer.answers(weights, scorer.features(weights, rows)) == np.array(scorer.kept.test.index.labels)[rows]

    def loss(weights: Weights) -> float:
        now = is_right(weights)
        return 100 * float(np.mean(was_right & ~now) if failed.name == "max_flips" else was_right.mean() - now.mean())

    was_right = (answers.before == answers.labels)[rows]
    parts = put_back(scorer.network, earlier, updated, loss)
    step = scorer.switch["lowest_step"] if at_lowest else None
    return Explanation(failed.worst.subject, len(rows), step, loss(updated), loss(earlier), parts)
