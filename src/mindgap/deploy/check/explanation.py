"""Where a loss comes from: each part of the earlier network is put back into the updated one in turn."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.data.pixels import to_fractions
from mindgap.deploy.check.findings import HEAD, STATISTICS, Explanation, PutBack
from mindgap.methods.readouts import Readout, embed
from mindgap.models.classifier import Classifier, observing
from mindgap.run.load import load_run
from mindgap.store.kept import Kept, Rows
from mindgap.store.migrations import check_format, switch_file
from mindgap.store.tensors import load_tensors
from mindgap.support.randomness import generator

MAX_ROWS = 1000  # each part costs a pass over them
CHUNK_ROWS = 32


@dataclass(frozen=True)
class _Scorer:
    network: Classifier
    readout: Readout
    kept: Kept
    rows: np.ndarray

    def is_right(self, weights: dict[str, Tensor]) -> np.ndarray:
        network, memory = self.network, self.kept.memory
        network.load_state_dict(weights)
        with observing(network):
            remembered = np.arange(len(memory.inputs) if self.readout.uses_memory else 0)
            scores = self.readout.fit(
                network, *embed(network.backbone, network.backbone.width, _chunks(memory, remembered))
            )
            chunks = _chunks(self.kept.test, self.rows)
            return torch.cat([scores(network.backbone(x)).argmax(dim=1) == y for x, y in chunks]).numpy()


def explain(run: Path, kept: Kept, subject: str, members: tuple[int, ...], kind: str, trust: bool) -> Explanation:
    """`members` are the test rows of the figure that failed the limit `kind`."""
    model, saved = load_run(run, None if trust else "If you trust it, add --trust."), load_tensors(switch_file(run))
    check_format(saved, switch_file(run))
    rows = np.sort(generator(0, "explanation").permutation(members)[:MAX_ROWS])
    scorer, earlier = _Scorer(model.network, model.readout, kept, rows), saved["before"]
    at_lowest = kind == "max_dip" and "lowest" in saved
    updated = (
        saved["lowest"] if at_lowest else {key: value.clone() for key, value in model.network.state_dict().items()}
    )
    was_right, is_right = scorer.is_right(earlier), scorer.is_right(updated)

    def loss(now: np.ndarray) -> float:
        return 100 * float(np.mean(was_right & ~now) if kind == "max_flips" else was_right.mean() - now.mean())

    parts = [
        PutBack(name, loss(scorer.is_right(updated | {key: earlier[key] for key in keys})))
        for name, keys in _parts(model.network)
        if any(not torch.equal(earlier[key], updated[key]) for key in keys)
    ]
    parts.sort(key=lambda part: part.loss)
    return Explanation(subject, len(rows), saved["lowest_step"] if at_lowest else None, loss(is_right), parts)


def _parts(network: Classifier) -> Iterator[tuple[str, list[str]]]:
    """Each part's name, and its keys in the state_dict. A stage includes its own statistics."""
    paths, keys = {module: name for name, module in network.named_modules()}, list(network.state_dict())
    norms = {name for module, name in paths.items() if isinstance(module, nn.modules.batchnorm._BatchNorm)}
    yield STATISTICS, [key for key in keys if key.rpartition(".")[0] in norms and "running_" in key]
    yield HEAD, [*network.class_rows(), "allowed"]  # the mask hides the classes that were new
    for name, stage in network.backbone.stages().items():
        yield f"stage {name}", [key for key in keys if key.startswith(f"{paths[stage]}.")]


def _chunks(side: Rows, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
    labels = torch.tensor(side.index.labels)
    for start in range(0, len(rows), CHUNK_ROWS):
        inputs = torch.from_numpy(side.inputs[chosen := rows[start : start + CHUNK_ROWS]])
        yield to_fractions(inputs), labels[chosen]
