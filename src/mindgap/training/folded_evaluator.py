"""Choosing an evaluator and a memory layout: from the model and the device, never from a timing. All use fp32."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from mindgap.models.classifier import Classifier
from mindgap.models.kernels import trains_channels_last
from mindgap.models.networks import ResNet18
from mindgap.training.evaluators import Evaluator


def choose_evaluator(network: Classifier, device: torch.device) -> type[Evaluator]:
    can_fold = type(network.backbone) is ResNet18 and device.type in ("cpu", "cuda")
    return FoldedEvaluator if can_fold else Evaluator


def use_fast_layout(network: Classifier, device: torch.device) -> None:
    if type(network.backbone) is ResNet18 and device.type in ("cpu", "cuda") and trains_channels_last(network, device):
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class FoldedEvaluator(Evaluator):
    """Folds each BatchNorm into the convolution before it."""

    path = "folded"

    def backbone(self) -> nn.Module:
        if any(own._forward_hooks or own._forward_pre_hooks for own in self.network.backbone.modules()):
            return self.network.backbone  # folding would drop them
        folded = copy.deepcopy(self.network.backbone)
        for pair in list(folded.modules()):
            if isinstance(pair, nn.Sequential) and isinstance(pair[-1], nn.BatchNorm2d):
                convolution: Any = pair[0]
                pair[0], pair[1] = fuse_conv_bn_eval(convolution, pair[1]), nn.Identity()  # type: ignore[arg-type]
        return folded
