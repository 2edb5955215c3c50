"""The networks that a Watcher evaluates.

The *live* network is the one that trains, and the *served* network is the one that the user predicts with. For a
language model there is also a *reference*: the model as it was at the last task switch, from which the KL is measured.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from mindgap.loops.distributed import first_process_statistics
from mindgap.loops.ema import ServedCopy
from mindgap.loops.evaluation.batches import unwrap_model
from mindgap.loops.weight_checks import require_own_weights, uses_live_weights
from mindgap.metrics.history import LIVE
from mindgap.models.eval_mode import Weights
from mindgap.models.invariants import evaluate_and_require_no_change
from mindgap.support.errors import UserError

SERVED = "served"


class Network(NamedTuple):
    """A module, and the tensors by name that replace its own weights while it is evaluated."""

    module: nn.Module
    weights: Weights


def networks_by_readout(model: nn.Module, served: nn.Module | None, live_weights: Weights) -> dict[str, Network]:
    """Return the networks to evaluate by name, with the served one first if there is one.

    Where the served network is the live one, as under a Stabilizer that does not average, both are the same object.
    `live_weights` is empty, unless the served weights have taken the place of the live ones in `model`.
    """
    live_network = _as_network(model)
    if served is None:
        return {LIVE: live_network}
    served_network = _as_network(served)
    has_same_module = served_network.module is live_network.module
    if has_same_module and served_network.weights.keys() == live_network.weights.keys():
        served_network = live_network
    elif live_weights:
        live_network = Network(live_network.module, live_weights)
    return {SERVED: served_network, LIVE: live_network}


def main_network(networks: Mapping[str, Network]) -> Network:
    """Return the network that the user predicts with: the served one if there is one, and else the live one."""
    return networks[SERVED if SERVED in networks else LIVE]


def verify_networks(model: nn.Module, served: nn.Module | None, run: Callable[[nn.Module], Any]) -> None:
    """Raise if evaluating changes the model, or if a module computes with another one's weights.

    `run` calls a module on a few test examples.
    """
    live = _as_network(model).module
    with torch.compiler.set_stance("force_eager"):
        evaluate_and_require_no_change(live, lambda: run(live))
    require_own_weights(live, run)
    if served is not None and not ServedCopy.find(served) and uses_live_weights(unwrap_model(served), live, run):
        raise UserError(
            "The served module computes with the live model's weights. That happens when a model is copied after its "
            "`forward` was replaced. Copy the model before you compile or prepare it."
        )


def _as_network(module: nn.Module) -> Network:
    """Return the module to call in order to evaluate `module`, and the weights to swap into it."""
    served_copy = ServedCopy.find(module)
    if served_copy:
        # A Stabilizer's averaged weights are evaluated in the model itself, where a trainer would save and run them.
        return Network(served_copy.live, served_copy.averaged_weights() | first_process_statistics(module))
    # Calling a distributed wrapper would change when it synchronises, and a compiled one would compile again.
    module = unwrap_model(module)
    return Network(module, first_process_statistics(module))
