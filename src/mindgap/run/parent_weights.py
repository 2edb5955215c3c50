"""Start a network from a finished run's `model.pt`, so that at step 0 it predicts as that parent run did."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindgap.config.settings import Settings
from mindgap.methods.readouts import NearestClassMean, Readout
from mindgap.models.class_weights import load_class_weights, name_stored_outputs
from mindgap.models.classifier import Classifier
from mindgap.models.weights import load_backbone, replacing_head
from mindgap.run.init_from import init_summary
from mindgap.run.trained import linear_form
from mindgap.support.console import notice

# The `_target_`s of the read-outs that predict with the network's head, and with the nearest class mean.
_HEAD_READOUT = f"{Readout.__module__}.{Readout.__name__}"
_CLASS_MEAN_READOUT = f"{NearestClassMean.__module__}.{NearestClassMean.__name__}"


def load_parent_weights(
    settings: Settings, network: Classifier, saved: Mapping[str, Any], class_names: list[str], path: Path
) -> None:
    """Load the backbone and the head of a finished run into `network`, matching the classes by name.

    Args:
        settings: The new run's settings.
        network: The new run's network.
        saved: The contents of the parent's `model.pt`.
        class_names: The class of each output of the parent's head. An empty list leaves the head untrained.
        path: The path of that file, for messages.
    """
    with replacing_head(network) as reset_head:  # This also turns gradients off.
        parent_head = load_backbone(network, saved["state_dict"], path)
        reset_head()
        if class_names:
            output_names = name_stored_outputs(network, parent_head, class_names, path, ())
            load_class_weights(network, parent_head, output_names, path, even_if_disjoint=True)
            _match_parent_readout(settings, network, saved)


def _match_parent_readout(settings: Settings, network: Classifier, saved: Mapping[str, Any]) -> None:
    """If the parent predicted by class means and the new run predicts by its head, set the head to those means.

    For other combinations that can change the predictions at step 0, the user gets a notice.
    """
    parent = init_summary(settings.init)
    if not parent:
        return
    # Each run predicts with the first of its read-outs.
    parent_readout = parent["config"]["readouts"][parent["config"]["choices"]["readouts"][0]]
    new_readout = next(iter(settings.readouts.values()))
    if parent_readout["_target_"] == new_readout["_target_"] == _HEAD_READOUT:
        return

    features, labels = saved["memory"]
    is_means_to_head = parent_readout["_target_"] == _CLASS_MEAN_READOUT and new_readout["_target_"] == _HEAD_READOUT
    has_plain_linear_head = network.head_kind == "linear" and not network.backbone.internal_head_parameters()
    if not (is_means_to_head and has_plain_linear_head and len(labels) > 0):
        notice(f"Step 0 has the weights of {settings.init}, but this run's read-out and memory.")
        return

    # Translate the parent's class indices into the new network's. -1 marks a class that the new network lacks.
    new_index = torch.tensor(
        [network.classes.index(name) if name in network.classes else -1 for name in saved["classes"]]
    )
    new_labels = new_index[labels]
    is_shared = new_labels >= 0
    readout = NearestClassMean(normalize=bool(parent_readout.get("normalize")))
    _set_head_to_class_means(network, readout, features[is_shared], new_labels[is_shared])
    notice(f"{settings.init} predicted by the nearest class mean, so the head starts as those means.")


def _set_head_to_class_means(network: Classifier, readout: NearestClassMean, features: Tensor, labels: Tensor) -> None:
    """Overwrite the linear head so that it predicts the class whose mean of `features` is nearest.

    Classes without examples in `labels` are marked as untaught, so that they are not predicted yet.
    """
    weight, bias, has_mean = linear_form(network, readout, features, labels)
    # Shifting all classes alike or scaling them by one factor changes no prediction. Centring them, and matching the
    # norm of the existing head, keeps the logits at a size that training can continue from.
    weight = torch.where(has_mean, (weight - weight[has_mean].mean(dim=0)).t(), 0).t()
    bias = torch.where(has_mean, bias - bias[has_mean].mean(dim=0), 0)
    existing_norm = (network.head.weight - network.head.weight.mean(dim=0)).norm()
    scale = existing_norm / weight.norm().clamp(min=1e-12)
    network.head.weight.copy_(weight * scale)
    network.head.bias.copy_(bias * scale)
    network.untaught = None if has_mean.all() else ~has_mean
