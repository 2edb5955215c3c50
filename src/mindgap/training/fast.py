"""Choosing an evaluator and a memory layout: from the model and the device, never from a timing. All use fp32."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from mindgap.data.examples import Examples
from mindgap.methods.readouts import Readout
from mindgap.models.classifier import Classifier
from mindgap.models.kernels import trains_channels_last
from mindgap.models.networks import MLP, ResNet18
from mindgap.training.evaluators import Evaluator
from mindgap.training.screening import ScreenedEvaluator

SCREENED_FROM_ROWS = 5000  # a smaller test set has too few rows to show how far the others can move
SCREENED_TO_CLASSES = 100  # screening keeps every row's scores


def choose_evaluator(network: Classifier, readouts: dict[str, Readout], test: Examples, exact: bool) -> type[Evaluator]:
    device, backbone = test.labels.device.type, type(network.backbone)
    only_heads = all(type(readout) is Readout for readout in readouts.values())
    sizes_suit = min(np.diff(test.bounds)) >= SCREENED_FROM_ROWS and len(network.classes) <= SCREENED_TO_CLASSES
    if not exact and backbone is MLP and device == "cpu" and only_heads and sizes_suit:
        return ScreenedEvaluator
    return FoldedEvaluator if backbone is ResNet18 and device in ("cpu", "cuda") else Evaluator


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
