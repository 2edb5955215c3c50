"""The networks that a Watcher scores: the live one, the served one, and a language model as it was at the switch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.loops.distributed import first_statistics
from mindgap.loops.ema import ServedCopy, require_own_weights, runs_on
from mindgap.loops.evaluation.batch_scorer import Network
from mindgap.loops.evaluation.batches import unwrapped
from mindgap.methods.calls import eager_eval_mode
from mindgap.metrics.history import LIVE
from mindgap.models.eval_mode import checksums, written_since
from mindgap.models.shards import is_sharded, reshard
from mindgap.support.errors import UserError

SERVED = "served"


def networks_of(model: nn.Module, served: nn.Module | None) -> dict[str, Network]:
    """By read-out, the served one first. A Stabilizer that does not average serves the live network itself."""
    live = _network(model)
    if served is None:
        return {LIVE: live}
    own = _network(served)
    is_live = own.module is live.module and own.weights.keys() == live.weights.keys()
    return {SERVED: live if is_live else own, LIVE: live}


def _network(module: nn.Module) -> Network:
    """A Stabilizer's weights are scored in the model itself, where a trainer would save and run them."""
    if copy := ServedCopy.of(module):
        return Network(copy.live, copy.weights() | first_statistics(module))
    # Calling a distributed wrapper would change when it syncs, and a compiled one would compile again.
    return Network(unwrapped(module), first_statistics(unwrapped(module)))


def verify_networks(model: nn.Module, served: nn.Module | None, run: Callable[[nn.Module], Any]) -> None:
    """That a look changes no weight, and that each module runs its own."""
    reshard(live := _network(model).module)
    before = checksums(live)
    with eager_eval_mode(live):
        run(live)
    require_own_weights(live, run)
    if changed := written_since(before, live):
        raise UserError(f"The model changes {changed} even in eval mode, so looking would change its training.")
    if served is not None and not ServedCopy.of(served) and runs_on(live, unwrapped(served), run):
        raise UserError(
            "The served module computes with the live model's weights, as a copy does whose `forward` had been "
            "replaced. Copy the model before you compile or prepare it."
        )


def frozen_copy(network: Network) -> dict[str, Tensor]:
    """The weights that may still change, off the accelerator unless they are sharded."""
    reshard(network.module)
    weights = dict(network.module.named_parameters())
    own = {name: weight for name, weight in weights.items() if weight.requires_grad} or weights  # an average has none
    tensors = own | dict(network.module.named_buffers()) | dict(network.weights)
    return {
        name: tensor.detach().clone() if is_sharded(tensor) else tensor.detach().to(torch.device("cpu"), copy=True)
        for name, tensor in tensors.items()
    }


def still_fits(copied: dict[str, Tensor], module: nn.Module) -> bool:
    """Whether the copy has every weight that is trained now."""
    trained = ((name, own) for name, own in module.named_parameters() if own.requires_grad)
    return all(name in copied and copied[name].shape == own.shape for name, own in trained)
