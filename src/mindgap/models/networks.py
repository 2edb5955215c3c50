"""The papers' backbones."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from mindgap.models.classifier import Backbone
from mindgap.models.kernels import QuickLinear
from mindgap.models.preparation import Prepare
from mindgap.support.errors import UserError


class MLP(Backbone):
    def __init__(self, shape: Sequence[int], hidden: Sequence[int] = (400, 400)) -> None:
        super().__init__()
        sizes = [math.prod(shape), *hidden]
        self.width = sizes[-1]
        self.layers = nn.Sequential(
            *(nn.Sequential(QuickLinear(*pair), nn.ReLU(inplace=True)) for pair in zip(sizes, hidden, strict=False))
        )

    def stages(self) -> dict[str, nn.Module]:
        return {f"hidden{number}": layer for number, layer in enumerate(self.layers, start=1)}

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs.flatten(1))


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _conv_norm(inputs, outputs, 3, stride), _conv_norm(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _conv_norm(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return self.second(self.first(images).relu_()).add_(self.shortcut(images)).relu_()


class ResNet18(Backbone):
    """With the 3×3 stem and no pooling before the first stage, as is usual for small images.

    With `mean` and `std`, it first standardises each channel. Two settings make a wide network cheap enough for a
    CPU: `downscale` averages the image over squares of that side, and `stem_stride` is the first layer's stride."""

    def __init__(
        self,
        shape: Sequence[int],
        width: int = 20,
        mean: Sequence[float] = (),
        std: Sequence[float] = (),
        downscale: int = 1,
        stem_stride: int = 1,
    ) -> None:
        super().__init__()
        if len(shape) != 3:
            raise UserError("model=resnet18 needs images, but the data are feature vectors. Use model=mlp.")
        self.prepare = Prepare(shape, {"mean": list(mean), "std": list(std)}) if mean or std else None
        self.channels = len(mean) or shape[0]
        self.downscale = nn.AvgPool2d(downscale, ceil_mode=True) if downscale > 1 else nn.Identity()
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        layers["stem"] = nn.Sequential(_conv_norm(self.channels, width, 3, stem_stride), nn.ReLU(inplace=True))
        self.width = width
        for stage in range(4):
            inputs, self.width = self.width, width * 2**stage
            blocks = BasicBlock(inputs, self.width, 2 if stage else 1), BasicBlock(self.width, self.width, 1)
            layers[f"stage{stage + 1}"] = nn.Sequential(*blocks)
        self.layers = nn.Sequential(layers)

    def stages(self) -> dict[str, nn.Module]:
        return dict(self.layers.named_children())

    def forward(self, images: Tensor) -> Tensor:
        images = self.prepare(images) if self.prepare else images
        if images.shape[1] != self.channels:  # grey rows
            images = images.expand(-1, self.channels, -1, -1)
        return self.layers(self.downscale(images)).mean(dim=(2, 3))


def default_backbone(shape: Sequence[int]) -> Backbone:
    return ResNet18(shape) if len(shape) == 3 else MLP(shape)
