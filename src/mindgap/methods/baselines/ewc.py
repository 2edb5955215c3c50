"""Elastic Weight Consolidation (Kirkpatrick et al. 2017), their equation 3 with one term for each finished task."""

import numpy as np
import torch
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part
from mindgap.models.eval_mode import eval_mode


class EWC(Part):
    """Adds λ/2 · Σ F (θ − θ*)², where F is the diagonal of the Fisher information on `rows` rows of the task.

    The tasks' terms add up to one quadratic and a constant, so it keeps one F and one θ* however many there are."""

    def __init__(self, strength: float = 10.0, rows: int = 1000) -> None:
        self.strength, self.rows = strength, rows

    def setup(self) -> None:
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.fisher: list[Tensor] = []
        self.anchors: list[Tensor] = []

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        if not self.fisher:
            return None
        terms = zip(self.fisher, self.weights, self.anchors, strict=True)
        return self.strength / 2 * torch.stack([(f * (now - then).square()).sum() for f, now, then in terms]).sum()

    def end_task(self, task: int) -> None:
        if task == len(self.context.order.timeline.steps):
            return
        if not self.fisher:
            self.fisher, self.anchors = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        for total, anchor, own, weight in zip(self.fisher, self.anchors, self._fisher(task), self.weights, strict=True):
            total += own
            anchor.lerp_(weight.detach(), (own / total).nan_to_num(1.0))

    def _fisher(self, task: int) -> list[Tensor]:
        """With random signs s, the gradient of Σ s √p log p has the mean square Σ p (∇ log p)²: one pass for a row."""
        drawn = np.resize(self.rng.permutation(self.context.train.rows(task)), self.rows)  # a small task's, repeated
        sums = [torch.zeros_like(weight) for weight in self.weights]
        with eval_mode(self.model), torch.enable_grad():
            for row in drawn[:, None]:
                log_p = self.logits(self.model(self.context.train.fetch(row)[0]))[0].log_softmax(dim=0)
                signs = torch.from_numpy(self.rng.choice([-1, 1], len(log_p))).to(log_p.device)
                score = (signs * (log_p.detach() / 2).exp() * log_p).sum()
                gradients = torch.autograd.grad(score, self.weights, materialize_grads=True)
                for total, gradient in zip(sums, gradients, strict=True):
                    total.addcmul_(gradient, gradient)
        return [total / len(drawn) for total in sums]
