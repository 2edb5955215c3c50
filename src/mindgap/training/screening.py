"""An evaluator that computes only the test rows whose verdict is in doubt."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.methods.readouts import Scorer
from mindgap.training.evaluators import Evaluator, Scored

SENTINEL_STRIDE = 20
SKETCH_WIDTH = 64
FIRST_CLOSE_CALLS = 300
SAFETY = 1.5


def _margins(scores: Tensor, labels: Tensor) -> Tensor:
    """The label's score minus the best other: positive where the answer is right."""
    own = labels[:, None]
    return scores.gather(1, own)[:, 0] - scores.scatter(1, own, -torch.inf).amax(dim=1)


@dataclass
class Anchor:
    """One task's last full evaluation."""

    scores: Tensor  # (rows, classes)
    sketch: Tensor  # (rows, SKETCH_WIDTH + 1): a random projection of the features, and a column of ones
    sentinels: Tensor  # row numbers
    solver: Tensor  # the pseudo-inverse of the sentinels' sketch
    looks: int = 1  # since the anchor was made, itself included
    rows_spent: int = 0

    @classmethod
    def of(cls, scores: Tensor, sketch: Tensor, labels: Tensor) -> "Anchor":
        # Sentinels span every class and, within it, every margin: a whole class can fall while close calls stand still.
        by_class = np.lexsort((_margins(scores, labels).numpy(), labels.numpy()))
        sorted_labels = labels.numpy()[by_class]
        rank_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
        sentinels = torch.from_numpy(by_class[rank_in_class % SENTINEL_STRIDE == 0])
        sketch = torch.cat([sketch, torch.ones(len(labels), 1)], dim=1)
        return cls(scores, sketch, sentinels, torch.linalg.pinv(sketch[sentinels].double(), rtol=1e-5).float())

    def forecast(self, sentinel_scores: Tensor) -> Tensor:
        """Every row's scores, by regressing the sentinels' change on their old features."""
        return self.scores + self.sketch @ (self.solver @ (sentinel_scores - self.scores[self.sentinels]))


class ScreenedEvaluator(Evaluator):
    """A few updates move all rows' scores in nearly the same few ways, so a spread of sentinel rows foretells the rest.

    Every look computes the sentinels and the closest calls of that forecast, and sees by how much it erred on them. It
    goes on to clearer rows until the next one's margin is `SAFETY` times the largest error. In a collapse the errors
    are large, so all rows are computed, as they always are at a task's end."""

    path = "screened"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.anchors: dict[int, Anchor] = {}
        width = self.network.backbone.width
        self.projection = torch.randn(width, SKETCH_WIDTH, generator=torch.Generator().manual_seed(0)) / width

    def predict_task(
        self, task: int, backbone: nn.Module, scorers: dict[str, Scorer], task_end: bool
    ) -> dict[str, Scored]:
        rows = self.test.rows(task)
        labels, anchor = self.test.labels[rows], self.anchors.get(task)
        scores, sketch = torch.empty(len(rows), len(self.network.classes)), torch.empty(len(rows), SKETCH_WIDTH)
        outputs: dict[str, Scorer] = {"scores": self.network.scores, "sketch": lambda found: found @ self.projection}

        def compute(chosen: Tensor) -> Tensor:
            found, sketch[chosen] = self.scores(rows[chosen.numpy()], backbone, outputs).values()
            scores[chosen] = found
            return found

        if anchor is None or task_end:
            compute(torch.arange(len(rows)))
        else:
            forecast, sentinels = anchor.forecast(compute(anchor.sentinels)), len(anchor.sentinels)
            expected = _margins(forecast, labels).nan_to_num()
            clearance, order = expected.abs().index_fill(0, anchor.sentinels, -1).sort(stable=True)
            done, needed = sentinels, sentinels + FIRST_CLOSE_CALLS
            while done < needed:
                compute(order[done:needed])
                done, known = needed, order[:needed]
                error = ((expected[known] - _margins(scores[known], labels[known])) * expected[known].sign()).max()
                needed = int(torch.searchsorted(clearance, SAFETY * error, right=True))
                # Once a look costs more than the average since the anchor, a new anchor is the cheaper way on.
                if max(done, needed) * anchor.looks > len(rows) + anchor.rows_spent:
                    needed = len(rows)
            if done < len(rows):
                anchor.looks, anchor.rows_spent = anchor.looks + 1, anchor.rows_spent + done
                scores[order[done:]] = forecast[order[done:]]
                return dict.fromkeys(scorers, Scored(scores.argmax(dim=1), None))
        self.anchors[task] = Anchor.of(scores, sketch, labels)
        return dict.fromkeys(scorers, self.scored(task, scores, self.network.scores))

    def state_dict(self) -> dict[Any, Any]:
        return {task: vars(anchor) for task, anchor in self.anchors.items()}

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        self.anchors = {task: Anchor(**fields) for task, fields in state.items()}
