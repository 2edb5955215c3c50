"""A short distillation from two teachers: the old model on old examples, and the updated model on new ones."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mindgap.methods.calls import eager_eval_mode
from mindgap.methods.losses import distillation_divergence
from mindgap.methods.repair.teacher import Teacher
from mindgap.models.classifier import MASKED_SCORE

# Each tensor's learning rate is this share of the root mean square of its update, so no model needs its own rate.
RELATIVE_RATE = 0.03
WARMUP_SHARE = 0.1
# A teacher's prediction is stored as its likeliest classes and the total of the others. The teachers then need not stay
# on the device beside the student.
MAX_STORED_CLASSES = 256


class Targets(NamedTuple):
    """A teacher's predictions for one batch.

    Attributes:
        classes: Each prediction's likeliest classes, of shape (predictions, k). None if all classes are stored.
        logits: The logits of those classes, followed by one logit for all of the others together.
    """

    classes: Tensor | None
    logits: Tensor


def record_targets(model: nn.Module, teacher: Teacher) -> list[Targets]:
    """Load a teacher's weights into the model, and return its predictions for each of its batches."""
    teacher.load_into(model)
    targets = []
    with eager_eval_mode(model):
        for batch in teacher.batches:
            logits = teacher.compute_logits(batch)
            if teacher.unknown_classes is not None:
                logits = logits.masked_fill(teacher.unknown_classes.to(logits.device), MASKED_SCORE)
            classes = logits.topk(MAX_STORED_CLASSES).indices if logits.shape[1] > MAX_STORED_CLASSES else None
            targets.append(Targets(classes, _pool_other_classes(logits, classes)))
    return targets


def distill(
    model: nn.Module,
    old: Teacher,
    new: Teacher,
    targets: tuple[list[Targets], list[Targets]],
    report_progress: Callable[[float], None],
) -> None:
    """Train the model's trainable parameters towards both teachers, with one batch of each in a step.

    The model stays in eval mode, so there is no dropout and BatchNorm keeps its statistics.

    Args:
        model: The student.
        old: The old model with old examples.
        new: The updated model with new examples.
        targets: What `record_targets` gives for those two.
        report_progress: A function that receives the share that is done.
    """
    groups = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            typical_change = float((new.weights[name] - old.weights[name]).square().mean().sqrt())
            groups.append({"params": [parameter], "lr": RELATIVE_RATE * typical_change})
    optimizer = torch.optim.Adam(groups, fused=True)
    steps = len(old.batches)
    warmup_steps = 1 + WARMUP_SHARE * steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup_steps, 1 - step / steps)
    )

    model.eval()
    for step in range(steps):
        for teacher, teacher_targets in zip((old, new), targets, strict=True):
            classes, teacher_logits = teacher_targets[step]
            with torch.enable_grad():
                logits = _pool_other_classes(teacher.compute_logits(teacher.batches[step]), classes)
                loss = teacher.importance * distillation_divergence(logits, teacher_logits, temperature=1)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        report_progress((step + 1) / steps)


def _pool_other_classes(logits: Tensor, classes: Tensor | None) -> Tensor:
    """Return the logits of each prediction's `classes`, and one more logit that stands for all of the others."""
    if classes is None:
        return logits
    others = logits.scatter(1, classes, -torch.inf).logsumexp(dim=1, keepdim=True)
    return torch.cat([logits.gather(1, classes), others], dim=1)
