"""Checking, and telling the user, how images are prepared for imported weights.

Weights do not show how their inputs were prepared, and the wrong preprocessing costs accuracy without any error.
"""

from mindgap.models import heads
from mindgap.models.adopted import AdoptedBackbone
from mindgap.models.checkpoint_file import Checkpoint
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.models.libraries import LibraryOrigin
from mindgap.models.preparation import preprocessing_to_overrides
from mindgap.support.console import notice
from mindgap.support.errors import UserError


def announce_preprocessing(network: Classifier, checkpoint: Checkpoint) -> None:
    """Say how an adopted image model gets its images, if its checkpoint does not come from mindgap.

    Raises:
        UserError: If the model is a user's own module, and does not prepare images as the checkpoint states.
    """
    backbone = network.backbone
    if not isinstance(backbone, AdoptedBackbone) or len(backbone.shape) != 3 or checkpoint.is_from_mindgap:
        return
    if backbone.origin is None:
        _require_stated_preprocessing(backbone, checkpoint)
        _, height, width = backbone.shape
        notice(f"The module of {checkpoint.path} gets images of {height}×{width} pixels, with values in 0..1.")
    else:
        notice(f"{checkpoint.path} gets its images with {_describe_preprocessing(backbone.origin)}")


def _describe_preprocessing(origin: LibraryOrigin) -> str:
    """Return a library model's preprocessing as command-line overrides, with a hint if it crops the images."""
    overrides = preprocessing_to_overrides(origin.preprocessing)
    if "transform_input" in origin.arguments:  # GoogLeNet and Inception normalise a second time.
        overrides.append(f"+model.transform_input={str(origin.arguments['transform_input']).lower()}")
    description = f"{' '.join(overrides)}."
    if origin.preprocessing["crop_mode"] == "center":
        description += " They are centre-cropped. To keep them whole, add model.crop_mode=squash model.crop=1."
    return description


def _require_stated_preprocessing(backbone: AdoptedBackbone, checkpoint: Checkpoint) -> None:
    """Raise if a user's own module skips the normalisation or the resizing that its checkpoint states.

    Such a module has to prepare its images itself, and what reaches its first layer with weights shows whether it does.
    A file with `{"mean": [0.5], "std": [0.25]}` is refused if the values there are still in 0..1. A file with
    `{"img_size": 224}` is refused if the images there still have another size, that of the data.
    """
    stated = checkpoint.preprocessing()
    inputs = backbone.probe_inputs()
    with eval_mode(backbone):
        prepared = heads.first_layer_inputs(backbone, backbone.probe_outputs)
    if prepared is None:
        return
    module_name = type(backbone.module).__name__

    states_normalisation = any(stated.get("mean", ())) or any(std != 1 for std in stated.get("std", ()))
    if states_normalisation and prepared.min() >= 0 and prepared.max() <= 1:
        normalisation = " and ".join(f"{key} {stated.get(key)}" for key in ("mean", "std") if key in stated)
        raise UserError(
            f"{checkpoint.path} was trained on images normalised with {normalisation}, but {module_name} passes them "
            "on in 0..1. Normalise them in its forward method, or name the model with model=timm/NAME or "
            "model=torchvision/NAME."
        )

    height, width = inputs.shape[2:]
    stated_size = stated.get("size", [height, width])
    if prepared.shape == inputs.shape and stated_size != [height, width]:
        raise UserError(
            f"{checkpoint.path} was trained on {stated_size[0]}×{stated_size[1]} images, but {module_name} passes on "
            f"{height}×{width} images. Add data.image_size={stated_size[0]} if they are image files, or resize them "
            "in its forward method."
        )
