"""Loading a finished run's model."""

from pathlib import Path

from mindgap.config.parts import make
from mindgap.run.network import build_network, stored_model
from mindgap.run.trained import TrainedModel
from mindgap.run.trust import require_harmless
from mindgap.store.folder import RunFolder
from mindgap.store.tensors import read_model
from mindgap.support.errors import UserError
from mindgap.training.random_state import leaving_randomness_alone


def load(folder: str | Path, *, trust: bool = False) -> TrainedModel:
    """The model of the run in `folder`, on the CPU. It has `classes`, and `predict` answers as the run's read-out did.

    A run's config names the code that builds its model. Modules and read-outs that you already have are built as they
    are. Any other function, and any code inside the folder, runs only with `trust`."""
    return load_run(Path(folder).expanduser(), trust, "If you trust it, pass trust=True.")


def load_run(folder: Path, trust: bool, remedy: str = "If you trust it, add --trust.") -> TrainedModel:
    run = RunFolder(folder)
    summary = run.summary()
    if summary is None or not (run / "model.pt").exists():
        raise UserError(
            f"{run.path} holds no model: " + ("the run left none." if summary else "no run finished there.")
        )
    config, saved = summary["config"], read_model(run / "model.pt")
    model, readout = config["model"], config["readouts"][summary["readout"]]
    if not trust:
        require_harmless({"model": model, "readout": readout}, run.path, remedy)
    model = stored_model(model | ({"pretrained": False} if "pretrained" in model else {}), saved)
    with leaving_randomness_alone():  # building a network draws its weights
        facts = saved["shape"], saved["classes"], summary["head"], config["freeze"], saved.get("built_for")
        network = build_network(model, *facts, saved.get("framed", False))
        try:
            return TrainedModel(network, make(readout), saved)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(f"{run / 'model.pt'} does not fit {model['_target_']} as it is today: {cause}") from error
