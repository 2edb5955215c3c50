"""Checking and computing the torchmetrics objects that a user gives to a Watcher."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from torchmetrics.text import Perplexity

from mindgap.loops.evaluation.label_alignment import PREDICT_HINT
from mindgap.metrics.measures import KL
from mindgap.support.errors import UserError

# Metrics by name. Each may come with the direction that is better: "higher" or "lower".
Metrics = Mapping[str, Metric | tuple[Metric, str]]
_HIGHER_IS_BETTER = {"higher": True, "lower": False}


class DirectedMetric(NamedTuple):
    """A metric whose better direction is known."""

    metric: Metric
    higher_is_better: bool


def parse_metrics(metrics: Any) -> dict[str, DirectedMetric]:
    """Check a Watcher's `metrics` argument, and return each metric by name with its better direction."""
    if not hasattr(metrics, "items"):
        raise UserError("metrics: must map names to torchmetrics objects, as {'mse': MeanSquaredError()} does.")
    parsed = {}
    for name, entry in metrics.items():
        metric, direction = entry if isinstance(entry, tuple) else (entry, None)
        if not isinstance(name, str) or name == KL:
            raise UserError(f"metrics: {name!r} cannot name a metric. Use a string other than '{KL}'.")
        if not isinstance(metric, Metric):
            raise UserError(f"metrics: {name} is a {type(metric).__name__}. It has to be a torchmetrics object.")
        higher_is_better = metric.higher_is_better if direction is None else _HIGHER_IS_BETTER.get(direction)
        if higher_is_better is None:
            raise UserError(
                f"metrics: it is not known whether {name} should rise. Give (metric, 'higher') or (metric, 'lower')."
            )
        parsed[name] = DirectedMetric(metric, higher_is_better)
    return parsed


class MetricAccumulator:
    """Fresh copies of the user's metrics, for one network on one test set. They pool what all processes have seen."""

    def __init__(self, metrics: Mapping[str, DirectedMetric], device: torch.device) -> None:
        self._metrics = {}
        for name, (metric, higher_is_better) in metrics.items():
            fresh_copy = metric.clone().to(device)
            fresh_copy.reset()
            self._metrics[name] = DirectedMetric(fresh_copy, higher_is_better)

    def update(self, *arguments: Any, flat_tokens: bool = False) -> None:
        """Pass one batch's outputs and targets to every metric.

        `flat_tokens` says that they are the scored tokens of all examples, concatenated along the first dimension.
        """
        arguments = tree_map_only(Tensor, _at_least_32_bits, arguments)
        for name, (metric, _) in self._metrics.items():
            try:
                if flat_tokens and isinstance(metric, Perplexity):  # this metric alone needs a batch dimension
                    metric.update(*(argument[None] for argument in arguments))
                else:
                    metric.update(*arguments)
            except (ValueError, RuntimeError, TypeError) as error:
                raise UserError(
                    f"The metric {name} does not accept the outputs and targets: {error} {PREDICT_HINT}"
                ) from error

    def compute(self) -> Iterator[tuple[str, float, bool]]:
        """Yield `(name, value, higher_is_better)`. A metric with several values yields one `name/key` for each."""
        for name, (metric, higher_is_better) in self._metrics.items():
            for full_name, value in _flatten_values(name, metric.compute()):
                yield full_name, value, higher_is_better


def _at_least_32_bits(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _flatten_values(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield each number in a metric's nested result, named by its path, such as `f1/0`."""
    if isinstance(value, Tensor) and value.numel() == 1:
        yield name, float(value)
    elif isinstance(value, Mapping | tuple | list | Tensor):
        entries = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, entry in entries:
            yield from _flatten_values(f"{name}/{key}", entry)
    else:
        yield name, float(value)
