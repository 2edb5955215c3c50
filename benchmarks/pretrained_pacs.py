"""For pretrained.py: the PACS images, and the experiment that updates a ResNet-18 on them with mindgap's trainer."""

import math
import os
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

DATA = Path(os.environ.get("MINDGAP_DATA", "data"))
CACHE = Path(os.environ.get("MINDGAP_BENCHMARK_CACHE", "outputs/pretrained"))
BATCH_SIZE = 16  # incoming examples; as many again are replayed
EVALUATED_EXAMPLES = 400  # of the old task, and of the new one
EVALUATION_BATCH_SIZE = 80
DOMAINS = ["photo", "art_painting", "cartoon", "sketch"]
# For each new domain, the indices of the two domains that the deployed model knows.
KNOWN_DOMAINS = {"sketch": (0, 1), "cartoon": (0, 1), "art_painting": (2, 3)}
TRAIN, VALIDATION, TEST = range(3)


class PacsData(NamedTuple):
    """All of PACS, as arrays with one entry for each image."""

    images: np.ndarray  # bytes, of shape (N, 3, 64, 64)
    labels: np.ndarray
    domains: np.ndarray  # indices into DOMAINS
    splits: np.ndarray  # TRAIN, VALIDATION or TEST


def load_cached(name, make):
    """Return the tensors that are cached under this name. If there are none, call `make` and cache its result."""
    path = CACHE / f"{name}.pt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path, mmap=True)


def bf16_autocast():
    """Return a context in which the CPU computes in bfloat16."""
    return torch.autocast("cpu", dtype=torch.bfloat16)


def split_number(name):
    """Return VALIDATION for the name "validation", and otherwise TEST."""
    return VALIDATION if name == "validation" else TEST


def task_domains(shift):
    """Return the indices of the old task's domains and those of the new task's, for the new domain named `shift`."""
    return [KNOWN_DOMAINS[shift], (DOMAINS.index(shift),)]


def deployed_model_name(architecture, shift):
    """Return the name under which a model is cached that knows the old domains of this shift, such as `resnet_01`."""
    first, second = KNOWN_DOMAINS[shift]
    return f"{architecture}_{first}{second}"


def decode_pacs():
    """Read the image files, assign each to a split, and return the fields of a `PacsData` as tensors."""
    files_by_domain = [sorted((DATA / "PACS" / domain).glob("*/*")) for domain in DOMAINS]
    files = [file for domain_files in files_by_domain for file in domain_files]
    domains = np.repeat(range(len(DOMAINS)), [len(domain_files) for domain_files in files_by_domain])
    images = np.stack([Image.open(file).convert("RGB").resize((64, 64), Image.BILINEAR) for file in files])
    _, labels = np.unique([file.parent.name for file in files], return_inverse=True)
    splits = np.random.default_rng(0).choice(3, len(files), p=[0.65, 0.15, 0.2])  # TRAIN, VALIDATION, TEST
    channels_first = images.transpose(0, 3, 1, 2).copy()
    return [torch.from_numpy(array) for array in (channels_first, labels, domains, splits)]


@cache
def load_pacs():
    """Return PACS as a `PacsData`, decoding it only if it is not cached."""
    return PacsData(*(tensor.numpy() for tensor in load_cached("pacs", decode_pacs)))


def pacs_indices(domains, split):
    """Return the shuffled indices of these domains' images in a split. Only the training split is used in full."""
    pacs = load_pacs()
    is_selected = np.isin(pacs.domains, domains) & (pacs.splits == split)
    indices = np.random.default_rng(0).permutation(np.flatnonzero(is_selected))
    return indices if split == TRAIN else indices[:EVALUATED_EXAMPLES]


def pacs_batches(indices):
    """Return the selected images as a list of (inputs, labels) batches for evaluation."""
    pacs = load_pacs()
    chunks = np.array_split(indices, math.ceil(len(indices) / EVALUATION_BATCH_SIZE))
    return [(torch.from_numpy(pacs.images[chunk]) / 255, torch.from_numpy(pacs.labels[chunk])) for chunk in chunks]


def train_resnet(domains_by_task, steps, overrides, on_step=None, initial_weights=None):
    """Train a pretrained ResNet-18 on PACS as `mindgap train` does, but without its evaluation, and return it.

    Args:
        domains_by_task: For each task, the indices of its domains.
        steps: Each task's number of updates.
        overrides: Further settings of `mindgap train`.
        on_step: Called before training and after each update, with the step, the live network, the averaged one or
            None, and any logged values as keywords.
        initial_weights: A `state_dict` to start from.
    """
    from lightning.pytorch import Callback

    from mindgap.config.composer import Composer
    from mindgap.data.dataset import Dataset
    from mindgap.data.tasks import Task, TaskSequence
    from mindgap.run.assemble import assemble
    from mindgap.run.hardware import make_trainer
    from mindgap.run.plan import Plan

    class CallOnStep(Callback):
        """Calls `on_step` before training and after each update."""

        def on_train_start(self, trainer, strategy):
            on_step(0, strategy.model, strategy.averaged)

        def on_train_batch_end(self, trainer, strategy, *_):
            on_step(strategy.step, strategy.model, strategy.averaged, **strategy.logged())

    common_overrides = [
        "benchmark=folder",
        "benchmark.cut=given",
        "model=timm/resnet18.a1_in1k",
        "model.input_size=64",
        f"batch_size={BATCH_SIZE}",
        f"replay_size={BATCH_SIZE}",
        "memory_size=300",
        "precision=bf16-mixed",
        "model.crop_mode=squash",  # the images have the right size already, and are not to be cropped
        "model.crop=1",
        "accelerator=cpu",
        "+optimizer.fused=true",
    ]
    config = Composer().resolve_config([*common_overrides, *overrides])
    pacs = load_pacs()
    dataset = Dataset(pacs.images, pacs.labels, classes=list("1234567"))
    tasks = [
        Task(str(domains), pacs_indices(domains, TRAIN), pacs_indices(domains, VALIDATION))
        for domains in domains_by_task
    ]
    strategy, data = assemble(Plan(config, TaskSequence(dataset, tasks, False), {"steps": steps}, []))
    for network in (strategy.model, strategy.averaged):
        if network is not None:
            network.load_state_dict(initial_weights or network.state_dict())
            network.to(memory_format=torch.channels_last)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        make_trainer(config.settings, [CallOnStep()] if on_step else []).fit(strategy, datamodule=data)
    return strategy.model


class PacsExperiment:
    """A ResNet-18 that knows two domains of PACS learns a third.

    Args:
        shift: The name of the new domain.
        split: The split to evaluate on: "validation" or "test".
    """

    def __init__(self, shift, split):
        self.domains_by_task = task_domains(shift)
        old_domains, new_domains = self.domains_by_task
        self.deployed_weights = load_cached(deployed_model_name("resnet", shift), self._train_deployed_model)
        self.old_test_batches = pacs_batches(pacs_indices(old_domains, split_number(split)))
        self.new_test_batches = pacs_batches(pacs_indices(new_domains, split_number(split)))

    def _train_deployed_model(self):
        """Return the weights of a model that is trained on the old domains."""
        overrides = ["strategy=finetune", "optimizer=adamw", "lr=0.001", "schedule=warmup_cooldown", "batch_size=32"]
        return train_resnet(self.domains_by_task[:1], [200], overrides).state_dict()

    def update(self, settings, steps, seed, on_step):
        """Train the deployed model on the new domain. `settings` are overrides of `mindgap train`."""
        train_resnet(self.domains_by_task, [0, steps], [*settings, f"seed={seed}"], on_step, self.deployed_weights)
