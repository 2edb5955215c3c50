"""Frozen BatchNorm statistics. A few batches of new data move them far enough to cause most of a dip."""

from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def freeze_statistics(model: nn.Module) -> None:
    """Keep BatchNorm layers in eval mode, whoever calls `train()`. One that has seen no data yet is left to learn."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and layer.running_var is not None and (layer.running_var != 1).any():
            layer.eval()
            vars(layer)["train"] = partial(_stay_in_eval, layer)


def thaw_statistics(model: nn.Module) -> None:
    for parent in model.modules():
        for layer in parent.children():
            if getattr(vars(layer).get("train"), "func", None) is _stay_in_eval:
                del vars(layer)["train"]
                layer.train(parent.training)


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(layer, False)
