"""Models as their libraries build them, and checkpoints as their training scripts save them."""

import argparse
import copy
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from torch import nn

from mindgap.models.adopted import from_timm, from_torchvision
from mindgap.models.classifier import Classifier

CLASSES = ["ant", "bee", "cow"]


def write_rows(name, classes, shape=(6,), scale=lambda values: values, seed=0):
    """One task of noisy copies of a pattern for each class. Returns the overrides and the test rows."""
    labels = np.tile(classes, 16)
    patterns = np.array([np.random.default_rng(list(label.encode())).random(shape) for label in labels])
    inputs = scale((patterns + np.random.default_rng(seed).random(patterns.shape)) / 2)
    split = np.repeat(["train", "test"], len(labels) // 2)
    np.savez(f"{name}.npz", x=inputs, y=labels, split=split, task=np.full(len(labels), name))
    return ["benchmark=folder", f"data.path={name}.npz", "tasks=1"], inputs[split == "test"]


def library_model(name, size=None, **arguments):
    """`library/name`, built by the library alone, and its mean and std."""
    library, _, name = name.partition("/")
    if library == "timm":
        fixed = size and timm.models.get_pretrained_cfg(name).fixed_input_size
        module = timm.create_model(name, **({"img_size": size} if fixed else {}) | arguments)
        return module.eval(), module.pretrained_cfg["mean"], module.pretrained_cfg["std"]
    own = {"image_size": size} if name.startswith("vit_") else {}
    own |= {"transform_input": True, "init_weights": False} if name in ("googlenet", "inception_v3") else {}
    expects = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    return torchvision.models.get_model(name, **own | arguments).eval(), expects.mean, expects.std


def adopted(name, size, classes=CLASSES, head="linear"):
    library, _, name = name.partition("/")
    build = from_timm if library == "timm" else from_torchvision
    backbone = build((3, size, size), name, pretrained=False, framed=True, input_size=size)
    return Classifier(backbone, list(classes), head).eval()


def images(count, size, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return (torch.rand(count, 3, size, size, generator=draws) + torch.rand(count, 3, 1, 1, generator=draws)) / 2


@torch.no_grad()
def as_if_trained(module, inputs=None):
    """Fresh models have layers of zeros and statistics that fit no data, which would hide a fault."""
    for parameter in module.parameters():
        if parameter.ndim == 1 or not parameter.any() or len(parameter) == len(CLASSES):
            parameter.add_(0.05 * torch.randn_like(parameter))
    if inputs is not None and (norms := [m for m in module.modules() if isinstance(m, nn.BatchNorm2d)]):
        for norm in norms:
            norm.train().momentum = 0.5
        module(inputs)
    return module.eval()


def other_weights(module):
    other = copy.deepcopy(module)
    for parameter in other.parameters():
        parameter.data += 0.1
    return other


def prefixed(module, prefix):
    return module.state_dict(prefix=prefix)


def save_by_timm(module, path):
    live = other_weights(module)
    optimizer, arguments = torch.optim.SGD(live.parameters(), lr=0.1), argparse.Namespace(model="theirs", mean=None)
    average = timm.utils.ModelEmaV3(module)
    timm.utils.CheckpointSaver(live, optimizer, arguments, average, checkpoint_dir=path.parent).save_checkpoint(0)
    (path.parent / "last.pth.tar").replace(path)
    (path.parent / "checkpoint-0.pth.tar").unlink()


def save_by_torchvision(module, path):
    """As references/classification/train.py does with --model-ema."""
    live = other_weights(module)
    content = {"model": live.state_dict(), "optimizer": torch.optim.SGD(live.parameters()).state_dict(), "epoch": 3}
    average = torch.optim.swa_utils.AveragedModel(module, use_buffers=True)
    torch.save(content | {"args": argparse.Namespace(lr=0.1), "model_ema": average.state_dict()}, path)


def save_by_lightning(module, path):
    from lightning.fabric.utilities.data import AttributeDict

    state = prefixed(module, "net.") | {"criterion.weight": torch.ones(3)}
    torch.save({"state_dict": state, "hyper_parameters": AttributeDict(root=Path("data")), "epoch": 1}, path)


def save_compiled_in_ddp(module, path):
    torch.save({"model_state": prefixed(module, "module._orig_mod."), "step": torch.tensor(7)}, path)


def save_plain(module, path):
    torch.save(module.state_dict(), path)


SAVERS = [save_by_timm, save_by_torchvision, save_by_lightning, save_compiled_in_ddp, save_plain]
