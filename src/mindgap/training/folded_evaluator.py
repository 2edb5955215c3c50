"""Two speed-ups for the built-in ResNet: folding BatchNorm for evaluation, and the channels-last memory layout.

They are chosen from the model and the device, never from a timing, so that runs can be repeated. Both keep fp32.
"""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from mindgap.models.classifier import Classifier
from mindgap.models.kernels import is_channels_last_safe
from mindgap.models.networks import ResNet18
from mindgap.training.evaluators import Evaluator


def choose_evaluator(network: Classifier, device: torch.device) -> type[Evaluator]:
    """Return the quickest class of evaluator that works for this network on this device."""
    return FoldedEvaluator if _supports_speed_ups(network, device) else Evaluator


def use_fast_layout(network: Classifier, device: torch.device) -> None:
    """Switch the built-in ResNet to the channels-last memory layout where that is safe. Leave other networks alone."""
    if _supports_speed_ups(network, device) and is_channels_last_safe(network, device):
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _supports_speed_ups(network: Classifier, device: torch.device) -> bool:
    """Return whether the network is the built-in ResNet itself, not a subclass, and runs on a CPU or on CUDA."""
    return type(network.backbone) is ResNet18 and device.type in ("cpu", "cuda")


class FoldedEvaluator(Evaluator):
    """An evaluator for the built-in ResNet that saves time by merging each BatchNorm into the convolution before it."""

    eval_path = "folded"

    def inference_backbone(self) -> nn.Module:
        """Return a copy of the backbone with its BatchNorm layers folded, or the backbone if plugins changed it."""
        backbone = self.network.backbone
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in backbone.modules())
        if has_hooks or self.network.facts.get("layer_parts"):
            return backbone  # Folding would drop the hooks, and a plugin may have replaced a convolution.
        folded = copy.deepcopy(backbone)
        for module in list(folded.modules()):
            if isinstance(module, nn.Sequential) and isinstance(module[-1], nn.BatchNorm2d):
                convolution: Any = module[0]
                batch_norm: Any = module[1]
                module[0] = fuse_conv_bn_eval(convolution, batch_norm)
                module[1] = nn.Identity()
        return folded
