"""A short distillation from two teachers: the old model on old examples, and the updated model on new ones."""

from collections.abc import Callable

import torch
from torch import nn

from mindgap.methods.calls import eager_eval_mode
from mindgap.methods.protect.outputs import StoredDistribution
from mindgap.methods.repair.teacher import Teacher
from mindgap.models.classifier import MASKED_SCORE

# Each tensor's learning rate is this share of the root mean square of its update, so no model needs its own rate.
RELATIVE_RATE = 0.03
WARMUP_SHARE = 0.1


def record_targets(model: nn.Module, teacher: Teacher) -> list[StoredDistribution]:
    """Load a teacher's weights into the model, and return its predictions for each of its batches.

    They are stored as a Stabilizer stores them, so the teachers need not stay on the device beside the student.
    """
    teacher.load_into(model)
    targets = []
    with eager_eval_mode(model):
        for batch in teacher.batches:
            logits = teacher.compute_logits(batch)
            if teacher.unknown_classes is not None:
                logits = logits.masked_fill(teacher.unknown_classes.to(logits.device), MASKED_SCORE)
            targets.append(StoredDistribution.from_scores(logits))
    return targets


def distill(
    model: nn.Module,
    old: Teacher,
    new: Teacher,
    targets: tuple[list[StoredDistribution], list[StoredDistribution]],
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
            with torch.enable_grad():
                logits = teacher.compute_logits(teacher.batches[step])
                loss = teacher.importance * teacher_targets[step].distance(logits)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        report_progress((step + 1) / steps)
