"""The training of iCaRL (Rebuffi et al. 2017), which is Algorithm 3 of the paper. Its memory is `Herding`."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.methods.context import Batch
from mindgap.methods.losses import SigmoidLoss
from mindgap.methods.parts import Part
from mindgap.support.errors import UserError


class ICaRLDistillation(Part):
    """Replaces the old classes' targets in a `SigmoidLoss` by the outputs of the model from before this task.

    A class that the current task has too, as under rotation, keeps its label as the target.
    """

    def setup(self) -> None:
        """Start without a teacher, and raise unless the run has the loss that this part modifies."""
        if not isinstance(self.criterion, SigmoidLoss):
            raise UserError("parts=[icarl] changes the targets of loss=sigmoid, so it needs that loss.")
        self.teacher: nn.Module | None = None

    def start_task(self, task: int) -> None:
        """From the second task on, freeze a copy of the model as the teacher, and note which classes are old."""
        if task == 1:
            return
        self.teacher = copy.deepcopy(self.model).eval().requires_grad_(False)
        classes_by_task = self.context.train.classes_by_task(self.context.classes)
        self.is_old_class = classes_by_task[: task - 1].any(dim=0) & ~classes_by_task[task - 1]

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """Return what the loss gains when the old classes' targets change from the labels to the teacher's outputs.

        The binary cross-entropy of a logit z with a target t is softplus(z) − t·z. So changing the target from y to q
        adds (y − q)·z.
        """
        if self.teacher is None:
            return None
        teacher_targets = self.teacher(batch.inputs).float().sigmoid()
        label_targets = F.one_hot(batch.labels, outputs.shape[1])
        changes = torch.where(self.is_old_class, (label_targets - teacher_targets) * outputs.float(), 0)
        return self.criterion.mean(changes.sum(dim=1), batch.replayed)
