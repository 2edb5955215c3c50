"""The network that mindgap trains: a backbone that computes features, and one head that scores all classes."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindgap.models.added_layers import After, Before, Beside
from mindgap.support.errors import UserError

Layer = TypeVar("Layer", bound=nn.Module)

# The score of a class that must not be predicted. It is finite, so that losses on the raw scores stay finite.
MASKED_SCORE = -1e4
# Other code masks with other scores, such as -1000 or -inf. A class this far below the best has a probability of 2e-22.
MASKED_DISTANCE = 50


def is_masked(scores: Tensor) -> Tensor:
    """Return which of a batch's scores belong to a masked class. The classes are in the last dimension.

    A very low score alone may come from a model that is very sure. A mask either lowers a class for every example, or
    gives one and the same score to all that it hides.
    """
    rows = scores.reshape(-1, scores.shape[-1] if scores.ndim else 1)
    is_very_low = rows.amax(dim=1, keepdim=True) - rows > MASKED_DISTANCE
    looks_like_mask = is_very_low.all(dim=0) | (rows == rows.min())
    return ((is_very_low & looks_like_mask) | (rows <= MASKED_SCORE / 2)).reshape(scores.shape)


class CosineHead(nn.Linear):
    """A last layer that scores each class by the cosine of the angle between the features and its weight vector.

    Use it in place of a final `nn.Linear` when you train with `AARLoss`. The scores lie between -1 and 1, and the loss
    multiplies them by a scale to get logits. The layer has no bias. A vector of zeros has a cosine of 0 with every
    other vector, and its gradient stays finite.

    Args:
        in_features: The number of features of each example.
        classes: The number of classes.

    Attributes:
        weight: One weight vector for each class, of shape (classes, in_features). Only a vector's direction affects
            the scores, but training turns a longer vector more slowly.

    Example:
        ```python
        import torch
        from torch import nn

        import mindgap

        model = nn.Sequential(nn.Linear(784, 100), nn.ReLU(), mindgap.CosineHead(100, 10))
        cosines = model(torch.rand(32, 784))
        assert cosines.shape == (32, 10)
        assert cosines.abs().max() <= 1
        ```
    """

    def __init__(self, in_features: int, classes: int) -> None:
        super().__init__(in_features, classes, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Score a batch of examples.

        Args:
            features: A tensor of shape (N, in_features).

        Returns:
            The cosine between each example's features and each class's weight vector, of shape (N, classes).
        """
        return F.linear(unit_length(features), unit_length(self.weight))


def unit_length(vectors: Tensor) -> Tensor:
    """Scale the vectors along the last dimension to length 1. A vector of zeros stays as it is."""
    # F.normalize would give a zero vector a gradient of 1/eps.
    norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / torch.where(norm > 0, norm, 1.0)


HEAD_TYPES = {"linear": nn.Linear, "cosine": CosineHead}


class Backbone(nn.Module):
    """The base class of the modules that map a batch of N inputs to features of shape (N, `width`).

    Attributes:
        width: The number of features of each example.
        model_input_values: The number of values in one example after the backbone has resized it, or 0 if that is
            unknown. It determines how many examples are evaluated at once.
    """

    width: int
    model_input_values: int = 0

    def stages(self) -> dict[str, nn.Module]:
        """Return the main stages of the backbone by name. The CKA probe compares their outputs over time."""
        return dict(self.named_children())

    def new_head(self, kind: str, classes: int) -> nn.Linear:
        """Return an untrained head for this backbone's features. `kind` is "linear" or "cosine"."""
        return HEAD_TYPES[kind](self.width, classes)

    def internal_head_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters of a head that is inside the backbone, by name.

        Most backbones only compute features, and return an empty dict. One whose head cannot be taken out, such as
        SqueezeNet, scores the classes itself. The first dimension of each of these parameters is then the class.
        """
        return {}


class Classifier(nn.Module):
    """A backbone and a head, which together map a batch of N inputs to scores of shape (N, classes).

    Args:
        backbone: The module that computes the features.
        classes: The names of the classes, in the order of the scores.
        head: "linear" or "cosine".
        freeze: Whether to train only the head. The backbone's BatchNorm statistics are then frozen too.
        class_weight_length: The initial length of each class's weight vector in a cosine head, or None for torch's
            initialisation. A longer vector makes the same predictions, but training turns it more slowly.

    Attributes:
        allowed: A bool for each class. A class that is not allowed gets the score `MASKED_SCORE`.
        untaught: A bool for each class, or None. It marks the classes that a loaded model has not been trained on.
            They are masked until the first forward pass in training mode.
        has_loaded_head: Whether the head got the weights of at least one of the data's classes from a file.
        accepts_layers: Whether `add_layer` may be called, which it may only while a part's `add_layers` runs.
        facts: Metadata on how the network was built and on its data, which is saved in `model.pt`.
    """

    # A plugin's copy of the network is pickled into checkpoints, so these attributes have to keep their names.
    allowed: Tensor
    untaught: Tensor | None
    has_loaded_head = False
    accepts_layers = False

    def __init__(
        self,
        backbone: Backbone,
        classes: list[str],
        head: str = "linear",
        freeze: bool = False,
        class_weight_length: float | None = None,
    ) -> None:
        super().__init__()
        self.class_weight_length = class_weight_length
        self.backbone = backbone
        self.head_kind = head
        self.frozen = freeze
        self.facts: dict[str, Any] = {}
        self.register_buffer("untaught", None)
        self.set_classes(classes)
        self.train()

    def set_classes(self, classes: list[str]) -> None:
        """Replace the head by an untrained one for these classes, all of which are allowed."""
        self.classes = classes
        self.head = self.backbone.new_head(self.head_kind, len(classes))
        if self.class_weight_length and self.has_cosine_class_weights():
            self.head.weight.data = self.class_weight_length * unit_length(self.head.weight.data)
        self.register_buffer("allowed", torch.ones(len(classes), dtype=torch.bool))
        if self.frozen:
            self.backbone.requires_grad_(False)
            for parameter in self.backbone.internal_head_parameters().values():
                parameter.requires_grad_(True)

    def add_layer(
        self,
        name: str,
        layer: Layer,
        *,
        before: nn.Module | None = None,
        after: nn.Module | None = None,
        beside: nn.Module | None = None,
    ) -> Layer:
        """Connect a layer of your own to the backbone, or to a module inside it. Call this in `Part.add_layers`.

        The layer is trained even if the backbone is frozen. Give exactly one of `before`, `after` and `beside`.

        Args:
            name: A name for the layer, without dots. Its weights are stored under `added_layers.NAME.layer`.
            layer: A module that takes one tensor and returns one.
            before: The module whose first input goes through the layer, as for a prompt.
            after: The module whose output goes through the layer, as for an adapter.
            beside: The module whose first input the layer also gets. Their outputs are added, as in LoRA.

        Returns:
            `layer`.

        Raises:
            UserError: If it is called elsewhere, the name is taken, or the layer is not connected to exactly one
                module of the backbone.
        """
        if not self.accepts_layers:
            raise UserError(
                f"add_layer({name!r}) can be called only in a part's `add_layers` method, so that the averaged and the "
                "saved model get the layer too. Add every layer there, including those for later tasks."
            )
        targets = {Before: before, After: after, Beside: beside}
        chosen = [(connection_class, module) for connection_class, module in targets.items() if module is not None]
        if len(chosen) != 1 or not any(module is chosen[0][1] for module in self.backbone.modules()):
            raise UserError(
                f"add_layer({name!r}): give one of before=, after= and beside=, with `model.backbone` or a module "
                "inside it."
            )
        if "added_layers" not in self._modules:
            self.added_layers = nn.ModuleDict()
        if not name or "." in name or hasattr(self.added_layers, name):
            raise UserError(f"add_layer({name!r}): this name is taken, or is not a name without dots. Choose another.")

        connection_class, module = chosen[0]
        connection = connection_class(layer)
        connection.attach_to(module)
        self.added_layers[name] = connection
        return layer

    def per_class_parameters(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters whose first dimension is the class, by their keys in the `state_dict`.

        These are the head's weight and bias, unless the backbone scores the classes itself.
        """
        in_backbone = {
            f"backbone.{key}": parameter for key, parameter in self.backbone.internal_head_parameters().items()
        }
        return in_backbone or dict(self.head.named_parameters("head"))

    def has_cosine_class_weights(self) -> bool:
        """Return whether the classes' weight vectors are those of a cosine head.

        This is false if the backbone scores the classes itself, and the cosine head only passes those scores on.
        """
        return isinstance(self.head, CosineHead) and not self.backbone.internal_head_parameters()

    def state_dict_with_merged_mask(self) -> dict[str, Tensor]:
        """Return the `state_dict` as a finished run stores it, with the mask `untaught` merged into `allowed`."""
        state = self.state_dict()
        if self.untaught is not None:
            state["allowed"] = self.allowed & ~state.pop("untaught")
        return state

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Merge a stored `untaught` mask into `allowed` if this network has no such buffer, and then load as usual."""
        untaught_key = f"{prefix}untaught"
        allowed_key = f"{prefix}allowed"
        if self.untaught is None and untaught_key in state:  # The state was copied in the middle of a run.
            state[allowed_key] = state[allowed_key] & ~state.pop(untaught_key)
        super()._load_from_state_dict(state, prefix, *args)

    def train(self, mode: bool = True) -> "Classifier":
        """Set the training mode. A frozen backbone stays in eval mode, so that its BatchNorm statistics stay fixed."""
        super().train(mode)
        if self.frozen:
            self.backbone.eval()
        return self

    def masked_classes(self) -> Tensor:
        """Return a bool for each class, which is true if the class cannot be predicted at present."""
        if self.untaught is None:
            return ~self.allowed
        return ~self.allowed | self.untaught

    def scores(self, features: Tensor) -> Tensor:
        """Map (N, width) features to (N, classes) scores. Masked classes get the very low score `MASKED_SCORE`."""
        return self.head(features).masked_fill(self.masked_classes(), MASKED_SCORE)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the (N, classes) scores of a batch. In training mode, this first unmasks the untaught classes."""
        if self.untaught is not None and self.training:
            self.untaught.fill_(False)
        return self.scores(self.backbone(inputs))
