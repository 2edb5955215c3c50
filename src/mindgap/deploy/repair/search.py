"""Finding the weights that a repair saves, for any kind of model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mindgap.deploy.gate.blend_search import BlendSearch
from mindgap.deploy.gate.blends import Blend, first_passing_blend
from mindgap.methods.repair.distillation import distill, record_targets
from mindgap.methods.repair.proximal import take_proximal_step
from mindgap.methods.repair.teacher import Teacher
from mindgap.run.hardware import true_fp32
from mindgap.run.interpolation import Weights, interpolate_weights
from mindgap.support.progress import stage

# With BatchNorm, much of an update is in the statistics. Distilling from a blend with this share of the update then
# does better than distilling after the proximal step, and takes half the time.
START_WITH_BATCHNORM = 0.25
NOTHING_PASSES = "No repair both meets the limits and learns the new task, so nothing was written."


@dataclass(frozen=True)
class Repair:
    """The result of a search.

    Attributes:
        blends: Every model that was tried, in the order in which they are preferred.
        best: The first of them that passes, or None if none does.
        weights: That model's weights.
    """

    blends: list[Blend]
    best: Blend | None = None
    weights: Weights = field(default_factory=dict)


def find_repair(
    search: BlendSearch, method: str, model: nn.Module, make_teachers: Callable[[], tuple[Teacher, Teacher] | None]
) -> Repair:
    """Return the model that keeps the most of an update within the limits.

    An update that meets the limits is kept whole. Otherwise it is distilled, and the result is blended back towards the
    old model as far as the limits require. Plain blends of the update are the last resort.

    Args:
        search: The search among plain blends of the update.
        method: "distill", or "blend" to try only plain blends.
        model: The model that `search` evaluates. Its weights are overwritten.
        make_teachers: A function that returns the old and the new teacher, or None if they would have no examples.
    """
    blends = []
    if method == "distill":
        with stage("Testing the update"):
            whole_update = search.evaluate_share(1.0)
        if whole_update.passes:
            return Repair([whole_update], whole_update, search.after)
        has_changed_weights = _train_only_changed_weights(model, search.before, search.after)
        if has_changed_weights and (teachers := make_teachers()):
            distilled = replace(search, after=_distill_weights(model, *teachers), is_distilled=True)
            with stage("Testing the distilled model"):
                blends = distilled.run()
            if best := first_passing_blend(blends):
                return Repair([whole_update, *blends], best, distilled.weights_of(best))

    with stage("Testing blends"):
        blends += search.run()
    best = first_passing_blend(blends)
    return Repair(blends, best, search.weights_of(best)) if best else Repair(blends)


def _train_only_changed_weights(model: nn.Module, before: Weights, after: Weights) -> bool:
    """Freeze every parameter that the update left as it was, and return whether any other remains."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.is_floating_point() and not before[name].equal(after[name]))
    return any(parameter.requires_grad for parameter in model.parameters())


def _distill_weights(model: nn.Module, old: Teacher, new: Teacher) -> Weights:
    """Distil from a good starting point, and return a copy of the resulting weights on the CPU."""
    with true_fp32():
        with stage("Recording both models' predictions"):
            targets = record_targets(model, old), record_targets(model, new)
        if any(isinstance(module, _BatchNorm) for module in model.modules()):
            model.load_state_dict(
                interpolate_weights(dict(old.weights), dict(new.weights), START_WITH_BATCHNORM), strict=False
            )
        else:
            with stage("Taking the proximal step") as report_progress:
                take_proximal_step(model, old, new, report_progress)
        with stage("Distilling") as report_progress:
            distill(model, old, new, targets, report_progress)
    state = model.state_dict()
    return {name: state[name].to("cpu", copy=True) for name in new.weights}
