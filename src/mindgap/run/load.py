"""Loading a finished run's model."""

from pathlib import Path

import torch

from mindgap.config.parts import make
from mindgap.run.network import build_network
from mindgap.run.trained import TrainedModel
from mindgap.run.trust import require_harmless
from mindgap.store.folder import RunFolder
from mindgap.store.formats import check_format
from mindgap.store.tensors import load_tensors
from mindgap.support.errors import UserError


def load(folder: str | Path, *, trust: bool = False) -> TrainedModel:
    """The model of the run in `folder`, on the CPU. It has `classes`, and `predict` answers as the run's read-out did.

    A run's config names the code that builds its model. Modules and read-outs that you already have are built as they
    are. Any other function, and any code inside the folder, runs only with `trust`."""
    run = RunFolder(Path(folder).expanduser())
    summary = run.summary()
    if summary is None or not (run / "model.pt").exists():
        raise UserError(
            f"{run.path} holds no model: " + ("the run left none." if summary else "no run finished there.")
        )
    config, saved = summary["config"], load_tensors(run / "model.pt")
    check_format(saved, run / "model.pt")
    model, readout = config["model"], config["readouts"][summary["readout"]]
    if not trust:
        require_harmless({"model": model, "readout": readout}, run.path, "If you trust it, pass trust=True.")
    model = model | ({"pretrained": False} if "pretrained" in model else {})
    with torch.random.fork_rng([]):  # building a network draws its weights
        network = build_network(model, saved["shape"], saved["classes"], summary["head"], config["freeze"])
        return TrainedModel(network, make(readout), saved)
