"""Replay memories whose contents depend on the model, such as iCaRL's. They are filled at each task's end."""

import numpy as np
import torch
from torch import Tensor

from mindgap.methods.context import Context
from mindgap.methods.example_indices import as_example_indices
from mindgap.methods.memory import Memory
from mindgap.methods.readouts import compute_features
from mindgap.methods.streams import NO_EXAMPLES
from mindgap.models.classifier import Classifier, unit_length
from mindgap.models.eval_mode import eval_mode
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator


class ChosenMemory(Memory):
    """The base class for a replay memory of your own. Subclass it, and override `choose`.

    The memory is empty during the first task, and changes only when a task ends. Every strategy replays from it as from
    a built-in one. Its attributes are checkpointed as those of a `Part` are.

    Attributes:
        size: The setting `memory_size`. Like the other attributes, it does not yet exist in `__init__`.
        model: The network that is trained, with its `backbone` and `head`.
        context: The training data and the run's settings.
        rng: A NumPy generator for this memory alone, which is seeded from the run's seed.

    Example:
        ```python
        import torch

        import mindgap


        class MostConfident(mindgap.ChosenMemory):
            def choose(self, candidates, task):
                chunks = self.context.train.chunks(candidates)
                confidences = torch.cat([self.model(inputs).softmax(dim=1).amax(dim=1) for inputs, _ in chunks])
                return candidates[confidences.argsort(descending=True)[: self.size].cpu().numpy()]


        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        mindgap.train([*settings, "memory._target_=__main__.MostConfident"])
        ```
    """

    size: int
    """The setting `memory_size`, which is the most examples that `choose` may return."""
    model: Classifier
    """The network that is trained, with its `backbone` and `head`. It is never the averaged copy."""
    context: Context
    """The training data and the run's settings."""
    rng: np.random.Generator
    """A NumPy generator for this memory alone, which is seeded from the run's seed."""

    # The step and the result of each choice so far. Checkpoints store it under this name.
    _choices: tuple[tuple[int, np.ndarray], ...] = ()

    def choose(self, candidates: np.ndarray, task: int) -> np.ndarray:
        """Choose the examples to keep. This is called after each task's last update, in eval mode without gradients.

        Args:
            candidates: Indices in `context.train`. First come the examples in the memory, in the order in which you
                returned them last time. All training examples of the finished task follow.
            task: That task's number, counted from 1.

        Returns:
            At most `size` of the candidates, each at most once.
        """
        raise UserError(f"{type(self).__name__} has to override `choose`.")

    def rows(self, step: int) -> np.ndarray:
        """Return the examples that are in the memory after some updates.

        Args:
            step: The number of finished updates.

        Returns:
            The examples' indices in `context.train`. For a step that is yet to come, they are the present ones.
        """
        for chosen_at, indices in reversed(self._choices):
            if chosen_at <= step:
                return indices.copy()
        return NO_EXAMPLES


def attach_memory(memory: ChosenMemory, model: Classifier, context: Context) -> None:
    """Give a memory the run's model and data, and let it choose from the tasks that a loaded model already knows."""
    memory.model = model
    memory.context = context
    memory.rng = generator(context.order.seed, "chosen memory")
    for task in range(1, context.order.timeline.known_task_count + 1):
        refill_memory(memory, task)


def refill_memory(memory: ChosenMemory, task: int) -> None:
    """Let a memory choose its contents at the end of a task, and raise if it takes more than it may."""
    step = memory.context.order.timeline.ends[task - 1]
    candidates = np.concatenate([memory.rows(step), memory.context.train.rows(task)])
    with eval_mode(memory.model), torch.autocast(memory.context.train.labels.device.type, enabled=False):
        result = memory.choose(candidates.copy(), task)

    method = f"{type(memory).__name__}.choose"
    chosen = as_example_indices(result, len(memory.context.train.labels), method)
    if len(chosen) > memory.size:
        raise UserError(f"{method} returns {len(chosen):,} examples, but memory_size={memory.size}.")
    if len(np.unique(chosen)) < len(chosen):
        raise UserError(f"{method} returns an example more than once.")
    if not np.isin(chosen, candidates).all():
        raise UserError(
            f"{method} returns an example that is neither in the memory nor in the finished task. Return elements of "
            "`candidates`, not positions in it."
        )
    memory._choices = (*memory._choices, (step, chosen))


class Herding(ChosenMemory):
    """iCaRL's memory, which keeps those examples of each class whose mean feature is closest to that of the class.

    Each class so far has an equal share, rounded down. See Algorithms 4 and 5 of Rebuffi et al. (2017).
    """

    def choose(self, candidates: np.ndarray, task: int) -> np.ndarray:
        """Return each class's best examples, the best first. A class without new examples only loses its last ones."""
        train = self.context.train
        class_count = len(train.labels.unique())
        if self.size < class_count:
            raise UserError(f"memory_size={self.size}: memory=herding needs room for each of {class_count} classes.")
        labels = train.labels_of(candidates).cpu().numpy()
        classes = np.unique(labels)
        share = self.size // len(classes)
        kept = []
        for label in classes:
            members = candidates[labels == label]
            if (train.tasks_of(members) == task).any():
                features, _ = compute_features(self.model.backbone, self.model.backbone.width, train.chunks(members))
                members = members[herding_order(unit_length(features).cpu(), share)]
            kept.append(members[:share])
        return np.concatenate(kept)


def herding_order(features: Tensor, count: int) -> list[int]:
    """Pick up to `count` of the (N, width) features in turn, each to bring their mean closest to that of all."""
    features = features.double()
    class_mean = features.mean(dim=0)
    squared_lengths = features.square().sum(dim=1)
    picked: list[int] = []
    picked_sum = torch.zeros_like(class_mean)
    for number in range(1, min(count, len(features)) + 1):
        ideal = number * class_mean - picked_sum  # the feature that would make the two means equal
        distances = squared_lengths - 2 * features @ ideal  # squared, up to a term that all features share
        distances[picked] = torch.inf
        picked.append(int(distances.argmin()))
        picked_sum += features[picked[-1]]
    return picked
