"""Predicting with a network and its read-outs. The trainer, `explain`, the gate and a loaded model all use this."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mindgap.methods.readouts import Readout, compute_features
from mindgap.models.classifier import Classifier


class MemoryFeatures(NamedTuple):
    """The (M, width) features and the (M,) labels of the replay memory, from which class means are computed."""

    features: Tensor
    labels: Tensor


def embed_memory(
    network: Classifier,
    readouts: Iterable[Readout],
    memory_chunks: Iterable[tuple[Tensor, Tensor]],
    backbone: nn.Module | None = None,
) -> MemoryFeatures:
    """Run the backbone on the memory's (inputs, labels) chunks, or return no features if no read-out uses them.

    `backbone` replaces the network's own, for example by a quicker copy.
    """
    if not any(readout.uses_memory for readout in readouts):
        memory_chunks = ()
    backbone = network.backbone if backbone is None else backbone
    return MemoryFeatures(*compute_features(backbone, network.backbone.width, memory_chunks))


class FittedReadouts:
    """A network's read-outs, fitted to its current weights and memory. Create and use this in eval mode.

    Args:
        network: The network.
        readouts: The ways to turn its features into class scores, by name.
        memory: The memory's features under the current weights.
    """

    def __init__(self, network: Classifier, readouts: Mapping[str, Readout], memory: MemoryFeatures) -> None:
        self._network = network
        self._scorers = {name: readout.fit(network, *memory) for name, readout in readouts.items()}

    def predict(self, input_chunks: Iterable[Tensor], backbone: nn.Module | None = None) -> dict[str, Tensor]:
        """Return each read-out's (N, classes) scores for one or more chunks of inputs.

        The read-outs share one forward pass. `backbone` replaces the network's own, for example by a quicker copy.
        """
        backbone = self._network.backbone if backbone is None else backbone
        chunks_by_readout: dict[str, list[Tensor]] = {name: [] for name in self._scorers}
        for inputs in input_chunks:
            for name, scores in self.score_features(backbone(inputs)).items():
                chunks_by_readout[name].append(scores)
        return {name: torch.cat(chunks) for name, chunks in chunks_by_readout.items()}

    def score_features(self, features: Tensor) -> dict[str, Tensor]:
        """Return each read-out's (N, classes) scores for the backbone's (N, width) features."""
        return {name: scorer(features) for name, scorer in self._scorers.items()}

    def as_logits(self, name: str, scores: Tensor, head_scale: float) -> Tensor:
        """Turn one read-out's scores into logits for the test loss.

        The training loss multiplies the head's scores by `head_scale`, which is 1 unless they are cosines. The test
        loss has to do the same. The scores of other read-outs are not scaled.
        """
        comes_from_head = self._scorers[name] == self._network.scores
        return scores.float() * (head_scale if comes_from_head else 1)
