"""For pretrained.py: updates of a ResNet-18 on PACS, through mindgap's trainer."""

import os
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

DATA = Path(os.environ.get("MINDGAP_DATA", "data"))
CACHE = Path(os.environ.get("MINDGAP_BENCHMARK_CACHE", "outputs/pretrained"))
BATCH = 16  # incoming rows, and as many replayed
SCORED = 400  # rows of the old task, and of the new one
DOMAINS = ["photo", "art_painting", "cartoon", "sketch"]
SHIFTS = {"sketch": (0, 1), "cartoon": (0, 1), "art_painting": (2, 3)}  # the domains that the deployed model knows


def cached(name, make):
    if not (path := CACHE / f"{name}.pt").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path, mmap=True)


def bf16():
    return torch.autocast("cpu", dtype=torch.bfloat16)


@cache
def pacs():
    """64-pixel images, labels, domains, and each row's side: 0 for training, 1 for validation, 2 for test."""

    def decode():
        files = [sorted((DATA / "PACS" / domain).glob("*/*")) for domain in DOMAINS]
        domains, files = np.repeat(range(4), list(map(len, files))), [file for own in files for file in own]
        images = np.stack([Image.open(file).convert("RGB").resize((64, 64), Image.BILINEAR) for file in files])
        labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
        sides = np.random.default_rng(0).choice(3, len(files), p=[0.65, 0.15, 0.2])
        return [torch.from_numpy(own) for own in (images.transpose(0, 3, 1, 2).copy(), labels, domains, sides)]

    return [tensor.numpy() for tensor in cached("pacs", decode)]


def pacs_rows(domains, side):
    _, _, own_domains, sides = pacs()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(own_domains, domains) & (sides == side)))
    return rows[:SCORED] if side else rows


def pacs_batches(rows):
    images, labels, *_ = pacs()
    pieces = np.array_split(rows, -(-len(rows) // 80))
    return [(torch.from_numpy(images[own]) / 255, torch.from_numpy(labels[own])) for own in pieces]


def fit_pacs(tasks, steps, overrides, look=None, weights=None):
    """Train as `mindgap train` does, with `look` in place of its evaluation."""
    from lightning.pytorch import Callback

    from mindgap.config.composer import Composer
    from mindgap.data.dataset import Dataset
    from mindgap.data.tasks import Task, TaskSequence
    from mindgap.run.assemble import assemble
    from mindgap.run.hardware import make_trainer
    from mindgap.run.plan import Plan

    class Looks(Callback):
        def on_train_start(self, trainer, strategy):
            look(0, strategy.model, strategy.averaged)

        def on_train_batch_end(self, trainer, strategy, *_):
            look(strategy.step, strategy.model, strategy.averaged, **strategy.logged())

    common = ["benchmark=folder", "benchmark.cut=given", "model=timm/resnet18.a1_in1k", "model.input_size=64"]
    common += [f"batch_size={BATCH}", f"replay_size={BATCH}", "memory_size=300", "precision=bf16-mixed"]
    common += ["model.crop_mode=squash", "model.crop=1"]  # the images are whole, and have that size already
    request = Composer().request([*common, "accelerator=cpu", "+optimizer.fused=true", *overrides])
    dataset = Dataset(*pacs()[:2], classes=list("1234567"))
    sequence = TaskSequence(dataset, [Task(str(own), pacs_rows(own, 0), pacs_rows(own, 1)) for own in tasks], False)
    strategy, data = assemble(Plan(request, sequence, {"steps": steps}, []))
    for network in filter(None, (strategy.model, strategy.averaged)):
        network.load_state_dict(weights or network.state_dict())
        network.to(memory_format=torch.channels_last)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        make_trainer(request.settings, [Looks()] if look else []).fit(strategy, datamodule=data)
    return strategy.model


class Pacs:
    """A ResNet-18 that knows two domains learns a third. `settings` are overrides of `mindgap train`."""

    def __init__(self, shift, rows):
        self.tasks = [SHIFTS[shift], (DOMAINS.index(shift),)]
        first = ["strategy=finetune", "optimizer=adamw", "lr=0.001", "schedule=warmup_cooldown", "batch_size=32"]
        name = "resnet_{}{}".format(*SHIFTS[shift])
        self.deployed = cached(name, lambda: fit_pacs(self.tasks[:1], [200], first).state_dict())
        self.old, self.new = (pacs_batches(pacs_rows(own, 1 if rows == "validation" else 2)) for own in self.tasks)

    def update(self, settings, steps, seed, look):
        fit_pacs(self.tasks, [0, steps], [*settings, f"seed={seed}"], look, self.deployed)
