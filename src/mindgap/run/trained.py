"""A finished run's model: `model.pt`, and the module that it loads as."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mindgap.data.decoding import as_array, read_image
from mindgap.methods.readouts import Readout
from mindgap.models.classifier import Classifier, observing
from mindgap.store.formats import FORMAT
from mindgap.store.tensors import save_tensors
from mindgap.support.errors import UserError


def save_trained(
    path: Path, live: Classifier, read_out: Classifier, memory: tuple[Tensor, Tensor], shape: Sequence[int]
) -> None:
    """`read_out` is the network that the run predicts with: `live` itself, or its average."""
    content = {"format": FORMAT, "classes": live.classes, "shape": list(shape), "memory": [m.cpu() for m in memory]}
    save_tensors(path, content | {"state_dict": read_out.state_dict(), "live_state_dict": live.state_dict()})


class TrainedModel(nn.Module):
    """Predicts as the run's read-out did. Calling it on floats of shape (N, *shape), 0..1 for images, gives scores."""

    features: Tensor
    labels: Tensor

    def __init__(self, network: Classifier, readout: Readout, saved: dict[str, Any]) -> None:
        super().__init__()
        network.load_state_dict(saved["state_dict"])
        self.network, self.readout = network, readout
        self.classes: list[str] = saved["classes"]
        self.shape: tuple[int, ...] = tuple(saved["shape"])
        self.register_buffer("features", saved["memory"][0])
        self.register_buffer("labels", saved["memory"][1])
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        if tuple(inputs.shape[1:]) != self.shape:
            raise UserError(f"The model takes a batch of shape (N, {str(self.shape)[1:]}, not {tuple(inputs.shape)}.")
        inputs = inputs / 255 if inputs.dtype == torch.uint8 else inputs.float()
        return self.readout.fit(self.network, self.features, self.labels)(self.network.backbone(inputs))

    def predict(self, inputs: Tensor | np.ndarray | Sequence[str | Path | Image.Image]) -> list[str]:
        """Class names for a batch, or for image files or PIL images, which are read as in training."""
        if isinstance(inputs, str | Path | Image.Image):
            inputs = [inputs]
        if not isinstance(inputs, Tensor | np.ndarray):
            images = (item if isinstance(item, Image.Image) else read_image(Path(item)) for item in inputs)
            inputs = np.stack([as_array(image, self.shape) for image in images])
        with observing(self):
            scores = [self(chunk.to(self.features.device)) for chunk in torch.as_tensor(inputs).split(64)]
        return [self.classes[index] for index in torch.cat(scores).argmax(dim=1).tolist()]
