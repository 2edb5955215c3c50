"""The data, commands and loops behind `format2.tar.xz`. They must never change."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from release_cases import MLP, SMALL, write_inputs

import mindgap

IMAGES = f"{SMALL} data.root=data benchmark=folder data.path=photos"
RESNET = f"{IMAGES} model=resnet18 model.width=2"
VIT = (
    f"{SMALL} data.root=data benchmark=folder data.path=oblong model=timm/test_vit model.pretrained=false "
    "model.input_size=32 model.crop=0.875 +model.depth=1 +model.embed_dim=8 +model.num_heads=2"
)
VECTORS = f"{SMALL} benchmark=folder data.path=vectors.npz model=mlp model.hidden=[12]"

FINISHED = {
    "base": f"{RESNET} strategy=finetune benchmark.task_count=1 steps=40",
    "w0": f"{IMAGES} init=runs/base steps=0",
    "vit": f"{VIT} strategy=er optimizer=adam lr=0.01 steps=30",
    "vectors": f"{VECTORS} strategy=finetune benchmark.task_count=1 lr=0.3 steps=30",
    "single_pass": f"{MLP} benchmark=split_mnist strategy=ncm memory=balanced one_mean=true steps=one_pass "
    "data.validation=0.2 eval.final_test=true",
}
UPDATES = {
    "w1": "runs/w0 week1 steps=12 data.root=data",
    "w2": "runs/w1 week2 data.root=data strategy=er",
    "vit1": "runs/vit oblong1 steps=6 data.root=data",
}
FROM_VECTORS = f"{SMALL} benchmark=folder data.path=drift.npz init=runs/vectors strategy=steady steps=[0,20]"
STOPPED = {
    "stopped_protected": f"{VECTORS} strategy=er protect=all readouts=[ema] optimizer=adam lr=0.01 steps=20",
    "stopped_trained": FROM_VECTORS,
    "stopped_with_sgd": f"{FROM_VECTORS} lr=0.05",
}
SINGLE_PASS = f"{IMAGES} model=resnet18 model.width=1 strategy=steady steps=one_pass repeats=4"
STOPPED_UPDATE = "runs/vectors later.npz steps=20"
UNNAMED = {"finished": f"{MLP} strategy=lpr lr=0.3", "stopped": f"{MLP} strategy=aar benchmark=split_mnist lr=0.01"}
SWEEP = f"-m {MLP} strategy=joint,steady seed=0,1 hydra.launcher.n_jobs=1 hydra.sweep.dir=sweep"
EXPORTS = {"w2.onnx": "w2", "w2.safetensors": "w2", "vit.safetensors": "vit1"}


def write_more_inputs(root: Path) -> None:
    write_inputs(root)
    rng = np.random.default_rng(2)
    colours = {name: rng.integers(0, 150, 3) for name in ("ant", "bee", "cat", "dog", "eel")}
    weeks = {"week1": (4, 8, 8), "week2": (5, 8, 8), "week3": (5, 8, 8)}
    for week, (classes, height, width) in (weeks | {f"oblong{k}": (4, 40, 64) for k in ("", 1, 2)}).items():
        for name in list(colours)[:classes]:
            (root / week / name).mkdir(parents=True)
            for number in range(15):
                pixels = (colours[name] + rng.integers(0, 105, (height, width, 3))).astype(np.uint8)
                pixels[:, : width // 8] = 255  # so that a crop shows
                Image.fromarray(pixels).save(root / week / name / f"{number}.png")
    labels, tasks = np.arange(400) % 4, np.arange(400) // 200
    for name in ("drift", "later"):
        inputs = (np.eye(6)[labels] * 2 + rng.normal(size=(400, 6)) + tasks[:, None]).astype(np.float32)
        columns = {"x": inputs, "y": labels, "task": tasks} if name == "drift" else {"x": inputs, "y": labels}
        np.savez(root / f"{name}.npz", **columns)


class OwnLoop:
    """A small network that knows one task, and learns a second one under a Stabilizer."""

    def __init__(self):
        rng = np.random.default_rng(3)
        rows = torch.from_numpy(rng.normal(size=(2, 96, 4)).astype(np.float32))
        self.sets = [(inputs, (inputs[:, task] > 0).long()) for task, inputs in enumerate(rows)]
        self.model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
        )
        for weight in self.model.parameters():
            weight.data = torch.from_numpy(rng.normal(size=weight.shape).astype(np.float32)) / 2
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.2)
        self.train(0, 20)
        self.stabilizer = mindgap.Stabilizer(self.model, self.optimizer)

    def train(self, task, steps, after_step=lambda: None):
        inputs, labels = self.sets[task]
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(inputs), labels)
            (loss + self.stabilizer.replay_loss() if task else loss).backward()
            self.optimizer.step()
            after_step()

    def watch(self, folder, seed=0):
        watcher = mindgap.Watcher(self.model, self.sets, folder, seed=seed, every=5, served=self.stabilizer.served)
        watcher.end_task()
        self.stabilizer.start_task(self.sets[0], steps=40)
        self.train(1, 20, watcher.step)
        watcher.end_task()

    def served_scores(self):
        return self.stabilizer.served(self.sets[1][0][:8]).tolist()
