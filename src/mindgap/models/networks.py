"""The backbones that the papers use: an MLP and a ResNet-18."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from mindgap.models.classifier import Backbone
from mindgap.models.kernels import QuickLinear
from mindgap.models.preparation import Prepare
from mindgap.support.errors import UserError

RESNET_STAGES = 4


class MLP(Backbone):
    """A stack of linear layers, each followed by a ReLU, on flattened inputs.

    Args:
        shape: The shape of one example.
        hidden: The number of units in each layer. The outputs of the last layer are the features.
    """

    def __init__(self, shape: Sequence[int], hidden: Sequence[int] = (400, 400)) -> None:
        super().__init__()
        sizes = [math.prod(shape), *hidden]
        self.width = sizes[-1]
        self.layers = nn.Sequential()
        # QuickLinear is an nn.Linear with a faster matrix product on some CPUs.
        for in_features, out_features in pairwise(sizes):
            self.layers.append(nn.Sequential(QuickLinear(in_features, out_features), nn.ReLU(inplace=True)))

    def stages(self) -> dict[str, nn.Module]:
        """Return the hidden layers, named "hidden1", "hidden2" and so on."""
        return {f"hidden{number}": layer for number, layer in enumerate(self.layers, start=1)}

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (N, width) features of a batch."""
        return self.layers(inputs.flatten(1))


def _conv_and_batch_norm(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    """Return a convolution followed by BatchNorm. The padding keeps the image's size at a stride of 1."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class BasicBlock(nn.Module):
    """A ResNet's residual block: two 3×3 convolutions, and a shortcut around them."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first = _conv_and_batch_norm(in_channels, out_channels, 3, stride)
        self.second = _conv_and_batch_norm(out_channels, out_channels, 3)
        self.shortcut = nn.Identity() if stride == 1 else _conv_and_batch_norm(in_channels, out_channels, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        """Return the ReLU of the sum of the convolutions' output and the shortcut's."""
        residual = self.second(self.first(images).relu_())
        return residual.add_(self.shortcut(images)).relu_()


class ResNet18(Backbone):
    """A ResNet-18 for small images, with a 3×3 first convolution and no pooling before the first stage.

    Args:
        shape: The (channels, height, width) of one image.
        width: The number of channels in the first stage. Each later stage doubles it, so there are 8 times as many
            features.
        mean: A value for each channel that is subtracted from the images. By default they are not standardised.
        std: A value for each channel by which the images are then divided.
        downscale: The images are first averaged over squares of this many pixels a side. This and `stem_stride` make
            a wide network cheap enough for a CPU.
        stem_stride: The stride of the first convolution.
    """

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
        stem = _conv_and_batch_norm(self.channels, width, 3, stem_stride)
        layers["stem"] = nn.Sequential(stem, nn.ReLU(inplace=True))
        in_channels = width
        for stage in range(RESNET_STAGES):
            out_channels = width * 2**stage
            layers[f"stage{stage + 1}"] = nn.Sequential(
                BasicBlock(in_channels, out_channels, stride=1 if stage == 0 else 2),
                BasicBlock(out_channels, out_channels, stride=1),
            )
            in_channels = out_channels
        self.width = out_channels
        self.layers = nn.Sequential(layers)

    def stages(self) -> dict[str, nn.Module]:
        """Return the stem and the four stages by name."""
        return dict(self.layers.named_children())

    def forward(self, images: Tensor) -> Tensor:
        """Return the (N, width) features of a batch: the last stage's output, averaged over the image."""
        if self.prepare is not None:
            images = self.prepare(images)
        if images.shape[1] != self.channels:  # A network for colour images also takes grey ones.
            images = images.expand(-1, self.channels, -1, -1)
        return self.layers(self.downscale(images)).mean(dim=(2, 3))


def default_backbone(shape: Sequence[int]) -> Backbone:
    """Return a ResNet-18 if examples of this shape are images, and an MLP otherwise."""
    return ResNet18(shape) if len(shape) == 3 else MLP(shape)
