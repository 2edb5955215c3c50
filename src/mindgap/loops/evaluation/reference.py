"""Remembering a language model as it was at the last task switch, in order to measure the KL divergence from it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mindgap.loops.evaluation.networks import Network
from mindgap.models.eval_mode import is_changeable
from mindgap.models.invariants import sample_weights_by_name
from mindgap.models.shards import is_sharded, reshard


@dataclass(frozen=True)
class ReferenceWeights:
    """What has to be put into a model to make it predict as it did at the switch. It is false while it is empty.

    Attributes:
        weights: Copies of the trainable weights and the buffers, on the CPU unless they are sharded.
        frozen_samples: A few entries of each frozen weight. Those weights are not copied, so they must not change.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)
    frozen_samples: dict[str, list[float]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.weights)

    @classmethod
    def of(cls, network: Network) -> "ReferenceWeights":
        """Remember the network as it is now. `network.weights`, such as averaged ones, replace the module's own."""
        reshard(network.module)
        parameters = dict(network.module.named_parameters())
        trainable = {name: weight for name, weight in parameters.items() if weight.requires_grad}
        buffers = {name: buffer for name, buffer in network.module.named_buffers() if is_changeable(buffer)}
        # An averaged model has no trainable weights, and yet all of them may change.
        tensors = (trainable or parameters) | buffers | dict(network.weights)
        copies = {
            name: tensor.detach().clone() if is_sharded(tensor) else tensor.detach().to(torch.device("cpu"), copy=True)
            for name, tensor in tensors.items()
        }
        # A sample of a shard would not fit another process that resumes from it.
        frozen = {name: weight for name, weight in parameters.items() if name not in copies and not is_sharded(weight)}
        return cls(copies, sample_weights_by_name(frozen))

    def describe_mismatch(self, module: nn.Module) -> str | None:
        """Return why these weights can no longer turn `module` back into the model at the switch, or None."""
        parameters = dict(module.named_parameters())
        for name, weight in parameters.items():
            if weight.requires_grad and (name not in self.weights or self.weights[name].shape != weight.shape):
                return "The set of trainable weights changed after the switch"
        still_there = {name: parameters[name] for name in self.frozen_samples if name in parameters}
        if sample_weights_by_name(still_there) != self.frozen_samples:
            return "Frozen weights changed after the switch, as they do when an adapter is merged"
        return None
