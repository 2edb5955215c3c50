"""Set up Lightning's Trainer for a run, and describe the hardware that it ran on."""

import platform
import signal
from importlib.metadata import version

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from mindgap.config.settings import Settings
from mindgap.models.kernels import has_bf16, is_onednn_faster
from mindgap.store.summary import Platform
from mindgap.support.console import notice
from mindgap.support.errors import UserError


class _PassOnCtrlC(Callback):
    """Lets `KeyboardInterrupt` leave `Trainer.fit`. Lightning would exit with code 1, and ignore any later Ctrl-C."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGINT)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Restore the handler of Ctrl-C, and raise the exception before Lightning replaces it."""
        if isinstance(exception, KeyboardInterrupt):
            signal.signal(signal.SIGINT, self._handler)
            raise exception


def make_trainer(settings: Settings, callbacks: list[Callback]) -> Trainer:
    """Return a Trainer on one device, and set torch's number of threads if the settings give one.

    The whole task sequence is a single epoch. Lightning's logger, checkpoints and progress bar are off, because
    mindgap's callbacks do those jobs. So is its handling of signals, which would hide that a run was stopped.
    """
    if settings.threads:
        torch.set_num_threads(settings.threads)
    on_gpu = settings.accelerator in ("auto", "gpu", "cuda") and torch.cuda.device_count() > 0
    if settings.device and not on_gpu:
        raise UserError(
            f"device={settings.device}: this is the number of a CUDA device, and the run has none. Leave it out."
        )
    try:
        trainer = Trainer(
            accelerator=settings.accelerator,
            devices=[settings.device] if settings.device else 1,
            precision=settings.precision,
            max_epochs=1,
            callbacks=[*callbacks, _PassOnCtrlC()],
            plugins=[LightningEnvironment()],  # Under Slurm, Lightning would otherwise requeue the job its own way.
            benchmark=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except MisconfigurationException as error:
        raise UserError(f"accelerator={settings.accelerator}, device={settings.device}: {error}") from error
    # Lightning's handler of SIGTERM exits with code 0 and no result, and there is no public way to turn it off.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    if trainer.strategy.root_device.type == "cpu" and "16" in trainer.precision and not has_bf16():
        notice(f"This CPU has no bf16 instructions, so precision={settings.precision} may be far slower than 32-true.")
    return trainer


def describe_platform(trainer: Trainer, eval_path: str) -> Platform:
    """Return the library versions, device and numerical settings that are in effect, for `summary.json`.

    `eval_path` names the kind of evaluator that the run used, "plain" or "folded".
    """
    device = trainer.strategy.root_device
    library_versions = {name: version(name) for name in ("torch", "torchvision", "lightning", "numpy")}
    return {
        "versions": {"python": platform.python_version(), **library_versions},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "precision": trainer.precision,
        "matrix_kernel": "onednn" if device.type == "cpu" and is_onednn_faster() else "default",
        "tf32": torch.backends.cudnn.allow_tf32,
        "deterministic_cudnn": torch.backends.cudnn.deterministic,
        "eval_path": eval_path,
    }
