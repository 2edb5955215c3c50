"""Learning without Forgetting (Li and Hoiem 2017), their equations 2 to 4, on one head."""

import copy

from torch import Tensor, nn

from mindgap.methods.context import Batch
from mindgap.methods.losses import softened_divergence
from mindgap.methods.parts import Part


class LwF(Part):
    """On the incoming rows, the earlier classes' probabilities at a `temperature` are held to those of the model as
    the last task left it. The paper's cross-entropy is this KL divergence and a constant."""

    def __init__(self, strength: float = 1.0, temperature: float = 2.0) -> None:
        self.strength, self.temperature = strength, temperature
        self.teacher: nn.Module | None = None

    def start_task(self, task: int) -> None:
        if task == 1:
            return
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)
        labels, first = self.context.train.labels.cpu(), self.context.train.bounds[task - 1]
        before, later = (own.bincount(minlength=self.context.classes) > 0 for own in (labels[:first], labels[first:]))
        is_loaded = self.context.order.timeline.known > 0  # so it may know classes that no row has
        self.earlier = (before | ~later if is_loaded else before).nonzero()[:, 0]

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        if self.teacher is None:
            return None
        incoming = batch.incoming
        then, now = (
            self.logits(own)[:, self.earlier.to(own.device)]
            for own in (self.teacher(incoming.inputs), outputs[: len(incoming.rows)])
        )
        return self.strength * softened_divergence(now, then, self.temperature)
