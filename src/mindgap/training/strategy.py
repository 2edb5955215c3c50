"""The one LightningModule that holds the training step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from mindgap.config.settings import check_value
from mindgap.methods.averaging import decay_for, latest_share, start_average, tensors_of, update_average
from mindgap.methods.context import Batch, Context, GradientTransform
from mindgap.methods.losses import Loss
from mindgap.methods.new_classes import turn_away
from mindgap.methods.parts import Part, follow_memory
from mindgap.methods.protect.protections import Protections
from mindgap.methods.protect.replayed import ReplayProtection
from mindgap.methods.readouts import Readout, embed
from mindgap.methods.schedules import Schedule
from mindgap.methods.stack import Stack
from mindgap.methods.streams import Stream
from mindgap.metrics.history import LIVE
from mindgap.models.classifier import Classifier, CosineHead
from mindgap.models.eval_mode import eval_mode
from mindgap.support.errors import Diverged, UserError
from mindgap.support.randomness import generator
from mindgap.training.compiled import CompiledPass
from mindgap.training.folded_evaluator import use_fast_layout

CHECK_EVERY_ON_ACCELERATOR = 50  # reading the loss makes the host wait for the device
LOWEST_SCALE = 2.0**-16  # of the loss under 16-mixed. Gradients that overflow even then have diverged.


class Strategy(LightningModule):
    """A stream, a loss, a gradient transform, protections, further parts, a schedule and read-outs.

    The first read-out makes the predictions."""

    losses: Tensor

    def __init__(
        self,
        model: Classifier,
        *,
        stream: Stream,
        loss: Loss,
        precondition: GradientTransform,
        schedule: Schedule,
        readouts: dict[str, Readout],
        parts: dict[str, Part] | None = None,
        protect: Protections | None = None,
        lr: float = 0.1,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        reset_optimizer: bool = False,
        mask_unseen: bool = False,
        one_mean: bool = False,
        loss_weights: Sequence[float] | None = None,
        average_decay: float | Literal["auto"] = 0.98,
        compile: bool = False,
    ) -> None:
        super().__init__()
        check_value("lr", float(lr))
        check_value("average_decay", average_decay if isinstance(average_decay, str) else float(average_decay))
        self.automatic_optimization = False
        self.model, self.lr, self.stream, self.schedule = model, lr, stream, schedule
        self.loss, self.precondition = loss, precondition
        self.loss.one_mean, self.parts = one_mean, Stack(parts or {})
        if loss_weights:
            self.loss.halves = float(loss_weights[0]), float(loss_weights[1])
        if self.loss.head == "cosine" and not isinstance(model.head, CosineHead):
            raise UserError(f"{type(self.loss).__name__} needs a model with a cosine head, and this one's is linear.")
        self.protection = ReplayProtection(protect) if protect else None
        self.readouts = dict(readouts)
        self.readouts.setdefault(LIVE, Readout())
        self.make_optimizer, self.reset_optimizer = optimizer, reset_optimizer
        self.mask_unseen, self.average_decay, self.compiles = mask_unseen, average_decay, compile
        wants_average = any(readout.averaged for readout in self.readouts.values())
        self.averaged = start_average(model) if wants_average else None
        self.step = 0  # finished updates
        self.rates: list[float] = []  # of the optimizer's groups before the schedule, where parts may have set them
        self.overflows: list[int] = []  # the update of each backward pass that 16-mixed had to discard

    def setup(self, stage: str) -> None:
        self.context: Context = self.trainer.datamodule.context  # type: ignore[attr-defined]
        self.register_buffer("losses", torch.zeros(self.context.order.timeline.total))
        self.loss.setup(self.context)
        self.precondition.setup(self.context)
        device = self.trainer.strategy.root_device
        for network in filter(None, (self.model, self.averaged)):
            use_fast_layout(network, device)
        self._mask_classes_after(self.context.order.timeline.after(0).task)
        self._compiled = CompiledPass(self.model, set(self.batch_sizes()), device) if self.compiles else None

    def batch_sizes(self) -> list[int]:
        """For each task, the number of rows in its last full batch, when the memory is at its fullest."""
        order = self.context.order
        short = order.repeats if order.one_pass else 0
        tasks = zip(order.timeline.starts, order.timeline.ends, strict=True)
        return [end and sum(map(len, self.stream(self.context, max(start, end - 1 - short)))) for start, end in tasks]

    def readouts_by_network(self) -> dict[Classifier, dict[str, Readout]]:
        """The live network's read-outs, and the averaged one's if there is one."""
        return {
            network: {name: own for name, own in self.readouts.items() if own.averaged == (network is self.averaged)}
            for network in filter(None, (self.model, self.averaged))
        }

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trainable = [p for part in (self.model, self.loss) for p in part.parameters() if p.requires_grad]
        self.optimizer = self.make_optimizer(trainable, lr=self.lr)
        self.precondition.attach(self.model, self.optimizer)
        if self.protection:
            self.protection.attach(self.context, self.model, self.optimizer, self.loss)
        for name, part in self.parts.items():
            part.model, part.optimizer = self.model, self.optimizer
            part.context, part.criterion = self.context, self.loss
            part.rng = generator(self.context.order.seed, f"part {name}")
            with self._unscheduled():
                part.setup()
        return self.optimizer

    def training_step(self, batch: Batch) -> None:
        if batch.position.step == 0:
            self._start_task(batch)
        self._set_rates(self.schedule(batch.position))
        batch = self.parts.choose(batch)

        outputs = (self._compiled or self.model)(batch.inputs)
        loss = self.loss.on_batch(self.protection.shielded(outputs) if self.protection else outputs, batch)
        if self.protection:
            loss = loss + self.protection.distillation(outputs, batch)
        loss = self.parts.add_losses(loss, outputs, batch)
        self.losses[batch.step] = loss.detach()
        if self.device.type == "cpu" or batch.step % CHECK_EVERY_ON_ACCELERATOR == 0:
            self.check_losses(batch.step + 1)
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            self._backward_with_scaler(scaler, loss, batch.step + 1)
        else:
            self.optimizer.zero_grad()
            self.manual_backward(loss)
        self.parts.gradients(batch)
        self.precondition(self.model, batch)
        (self.optimizer if scaler else self.optimizers()).step()  # type: ignore[union-attr]

        self.step = batch.step + 1
        for part in self.parts.values():
            follow_memory(part, self.step, outputs, batch)
            if batch.position.step + 1 == batch.position.length:
                with self._unscheduled():
                    part.end_task(batch.position.task)
        if self.averaged is not None:
            update_average(tensors_of(self.averaged), self.model, self._share_in_average(batch))

    def _start_task(self, batch: Batch) -> None:
        for part in self.parts.values() if batch.step == 0 else ():
            follow_memory(part, 0)
            for known in range(1, batch.position.task):
                with self._unscheduled():
                    part.end_task(known)
        hidden = self.model.hidden()
        self._mask_classes_after(batch.position.task)
        if self.reset_optimizer:
            self.optimizer.state.clear()
        if self.protection:
            self.protection.start_task(batch.step, deployed=self.averaged or self.model)
        for part in self.parts.values():
            with self._unscheduled():
                part.start_task(batch.position.task)
        self._let_into_average(hidden & self.model.allowed, ~hidden, batch.step)

    def _let_into_average(self, new: Tensor, known: Tensor, step: int) -> None:
        """The live network is left as its method defines it."""
        average, stored = self.averaged, self.context.memory.rows(step)
        if average and average.has_cosine_rows() and len(stored) and new.any():
            with eval_mode(average):
                features, _ = embed(average.backbone, average.backbone.width, self.context.train.chunks(stored))
            with torch.autocast(self.device.type, enabled=False):  # as it will be scored
                turn_away(average.head, new, known, features)

    def _set_rates(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, chain(self.rates, repeat(self.lr)), strict=False):
            group["lr"] = rate * factor

    @contextmanager
    def _unscheduled(self) -> Iterator[None]:
        """Between tasks a part sees each group's own rate, and what it sets lasts."""
        scheduled = [group["lr"] for group in self.optimizer.param_groups]
        self._set_rates(1.0)
        yield
        self.rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        for group, rate in zip(self.optimizer.param_groups, scheduled, strict=False):
            group["lr"] = rate  # for the record of the latest update

    def _share_in_average(self, batch: Batch) -> float:
        """That of the update just made."""
        decay, knows_something = self.average_decay, self.context.order.timeline.known > 0
        if isinstance(decay, str):
            decay, knows_something = decay_for(batch.position.length), batch.position.task > 1
        return latest_share(decay, self.step, knows_something)

    def _backward_with_scaler(self, scaler: torch.amp.GradScaler, loss: Tensor, step: int) -> None:
        """Leaves finite, unscaled gradients, so the step must bypass Lightning, which would unscale them again.

        A scaler skips an update that overflows. That is likeliest just after a switch, where it would hide the dip.
        So the backward pass is repeated at a lower scale."""
        while (scale := scaler.get_scale()) >= LOWEST_SCALE:
            self.optimizer.zero_grad()
            self.manual_backward(loss, retain_graph=True)
            scaler.unscale_(self.optimizer)
            scaler.update()
            if scaler.get_scale() >= scale:
                return
            self.check_losses(step)
            self.overflows.append(step)
        raise Diverged("the gradient", step=step)

    def on_train_end(self) -> None:
        if self.protection:
            self.protection.protector.remove()

    def logged(self) -> dict[str, float]:
        """Values of the latest update, to record at each evaluation."""
        own = {"train/overflows": float(len(self.overflows))} if self.overflows else {}
        for part in filter(None, (self.loss, self.precondition, self.protection)):
            own |= part.logged()
        return own | self.parts.logged(taken={*own, "train/loss", "train/lr"})

    def check_losses(self, step: int) -> None:
        """Raise if one of the latest losses up to `step` is not finite."""
        first = max(0, step - CHECK_EVERY_ON_ACCELERATOR)
        finite = self.losses[first:step].isfinite()
        if not finite.all():
            raise Diverged("the loss", step=first + int(finite.int().argmin()) + 1)

    def get_extra_state(self) -> dict[str, Any]:
        return {"step": self.step, "skipped": self.overflows, "rates": self.rates}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.step, self.overflows, self.rates = state["step"], list(state["skipped"]), list(state["rates"])

    def _mask_classes_after(self, task: int) -> None:
        if self.mask_unseen:
            train = self.context.train
            for network in filter(None, (self.model, self.averaged)):
                network.allowed.fill_(False)[train.labels[: train.bounds[task]].to(network.allowed.device)] = True
