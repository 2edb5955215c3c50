"""Checks that running a model has not changed it, and the comparisons of weights and outputs that they rest on."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mindgap.models.classifier import is_masked
from mindgap.models.eval_mode import eval_mode
from mindgap.models.shards import local_shard, reshard
from mindgap.support.errors import UserError

Outputs = TypeVar("Outputs")

SAMPLED_VALUES = 32  # entries of each weight that are compared in order to notice a change
# Differences up to these shares of the largest output count as rounding errors.
TOLERANCE_32_BITS = 1e-4
TOLERANCE_16_BITS = 0.03


def evaluate_and_require_no_change(model: nn.Module, run: Callable[[], Outputs]) -> Outputs:
    """Call `run` twice in eval mode and return its outputs. Raise if that has changed the model's weights or outputs.

    `eval_mode` undoes the changes that it knows of, and this notices the others. Make it the first evaluation of a
    model, because some damage is done only once.
    """
    reshard(model)
    checksums_before = weight_checksums(model)
    with eval_mode(model):
        first_outputs = run()
    with eval_mode(model):  # This starts from the same random state.
        second_outputs = run()

    if changed_weight := first_changed_weight(checksums_before, model):
        raise UserError(
            f"The model changes {changed_weight} even in eval mode, so evaluating it would change its training."
        )
    if not _have_equal_tensors(second_outputs, first_outputs, model):
        raise UserError(
            "Evaluating this model changes its outputs: it gave other ones the second time, on the same examples. "
            "A layer or a hook changes something in eval mode that mindgap cannot undo, such as an attribute of "
            "another object. Keep that state in a buffer or an attribute of the module itself."
        )
    return first_outputs


def _have_equal_tensors(actual: object, expected: object, model: nn.Module) -> bool:
    """Return whether two outputs, which may be nested, hold the same floating-point tensors up to rounding."""

    def float_tensors(outputs: object) -> list[Tensor]:
        leaves = [getattr(leaf, "logits", leaf) for leaf in tree_leaves(outputs)]
        return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]

    pairs = zip(float_tensors(actual), float_tensors(expected), strict=False)
    return all(equal_up_to_rounding(one, other, model) for one, other in pairs)


def equal_up_to_rounding(actual: Tensor, expected: Tensor, model: nn.Module) -> bool:
    """Return whether two outputs differ by no more than the rounding of the model's weights explains."""
    if actual.shape != expected.shape:
        return False
    if not actual.numel():
        return True
    has_low_precision = any(weight.element_size() < 4 for weight in model.parameters())
    tolerance = TOLERANCE_16_BITS if has_low_precision else TOLERANCE_32_BITS
    actual = actual.float().nan_to_num(0, 0, 0)
    expected = expected.float().nan_to_num(0, 0, 0)
    # A masked class has a huge negative score, which says nothing about the size of the rounding errors.
    largest_output = expected.where(~is_masked(expected), 0).abs().max()
    return bool(torch.isclose(actual, expected, rtol=tolerance, atol=tolerance * float(largest_output)).all())


def weight_checksums(model: nn.Module) -> dict[str, list[float]]:
    """Return a few numbers for each parameter and buffer by name, to detect later whether something has written to it.

    They are some of its entries, which show a new order, and its sum, which shows changes to the others.
    """
    weights = dict(chain(model.named_parameters(), model.named_buffers()))
    checksums = sample_weights_by_name(weights)
    for name, checksum in checksums.items():
        values = local_shard(weights[name])
        with suppress(RuntimeError):  # Some 8-bit types have no sum.
            # In its own type, the sum needs no wider copy of the tensor. An integer one may wrap around.
            checksum.append(values.sum(dtype=values.dtype).real.nan_to_num().item())
    return checksums


def sample_weights_by_name(weights: Mapping[str, Tensor]) -> dict[str, list[float]]:
    """Return some evenly spaced entries of each tensor. Lazy, offloaded and sparse tensors are left out."""
    samples = {}
    for name, weight in weights.items():
        if not nn.parameter.is_lazy(weight):
            with suppress(RuntimeError):
                samples[name] = sample_weight_values([weight])[0].nan_to_num().tolist()
    return samples


def first_changed_weight(before: Mapping[str, list[float]], model: nn.Module) -> str | None:
    """Return the name of the first parameter or buffer that has changed since `weight_checksums` gave `before`."""
    for name, checksum in weight_checksums(model).items():
        if name in before and before[name] != checksum:
            return name
    return None


def sample_weight_values(weights: Iterable[Tensor]) -> Tensor:
    """Return a (weights, SAMPLED_VALUES) matrix of evenly spaced entries from this process's shard of each weight."""
    shards = [shard if shard.numel() else shard.new_zeros(1) for shard in map(local_shard, weights)]
    if not shards:
        shards = [torch.zeros(1)]
    # `take` would be plainer, but Apple's GPUs do not have it.
    samples = [torch.atleast_1d(shard)[_evenly_spaced_indices(shard.shape, shard.device)] for shard in shards]
    return torch.stack([sample.real.float().to(shards[0].device) for sample in samples])


@cache
def _evenly_spaced_indices(shape: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    """Return the positions of `SAMPLED_VALUES` entries of a tensor, as one vector of indices for each dimension."""
    with torch.inference_mode(False):  # The cached tensors have to be usable outside inference mode too.
        flat_indices = torch.arange(SAMPLED_VALUES) * (shape.numel() - 1) // (SAMPLED_VALUES - 1)
        return tuple(indices.to(device) for indices in torch.unravel_index(flat_indices, shape or (1,)))
