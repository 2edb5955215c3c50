"""Load a finished run's model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindgap.config.parts import build_component
from mindgap.methods.parts import let_part_add_layers
from mindgap.run.network import build_network, config_for_stored_weights
from mindgap.run.trained import TrainedModel
from mindgap.run.trust import require_safe_targets
from mindgap.store.folder import RunFolder
from mindgap.store.tensors import read_model
from mindgap.support.errors import UserError
from mindgap.training.random_state import preserve_random_state

_MAX_ERROR_CHARACTERS = 300


def load(folder: str | Path, *, trust: bool = False) -> TrainedModel:
    """Load the model of a finished run or update, to make predictions with it.

    The model predicts exactly as the run did at its end, with the same preprocessing, and with averaged weights or
    class means if the run used those. It is never told an example's task, even if the run's read-out was
    `task_aware`. Loading downloads no weights and leaves your random state as it was.

    Args:
        folder: The run's folder, which holds `summary.json` and `model.pt`.
        trust: Whether to run any code that the run's config names. Without it, only mindgap's own models, timm's and
            torchvision's, and module, read-out and part classes that you can already import are built. Pass True if
            your model comes from a function rather than a class, or if its code is inside `folder`.

    Returns:
        The model, on the CPU and in evaluation mode.

    Raises:
        UserError: The folder has no model, a file is damaged, building the model needs `trust=True`, or the model's
            code has changed so that the weights no longer fit.

    Example:
        ```python
        import torch

        import mindgap

        run = mindgap.train(["strategy=er", "tasks=2", "steps=10", "model.hidden=[32]", "logger=none"])
        model = mindgap.load(run.folder)

        images = torch.rand(3, *model.shape)
        print(model.predict(images))  # Three class names. A list of image files works too.
        ```
    """
    return load_run(Path(folder).expanduser(), trust, "If you trust it, pass trust=True.")


def load_run(folder: Path, trust: bool, remedy: str = "If you trust it, add --trust.") -> TrainedModel:
    """Rebuild the network of the run in `folder`, and return it with its trained weights.

    Unless `trust` is set, a config that would run unknown code is refused with an error that ends in `remedy`.
    """
    run = RunFolder(folder)
    summary = run.summary()
    if summary is None:
        raise UserError(f"{run.path} holds no model, because no run has finished there.")
    if not (run / "model.pt").exists():
        raise UserError(f"{run.path} holds no model: its run finished, but there is no model.pt.")
    saved = read_model(run / "model.pt")

    config = summary["config"]
    if not trust:
        nodes = {"model": config["model"], "readout": config["readouts"][summary["readout"]]}
        require_safe_targets(nodes | {"parts": saved["layer_parts"]}, run.path, remedy)
    return rebuild_model(config, summary["head"], summary["readout"], saved, run / "model.pt")


def rebuild_model(
    config: Mapping[str, Any], head: str, readout: str, saved: dict[str, Any], path: Path
) -> TrainedModel:
    """Build a run's network by running whatever code its config names, and give it the saved weights.

    Args:
        config: The run's config.
        head: The kind of the network's head, "linear" or "cosine".
        readout: The name of the read-out that the run predicts with.
        saved: The contents of the run's `model.pt`.
        path: The path of that file, for messages.
    """
    model_config = config["model"]
    if "pretrained" in model_config:  # The run's own weights would replace the downloaded ones anyway.
        model_config = model_config | {"pretrained": False}

    with preserve_random_state():  # Building a network draws its initial weights.
        network = build_network(
            config_for_stored_weights(model_config, saved),
            saved["shape"],
            saved["classes"],
            head,
            freeze=config["freeze"],
            built_for=saved["built_for"],
            inputs_are_cropped=saved["framed"],
        )
        for name, part_config in saved["layer_parts"].items():
            let_part_add_layers(network, name, build_component(part_config), part_config)
        try:
            return TrainedModel(network, build_component(config["readouts"][readout]), saved)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
            targets = [node["_target_"] for node in (model_config, *saved["layer_parts"].values())]
            raise UserError(f"{path} does not fit the current code of {' and '.join(targets)}: {cause}") from error
