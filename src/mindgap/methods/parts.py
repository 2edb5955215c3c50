"""The two kinds of plugin that a run can have several of: a `Part` changes training, and a `Probe` only measures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindgap.data.examples import to_device
from mindgap.methods.context import Batch, Context
from mindgap.methods.losses import Loss, logit_scale
from mindgap.methods.streams import NO_EXAMPLES
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.support.errors import UserError


class Part:
    """The base class for a continual-learning method of your own. Subclass it, and override some of its hooks.

    The trainer calls the hooks in this order:

    1. `add_layers` and then `setup`, once.
    2. `start_task`, before each task.
    3. In every update: `choose`, the forward pass, `loss`, the backward pass, `gradients`, the optimizer's step, and
       `remember` if examples enter the memory.
    4. `end_task`, after each task.

    It also calls `logged` at each full evaluation. The methods `replay`, `logits`, `row_losses` and `recall` are
    helpers for you to call. A run can have several parts, as in `parts=[ewc,agem]`, and calls them in that order. A
    part that overrides no hook is refused, and so is one with an unused method that resembles a hook.

    **Checkpoints** hold your attributes, so a stopped run resumes exactly. They may be numbers, tensors, arrays,
    random generators, containers, copies of the model, torch's layers and optimizers, and objects of classes from your
    module. A reference to the model or to one of its weights stays a reference. Any other object is built again when
    the run resumes, so it must not change. Leave out what cannot be pickled, such as an open file, in `__getstate__`.

    **Changes to the model** are checkpointed if they freeze a weight, or set a layer's mode or a number such as its
    dropout rate. Whatever changes the model's outputs belongs in `add_layers`, so that the saved model has it too.
    Register other hooks only in `setup`. To train a layer that is not part of the model, such as a projection for a
    loss term, pass it to `self.optimizer.add_param_group` there.

    **A learning rate** that you set in `setup`, `start_task` or `end_task` lasts, and the schedule multiplies it. One
    that you set in `choose`, `loss` or `gradients` holds for that update only.

    Attributes:
        model: The network that is trained, with its `backbone` and `head`. Like the other attributes, it exists from
            `setup` on, and not yet in `__init__`.
        optimizer: The run's optimizer.
        context: The training data, the replay memory and the run's settings.
        criterion: The run's loss function.
        rng: A NumPy generator for this part alone, which is seeded from the run's seed.

    Example:
        ```python
        import mindgap


        class StayClose(mindgap.Part):
            # Penalises moving the head away from where it was when the task began.
            def start_task(self, task):
                self.anchor = self.model.head.weight.detach().clone()

            def loss(self, outputs, batch):
                return 0.1 * (self.model.head.weight - self.anchor).square().sum()


        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        run = mindgap.train([*settings, "+parts.stay_close._target_=__main__.StayClose"])
        print(run.metrics["worst_drop"])
        ```
    """

    model: Classifier
    """The network that is trained, with its `backbone` and `head`. It is never the averaged copy."""
    optimizer: torch.optim.Optimizer
    """The run's optimizer."""
    context: Context
    """The training data, the replay memory and the run's settings."""
    criterion: Loss
    """The run's loss function."""
    rng: np.random.Generator
    """A NumPy generator for this part alone, which is seeded from the run's seed."""

    # For each slot of the memory: the index of the example in it, and what `remember` returned for that example.
    # Checkpoints store it under this name.
    _kept: tuple[np.ndarray, Tensor] | None = None

    def __deepcopy__(self, memo: dict) -> "Part":
        """Return the part itself, so that copying a model that has one of its methods as a hook does not copy it."""
        return self

    def add_layers(self, model: Classifier) -> None:
        """Add layers of your own to the model, such as adapters or prompts, with `model.add_layer`.

        They are then trained, averaged, checkpointed, saved and exported with the rest of the model. This is called
        before `setup`, and also on a new instance of the part whenever the model is loaded or updated. So build the
        same layers at every call, from `model` and your constructor's arguments alone. On a loaded model, the layers
        have to start by changing nothing.

        Args:
            model: The network, on the CPU. `model.backbone.width` is its number of features. You may also replace
                layers inside `model.backbone`.
        """

    def setup(self) -> None:
        """Prepare for the run. This is called once before training, and before any checkpoint is loaded."""

    def start_task(self, task: int) -> None:
        """Act before a task's first update. This is not called for a task of 0 steps.

        Args:
            task: The task's number, counted from 1.
        """

    def choose(self, batch: Batch) -> np.ndarray | None:
        """Choose the examples to replay in this update. This is called before the forward pass.

        Args:
            batch: The batch so far. Its incoming examples stay in it.

        Returns:
            The indices, in `context.train`, of the examples to replay in place of the batch's. None keeps the batch.
        """
        return None

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor | None:
        """Compute a term to add to the loss. This is called after the forward pass.

        Args:
            outputs: The model's outputs, of shape (N, classes). With `mask_unseen=true`, a class that is yet to come
                has an output of about −10,000.
            batch: The examples of this update.

        Returns:
            A scalar tensor that has a gradient, or None to add nothing.
        """
        return None

    def gradients(self, batch: Batch) -> None:
        """Read or change the parameters' `.grad`. This is called after the backward pass, before LPR and the step.

        Autocast is off here, so any arithmetic on the gradients keeps 32 bits under mixed precision.

        Args:
            batch: The examples of this update.
        """

    def remember(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Compute values to store with the examples that enter the memory. `recall` gives them back.

        This is called without gradients, and only if you override it. Examples that enter right after an update on
        them come with that update's batch and outputs. For others, as with `memory=finished` or a loaded model, the
        network is run in eval mode.

        Args:
            outputs: The model's outputs, of shape (N, classes).
            batch: N examples, of which some or all enter the memory.

        Returns:
            A tensor of shape (N, ...). An example's value is kept for as long as the example is in the memory.
        """
        raise NotImplementedError

    def end_task(self, task: int) -> None:
        """Act after a task's last update.

        A task of 0 steps stands for what a loaded model already knows. It ends just before the run's first update.

        Args:
            task: The task's number, counted from 1.
        """

    def logged(self) -> dict[str, float]:
        """Report values from the latest update. This is called at each full evaluation.

        Returns:
            Numbers by name, for `scalars.csv` and the logger. No other component may use the same names.
        """
        return {}

    def replay(self, rows: np.ndarray, step: int, count: int | None = None) -> Batch:
        """Build a batch of replayed examples, on the training device and augmented as in training.

        Args:
            rows: The examples' indices in `context.train`, such as `context.memory.rows(step)`.
            step: The number of finished updates, such as `batch.step`.
            count: If given, draw at most this many of the examples at random, without replacement.

        Returns:
            A batch in which every example is marked as replayed.

        Raises:
            UserError: If this task has replayed more different examples of earlier tasks than `memory_size`.
        """
        if count is not None:
            rows = self.rng.permutation(rows)[:count]
        return self.context.batch(NO_EXAMPLES, rows, step, self.rng)

    def logits(self, outputs: Tensor) -> Tensor:
        """Turn the model's outputs into logits.

        Args:
            outputs: The model's outputs, of shape (N, classes).

        Returns:
            The outputs in float32. If the run's loss is an `AARLoss`, as all the built-in losses for a cosine head are,
            they are multiplied by its smallest scale.
        """
        return logit_scale(self.criterion) * outputs.float()

    def row_losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Compute each example's plain cross-entropy, whatever the run's loss is.

        Args:
            outputs: The model's outputs, of shape (N, classes).
            batch: The N examples that they belong to.

        Returns:
            The losses, of shape (N,).
        """
        return F.cross_entropy(self.logits(outputs), batch.labels, reduction="none")

    def recall(self, rows: np.ndarray) -> Tensor:
        """Return the values that `remember` computed for some examples in the memory.

        Args:
            rows: The examples' indices in `context.train`.

        Returns:
            One value for each example, of shape (len(rows), ...).

        Raises:
            KeyError: If an example is not in the memory, or the part does not override `remember`.
        """
        stored_indices, values = self._kept or (NO_EXAMPLES, torch.empty(0))
        if not np.isin(rows, stored_indices).all():
            missing = np.setdiff1d(rows, stored_indices)[0]
            raise KeyError(
                f"{type(self).__name__}.recall has no value for example {missing}. "
                "It has values only for the examples in the memory, and only if the part overrides remember."
            )
        return values[to_device(_find_positions(rows, stored_indices), values.device)]


class Probe:
    """The base class for a measurement of your own during training. Subclass it, and override `measure`.

    The numbers go to `probes/NAME.csv` in the run's folder, to a figure beside it, and to the logger. A probe's
    attributes are checkpointed as those of a `Part` are.

    Attributes:
        model: The network that is trained, with its `backbone` and `head`. It is never the averaged copy.
        context: The training data, the replay memory and the run's settings.

    Example:
        ```python
        import mindgap


        class HeadNorm(mindgap.Probe):
            def measure(self, step):
                return {"head": self.model.head.weight.norm()}


        settings = ["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=5", "logger=none"]
        run = mindgap.train([*settings, "+probes.norm._target_=__main__.HeadNorm"])
        print((run.folder / "probes" / "norm.csv").read_text())
        ```
    """

    model: Classifier
    """The network that is trained, with its `backbone` and `head`. It is never the averaged copy."""
    context: Context
    """The training data, the replay memory and the run's settings."""

    def measure(self, step: int) -> Mapping[str, float]:
        """Measure the model. This is called at each full evaluation.

        The model is in eval mode, and gradients are off unless you use `torch.enable_grad()`. Every `.grad` starts
        empty. Changes to gradients, buffers, modes and the global random generators are undone afterwards. Do not write
        to the weights: the run stops with an error if it notices that.

        Args:
            step: The number of finished updates.

        Returns:
            Numbers by name. Scalar tensors will do.
        """
        raise NotImplementedError


def adds_layers(part: object) -> bool:
    """Return whether this is a part that overrides `add_layers`."""
    return isinstance(part, Part) and type(part).add_layers is not Part.add_layers


def let_part_add_layers(network: Classifier, name: str, part: Part, config: Mapping[str, Any]) -> None:
    """Call `part.add_layers` unless a part of this name has done so, and note in the network how to do it again.

    `config` is the part's section of the run's config, from which the part is built when the model is loaded.
    """
    earlier_configs = network.facts.get("layer_parts", {})
    if not adds_layers(part) or name in earlier_configs:
        return
    network.accepts_layers = True
    result = part.add_layers(network)  # type: ignore[func-returns-value]
    network.accepts_layers = False
    if result is not None:
        raise UserError(
            f"{type(part).__name__}.add_layers returns a value, which would be ignored. "
            "Give each layer to `model.add_layer` instead."
        )
    network.facts["layer_parts"] = earlier_configs | {name: dict(config)}


def numbers_by_name(values: Any, source: str) -> dict[str, float]:
    """Convert a mapping that a plugin returned to floats by name, or raise an error that names the method `source`."""
    try:
        return {
            str(name): float(value.detach() if isinstance(value, Tensor) else value) for name, value in values.items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserError(f"{source} has to return a dict with one number for each name.") from None


def update_remembered_values(part: Part, step: int, outputs: Tensor | None = None, batch: Batch | None = None) -> None:
    """Call `part.remember` for the examples that have entered the memory, and store its values for `part.recall`.

    Args:
        part: The part. Nothing happens unless it overrides `remember`.
        step: The number of finished updates.
        outputs: The model's outputs in the latest update, if there was one.
        batch: The examples of that update.
    """
    if type(part).remember is Part.remember:
        return
    context = part.context
    indices = context.memory.rows(step)  # the example in each slot of the memory
    previous_indices = part._kept[0] if part._kept else NO_EXAMPLES
    shared_count = min(len(indices), len(previous_indices))
    padded_previous = np.pad(previous_indices[:shared_count], (0, len(indices) - shared_count), constant_values=-1)
    changed_slots = np.flatnonzero(indices != padded_previous)
    new_values: list[tuple[np.ndarray, Tensor]] = []  # pairs of slots and their values

    # A `ChosenMemory` may move an example to another slot. It keeps its value.
    has_moved = np.isin(indices[changed_slots], previous_indices)
    if has_moved.any():
        slots = changed_slots[has_moved]
        new_values.append((slots, part.recall(indices[slots])))
        changed_slots = changed_slots[~has_moved]

    # The outputs of the examples in the latest batch are at hand.
    if batch is not None and outputs is not None:
        is_in_batch = np.isin(indices[changed_slots], batch.rows)
        if is_in_batch.any():
            with torch.no_grad():
                batch_values = _call_remember(part, outputs.detach(), batch)
            slots = changed_slots[is_in_batch]
            positions = to_device(_find_positions(indices[slots], batch.rows), batch_values.device)
            new_values.append((slots, batch_values[positions]))
            changed_slots = changed_slots[~is_in_batch]

    # The other examples entered at the start of the run or at the end of a task, so the model has to be run on them.
    if len(changed_slots):
        with eval_mode(part.model):
            for slots in context.train.chunk_indices(changed_slots):
                entering = context.batch(indices[slots], NO_EXAMPLES, step, None)
                new_values.append((slots, _call_remember(part, part.model(entering.inputs), entering)))

    for slots, values in new_values:
        table = part._kept[1] if part._kept else _allocate_value_table(context, values)
        table[to_device(slots, table.device)] = values.to(table.dtype)
        part._kept = (indices, table)


def _allocate_value_table(context: Context, values: Tensor) -> Tensor:
    """Return zeros with room for one entry like those of `values` in each slot of the memory. Floats get 32 bits."""
    dtype = torch.promote_types(values.dtype, torch.float32) if values.is_floating_point() else values.dtype
    slot_count = min(context.memory.size, len(context.train.labels))
    return values.new_zeros((slot_count, *values.shape[1:]), dtype=dtype)


def _call_remember(part: Part, outputs: Tensor, batch: Batch) -> Tensor:
    """Return the result of `part.remember`, and raise unless it has one value for each example."""
    values = part.remember(outputs, batch)
    if not isinstance(values, Tensor) or values.shape[:1] != (len(batch.rows),):
        raise UserError(f"{type(part).__name__}.remember has to return a tensor with a value for each example.")
    return values


def _find_positions(wanted: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Return the first position in the unsorted `array` of each of the `wanted` values, which must all occur in it."""
    sorter = np.argsort(array, kind="stable")
    return sorter[np.searchsorted(array, wanted, sorter=sorter)]
