"""Setting torch up for a run, and saying what it ran on."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from operator import attrgetter

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from mindgap.config.settings import Settings
from mindgap.models.kernels import has_bf16, has_onednn
from mindgap.store.summary import Platform
from mindgap.support.console import notice
from mindgap.support.errors import UserError

_PRECISION_HOLDERS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv")


def make_trainer(settings: Settings, callbacks: list[Callback]) -> Trainer:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    on_gpu = settings.accelerator in ("auto", "gpu", "cuda") and torch.cuda.device_count() > 0
    if settings.device and not on_gpu:
        raise UserError(f"device={settings.device}: this is the number of a CUDA device, and the run has none.")
    try:
        trainer = Trainer(
            accelerator=settings.accelerator,
            devices=[settings.device] if settings.device else 1,
            precision=settings.precision,
            max_epochs=1,
            callbacks=callbacks,
            plugins=[LightningEnvironment()],  # under Slurm, Lightning would otherwise requeue the job its own way
            benchmark=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except MisconfigurationException as error:
        raise UserError(f"accelerator={settings.accelerator}, device={settings.device}: {error}") from error
    if trainer.strategy.root_device.type == "cpu" and "16" in trainer.precision and not has_bf16():
        notice(f"Found no bf16 on this CPU: precision={settings.precision} may be far slower than 32-true.")
    return trainer


@contextmanager
def true_fp32() -> Iterator[None]:
    """No TF32, and kernels that give the same result twice; afterwards, the caller's settings again.

    torch has an old and a new way to choose TF32, and raises when one is read while they disagree. So both are set."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn, holders = torch.backends.cudnn, []
    with ExitStack() as undo:
        for name in _PRECISION_HOLDERS:
            with suppress(AttributeError):  # the new way came with torch 2.9
                holder = attrgetter(name)(torch.backends)
                undo.callback(setattr, holder, "fp32_precision", holder.fp32_precision)
                holders.append(holder)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        for flag, value in (("allow_tf32", False), ("deterministic", True), ("benchmark", False)):
            with suppress(RuntimeError):
                undo.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        torch.set_float32_matmul_precision("highest")
        for holder in holders:
            holder.fp32_precision = "ieee"
        yield


def describe_platform(trainer: Trainer) -> Platform:
    device = trainer.strategy.root_device
    libraries = {name: version(name) for name in ("torch", "torchvision", "lightning", "numpy")}
    return {
        "versions": {"python": platform.python_version(), **libraries},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "precision": trainer.precision,
        "matrix_kernel": "onednn" if device.type == "cpu" and has_onednn() else "default",
        "tf32": torch.backends.cudnn.allow_tf32,
        "deterministic_cudnn": torch.backends.cudnn.deterministic,
    }
