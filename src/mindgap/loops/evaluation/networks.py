"""The networks that a Watcher evaluates.

The *live* network is the one that trains, and the *served* network is the one that the user predicts with. For a
language model there is also a *reference*: the model as it was at the last task switch, from which the KL is measured.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mindgap.loops.distributed import first_process_statistics
from mindgap.loops.ema import ServedCopy
from mindgap.loops.evaluation.batches import unwrap_model
from mindgap.loops.weight_checks import require_own_weights, uses_live_weights
from mindgap.methods.calls import eager_eval_mode
from mindgap.metrics.history import LIVE
from mindgap.models.eval_mode import Weights, first_changed_weight, weight_checksums
from mindgap.models.shards import is_sharded, reshard
from mindgap.support.errors import UserError

SERVED = "served"


class Network(NamedTuple):
    """A module, and the tensors by name that replace its own weights while it is evaluated."""

    module: nn.Module
    weights: Weights


def networks_by_readout(model: nn.Module, served: nn.Module | None) -> dict[str, Network]:
    """Return the networks to evaluate by name, with the served one first if there is one.

    Where the served network is the live one, as under a Stabilizer that does not average, both are the same object.
    """
    live_network = _as_network(model)
    if served is None:
        return {LIVE: live_network}
    served_network = _as_network(served)
    has_same_module = served_network.module is live_network.module
    if has_same_module and served_network.weights.keys() == live_network.weights.keys():
        served_network = live_network
    return {SERVED: served_network, LIVE: live_network}


def main_network(networks: Mapping[str, Network]) -> Network:
    """Return the network that the user predicts with: the served one if there is one, and else the live one."""
    return networks[SERVED if SERVED in networks else LIVE]


def verify_networks(model: nn.Module, served: nn.Module | None, run: Callable[[nn.Module], Any]) -> None:
    """Raise if evaluating changes a weight, or if a module computes with another one's weights.

    `run` calls a module on a few test examples.
    """
    live = _as_network(model).module
    reshard(live)
    checksums_before = weight_checksums(live)
    with eager_eval_mode(live):
        run(live)
    require_own_weights(live, run)
    changed = first_changed_weight(checksums_before, live)
    if changed:
        raise UserError(f"The model changes {changed} even in eval mode, so evaluating it would change its training.")
    if served is not None and not ServedCopy.find(served) and uses_live_weights(unwrap_model(served), live, run):
        raise UserError(
            "The served module computes with the live model's weights. That happens when a model is copied after its "
            "`forward` was replaced. Copy the model before you compile or prepare it."
        )


def snapshot_weights(network: Network) -> dict[str, Tensor]:
    """Return copies of the network's trainable weights and buffers, on the CPU unless they are sharded.

    If no weight is trainable, all are copied. `network.weights`, such as averaged ones, replace the module's own.
    """
    reshard(network.module)
    parameters = dict(network.module.named_parameters())
    trainable = {name: weight for name, weight in parameters.items() if weight.requires_grad}
    # An averaged model has no trainable weights, and yet all of them may change.
    tensors = (trainable or parameters) | dict(network.module.named_buffers()) | dict(network.weights)
    return {
        name: tensor.detach().clone() if is_sharded(tensor) else tensor.detach().to(torch.device("cpu"), copy=True)
        for name, tensor in tensors.items()
    }


def covers_trainable_weights(snapshot: dict[str, Tensor], module: nn.Module) -> bool:
    """Return whether `snapshot` has every weight that `module` trains, in the same shape."""
    trainable = ((name, weight) for name, weight in module.named_parameters() if weight.requires_grad)
    return all(name in snapshot and snapshot[name].shape == weight.shape for name, weight in trainable)


def _as_network(module: nn.Module) -> Network:
    """Return the module to call in order to evaluate `module`, and the weights to swap into it."""
    served_copy = ServedCopy.find(module)
    if served_copy:
        # A Stabilizer's averaged weights are evaluated in the model itself, where a trainer would save and run them.
        return Network(served_copy.live, served_copy.averaged_weights() | first_process_statistics(module))
    # Calling a distributed wrapper would change when it synchronises, and a compiled one would compile again.
    module = unwrap_model(module)
    return Network(module, first_process_statistics(module))
