"""Load a finished run's model."""

from pathlib import Path

from mindgap.config.parts import build_component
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
    class means if the run used those. Loading downloads no weights and leaves your random state as it was.

    Args:
        folder: The run's folder, which holds `summary.json` and `model.pt`.
        trust: Whether to run any code that the run's config names. Without it, only mindgap's own models, timm's and
            torchvision's, and module and read-out classes that you can already import are built. Pass True if your
            model comes from a function rather than a class, or if its code is inside `folder`.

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
    model_config = config["model"]
    readout_config = config["readouts"][summary["readout"]]
    if not trust:
        require_safe_targets({"model": model_config, "readout": readout_config}, run.path, remedy)
    if "pretrained" in model_config:  # The run's own weights would replace the downloaded ones anyway.
        model_config = model_config | {"pretrained": False}

    with preserve_random_state():  # Building a network draws its initial weights.
        network = build_network(
            config_for_stored_weights(model_config, saved),
            saved["shape"],
            saved["classes"],
            summary["head"],
            freeze=config["freeze"],
            built_for=saved["built_for"],
            inputs_are_cropped=saved["framed"],
        )
        try:
            return TrainedModel(network, build_component(readout_config), saved)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]
            raise UserError(
                f"{run / 'model.pt'} does not fit the current code of {model_config['_target_']}: {cause}"
            ) from error
