"""The loss functions. Each computes a loss for every example, and leaves it to `Loss.mean` to combine them.

A batch has N examples: *incoming* ones, which are the new data, and *replayed* ones from the memory. The angular losses
need a cosine head. Its outputs are cos θ, where θ is the angle between an example's features and a class's weight
vector. They multiply the cosines by a scale s to get logits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.methods.context import Batch, Component, Context
from mindgap.methods.schedules import fade_in_fade_out
from mindgap.models.classifier import MASKED_SCORE
from mindgap.support.errors import UserError

# These are added to every class's count, so that the logarithm is finite for a class with no example.
BALANCED_PSEUDO_COUNT = 0.5
ADJUSTED_PSEUDO_COUNT = 0.01


def sum_of_means(losses: Tensor, replayed: Tensor) -> Tensor:
    """Return the mean of the incoming examples' losses plus the mean of the replayed ones'. Both arguments are (N,)."""
    # Indexing by the mask would be plainer, but would make the CPU wait for the GPU to count the examples.
    group_sizes = torch.where(replayed, replayed.sum(), (~replayed).sum())
    return (losses / group_sizes).sum()


def distillation_divergence(student_logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Return the mean over examples of KL(teacher ‖ student), for (N, classes) logits softened by the temperature."""
    student_log_probs = (student_logits / temperature).log_softmax(dim=1)
    teacher_log_probs = (teacher_logits / temperature).log_softmax(dim=1)
    return F.kl_div(student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True)


class Loss(Component):
    """Cross-entropy, and the base class for a loss function of your own.

    Override `logits` to change what goes into the cross-entropy, `forward` to compute another loss, or `on_batch` if
    you need the whole batch. A run has one loss, which the setting `loss` chooses. To add a term to it, use a `Part`.

    A subclass's attributes are checkpointed as those of a `Part` are. If it defines `get_extra_state`, that state is
    saved instead, with its parameters and buffers.

    Attributes:
        head: The kind of output layer that the loss needs: `"linear"` or `"cosine"`. Set it on your class.

    Example:
        ```python
        import torch.nn.functional as F

        import mindgap


        class FocalLoss(mindgap.Loss):
            def forward(self, outputs, labels, replayed, progress=0.0):
                losses = F.cross_entropy(outputs, labels, reduction="none")
                return self.mean((1 - (-losses).exp()) ** 2 * losses, replayed)


        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        mindgap.train([*settings, "loss._target_=__main__.FocalLoss"])
        ```
    """

    head = "linear"
    """The kind of output layer that the loss needs: `"linear"` or `"cosine"`."""
    one_mean = False
    """Whether to take one mean over the whole batch. The trainer sets it from the setting `one_mean`."""
    loss_weights: tuple[float, float] | None = None
    """The weights of the incoming and the replayed examples. The trainer sets them from the setting `loss_weights`."""

    def forward(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float = 0.0) -> Tensor:
        """Compute the loss of a batch of N examples.

        Args:
            outputs: The model's outputs, of shape (N, classes).
            labels: The class indices, of shape (N,).
            replayed: A boolean mask of shape (N,), which is true for the examples from the memory.
            progress: The fraction of the current task's updates that are finished, from 0 to 1.

        Returns:
            The loss, as a scalar tensor.
        """
        logits = self.logits(outputs, labels, replayed, progress)
        return self.mean(F.cross_entropy(logits, labels, reduction="none"), replayed)

    def mean(self, losses: Tensor, replayed: Tensor) -> Tensor:
        """Combine the examples' losses as the settings `one_mean` and `loss_weights` ask.

        Args:
            losses: Each example's loss, of shape (N,).
            replayed: A boolean mask of shape (N,), which is true for the examples from the memory.

        Returns:
            By default, the mean over the incoming examples plus the mean over the replayed ones. An empty group adds 0.
        """
        if self.loss_weights:
            incoming_weight, replayed_weight = self.loss_weights
            weights = torch.where(replayed, replayed_weight, incoming_weight)
            losses = losses * torch.where(replayed.any(), weights, 1.0)  # a batch without replay is not weighted
        return losses.mean() if self.one_mean else sum_of_means(losses, replayed)

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        """Turn the model's outputs into the logits of the cross-entropy. This base class leaves them as they are.

        Args:
            outputs: The model's outputs, of shape (N, classes).
            labels: The class indices, of shape (N,).
            replayed: A boolean mask of shape (N,), which is true for the examples from the memory.
            progress: The fraction of the current task's updates that are finished, from 0 to 1.

        Returns:
            The logits, of shape (N, classes).
        """
        return outputs

    def on_batch(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Compute the loss for the trainer. Override this if you need more of the batch than `forward` receives.

        Args:
            outputs: The model's outputs, of shape (N, classes).
            batch: The examples of this update.

        Returns:
            The loss, as a scalar tensor.
        """
        return self(outputs, batch.labels, batch.replayed, batch.position.progress)


class SmoothedLoss(Loss):
    """Cross-entropy with label smoothing (Szegedy et al. 2016), which keeps margins from growing without end.

    The fraction `smoothing` of each target is spread evenly over the classes that are not masked.
    """

    def __init__(self, smoothing: float = 0.1) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float = 0.0) -> Tensor:
        """Return a mix of the cross-entropy with the labels and the cross-entropy with a uniform target."""
        log_probs = outputs.float().log_softmax(dim=1)
        is_unmasked = outputs > MASKED_SCORE / 2
        uniform_losses = -(log_probs * is_unmasked).sum(dim=1) / is_unmasked.sum(dim=1)
        label_losses = F.nll_loss(log_probs, labels, reduction="none")
        return self.mean(label_losses.lerp(uniform_losses, self.smoothing), replayed)


class SigmoidLoss(Loss):
    """Binary cross-entropy for each class that has arrived so far, summed over those classes, as in iCaRL."""

    def setup(self, context: Context) -> None:
        """Note which classes have arrived by the end of each task."""
        labels = context.train.labels
        self.has_arrived = [labels[:end].bincount(minlength=context.classes) > 0 for end in context.train.bounds[1:]]

    def on_batch(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return the loss with each example's label as the one positive target."""
        targets = F.one_hot(batch.labels, outputs.shape[1]).float()
        losses = F.binary_cross_entropy_with_logits(outputs.float(), targets, reduction="none")
        has_arrived = self.has_arrived[batch.position.task - 1]
        return self.mean(torch.where(has_arrived, losses, 0).sum(dim=1), batch.replayed)


class ACELoss(Loss):
    """Asymmetric cross-entropy (Caccia et al. 2022), in which new data do not push down the logits of old classes.

    An incoming example competes only among the classes of this batch's incoming examples and the classes not yet seen.
    A replayed example competes among all classes.
    """

    seen: Tensor  # (classes,) whether each class has been trained on

    def setup(self, context: Context) -> None:
        """Mark as seen the classes of the tasks that a loaded model already knows."""
        known_example_count = context.train.bounds[context.order.timeline.known_task_count]
        known_labels = context.train.labels[:known_example_count]
        self.register_buffer("seen", torch.bincount(known_labels.cpu(), minlength=context.classes) > 0)

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        """Mark the incoming classes as seen, and set the incoming examples' logits of other seen classes to −∞."""
        is_incoming = ~replayed[:, None]  # (N, 1)
        incoming_classes = (F.one_hot(labels, len(self.seen)).bool() & is_incoming).any(dim=0)  # (classes,)
        self.seen |= incoming_classes
        return outputs.masked_fill(is_incoming & self.seen & ~incoming_classes, -torch.inf)


class AARLoss(Loss):
    """The loss of Adaptive Angular Replay (AAR): cross-entropy of scaled cosines, with scales that vary over a task.

    The model has to end in a `CosineHead`. Its outputs are cos θ, where θ is the angle between an example's features
    and a class's weight vector. The logits are s · cos θ. After t of a task's T updates, the scale s is

    - s_min + (s_max − s_min) · sin²(πt/T) for incoming examples, so that they fade in and out;
    - s_min + (s_max − s_min) · cos²(πt/T) for replayed examples, so that they count most around a task switch.

    The loss is the mean over the incoming examples plus the mean over the replayed ones. The method is from *Stabilize
    Continual Learning with Hyper Spherical Replay* (submitted to ICLR 2025). The paper gives no scales, and the best
    ones depend on the model, so tune them. The defaults suit a ResNet-18. For the MLP, `strategy=aar` uses 2 and 4.

    Give each call its `progress`. Without it, the scales stay as they are at a task's start.

    Args:
        s_min: The smallest scale.
        s_max: The largest scale.

    Raises:
        UserError: Unless 0 < `s_min` ≤ `s_max`.

    Example:
        ```python
        import torch
        from torch import nn

        import mindgap

        model = nn.Sequential(nn.Linear(20, 16), nn.ReLU(), mindgap.CosineHead(16, 4))
        criterion = mindgap.AARLoss(s_min=5, s_max=10)

        inputs, labels = torch.randn(8, 20), torch.randint(4, (8,))
        replayed = torch.arange(8) >= 4  # the second half of the batch comes from the memory
        loss = criterion(model(inputs), labels, replayed, progress=0.25)
        loss.backward()
        ```
    """

    head = "cosine"

    def __init__(self, s_min: float = 5.0, s_max: float = 10.0) -> None:
        super().__init__()
        if not 0 < s_min <= s_max:
            raise UserError(f"s_min={s_min}, s_max={s_max}: s_min must be above 0, and at most s_max.")
        self.s_min = s_min
        self.s_max = s_max
        self.scales = fade_in_fade_out(0.0, s_min, s_max)  # the latest (incoming, replayed) scales, for the log

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        """Multiply each example's cosines by the current scale for incoming or for replayed examples.

        Args:
            outputs: The cosines, of shape (N, classes).
            labels: The class indices, of shape (N,). They are not used here.
            replayed: A boolean mask of shape (N,), which is true for the examples from the memory.
            progress: The fraction t/T of the current task's updates that are finished.

        Returns:
            The logits, of shape (N, classes).

        Raises:
            UserError: If `progress` is not between 0 and 1.
        """
        if not 0 <= progress <= 1:
            raise UserError(f"progress={progress}: must be from 0 to 1. Divide the step by the task's number of steps.")
        self.scales = fade_in_fade_out(progress, self.s_min, self.s_max)
        incoming_scale, replayed_scale = self.scales
        return outputs * torch.where(replayed, replayed_scale, incoming_scale)[:, None]

    def logged(self) -> dict[str, float]:
        """Report the scales of the latest update.

        Returns:
            The two scales, as `scale/incoming` and `scale/memory`.
        """
        incoming_scale, replayed_scale = self.scales
        return {"scale/incoming": incoming_scale, "scale/memory": replayed_scale}


class AngularLoss(AARLoss):
    """Cross-entropy of s · cos θ, with the same constant scale s for all examples."""

    def __init__(self, scale: float = 10.0) -> None:
        super().__init__(scale, scale)


class BalancedLoss(AngularLoss):
    """The angular loss, with each class's logit raised by the log of its count in the batch (Menon et al. 2021).

    Even with replay, most of a batch belongs to the new classes. The offset accounts for that imbalance, so the network
    need not learn it.
    """

    def logits(self, outputs: Tensor, labels: Tensor, replayed: Tensor, progress: float) -> Tensor:
        """Return s · cos θ + log(the class's count in this batch + ½)."""
        class_counts = F.one_hot(labels, outputs.shape[1]).sum(dim=0) + BALANCED_PSEUDO_COUNT
        return super().logits(outputs, labels, replayed, progress) + class_counts.log()


class AdjustedLoss(AngularLoss):
    """Like `BalancedLoss`, but it counts the replayed classes by their expected frequency, not by this batch's draw.

    If a batch has far fewer examples than there are classes, its own counts understate how much more common the
    incoming classes are.
    """

    def setup(self, context: Context) -> None:
        """Keep the context, which gives the labels in the memory."""
        self.context = context

    def on_batch(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return the angular loss, with the log of each class's expected count in a batch added to its logit."""
        memory_labels = self.context.train.labels_of(self.context.memory.rows(batch.step))
        incoming_counts = (F.one_hot(batch.labels, outputs.shape[1]) * ~batch.replayed[:, None]).sum(dim=0)
        # The counts are floats, because Apple's GPUs cannot do this with integers before torch 2.9.
        memory_counts = torch.zeros_like(incoming_counts, dtype=torch.float32)
        memory_counts.index_add_(0, memory_labels, torch.ones_like(memory_labels, dtype=torch.float32))
        memory_frequencies = memory_counts / max(1, len(memory_labels))
        expected_counts = incoming_counts + batch.replayed.sum() * memory_frequencies + ADJUSTED_PSEUDO_COUNT
        # The offset is divided by the scale here, because the angular loss multiplies the sum by it.
        return super().on_batch(outputs + expected_counts.log() / self.s_min, batch)


def logit_scale(loss: Loss) -> float:
    """Return the factor that turns the model's outputs into logits outside the loss: s_min if it is angular, else 1."""
    return loss.s_min if isinstance(loss, AARLoss) else 1.0
