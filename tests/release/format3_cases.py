"""The commands and loops behind `format3.tar.xz`. They must never change. The data are those of format 2."""

import pickle
from pathlib import Path

import numpy as np
from format2_cases import OwnLoop

import mindgap

# Unlike the earlier formats' commands, these leave `eval.dense` alone, and so have the release's own schedule.
SMALL = "batch_size=16 replay_size=16 memory_size=40 logger=none accelerator=cpu threads=1 data.root=data"
MLP = f"{SMALL} model.hidden=[24,24] tasks=2 steps=60"
IMAGES = f"{SMALL} benchmark=folder data.path=photos"
SCREENED = f"{MLP} data.path=large strategy=joint lr=0.3 eval.exact=false eval.dense=5"
CIFAR = f"{SMALL} benchmark=cifar100 data.path=cifar tasks=2 steps=5 strategy=er lr=0.01"

FINISHED = {
    "lpr": f"{MLP} strategy=lpr lr=0.5 omega=0.01",
    "fixed": f"{MLP} strategy=er benchmark=split_mnist eval.follow=false",
    "ncm": f"{MLP} strategy=ncm benchmark=split_mnist readouts=[ncm,ema_ncm]",
    "aar": f"{MLP} strategy=aar benchmark=split_mnist lr=0.01",
    "derpp": f"{MLP} strategy=derpp benchmark=split_mnist",
    "screened": SCREENED,
    "base": f"{IMAGES} model=resnet18 model.width=2 strategy=finetune benchmark.task_count=1 steps=40",
    "w0": f"{IMAGES} init=runs/base steps=0",
}
UPDATES = {"w1": "runs/w0 week1 steps=12 data.root=data"}
STOPPED = {
    "stopped_steady": f"{MLP} strategy=steady benchmark=split_mnist refresh=7",
    "stopped_ncm": f"{MLP} strategy=ncm benchmark=split_mnist",
    "stopped_aar": f"{MLP} strategy=aar benchmark=split_mnist lr=0.01",
    "stopped_angular": f"{MLP} strategy=angular benchmark=split_mnist lr=0.01",
    "stopped_screened": SCREENED,
}
UNNAMED = {"finished": f"{MLP} strategy=lpr lr=0.3", "stopped": f"{MLP} strategy=er benchmark=split_mnist lr=0.03"}
SWEEP = f"-m {MLP} strategy=joint seed=0,1 hydra.launcher.n_jobs=1 hydra.sweep.dir=sweep"
EXPORTS = {"w1.safetensors": "w1"}


def write_format3_inputs(root: Path) -> None:
    """A test set that was large enough to be screened, and noise in CIFAR-100's files."""
    (root / "large").mkdir()
    for source in (root / "data" / "MNIST" / "raw").iterdir():
        content, header_size = source.read_bytes(), 16 if "images" in source.name else 8
        if source.name.startswith("t10k"):
            content = content[:4] + (6000).to_bytes(4, "big") + content[8:header_size] + 20 * content[header_size:]
        (root / "large" / source.name).write_bytes(content)
    (root / "cifar").mkdir()
    rng = np.random.default_rng(4)
    (root / "cifar" / "meta").write_bytes(pickle.dumps({"fine_label_names": [f"c{k}" for k in range(100)]}, 4))
    for split, count in (("train", 400), ("test", 100)):
        images = rng.integers(0, 256, (count, 3072), dtype=np.uint8)
        content = {"data": images, "fine_labels": [k % 100 for k in range(count)]}
        (root / "cifar" / split).write_bytes(pickle.dumps(content, 4))


def watcher_in_mid_task(loop: OwnLoop, folder: str) -> "mindgap.Watcher":
    """Five updates into the second task."""
    watcher = mindgap.Watcher(loop.model, loop.sets, folder, served=loop.stabilizer.served)
    watcher.end_task()
    loop.stabilizer.start_task(loop.sets[0], steps=40)
    loop.train(1, 5, watcher.step)
    return watcher
