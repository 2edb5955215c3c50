"""Distillation from the network's own average (Tarvainen and Valpola 2017; Michel et al. 2024)."""

from torch import Tensor

from mindgap.methods.averaging import latest_share, start_average, tensors_of, update_average
from mindgap.methods.context import Batch
from mindgap.methods.losses import softened_divergence
from mindgap.methods.parts import Part


class MeanTeacher(Part):
    """On the replayed rows, the probabilities at a `temperature` are held to those of averaged weights.

    The network soon knows the memory's labels by heart, and then they hold nothing in place. These targets still do."""

    def __init__(self, strength: float = 1.0, temperature: float = 2.0, decay: float = 0.99) -> None:
        self.strength, self.temperature, self.decay = strength, temperature, decay

    def setup(self) -> None:
        self.teacher = start_average(self.model).eval()

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        share = latest_share(self.decay, batch.step + 1, self.context.order.timeline.known > 0)
        update_average(tensors_of(self.teacher), self.model, share)
        first = len(batch.incoming.rows)
        if first == len(batch.rows):
            return None
        own, taught = self.logits(outputs[first:]), self.logits(self.teacher(batch.inputs[first:]))
        return self.strength * self.temperature**2 * softened_divergence(own, taught, self.temperature)
