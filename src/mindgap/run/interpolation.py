"""Networks between an earlier and an updated one: with one part put back, or on the straight line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mindgap.models.classifier import Classifier
from mindgap.report.page import Table

Weights = dict[str, Tensor]
MAX_ROWS = 1000  # each part costs a pass over them
STATISTICS, HEAD = "BatchNorm statistics", "head"
CLEAR_SHARE = 50  # percent of the loss that a part has to account for, to be named as its source


@dataclass(frozen=True)
class PutBack:
    name: str
    loss: float  # what remains with this part put back


@dataclass(frozen=True)
class Explanation:
    subject: str
    rows: int
    step: int | None  # where the dip was deepest, or None for the final model
    loss: float
    loss_untrained: float  # with all the earlier weights back
    parts: list[PutBack]  # the most telling first
    word: str = "loss"  # for what was lost. A page that also shows the test loss needs another.

    def returns(self, part: PutBack) -> float:
        """The percentage of the loss that putting `part` back undoes."""
        return 100 * (1 - part.loss / self.loss) if self.loss > 0 else 0.0

    @property
    def source(self) -> PutBack | None:
        clear = [part for part in self.parts if self.returns(part) >= CLEAR_SHARE]
        # A stage holds statistics too, so they are the better explanation where both would do.
        return next((part for part in clear if part.name == STATISTICS), clear[0] if clear else None)

    @property
    def sentence(self) -> str:
        lost = f"{self.word} on {self.subject}"
        if self.loss <= 0:
            return f"The rows of {self.subject} that were sampled show no {self.word} to explain."
        if (left := 100 * self.loss_untrained / self.loss) >= CLEAR_SHARE:
            return (
                f"With all the earlier weights back, {left:.0f}% of the {lost} remains. It comes from "
                "this run's read-out, or from the memory that it reads."
            )
        if part := self.source:
            return f"Putting the earlier {part.name} back undoes {self.returns(part):.0f}% of the {lost}."
        return f"The {lost} is spread over the network: putting back any one part undoes less than half."

    def table(self, most: int | None = None) -> Table:
        rows = [
            {
                "Put back": part.name,
                f"{self.word.capitalize()} left": f"{part.loss:.2f}",
                "Undone": f"{self.returns(part):.0f}%" if part.loss <= self.loss else "none: it is worse",
            }
            for part in self.parts[:most]
        ]
        model = "final model" if self.step is None else "model at the dip's lowest point"
        note = f"On {self.rows} rows of {self.subject}, where the {model} loses {self.loss:.2f} points. "
        return Table(
            f"Where the {self.word} comes from", rows, note + "Parts work together, so the shares need not add up."
        )


def put_back(
    network: Classifier, earlier: Weights, updated: Weights, loss: Callable[[Weights], float]
) -> list[PutBack]:
    """Each part that has changed, the most telling first."""
    parts = [
        PutBack(name, loss(updated | {key: earlier[key] for key in keys}))
        for name, keys in _parts(network)
        if any(not torch.equal(earlier[key], updated[key]) for key in keys)
    ]
    return sorted(parts, key=lambda part: part.loss)


def on_the_line(before: Weights, after: Weights, share: float) -> Weights:
    """Masks and counts stay as they are `after`, and so does what never changed, which may be infinite."""
    moved = (key for key, new in after.items() if new.is_floating_point() and not torch.equal(new, before[key]))
    return after | {key: before[key].lerp(after[key], share) for key in moved}


def _parts(network: Classifier) -> Iterator[tuple[str, list[str]]]:
    """Each part's name, and its keys in the state_dict. A stage includes its own statistics."""
    paths, keys = {module: name for name, module in network.named_modules()}, list(network.state_dict())
    norms = {name for module, name in paths.items() if isinstance(module, nn.modules.batchnorm._BatchNorm)}
    yield STATISTICS, [key for key in keys if key.rpartition(".")[0] in norms and "running_" in key]
    yield HEAD, [*network.class_rows(), "allowed"]  # the mask hides the classes that were new
    for name, stage in network.backbone.stages().items():
        yield (
            name if name.startswith("stage") else f"stage {name}",
            [key for key in keys if key.startswith(f"{paths[stage]}.")],
        )
