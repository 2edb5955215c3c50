"""Giving a stored head's rows to the network's classes: by name, never by position."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.models.classifier import Classifier, unit_length
from mindgap.models.eval_mode import eval_mode
from mindgap.support.console import listed, notice
from mindgap.support.errors import UserError

CLEAR = 0.001  # the chance of mistaking luck for evidence
TIE_BREAK = 1e-30  # too small to change any score but 0


@dataclass
class StoredHead:
    rows: dict[str, Tensor]  # by the keys of `Classifier.class_rows`
    allowed: Tensor | None = None  # a run may have masked the classes that it never met
    cosine: bool = False
    tie_breaks: Tensor | None = None  # the bias with which a run kept the order of an earlier head's rows

    def __len__(self) -> int:
        return len(next(iter(self.rows.values())))


def row_names(
    network: Classifier,
    head: StoredHead,
    names: list[str] | None,
    path: Path,
    examples: Iterable[tuple[Tensor, Tensor]],
) -> list[str]:
    """The class of each row. A head with a single logit becomes one with two rows."""
    if len(head) == 1 and len(names or network.classes) == 2 and "head.weight" in head.rows:
        head.rows = {key: torch.cat([-values, values]) / 2 for key, values in head.rows.items()}
        notice(f"{path} has a single logit, which is positive for the second class.")
    if names is None and not all(name.isdecimal() for name in network.classes):
        raise UserError(
            f"{path} does not say which class each of its {len(head)} head rows is. Add init_classes=[a,b,...] or a "
            "file of names; init_classes=sorted if they are the data's classes in ImageFolder's order; or "
            "init_classes=[] for a new head."
        )
    names = names or _numbered(network, head, path, examples)
    if len(names) != len(head) or len(set(names)) != len(head):
        raise UserError(f"{path} has {len(head)} head rows, but {len(set(names))} different class names were given.")
    return names


def _numbered(
    network: Classifier, head: StoredHead, path: Path, examples: Iterable[tuple[Tensor, Tensor]]
) -> list[str]:
    """Row k need not be class k: ImageFolder sorts 10 before 2, and classes may count from 1. The data can tell."""
    numbers = [str(row) for row in range(len(head))]
    orders = [numbers, sorted(numbers)]
    if len(network.classes) == len(head):
        orders += [sorted(network.classes, key=int), sorted(network.classes)]
    orders = [list(order) for order in dict.fromkeys(map(tuple, orders))]
    if len(orders) == 1:
        return orders[0]
    pairs = _answers(network, head, examples)
    right = {tuple(order): np.array([order[row] == label for row, label in pairs], bool) for order in orders}
    best, *others = sorted(right, key=lambda order: -right[order].sum())
    shown = ",".join(best[:12]) + ",..." * (len(best) > 12)
    figures = f"{right[best].sum()} of {len(pairs)} training rows right, and the next best {right[others[0]].sum()}"
    if not all(_clearly_better(right[best], right[other], len(head)) for other in others):
        raise UserError(
            f"{path} does not name its classes, and the data do not show the order of its head's rows: [{shown}] gets "
            f"{figures}. Add init_classes=[a,b,...] or a file of names, or init_classes=sorted for ImageFolder's order."
        )
    notice(f"{path} does not name its classes. They are [{shown}]: that order gets {figures}.")
    return list(best)


def _clearly_better(right: np.ndarray, other: np.ndarray, classes: int) -> bool:
    """By a sign test on the rows where the two orders differ. Both may be wrong, so it also has to beat guessing."""
    from scipy.stats import binom

    wins, losses = (right & ~other).sum(), (other & ~right).sum()
    by_luck = binom.sf(wins - 1, wins + losses, 0.5), binom.sf(right.sum() - 1, len(right), 1 / classes)
    return bool(max(by_luck) < CLEAR and wins >= 3 * losses)


def _answers(network: Classifier, head: StoredHead, examples: Iterable[tuple[Tensor, Tensor]]) -> list[tuple[int, str]]:
    """The stored head's best row for each example, and the example's class."""
    pairs: list[tuple[int, str]] = []
    with eval_mode(network):
        for inputs, labels in examples:
            scores = network.backbone(inputs)
            if weight := [rows for key, rows in head.rows.items() if key == "head.weight"]:
                scores = F.linear(scores, weight[0], head.rows.get("head.bias"))
            pairs += zip(scores.argmax(dim=1).tolist(), (network.classes[label] for label in labels), strict=True)
    return pairs


@torch.no_grad()
def load_rows(network: Classifier, head: StoredHead, names: list[str], path: Path, keep_all: bool) -> None:
    """A stored class that the data lack stays an answer, or the model would score better here than it really does.

    If no class is shared, only its features are wanted, unless `keep_all`."""
    row_of = {name: row for row, name in enumerate(names) if head.allowed is None or head.allowed[row]}
    in_data = set(network.classes)
    others, new = [name for name in row_of if name not in in_data], [c for c in network.classes if c not in row_of]
    if others or new:
        shared = (
            f"{path} knows {len(in_data) - len(new)} of the data's {len(in_data)} classes, and {len(others)} others"
        )
        if len(new) == len(in_data) and not keep_all:
            notice(f"{shared} ({listed(others)}), so the head starts untrained.")
            return
        notice(f"{shared}, which it can still answer ({listed(others)})." if others else f"{shared}.")
    network.has_loaded_head = len(new) < len(in_data)
    if others:
        network.set_classes([*network.classes, *others])
    known = [index for index, name in enumerate(network.classes) if name in row_of]
    rows = [row_of[network.classes[index]] for index in known]
    cosine = network.has_cosine_rows()
    if cosine and not head.cosine:
        notice("This loss needs a cosine head, so predictions at step 0 may differ from the loaded model's.")
    for key, parameter in network.class_rows().items():
        values = head.rows.get(key, torch.zeros(len(head)))[rows].to(parameter)
        if head.cosine and not cosine and key == "head.weight":  # rows of one length answer as the cosines do
            values = unit_length(values) * values.norm(dim=1).mean()
        if not cosine and len(known) > 1:  # the mean row never has the top score, so new classes change no answer yet
            parameter[:] = values.mean(dim=0)
        parameter[known] = values
    if network.backbone.own_head() and network.head.bias is not None:
        # After a ReLU all scores can be 0. The stored head then answers with its first row, wherever that is now.
        ties = torch.zeros(len(head)) if head.tie_breaks is None else head.tie_breaks
        network.head.bias[:] = -TIE_BREAK * len(head)
        network.head.bias[known] = -TIE_BREAK * ties.argsort(descending=True, stable=True).argsort()[rows]
    if new and (cosine or len(known) == 1):  # no row can be sure to lose there
        network.untaught = torch.tensor([name not in row_of for name in network.classes])
