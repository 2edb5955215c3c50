"""Giving the weight vectors of a stored head to the network's classes. They are matched by name, never by position."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.models.classifier import Classifier, unit_length
from mindgap.models.eval_mode import eval_mode
from mindgap.support.console import format_list, notice
from mindgap.support.errors import UserError

LabelledBatches = Iterable[tuple[Tensor, Tensor]]  # pairs of inputs and labels

# To be inferred from the data, one order of the classes has to beat every other clearly.
SIGNIFICANCE_LEVEL = 0.001
MIN_WINS_PER_DEFEAT = 3
MAX_NAMES_SHOWN = 12
TIE_BREAK = 1e-30  # a bias that is too small to change any score but 0


@dataclass
class StoredHead:
    """A head that was read from a file. Its length is its number of outputs.

    Attributes:
        parameters: The tensors whose first dimension is the output, by their keys in a `Classifier`'s `state_dict`.
        allowed: A bool for each output, which is false for a class that a run masked because it never met it. None
            means that all are allowed.
        is_cosine: Whether it is a cosine head.
        tie_breaks: The tiny bias of each output with which a run broke ties between equal scores, if it had one.
    """

    parameters: dict[str, Tensor]
    allowed: Tensor | None = None
    is_cosine: bool = False
    tie_breaks: Tensor | None = None

    def __len__(self) -> int:
        return len(next(iter(self.parameters.values())))


def name_stored_outputs(
    network: Classifier, head: StoredHead, names: list[str] | None, path: Path, examples: LabelledBatches
) -> list[str]:
    """Return the class name of each of the stored head's outputs, and raise if the names cannot be known.

    A binary classifier's head with a single logit is converted in place into an equivalent one with two outputs.

    Args:
        network: The network, which has the data's classes and the loaded backbone.
        head: The head that was read from the file.
        names: The names that the user or the file gave. Without any, they are inferred if the classes are numbers.
        path: The file, for messages.
        examples: Training data, from which the order of numbered classes is inferred.
    """
    if len(head) == 1 and len(names or network.classes) == 2 and "head.weight" in head.parameters:
        # The softmax of (-z/2, z/2) gives the second class the probability sigmoid(z).
        head.parameters = {key: torch.cat([-values, values]) / 2 for key, values in head.parameters.items()}
        notice(f"{path} has a single logit. A positive value is taken to mean the second class.")
    if names is None and not all(name.isdecimal() for name in network.classes):
        raise UserError(
            f"{path} does not say which class each of its {len(head)} outputs stands for. List the classes with "
            "init_classes=[a,b,...] or in a file of names. Use init_classes=sorted if they are the data's classes in "
            "ImageFolder's order, or init_classes=[] to start a new head."
        )
    names = names or _infer_numbered_classes(network, head, path, examples)
    if len(names) != len(head) or len(set(names)) != len(head):
        raise UserError(
            f"{path} has a head with {len(head)} outputs, but {len(set(names))} different class names were given. "
            "Give one name for each output with init_classes."
        )
    return names


def _infer_numbered_classes(network: Classifier, head: StoredHead, path: Path, examples: LabelledBatches) -> list[str]:
    """Return the order of numbered classes under which the stored head is clearly the most accurate, or raise.

    Output k need not be class k: ImageFolder sorts "10" before "2", and classes may count from 1.
    """
    orders = _plausible_orders(network.classes, len(head))
    if len(orders) == 1:
        return list(orders[0])

    predictions = _predict_with_stored_head(network, head, examples)
    is_right = {
        order: np.array([order[output] == true_class for output, true_class in predictions], dtype=bool)
        for order in orders
    }
    best, *rivals = sorted(orders, key=lambda order: -is_right[order].sum())

    shown = ",".join(best[:MAX_NAMES_SHOWN])
    if len(best) > MAX_NAMES_SHOWN:
        shown += ",..."
    evidence = (
        f"{is_right[best].sum()} of {len(predictions)} training examples right, "
        f"and the next best order gets {is_right[rivals[0]].sum()}"
    )
    if not all(_is_clearly_better(is_right[best], is_right[rival], len(head)) for rival in rivals):
        raise UserError(
            f"{path} does not name its classes, and the data do not show the order of its outputs: [{shown}] gets "
            f"{evidence}. List the classes with init_classes=[a,b,...] or in a file of names, or use "
            "init_classes=sorted for ImageFolder's order."
        )
    notice(f"{path} does not name its classes. They are [{shown}]: that order gets {evidence}.")
    return list(best)


def _plausible_orders(data_classes: list[str], output_count: int) -> list[tuple[str, ...]]:
    """Return the distinct orders that numbered classes may have in a head: sorted as numbers, or sorted as text.

    The classes are either 0, 1, 2 and so on, or the data's own if there are as many of them as outputs.
    """
    from_zero = [str(output) for output in range(output_count)]
    orders = [from_zero, sorted(from_zero)]
    if len(data_classes) == output_count:
        orders += [sorted(data_classes, key=int), sorted(data_classes)]
    return list(dict.fromkeys(tuple(order) for order in orders))


def _is_clearly_better(is_right: np.ndarray, rival_is_right: np.ndarray, class_count: int) -> bool:
    """Return whether one order of the classes clearly beats a rival, given which examples each gets right.

    This is a sign test on the examples where the two differ. Both may be wrong, so it also has to beat guessing.
    """
    from scipy.stats import binom

    wins = (is_right & ~rival_is_right).sum()
    defeats = (rival_is_right & ~is_right).sum()
    p_against_rival = binom.sf(wins - 1, wins + defeats, 0.5)
    p_against_guessing = binom.sf(is_right.sum() - 1, len(is_right), 1 / class_count)
    is_significant = max(p_against_rival, p_against_guessing) < SIGNIFICANCE_LEVEL
    return bool(is_significant and wins >= MIN_WINS_PER_DEFEAT * defeats)


def _predict_with_stored_head(
    network: Classifier, head: StoredHead, examples: LabelledBatches
) -> list[tuple[int, str]]:
    """Return, for each example, the index of the stored head's highest output and the name of the true class."""
    predictions: list[tuple[int, str]] = []
    with eval_mode(network):
        for inputs, labels in examples:
            scores = network.backbone(inputs)
            if "head.weight" in head.parameters:  # Otherwise the head is inside the backbone, and has been applied.
                scores = F.linear(scores, head.parameters["head.weight"], head.parameters.get("head.bias"))
            true_classes = [network.classes[label] for label in labels]
            predictions += zip(scores.argmax(dim=1).tolist(), true_classes, strict=True)
    return predictions


@torch.no_grad()
def load_class_weights(
    network: Classifier, head: StoredHead, names: list[str], path: Path, even_if_disjoint: bool
) -> None:
    """Copy each stored class's weights into the network's head, so that it predicts as the stored model did.

    A stored class that the data lack is added to the network's classes. Without it, the model would score better here
    than it does in service. A class that the stored head lacks is set up such that it is not predicted before training.

    Args:
        network: The network, which has the data's classes and an untrained head.
        head: The head that was read from the file.
        names: The class name of each of the stored head's outputs.
        path: The file, for messages.
        even_if_disjoint: Whether to load the head even if it shares no class with the data. Otherwise such a model is
            only wanted for its features, and the head stays untrained.
    """
    output_by_name = {name: output for output, name in enumerate(names) if head.allowed is None or head.allowed[output]}
    data_classes = set(network.classes)
    extra_classes = [name for name in output_by_name if name not in data_classes]
    new_classes = [name for name in network.classes if name not in output_by_name]
    shared_count = len(data_classes) - len(new_classes)

    overlap = f"{path} knows {shared_count} of the data's {len(data_classes)} classes, and {len(extra_classes)} others"
    if shared_count == 0 and not even_if_disjoint:
        notice(f"{overlap} ({format_list(extra_classes)}), so the head starts untrained.")
        return
    if extra_classes:
        notice(f"{overlap}, which it can still predict ({format_list(extra_classes)}).")
        network.set_classes([*network.classes, *extra_classes])
    elif new_classes:
        notice(f"{overlap}.")
    network.has_loaded_head = shared_count > 0

    known_indices = [index for index, name in enumerate(network.classes) if name in output_by_name]
    stored_indices = [output_by_name[network.classes[index]] for index in known_indices]
    _copy_class_weights(network, head, known_indices, stored_indices)
    if network.backbone.internal_head_parameters() and network.head.bias is not None:
        _set_tie_breaks(network.head.bias, head, known_indices, stored_indices)
    if new_classes and not _new_classes_can_start_at_mean(network, len(known_indices)):
        network.untaught = torch.tensor([name not in output_by_name for name in network.classes])


def _new_classes_can_start_at_mean(network: Classifier, known_count: int) -> bool:
    """Return whether a new class is sure not to be predicted if it starts with the mean of the known classes' weights.

    In a linear head, its score is then the mean of their scores, which is below the highest. That fails for a cosine
    head, and for a single known class, so there the new classes have to be masked.
    """
    return known_count > 1 and not network.has_cosine_class_weights()


def _copy_class_weights(
    network: Classifier, head: StoredHead, known_indices: list[int], stored_indices: list[int]
) -> None:
    """Copy the stored head's outputs `stored_indices` to the network's classes `known_indices`.

    Where that is safe, the network's other classes get the mean of those weights.
    """
    is_cosine = network.has_cosine_class_weights()
    if is_cosine and not head.is_cosine:
        notice("This loss needs a cosine head, so predictions at step 0 may differ from the loaded model's.")
    for key, parameter in network.per_class_parameters().items():
        stored = head.parameters.get(key, torch.zeros(len(head)))  # A cosine head has no bias.
        values = stored[stored_indices].to(parameter)
        if head.is_cosine and not is_cosine and key == "head.weight":
            # A linear head whose weight vectors all have one length predicts as the cosine head did.
            values = unit_length(values) * values.norm(dim=1).mean()
        if _new_classes_can_start_at_mean(network, len(known_indices)):
            parameter[:] = values.mean(dim=0)
        parameter[known_indices] = values


def _set_tie_breaks(bias: Tensor, head: StoredHead, known_indices: list[int], stored_indices: list[int]) -> None:
    """Fill `bias` with tiny values, so that equal scores go to the class that the stored model would have predicted.

    If a head ends in a ReLU, as SqueezeNet's does, all scores can be 0. The stored model then predicts its first
    output, whose class may have another position in the network. New classes lose every tie.
    """
    stored_bias = torch.zeros(len(head)) if head.tie_breaks is None else head.tie_breaks
    ranks = stored_bias.argsort(descending=True, stable=True).argsort()  # The output of rank 0 wins every tie.
    bias[:] = -TIE_BREAK * len(head)
    bias[known_indices] = -TIE_BREAK * ranks[stored_indices]
