"""The LightningModule that trains every method. `Strategy.training_step` is the place to start reading."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from mindgap.config.settings import check_value
from mindgap.methods.averaging import (
    copy_for_averaging,
    decay_for_task_length,
    latest_update_weight,
    parameters_and_buffers,
    update_average,
)
from mindgap.methods.chosen_memory import ChosenMemory, attach_memory, refill_memory
from mindgap.methods.context import Batch, Context, GradientTransform
from mindgap.methods.losses import Loss
from mindgap.methods.new_classes import rotate_new_classes_away
from mindgap.methods.parts import Part, let_part_add_layers, update_remembered_values
from mindgap.methods.protect.protections import Protections
from mindgap.methods.protect.replayed import ReplayProtection
from mindgap.methods.readouts import Readout, compute_features
from mindgap.methods.schedules import Schedule
from mindgap.methods.stack import PartStack
from mindgap.methods.streams import Stream
from mindgap.metrics.history import LIVE
from mindgap.models.classifier import Classifier, CosineHead
from mindgap.models.eval_mode import eval_mode
from mindgap.support.errors import Diverged, UserError
from mindgap.support.randomness import generator
from mindgap.training.compiled import CompiledForward
from mindgap.training.folded_evaluator import use_fast_layout

# On a GPU, the losses are checked only at this interval of steps, since reading one makes the CPU wait for the device.
LOSS_CHECK_INTERVAL = 50
# With precision=16-mixed, gradients that overflow even at this loss scale have diverged.
MIN_LOSS_SCALE = 2.0**-16


class Strategy(LightningModule):
    """Trains a classifier on a sequence of tasks, by a method that is put together from interchangeable components.

    The network that the optimizer trains is called the *live* network. If a read-out asks for it, the strategy also
    keeps an *averaged* network, which is an exponential moving average of the live one. Train it on a `TaskDataModule`.

    Args:
        model: The live network.
        stream: Chooses the examples of each batch: incoming ones from the data, and replayed ones from the memory.
        loss: The loss function.
        precondition: Changes the gradients just before the optimizer's step, as LPR does.
        schedule: Maps the position within a task to a factor on the learning rate.
        readouts: The ways of turning features into predictions, by name, such as the head or the nearest class mean.
            All are evaluated, and the first makes the run's predictions. The live network's head is always included.
        parts: Plugins that hook into the training step, by name, in the order in which they are called.
        protect: Protections for what a trained model already knows, such as distillation, or None.
        lr: The learning rate, before the schedule.
        optimizer: Makes the optimizer, when called as `optimizer(parameters, lr=lr)`.
        reset_optimizer: Whether to clear the optimizer's state, such as momentum, at the start of each task.
        mask_unseen: Whether to mask the classes that no task so far has contained.
        one_mean: Whether the loss is one mean over the batch, rather than the mean over the incoming examples plus the
            mean over the replayed ones.
        loss_weights: The weights of those two means, in that order.
        average_decay: The decay of the moving average, or "auto" to derive it from each task's length.
        compile: Whether to train through `torch.compile`.

    Attributes:
        averaged: The averaged network, or None.
        step: The number of finished updates, over all tasks.
        losses: The loss of each update of the run.
        base_learning_rates: The learning rate of each of the optimizer's groups before the schedule, as parts have set
            it. A group that is not listed has `lr`.
        overflow_steps: The step of each backward pass that overflowed with precision=16-mixed, and was repeated.
    """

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

        self.model = model
        self.stream = stream
        self.schedule = schedule
        self.loss = loss
        self.precondition = precondition
        self.parts = PartStack(parts or {})
        for name, part in self.parts.items():  # A run's network has these layers already, but a user's may not.
            let_part_add_layers(model, name, part, config={})
        self.loss.one_mean = one_mean
        if loss_weights:
            self.loss.loss_weights = (float(loss_weights[0]), float(loss_weights[1]))
        if self.loss.head == "cosine" and not isinstance(model.head, CosineHead):
            raise UserError(
                f"{type(self.loss).__name__} needs a model with a cosine head, but this model's head is linear. "
                "Build the Classifier with head='cosine'."
            )
        self.protection = ReplayProtection(protect) if protect else None

        self.readouts = dict(readouts)
        self.readouts.setdefault(LIVE, Readout())
        needs_average = any(readout.averaged for readout in self.readouts.values())
        self.averaged = copy_for_averaging(model) if needs_average else None
        self.average_decay = average_decay

        self.lr = lr
        self.make_optimizer = optimizer
        self.reset_optimizer = reset_optimizer
        self.mask_unseen = mask_unseen
        self.use_compile = compile

        self.step = 0
        self.base_learning_rates: list[float] = []
        self.overflow_steps: list[int] = []

    def setup(self, stage: str) -> None:
        """Connect the components to the data, and prepare the networks for the device. Lightning calls this first."""
        self.context: Context = self.trainer.datamodule.context  # type: ignore[attr-defined]
        timeline = self.context.order.timeline
        self.register_buffer("losses", torch.zeros(timeline.total))
        self.loss.setup(self.context)
        self.precondition.setup(self.context)
        device = self.trainer.strategy.root_device
        for network in self._networks():
            use_fast_layout(network, device)
        self._mask_classes_after(timeline.after(0).task)
        self._compiled_forward = None
        if self.use_compile:
            self._compiled_forward = CompiledForward(self.model, set(self.full_batch_sizes()), device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Make the optimizer, hand it to the components that need it, and set up the parts."""
        parameters = [*self.model.parameters(), *self.loss.parameters()]
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        self.optimizer = self.make_optimizer(trainable, lr=self.lr)
        self.precondition.attach(self.model, self.optimizer)
        if self.protection:
            self.protection.attach(self.context, self.model, self.optimizer, self.loss)
        if isinstance(self.context.memory, ChosenMemory):
            attach_memory(self.context.memory, self.model, self.context)
        for name, part in self.parts.items():
            part.model = self.model
            part.optimizer = self.optimizer
            part.context = self.context
            part.criterion = self.loss
            part.rng = generator(self.context.order.seed, f"part {name}")
            with self._base_learning_rates_exposed():
                part.setup()
        return self.optimizer

    def training_step(self, batch: Batch) -> None:
        """Make one update of the live network, and move the averaged network towards it."""
        if batch.position.step == 0:
            self._start_task(batch)
        self.context.ledger.start_task(batch.position.task)
        self._set_learning_rates(factor=self.schedule(batch.position))
        batch = self.parts.choose(batch)  # A part may replay other examples.

        outputs = (self._compiled_forward or self.model)(batch.inputs)
        loss = self._total_loss(outputs, batch)
        self._record_loss(loss, batch)

        with torch.autocast(self.device.type, enabled=False):  # Mixed precision is meant for the forward pass alone.
            self._compute_gradients(loss, batch)
            self.parts.gradients(batch)
            self.precondition(self.model, batch)
            self._step_optimizer()
        torch.clear_autocast_cache()  # It holds 16-bit copies of the weights from before the update.
        self.step = batch.step + 1

        self._notify_plugins_of_update(outputs, batch)
        if self.averaged is not None:
            update_weight = self._weight_of_latest_update(batch)
            update_average(parameters_and_buffers(self.averaged), parameters_and_buffers(self.model), update_weight)

    def _total_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return the method's loss on the batch, plus any distillation term and the terms that the plugins add."""
        if self.protection:
            # Classes that the model knows and the training data lack are left out of the loss, which could only
            # push them down.
            loss = self.loss.on_batch(self.protection.mask_absent_classes(outputs), batch)
            loss = loss + self.protection.distillation_loss(outputs, batch)
        else:
            loss = self.loss.on_batch(outputs, batch)
        return self.parts.add_losses(loss, outputs, batch)

    def _record_loss(self, loss: Tensor, batch: Batch) -> None:
        """Store this update's loss, and check for divergence: at every step on a CPU, and less often on a GPU."""
        self.losses[batch.step] = loss.detach()
        if self.device.type == "cpu" or batch.step % LOSS_CHECK_INTERVAL == 0:
            self.check_losses(batch.step + 1)

    def check_losses(self, step: int) -> None:
        """Raise `Diverged` if a loss of the last `LOSS_CHECK_INTERVAL` updates up to `step` is not finite."""
        first_index = max(0, step - LOSS_CHECK_INTERVAL)
        is_finite = self.losses[first_index:step].isfinite()
        if not is_finite.all():
            index_at_fault = first_index + int(is_finite.int().argmin())
            raise Diverged("the loss", step=index_at_fault + 1)

    def _gradient_scaler(self) -> torch.amp.GradScaler | None:
        """Return the scaler that Lightning uses with precision=16-mixed, or None with any other precision."""
        return getattr(self.trainer.precision_plugin, "scaler", None)

    def _compute_gradients(self, loss: Tensor, batch: Batch) -> None:
        """Run the backward pass, and leave the true, unscaled gradients in the parameters."""
        scaler = self._gradient_scaler()
        if scaler is None:
            self.optimizer.zero_grad()
            self.manual_backward(loss)
        else:
            self._backward_with_scaler(scaler, loss, batch.step + 1)

    def _backward_with_scaler(self, scaler: torch.amp.GradScaler, loss: Tensor, step: int) -> None:
        """Run the backward pass at ever lower loss scales until the gradients are finite, and unscale them.

        A scaler normally skips an update that overflows. That is likeliest just after a task switch, where skipping
        would hide the accuracy drop that the run is there to measure.
        """
        scale = scaler.get_scale()
        while scale >= MIN_LOSS_SCALE:
            self.optimizer.zero_grad()
            self.manual_backward(loss, retain_graph=True)
            scaler.unscale_(self.optimizer)
            scaler.update()  # This lowers the scale if the gradients overflowed.
            new_scale = scaler.get_scale()
            if new_scale >= scale:
                return
            scale = new_scale
            self.check_losses(step)
            self.overflow_steps.append(step)
        raise Diverged("the gradient", step=step)

    def _step_optimizer(self) -> None:
        """Apply the gradients to the weights."""
        if self._gradient_scaler() is None:
            self.optimizers().step()  # type: ignore[union-attr]
        else:
            self.optimizer.step()  # Lightning's wrapper would unscale the gradients a second time.

    def _notify_plugins_of_update(self, outputs: Tensor, batch: Batch) -> None:
        """Refill a chosen memory if that is due, let each part store values for its new examples, and end the task."""
        is_last_update_of_task = batch.position.step + 1 == batch.position.length
        if is_last_update_of_task and isinstance(self.context.memory, ChosenMemory):
            refill_memory(self.context.memory, batch.position.task)
        for part in self.parts.values():
            update_remembered_values(part, self.step, outputs, batch)
            if is_last_update_of_task:
                with self._base_learning_rates_exposed():
                    part.end_task(batch.position.task)

    def _weight_of_latest_update(self, batch: Batch) -> float:
        """Return the weight that the live network gets in the moving average after the update on this batch."""
        # The average is debiased, as in Adam, unless the weights that it started from are worth keeping.
        if isinstance(self.average_decay, str):  # "auto"
            decay = decay_for_task_length(batch.position.length)
            start_is_trained = batch.position.task > 1
        else:
            decay = self.average_decay
            start_is_trained = self.context.order.timeline.known_task_count > 0  # A loaded model knows the first tasks.
        return latest_update_weight(decay, self.step, start_is_trained)

    def _start_task(self, batch: Batch) -> None:
        """Prepare the networks, the optimizer, the protections and the parts for the task that `batch` begins."""
        task = batch.position.task
        if batch.step == 0:
            self._introduce_known_tasks(first_trained_task=task)
        was_masked = self.model.masked_classes()
        self._mask_classes_after(task)
        if self.reset_optimizer:
            self.optimizer.state.clear()
        if self.protection:
            self.protection.start_task(batch.step, deployed=self.averaged or self.model)
        for part in self.parts.values():
            with self._base_learning_rates_exposed():
                part.start_task(task)
        is_new = was_masked & self.model.allowed
        self._admit_new_classes_to_average(is_new, is_known=~was_masked, step=batch.step)

    def _introduce_known_tasks(self, first_trained_task: int) -> None:
        """Show each part the initial memory, and end the leading tasks of 0 steps, which a loaded model knows."""
        for part in self.parts.values():
            update_remembered_values(part, 0)
            for known_task in range(1, first_trained_task):
                with self._base_learning_rates_exposed():
                    part.end_task(known_task)

    def _mask_classes_after(self, task: int) -> None:
        """With `mask_unseen`, allow the networks to predict only the classes of the tasks up to and including this."""
        if not self.mask_unseen:
            return
        train = self.context.train
        seen_labels = train.labels[: train.bounds[task]]
        for network in self._networks():
            network.allowed.fill_(False)
            network.allowed[seen_labels.to(network.allowed.device)] = True

    def _admit_new_classes_to_average(self, is_new: Tensor, is_known: Tensor, step: int) -> None:
        """Turn the new classes' weight vectors in an averaged cosine head until they win no example in the memory.

        Untrained vectors can take over most predictions, and the average would keep them for a long time. The live
        network is left as its method defines it. `is_new` and `is_known` have a bool for each class.
        """
        averaged = self.averaged
        memory_indices = self.context.memory.rows(step)
        if averaged is None or not averaged.has_cosine_class_weights() or len(memory_indices) == 0 or not is_new.any():
            return
        with eval_mode(averaged):
            features, _ = compute_features(
                averaged.backbone, averaged.backbone.width, self.context.train.chunks(memory_indices)
            )
        with torch.autocast(self.device.type, enabled=False):  # Evaluation uses fp32 too.
            rotate_new_classes_away(averaged.head, is_new, is_known, features)

    def _set_learning_rates(self, factor: float) -> None:
        """Set the learning rate of each of the optimizer's groups to its base rate times the schedule's `factor`."""
        for index, group in enumerate(self.optimizer.param_groups):
            base_rate = self.base_learning_rates[index] if index < len(self.base_learning_rates) else self.lr
            group["lr"] = base_rate * factor

    @contextmanager
    def _base_learning_rates_exposed(self) -> Iterator[None]:
        """Show a part's hook the learning rates without the schedule, and keep any that it sets as the new base rates.

        The scheduled rates are put back afterwards, because they are logged as those of the latest update.
        """
        scheduled_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._set_learning_rates(factor=1.0)
        yield
        self.base_learning_rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        for group, rate in zip(self.optimizer.param_groups, scheduled_rates, strict=False):  # The hook may add groups.
            group["lr"] = rate

    def on_train_end(self) -> None:
        """Remove the protections' hooks from the model and the optimizer."""
        if self.protection:
            self.protection.protector.remove()

    def _networks(self) -> list[Classifier]:
        """Return the live network, and the averaged one if there is one."""
        return [self.model] if self.averaged is None else [self.model, self.averaged]

    def readouts_by_network(self) -> dict[Classifier, dict[str, Readout]]:
        """Return the read-outs by name that use the live network, and those that use the averaged one if it exists."""
        by_network = {}
        for network in self._networks():
            is_averaged = network is self.averaged
            by_network[network] = {
                name: readout for name, readout in self.readouts.items() if readout.averaged == is_averaged
            }
        return by_network

    def full_batch_sizes(self) -> list[int]:
        """Return the number of examples in each task's last full batch, when the memory is at its fullest."""
        order = self.context.order
        # A single pass may end in a short batch, which is repeated like any other.
        short_steps = order.repeats if order.one_pass else 0
        sizes = []
        for start, end in zip(order.timeline.starts, order.timeline.ends, strict=True):
            if end == 0:  # A loaded model knows this task, so it has no batches.
                sizes.append(0)
            else:
                incoming, replayed = self.stream(self.context, max(start, end - 1 - short_steps))
                sizes.append(len(incoming) + len(replayed))
        return sizes

    def logged(self) -> dict[str, float]:
        """Return the values that the components report about the latest update, to be recorded at each evaluation."""
        values: dict[str, float] = {}
        if self.overflow_steps:
            values["train/overflows"] = float(len(self.overflow_steps))
        values |= self.loss.logged()
        values |= self.precondition.logged()
        if self.protection:
            values |= self.protection.logged()
        return values | self.parts.logged(names_in_use={*values, "train/loss", "train/lr"})

    def get_extra_state(self) -> dict[str, Any]:
        """Return the state that is not in tensors. Stored checkpoints have these keys."""
        return {"step": self.step, "skipped": self.overflow_steps, "rates": self.base_learning_rates}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore what `get_extra_state` returned."""
        self.step = state["step"]
        self.overflow_steps = list(state["skipped"])
        self.base_learning_rates = list(state["rates"])
