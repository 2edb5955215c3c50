"""Mix the weights from before and after some training, to find out where an accuracy drop comes from.

`restore_each_layer_group` restores one group of layers at a time to its earlier weights. `interpolate_weights`
interpolates all weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mindgap.models.classifier import Classifier
from mindgap.report.page import Table

# A network's state dict.
Weights = dict[str, Tensor]
# The most test examples to explain a drop on. Each group of layers costs one pass over them.
MAX_EXPLAINED_EXAMPLES = 1000
# A group of layers is named as the source of a drop if restoring it undoes at least this percentage of the drop.
_SOURCE_PERCENT = 50
_BATCHNORM_STATISTICS = "BatchNorm statistics"


# The fields of both classes are keys of check.json and explain.json. In their names, "loss" means the accuracy drop.
@dataclass(frozen=True)
class RestoredLayers:
    """The effect of restoring one group of layers to its earlier weights.

    Attributes:
        name: The group's name, such as "head" or "stage 2".
        loss: The accuracy drop that remains, in points.
    """

    name: str
    loss: float


@dataclass(frozen=True)
class LayerAttribution:
    """Which layers an accuracy drop comes from.

    Attributes:
        subject: What the accuracy dropped on, such as "task 1".
        rows: The number of test examples that were used.
        step: The step at which the accuracy was lowest, or None if the final model is being explained.
        loss: The accuracy drop, in points.
        loss_untrained: The drop that remains when all the earlier weights are restored.
        parts: The effect of restoring each group of layers, starting with the one that undoes the most.
        word: What the text calls the drop.
    """

    subject: str
    rows: int
    step: int | None
    loss: float
    loss_untrained: float
    parts: list[RestoredLayers]
    word: str = "drop"

    def percent_undone(self, restored: RestoredLayers) -> float:
        """Return the percentage of the accuracy drop that restoring this group of layers undoes."""
        return 100 * (1 - restored.loss / self.loss) if self.loss > 0 else 0.0

    @property
    def source(self) -> RestoredLayers | None:
        """The group of layers that accounts for at least half of the drop, or None if there is none."""
        candidates = [restored for restored in self.parts if self.percent_undone(restored) >= _SOURCE_PERCENT]
        # A stage includes its BatchNorm statistics, so the statistics are the more precise answer if both would do.
        for restored in candidates:
            if restored.name == _BATCHNORM_STATISTICS:
                return restored
        return candidates[0] if candidates else None

    @property
    def sentence(self) -> str:
        """The finding, in words."""
        if self.loss <= 0:
            return f"The examples of {self.subject} that were sampled show no {self.word} to explain."
        drop = f"{self.word} on {self.subject}"
        percent_remaining = 100 * self.loss_untrained / self.loss
        if percent_remaining >= _SOURCE_PERCENT:
            return (
                f"Even with all the earlier weights restored, {percent_remaining:.0f}% of the {drop} remains. It comes "
                "from this run's read-out, or from the memory that the read-out uses."
            )
        if source := self.source:
            percent = min(100, self.percent_undone(source))
            return f"Restoring the old {source.name} undoes {percent:.0f}% of the {drop}."
        return f"The {drop} is spread over the network: restoring any one group of layers undoes less than half of it."

    def table(self, most: int | None = None) -> Table:
        """Return a table of what restoring each group of layers achieves, with at most `most` rows."""
        rows = []
        for restored in self.parts[:most]:
            helps = restored.loss <= self.loss
            rows.append(
                {
                    "Restored": restored.name,
                    f"{self.word.capitalize()} left": f"{restored.loss:.2f}",
                    "Undone": f"{self.percent_undone(restored):.0f}%" if helps else "none: it is worse",
                }
            )
        model = "final model" if self.step is None else "model at its lowest accuracy"
        caption = (
            f"Measured on {self.rows} examples of {self.subject}, where the {model} shows {self.loss:.2f} points of "
            f"{self.word}. Layers work together, so the percentages need not add up to 100."
        )
        return Table(f"Where the {self.word} comes from", rows, caption)


def restore_each_layer_group(
    network: Classifier, earlier: Weights, updated: Weights, measure_drop: Callable[[Weights], float]
) -> list[RestoredLayers]:
    """Restore each changed group of layers in turn, and return the accuracy drops that remain, smallest first.

    Args:
        network: The network that the weights belong to. Only its structure is used.
        earlier: The weights from before the drop.
        updated: The weights that show the drop.
        measure_drop: Returns the accuracy drop of some weights, in points.
    """
    results = []
    for name, keys in _layer_groups(network):
        has_changed = any(not torch.equal(earlier[key], updated[key]) for key in keys)
        if has_changed:
            mixed = updated | {key: earlier[key] for key in keys}
            results.append(RestoredLayers(name, measure_drop(mixed)))
    return sorted(results, key=lambda result: result.loss)


def interpolate_weights(before: Weights, after: Weights, share: float) -> Weights:
    """Return the weights that lie `share` of the way from `before` (0) to `after` (1) on a straight line.

    Masks and counts keep their values from `after`. So do unchanged tensors, since interpolating infinities gives NaN.
    """
    weights = dict(after)
    for key, tensor in after.items():
        if tensor.is_floating_point() and not torch.equal(tensor, before[key]):
            weights[key] = before[key].lerp(tensor, share)
    return weights


def _layer_groups(network: Classifier) -> Iterator[tuple[str, list[str]]]:
    """Yield the name and state dict keys of all BatchNorm statistics, the head, any added layers, and each stage.

    The groups overlap, because a stage includes its own BatchNorm statistics.
    """
    module_names = {module: name for name, module in network.named_modules()}
    all_keys = list(network.state_dict())

    batchnorms = {name for module, name in module_names.items() if isinstance(module, nn.modules.batchnorm._BatchNorm)}
    yield _BATCHNORM_STATISTICS, [key for key in all_keys if key.rpartition(".")[0] in batchnorms and "running_" in key]

    # `allowed` is the mask of the classes that can be predicted. Its earlier value hides the classes that were new.
    yield "head", [*network.per_class_parameters(), "allowed"]

    yield "added layers", [key for key in all_keys if key.startswith("added_layers.")]

    for name, stage in network.backbone.stages().items():
        group_name = name if name.startswith("stage") else f"stage {name}"
        yield group_name, [key for key in all_keys if key.startswith(f"{module_names[stage]}.")]
