"""Finding the weights that a repair saves, for any kind of model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mindgap.deploy.gate.blend_search import BlendSearch
from mindgap.deploy.gate.blends import Blend, first_passing_blend
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS
from mindgap.methods.repair.distillation import distill, record_targets
from mindgap.methods.repair.proximal import take_proximal_step
from mindgap.methods.repair.teacher import Teacher
from mindgap.models.devices import true_fp32
from mindgap.run.interpolation import Weights, interpolate_weights
from mindgap.support.progress import stage

TeacherMaker = Callable[[], tuple[Teacher, Teacher] | None]

ENOUGH_GAIN = 0.9  # A distilled model that keeps this share of the gain is not compared with plain blends.
MAX_START_SHARE = 0.9
NOTHING_PASSES = "No repair both meets the limits and learns the new task, so nothing was written."


@dataclass(frozen=True)
class Repair:
    """The result of a search.

    Attributes:
        blends: Every model that was tried, starting with the whole update.
        best: The one that was chosen, or None if none passes.
        weights: That model's weights.
    """

    blends: list[Blend]
    best: Blend | None = None
    weights: Weights = field(default_factory=dict)

    @property
    def gain(self) -> float:
        """What the chosen model learned of the new task, or minus infinity if there is no such model."""
        return self.best.evidence.gain if self.best else -math.inf


def find_repair(search: BlendSearch, method: str, model: nn.Module, make_teachers: TeacherMaker) -> Repair:
    """Return the model that keeps the most of an update within the limits.

    An update that meets the limits is kept whole. Otherwise it is distilled, and the result is blended back towards the
    old model as far as the limits require. If that loses much of what was learned, plain blends compete with it.

    Args:
        search: The search among plain blends of the update.
        method: "distill", or "blend" to try only plain blends.
        model: The model that `search` evaluates. Its weights are overwritten.
        make_teachers: A function that returns the old and the new teacher, or None if they would have no examples.
    """
    with stage("Testing the update"):
        whole_update = search.evaluate_share(1.0)
    if whole_update.passes:
        return Repair([whole_update], whole_update, search.after)

    distilled = Repair([])
    if method == "distill":
        distilled = _repair_by_distilling(search, whole_update, model, make_teachers)
    if distilled.gain >= ENOUGH_GAIN * whole_update.evidence.gain:
        return replace(distilled, blends=[whole_update, *distilled.blends])

    with stage("Testing blends"):
        blended = _choose(search, search.run(whole_update))
    better = distilled if distilled.gain >= blended.gain else blended
    return replace(better, blends=[*blended.blends, *distilled.blends])


def _repair_by_distilling(
    search: BlendSearch, whole_update: Blend, model: nn.Module, make_teachers: TeacherMaker
) -> Repair:
    """Distil the update, and search among the blends of the result. Nothing is tried if nothing can be trained."""
    has_changed_weights = _train_only_changed_weights(model, search.before, search.after)
    teachers = make_teachers() if has_changed_weights else None
    if teachers is None:
        return Repair([])
    weights = _distill_weights(model, *teachers, _start_share(whole_update))
    distilled = replace(search, after=weights, is_distilled=True)
    with stage("Testing the distilled model"):
        return _choose(distilled, distilled.run())


def _choose(search: BlendSearch, blends: list[Blend]) -> Repair:
    """Return the repair that takes the first of a search's blends to pass."""
    best = first_passing_blend(blends)
    return Repair(blends, best, search.weights_of(best)) if best else Repair(blends)


def _start_share(whole_update: Blend) -> float:
    """Return about the largest share of an update that meets the limit on flips, which grow in proportion to it."""
    limits = {result.name: result.limit for result in whole_update.limit_results}
    limit = limits.get("max_flips", LIMIT_DEFINITIONS["max_flips"].default) or 0
    flips = sum(statistic.value for statistic in whole_update.evidence.flips)
    return min(MAX_START_SHARE, limit / flips) if flips else MAX_START_SHARE


def _train_only_changed_weights(model: nn.Module, before: Weights, after: Weights) -> bool:
    """Freeze every parameter that the update left as it was, and return whether any other remains."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.is_floating_point() and not before[name].equal(after[name]))
    return any(parameter.requires_grad for parameter in model.parameters())


def _distill_weights(model: nn.Module, old: Teacher, new: Teacher, start_share: float) -> Weights:
    """Distil from a good starting point, and return a copy of the resulting weights on the CPU.

    A network with BatchNorm starts from `start_share` of the update, and any other from the proximal step.
    """
    with true_fp32():
        with stage("Recording both models' predictions"):
            targets = record_targets(model, old), record_targets(model, new)
        if any(isinstance(module, _BatchNorm) for module in model.modules()):
            # Much of such an update is in the statistics. A blend then does better than the proximal step.
            model.load_state_dict(interpolate_weights(dict(old.weights), dict(new.weights), start_share), strict=False)
        else:
            with stage("Taking the proximal step") as report_progress:
                take_proximal_step(model, old, new, report_progress)
        with stage("Distilling") as report_progress:
            distill(model, old, new, targets, report_progress)
    state = model.state_dict()
    return {name: state[name].to("cpu", copy=True) for name in new.weights}
