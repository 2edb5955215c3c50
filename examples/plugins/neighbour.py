"""An example of a read-out, which predicts classes from features. Choose it with `readouts=[neighbour]`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mindgap


class NearestNeighbour(mindgap.Readout):
    """Predicts the class of the example in the replay memory that has the nearest features."""

    uses_memory = True  # so that `fit` receives the memory's features and labels

    def fit(self, network: nn.Module, features: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from features to class scores. mindgap calls this before each evaluation."""
        if len(labels) == 0:  # the memory is still empty, so use the network's own output layer
            return network.scores
        one_hot_labels = F.one_hot(labels, len(network.classes)).float()

        def score(test_features: Tensor) -> Tensor:
            nearest = torch.cdist(test_features, features).argmin(dim=1)
            return one_hot_labels[nearest]

        return score
