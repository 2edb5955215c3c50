"""Losses. Each gives every row a loss, and leaves it to `Loss.mean` to weigh the rows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.methods.context import Batch, Component, Context
from mindgap.methods.schedules import fade_in_fade_out
from mindgap.models.classifier import MASKED
from mindgap.support.errors import UserError


def sum_of_means(losses: Tensor, replayed: Tensor) -> Tensor:
    """By weights, not by indexing, which would make a GPU wait for the count."""
    return (losses / torch.where(replayed, replayed.sum(), (~replayed).sum())).sum()


def softened_divergence(own: Tensor, taught: Tensor, temperature: float) -> Tensor:
    """The mean over rows of KL(taught ‖ own), for logits at that temperature."""
    now, then = ((logits / temperature).log_softmax(dim=1) for logits in (own, taught))
    return F.kl_div(now, then, reduction="batchmean", log_target=True)


class Loss(Component):
    """Cross-entropy, and the base class of all losses. `head` names the head it needs: `linear` or `cosine`."""

    head = "linear"
    one_mean = False  # the strategy sets this and the next
    halves: tuple[float, float] | None = None  # the weights of the incoming and the replayed rows

    def forward(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float = 0.0) -> Tensor:
        """`outputs` is (N, classes), `labels` and the boolean `replayed` are (N,), and `progress` is t/T."""
        logits = self.logits(outputs, labels, replayed, progress)
        return self.mean(F.cross_entropy(logits, labels, reduction="none"), replayed)

    def mean(self, losses: Tensor, replayed: Tensor) -> Tensor:
        """The mean over incoming rows plus that over replayed ones, where an empty half adds 0; or one over all."""
        if self.halves:  # a batch with nothing to replay has no halves to weigh
            losses = losses * torch.where(replayed.any(), torch.where(replayed, *self.halves[::-1]), 1.0)
        return losses.mean() if self.one_mean else sum_of_means(losses, replayed)

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        return outputs

    def on_batch(self, outputs: Tensor, batch: Batch) -> Tensor:
        """What training calls. Override it if the loss needs more of the batch than `forward` gets."""
        return self(outputs, batch.labels, batch.replayed, batch.position.progress)


class SmoothedLoss(Loss):
    """Cross-entropy with label smoothing (Szegedy et al. 2016), which keeps margins from growing without end."""

    def __init__(self, smoothing: float = 0.1) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float = 0.0) -> Tensor:
        log_p, allowed = outputs.float().log_softmax(dim=1), outputs > MASKED / 2
        uniform = -(log_p * allowed).sum(dim=1) / allowed.sum(dim=1)
        return self.mean(F.nll_loss(log_p, labels, reduction="none").lerp(uniform, self.smoothing), replayed)


class ACELoss(Loss):
    """Caccia et al. (2022): incoming rows compete only among the incoming classes and those not yet seen."""

    seen: Tensor

    def setup(self, context: Context) -> None:
        known = context.train.labels[: context.train.bounds[context.order.timeline.known]]
        self.register_buffer("seen", torch.bincount(known.cpu(), minlength=context.classes) > 0)

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        present = (F.one_hot(labels, len(self.seen)).bool() & ~replayed[:, None]).any(dim=0)
        self.seen |= present
        return outputs.masked_fill(~replayed[:, None] & self.seen & ~present, -torch.inf)


class AARLoss(Loss):
    """Adaptive Angular Replay: cross-entropy of s·cos θ, where s fades in and out over a task for incoming rows,
    and out and in for replayed ones. `outputs` are the cosines that a `CosineHead` gives."""

    head = "cosine"

    def __init__(self, s_min: float = 10.0, s_max: float = 20.0) -> None:
        super().__init__()
        if not 0 < s_min <= s_max:
            raise UserError(f"s_min={s_min}, s_max={s_max}: 0 < s_min ≤ s_max is required.")
        self.s_min, self.s_max = s_min, s_max
        self.scales = fade_in_fade_out(0.0, s_min, s_max)

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        self.scales = incoming, memory = fade_in_fade_out(progress, self.s_min, self.s_max)
        return outputs * torch.where(replayed, memory, incoming)[:, None]

    def logged(self) -> dict[str, float]:
        return dict(zip(("scale/incoming", "scale/memory"), self.scales, strict=True))


class AngularLoss(AARLoss):
    """Cross-entropy of s·cos θ with a constant s."""

    def __init__(self, scale: float = 10.0) -> None:
        super().__init__(scale, scale)


class BalancedLoss(AngularLoss):
    """The angular loss with each class's logit raised by the log of its count in the batch (Menon et al. 2021).

    A replay batch is mostly of the new classes. The offset accounts for that, so the network need not learn it."""

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        counts = F.one_hot(labels, outputs.shape[1]).sum(dim=0) + 0.5  # half a row keeps absent classes in play
        return super().logits(outputs, labels, replayed, progress) + counts.log()


class AdjustedLoss(AngularLoss):
    """As `BalancedLoss`, but the replayed half counts as the memory's classes lead one to expect.

    Where a batch has far fewer rows than there are classes, its own counts understate the lean to the incoming ones."""

    def setup(self, context: Context) -> None:
        self.context = context

    def on_batch(self, outputs: Tensor, batch: Batch) -> Tensor:
        stored = self.context.train.labels_of(self.context.memory.rows(batch.step))
        incoming = (F.one_hot(batch.labels, outputs.shape[1]) * ~batch.replayed[:, None]).sum(dim=0)
        shares = torch.zeros_like(incoming).index_add_(0, stored, torch.ones_like(stored)) / max(1, len(stored))
        expected = incoming + batch.replayed.sum() * shares + 0.01  # which keeps a class with no row in play
        return super().on_batch(outputs + expected.log() / self.s_min, batch)


def logit_scale(loss: Loss) -> float:
    """What makes logits of the head's outputs, outside training."""
    return loss.s_min if isinstance(loss, AARLoss) else 1.0
