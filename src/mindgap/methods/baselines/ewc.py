"""Elastic Weight Consolidation (Kirkpatrick et al. 2017), equation 3 of the paper, with a term for each old task."""

import numpy as np
import torch
from torch import Tensor

from mindgap.methods.context import Batch
from mindgap.methods.parts import Part
from mindgap.models.eval_mode import eval_mode


class EWC(Part):
    """EWC, which penalises moving the weights that mattered to earlier tasks.

    Each finished task adds λ/2 · Σ F (θ − θ*)² to the loss. The sum runs over the weights θ. The anchors θ* are their
    values at the end of that task, and F is the diagonal of the Fisher information on that task.

    The tasks' terms add up to one quadratic plus a constant. So only one F and one θ* are stored: the sum of the tasks'
    F, and the mean of their θ* weighted by F.

    Args:
        strength: The weight λ of the penalty.
        rows: The number of examples of a task from which F is estimated.
    """

    def __init__(self, strength: float = 10.0, rows: int = 1000) -> None:
        self.strength = strength
        self.rows = rows

    def setup(self) -> None:
        """List the trainable weights. F and θ* get one tensor of the same shape for each, when a task ends."""
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.fisher: list[Tensor] = []
        self.anchors: list[Tensor] = []

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """Return the penalty for moving the weights from their anchors, or None during the first task."""
        if not self.fisher:
            return None
        penalties = [
            (fisher * (weight - anchor).square()).sum()
            for fisher, weight, anchor in zip(self.fisher, self.weights, self.anchors, strict=True)
        ]
        return self.strength / 2 * torch.stack(penalties).sum()

    def end_task(self, task: int) -> None:
        """Add the task's Fisher information to the total, and move the anchors towards the current weights."""
        is_last_task = task == len(self.context.order.timeline.steps)
        if is_last_task:
            return
        if not self.fisher:
            self.fisher = [torch.zeros_like(weight) for weight in self.weights]
            self.anchors = [torch.zeros_like(weight) for weight in self.weights]
        estimates = self._estimate_fisher(task)
        for total, anchor, estimate, weight in zip(self.fisher, self.anchors, estimates, self.weights, strict=True):
            total += estimate
            anchor.lerp_(weight.detach(), (estimate / total).nan_to_num(1.0))

    def _estimate_fisher(self, task: int) -> list[Tensor]:
        """Return the diagonal of the Fisher information on a task's examples, as one tensor for each weight.

        For one example with predicted class probabilities p, it is Σ p (∇ log p)², summed over the classes. That would
        take a backward pass for each class. With a random sign s for each class, the square of Σ s √p ∇ log p has the
        same expected value, and takes only one.
        """
        shuffled = self.rng.permutation(self.context.train.rows(task))
        indices = np.resize(shuffled, self.rows)  # the examples of a small task are repeated
        squared_gradient_sums = [torch.zeros_like(weight) for weight in self.weights]
        with eval_mode(self.model), torch.enable_grad():
            for single_index in indices[:, None]:
                inputs, _ = self.context.train.fetch(single_index)
                log_probs = self.logits(self.model(inputs))[0].log_softmax(dim=0)  # (classes,)
                signs = torch.from_numpy(self.rng.choice([-1, 1], len(log_probs))).to(log_probs.device)
                root_probs = (log_probs.detach() / 2).exp()
                objective = (signs * root_probs * log_probs).sum()
                gradients = torch.autograd.grad(objective, self.weights, materialize_grads=True)
                for total, gradient in zip(squared_gradient_sums, gradients, strict=True):
                    total.addcmul_(gradient, gradient)
        return [total / len(indices) for total in squared_gradient_sums]
