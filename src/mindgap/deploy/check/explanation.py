"""Where a loss comes from: each part of the earlier network is put back into the updated one in turn."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from mindgap.deploy.check.answers import Answers
from mindgap.deploy.check.limits import Outcome
from mindgap.deploy.check.scoring import Scorer, Weights
from mindgap.models.classifier import Classifier
from mindgap.support.randomness import generator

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
        if self.loss <= 0:
            return f"The rows of {self.subject} that were sampled show no loss to explain."
        if (left := 100 * self.loss_untrained / self.loss) >= CLEAR_SHARE:
            return (
                f"With all the earlier weights back, {left:.0f}% of the loss on {self.subject} remains. It comes from "
                "this run's read-out, or from the memory that it reads."
            )
        if part := self.source:
            return (
                f"Putting the earlier {part.name} back undoes {self.returns(part):.0f}% of the loss on {self.subject}."
            )
        return (
            f"The loss on {self.subject} is spread over the network: putting back any one part undoes less than half."
        )


def explain(scorer: Scorer, answers: Answers, failed: Outcome) -> Explanation:
    rows = np.sort(generator(0, "explanation").permutation(failed.worst.members)[:MAX_ROWS])
    at_lowest = failed.name == "max_dip" and "lowest" in scorer.switch
    earlier, updated = scorer.before, scorer.switch["lowest"] if at_lowest else scorer.after

    def is_right(weights: Weights) -> np.ndarray:
        return scorer.answers(weights, scorer.features(weights, rows)) == np.array(scorer.kept.test.index.labels)[rows]

    def loss(weights: Weights) -> float:
        now = is_right(weights)
        return 100 * float(np.mean(was_right & ~now) if failed.name == "max_flips" else was_right.mean() - now.mean())

    was_right = (answers.before == answers.labels)[rows]
    parts = [
        PutBack(name, loss(updated | {key: earlier[key] for key in keys}))
        for name, keys in _parts(scorer.network)
        if any(not torch.equal(earlier[key], updated[key]) for key in keys)
    ]
    parts.sort(key=lambda part: part.loss)
    step = scorer.switch["lowest_step"] if at_lowest else None
    return Explanation(failed.worst.subject, len(rows), step, loss(updated), loss(earlier), parts)


def _parts(network: Classifier) -> Iterator[tuple[str, list[str]]]:
    """Each part's name, and its keys in the state_dict. A stage includes its own statistics."""
    paths, keys = {module: name for name, module in network.named_modules()}, list(network.state_dict())
    norms = {name for module, name in paths.items() if isinstance(module, nn.modules.batchnorm._BatchNorm)}
    yield STATISTICS, [key for key in keys if key.rpartition(".")[0] in norms and "running_" in key]
    yield HEAD, [*network.class_rows(), "allowed"]  # the mask hides the classes that were new
    for name, stage in network.backbone.stages().items():
        yield f"stage {name}", [key for key in keys if key.startswith(f"{paths[stage]}.")]
