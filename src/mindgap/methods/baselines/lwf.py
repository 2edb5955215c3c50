"""Learning without Forgetting (Li and Hoiem 2017), equations 2 to 4 of the paper, with one head for all tasks."""

import copy

from torch import Tensor, nn

from mindgap.methods.context import Batch
from mindgap.methods.losses import distillation_divergence
from mindgap.methods.parts import Part


class LwF(Part):
    """LwF, which keeps the old classes' probabilities on new data close to those of the model before this task.

    The term is a KL divergence, which differs from the paper's cross-entropy only by a constant.

    Args:
        strength: The weight of the distillation term.
        temperature: The temperature that softens both models' probabilities.
    """

    def __init__(self, strength: float = 1.0, temperature: float = 2.0) -> None:
        self.strength = strength
        self.temperature = temperature
        self.teacher: nn.Module | None = None

    def start_task(self, task: int) -> None:
        """From the second task on, freeze a copy of the model as the teacher, and note which classes it knows."""
        if task == 1:
            return
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)

        labels = self.context.train.labels.cpu()
        first_of_task = self.context.train.bounds[task - 1]
        is_old_class = labels[:first_of_task].bincount(minlength=self.context.classes) > 0
        model_was_loaded = self.context.order.timeline.known_task_count > 0
        if model_was_loaded:  # it may also know classes of which the data have no example
            is_still_to_come = labels[first_of_task:].bincount(minlength=self.context.classes) > 0
            is_old_class |= ~is_still_to_come
        # These are the old classes' indices. Checkpoints store this name.
        self.earlier = is_old_class.nonzero()[:, 0].to(self.context.train.labels.device)

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """Return the distillation term over the old classes of the incoming examples, or None without a teacher."""
        if self.teacher is None:
            return None
        incoming = batch.incoming
        old_classes = self.earlier.to(outputs.device)
        teacher_logits = self.logits(self.teacher(incoming.inputs))[:, old_classes]  # (examples, old classes)
        student_logits = self.logits(outputs[: len(incoming.rows)])[:, old_classes]
        return self.strength * distillation_divergence(student_logits, teacher_logits, self.temperature)
