"""Distillation from a moving average of the network itself (Tarvainen and Valpola 2017; Michel et al. 2024)."""

from torch import Tensor

from mindgap.methods.averaging import copy_for_averaging, latest_update_weight, parameters_and_buffers, update_average
from mindgap.methods.context import Batch
from mindgap.methods.losses import distillation_divergence
from mindgap.methods.parts import Part


class MeanTeacher(Part):
    """Keeps the predictions on replayed examples close to those of a teacher, which has the averaged weights.

    The network soon fits the memory's labels perfectly, and their loss then holds nothing in place. The teacher's soft
    targets still do.

    Args:
        strength: The weight of the distillation term.
        temperature: The temperature that softens both models' probabilities. The term is multiplied by its square.
        decay: The decay of the teacher's moving average.
    """

    def __init__(self, strength: float = 1.0, temperature: float = 2.0, decay: float = 0.99) -> None:
        self.strength = strength
        self.temperature = temperature
        self.decay = decay

    def setup(self) -> None:
        """Start the teacher as a copy of the model."""
        self.teacher = copy_for_averaging(self.model).eval()

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """Update the teacher, and return the distillation term of the replayed examples, or None if there are none."""
        model_was_loaded = self.context.order.timeline.known_task_count > 0
        update_weight = latest_update_weight(self.decay, batch.step + 1, model_was_loaded)
        update_average(parameters_and_buffers(self.teacher), parameters_and_buffers(self.model), update_weight)

        first_replayed = batch.incoming_count
        if first_replayed == len(batch.rows):
            return None
        student_logits = self.logits(outputs[first_replayed:])
        teacher_logits = self.logits(self.teacher(batch.inputs[first_replayed:]))
        divergence = distillation_divergence(student_logits, teacher_logits, self.temperature)
        return self.strength * self.temperature**2 * divergence
