"""The data and the commands behind `format1.tar.xz`. They must never change."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ["ant", "bee", "cat", "dog"]
SMALL = "batch_size=16 replay_size=16 memory_size=40 eval.every=5 eval.dense=2 logger=none accelerator=cpu threads=1"
MLP = f"{SMALL} data.root=data model.hidden=[24,24] tasks=3 steps=30"
IMAGES = f"{SMALL} data.root=data benchmark=folder data.path=photos model=resnet18 model.width=2 steps=25"
VECTORS = f"{SMALL} benchmark=folder data.path=vectors.npz steps=20"

FINISHED = {
    "lpr": f"{MLP} strategy=lpr lr=0.5 omega=0.01",
    "steady": f"{MLP} strategy=steady benchmark=split_mnist probes=norms",
    "images": f"{IMAGES} strategy=ncm",
    "adopted": f"{VECTORS} strategy=er model._target_=torchvision.ops.MLP +model.in_channels=6 "
    "+model.hidden_channels=[8,4]",
    "own_yaml": f"{MLP} --config-dir mine strategy=old_paths",
}
STOPPED = {
    "stopped_steady": f"{MLP} strategy=steady benchmark=split_mnist optimizer=momentum lr=0.02 refresh=7 probes=cka",
    "stopped_lpr": f"{MLP} strategy=lpr optimizer=adam lr=0.01",
    "stopped_images": f"{IMAGES} strategy=ace",
}
SWEEP = f"-m {MLP} strategy=joint,lpr lr=0.3 seed=0,1 hydra.launcher.n_jobs=1 hydra.sweep.dir=sweep"

_STRATEGIES = ["finetune", "joint", "lpr", "lpr_released", "lpr_online", "er", "ncm", "ace", "angular", "aar", "steady"]
_OPTIONS = {"steady": "refresh=7", "lpr_online": "refresh=7", "angular": "lr=0.02", "aar": "lr=0.01"}
CURVES = {
    f"{strategy}-{benchmark}": f"{MLP} strategy={strategy} benchmark={benchmark} {_OPTIONS.get(strategy, '')}"
    for strategy in _STRATEGIES
    for benchmark in ("rotated_mnist", "split_mnist")
} | {
    f"{strategy}-resnet": f"{SMALL} data.root=data benchmark=split_mnist model=resnet18 tasks=2 steps=3 "
    f"augment=true mask_unseen=true repeats=2 strategy={strategy} refresh=2 {options}"
    # With the other's options, rounding alone moves steady's loss by a quarter.
    for strategy, options in {"lpr_online": "model.width=2 lr=0.01", "steady": "model.width=16 lr=0.001"}.items()
}

OWN_STRATEGY = """\
# @package _global_
strategy:
  _target_: mindgap.training.strategies.LPR
model:
  _target_: mindgap.parts.networks.MLP
stream:
  _target_: mindgap.parts.streams.replay
loss:
  _target_: mindgap.parts.losses.SmoothedLoss
precondition:
  _target_: mindgap.parts.preconditioners.OnlineLPR
schedule:
  _target_: mindgap.core.schedules.WarmupCooldown
readouts:
  head:
    _target_: mindgap.parts.readouts.Readout
  means:
    _target_: mindgap.parts.readouts.NearestClassMean
"""


def write_inputs(root: Path) -> None:
    """Noisy copies of one pattern for each class: in MNIST's files, as a folder of images, and as vectors."""
    rng = np.random.default_rng(0)
    patterns, raw = rng.random((10, 8, 8)) < 0.4, root / "data" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for side, count in (("train", 400), ("t10k", 300)):
        labels = np.arange(count) % 10
        images = 215 * patterns[labels] + rng.integers(0, 40, (count, 8, 8))
        for name, array in ((f"{side}-images-idx3-ubyte", images), (f"{side}-labels-idx1-ubyte", labels)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (raw / name).write_bytes(header + array.astype(np.uint8).tobytes())
    for name in CLASSES:
        (root / "photos" / name).mkdir(parents=True)
        colour = rng.integers(0, 150, 3)
        for number in range(25):
            pixels = (colour + rng.integers(0, 105, (8, 8, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(root / "photos" / name / f"{number}.png")
    labels = np.arange(200) % 4
    np.savez(root / "vectors.npz", x=(np.eye(6)[labels] * 2 + rng.normal(size=(200, 6))).astype(np.float32), y=labels)
    (root / "mine" / "strategy").mkdir(parents=True)
    (root / "mine" / "strategy" / "old_paths.yaml").write_text(OWN_STRATEGY)


def queries(shape) -> np.ndarray:
    return np.random.default_rng(1).random((8, *shape), dtype=np.float32)
