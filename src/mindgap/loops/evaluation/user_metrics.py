"""A user's torchmetrics objects."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric
from torchmetrics.text import Perplexity

from mindgap.loops.evaluation.label_alignment import PREDICT
from mindgap.metrics.measures import KL
from mindgap.support.errors import UserError

Metrics = Mapping[str, Metric | tuple[Metric, str]]
_DIRECTIONS = {"higher": True, "lower": False}


def with_directions(metrics: Any) -> dict[str, tuple[Metric, bool]]:
    """Each with whether higher is better."""
    if not hasattr(metrics, "items"):
        raise UserError("metrics: must map names to torchmetrics objects, as {'mse': MeanSquaredError()} does.")
    checked = {}
    for name, given in metrics.items():
        metric, direction = given if isinstance(given, tuple) else (given, None)
        if not isinstance(name, str) or name == KL:
            raise UserError(f"metrics: {name!r} cannot name a metric. It has to be a text, and not '{KL}'.")
        if not isinstance(metric, Metric):
            raise UserError(f"metrics: {name} is a {type(metric).__name__}. It has to be a torchmetrics object.")
        higher = metric.higher_is_better if direction is None else _DIRECTIONS.get(direction)
        if higher is None:
            raise UserError(f"metrics: it is not known whether {name} should rise. Give (metric, 'higher') or 'lower'.")
        checked[name] = metric, higher
    return checked


class Tally:
    """Fresh copies of the metrics, for one model on one test set. They pool what all processes have seen."""

    def __init__(self, metrics: Mapping[str, tuple[Metric, bool]], device: Any) -> None:
        self._metrics = {name: metric.clone().to(device) for name, (metric, _) in metrics.items()}
        self._given = metrics
        for metric in self._metrics.values():
            metric.reset()

    def __len__(self) -> int:
        return len(self._metrics)

    def update(self, *arguments: Any, tokens: bool = False) -> None:
        arguments = tree_map_only(
            Tensor, lambda own: own.float() if own.is_floating_point() and own.element_size() < 4 else own, arguments
        )
        for name, metric in self._metrics.items():
            try:  # the scored tokens come in one row, and this metric alone wants a batch of those
                metric.update(
                    *(own[None] for own in arguments) if tokens and isinstance(metric, Perplexity) else arguments
                )
            except (ValueError, RuntimeError, TypeError) as error:
                raise UserError(
                    f"The metric {name} does not take the outputs and targets: {error} {PREDICT}"
                ) from error

    def results(self) -> Iterator[tuple[str, float, bool]]:
        """Names, values and whether higher is better. A metric of several values gives `name/key` for each."""
        for name, metric in self._metrics.items():
            yield from ((part, value, self._given[name][1]) for part, value in _flat(name, metric.compute()))


def _flat(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Tensor) and value.numel() == 1:
        yield name, float(value)
    elif isinstance(value, Mapping | tuple | list | Tensor):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flat(f"{name}/{key}", part)
    else:
        yield name, float(value)
