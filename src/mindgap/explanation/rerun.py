"""Training a finished run again up to the end of one task, to observe that task more closely than the run did."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch.nn.functional as F
from rich.progress import Progress
from torch import Tensor

from mindgap.explanation.findings import PathPoint
from mindgap.explanation.gradients import GradientSplit
from mindgap.explanation.switch import Switch
from mindgap.methods.losses import logit_scale
from mindgap.methods.prediction import FittedReadouts, embed_memory
from mindgap.metrics.history import Curves
from mindgap.models.classifier import MASKED_SCORE
from mindgap.models.eval_mode import eval_mode
from mindgap.run.assemble import assemble
from mindgap.run.fit import quiet_libraries
from mindgap.run.hardware import make_trainer
from mindgap.run.interpolation import MAX_EXPLAINED_EXAMPLES, Weights
from mindgap.run.plan import Plan
from mindgap.store.record import Record
from mindgap.support.console import err
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.training.callbacks.base import StepCallback

MAX_DEVIATION = 2.0  # how many points an accuracy may differ from the one that the run recorded


class Rerun(StepCallback):
    """Repeats a run's training, and records weights, predictions and gradients after one switch between tasks.

    It is the only callback of the trainer that `run` starts.

    Attributes:
        plan: The settings and the data of the original run.
        switch: The switch to examine. `run` moves its `lowest` step if it finds a lower accuracy than the run did.
        readout: The name of the read-out, which is the way in which the model predicts.
        recorded: The accuracies that the original run recorded for that read-out. The rerun has to reproduce them.
        served_before: For an update, the class name that the model before it predicted for each test example. These
            count as the predictions at the switch, as they did in the original run. None for any other run.
        old_indices: The indices of all test examples of the earlier task that drops most.
        gradient_split: The plugin that records the gradients.
        path: The test results at each examined step.
        weights: The weights at the switch, at the lowest point and at the new task's end, by step.
        predictions: The predicted class of each test example of the earlier tasks, at the same three steps.
        deviation: The largest difference from a recorded accuracy so far, in points.
    """

    def __init__(
        self, plan: Plan, switch: Switch, readout: str, recorded: Curves, served_before: list[str] | None = None
    ) -> None:
        super().__init__(Record())
        self.plan = plan
        self.switch = switch
        self.readout = readout
        self.recorded = recorded
        self.served_before = served_before
        self._examined_steps = switch.steps_to_examine
        self.gradient_split = GradientSplit(self._examined_steps[1:])  # The first is before any step on the new task.
        self.path: dict[int, PathPoint] = {}
        self.weights: dict[int, Weights] = {}
        self.predictions: dict[int, np.ndarray] = {}
        self.deviation = 0.0
        # The examined step after the switch with the lowest accuracy on the earlier task so far, and its weights.
        self._lowest_step: int | None = None
        self._lowest_weights: Weights = {}

    def run(self) -> None:
        """Train from the run's first step to the end of the new task."""
        strategy, data = assemble(self.plan)
        strategy.parts["gradient split"] = self.gradient_split  # last, so that it sees what the other plugins did
        with quiet_libraries(), Progress(console=err, transient=True, disable=not err.is_terminal) as progress:
            self._progress = progress
            self._progress_task = progress.add_task("Repeating the training", total=self.switch.end)
            self.trainer = make_trainer(self.plan.settings, [self])
            self.trainer.fit(strategy, datamodule=data)
        self._update_lowest_point()

    def prepare(self) -> None:
        """Before training starts, make a copy of the network to evaluate with, and choose the test examples."""
        self._tracked_network: Any = self.strategy.model
        if self.strategy.readouts[self.readout].averaged and self.strategy.averaged:
            self._tracked_network = self.strategy.averaged
        self.network = copy.deepcopy(self._tracked_network).to(self.strategy.device)
        # The weights that are loaded into the copy have the mask of untrained classes merged into their main mask.
        self.network.untaught = None
        # The earlier task is never sampled, so that all that is said about its accuracy agrees with the run's record.
        self.old_indices = self.data.test.rows(self.switch.task)
        self.new_sample = self._sample_test_examples(self.switch.number + 1)

    def observe(self, step: int) -> None:
        """After each training step, verify or evaluate the weights if the step calls for it."""
        self._progress.update(self._progress_task, completed=step)
        switch = self.switch
        ends_earlier_task = 0 < step < switch.start and step in self.timeline.ends
        if ends_earlier_task:  # Verifying here stops a rerun that has gone astray as early as possible.
            self._predict_and_verify(step, self._copy_weights())
        elif step in self._examined_steps:
            weights = self._copy_weights()
            if step in (switch.start, switch.lowest, switch.end):
                self.predictions[step] = self._predict_and_verify(step, weights)
                self.weights[step] = weights
            self.path[step] = self.evaluate(weights, step)
            if step > switch.start and self._is_new_low(step):
                self._lowest_step = step
                self._lowest_weights = weights
            if step == switch.end:
                self.trainer.should_stop = True

    def _is_new_low(self, step: int) -> bool:
        """Return whether the earlier task's accuracy at `step` is the lowest since the switch."""
        return self._lowest_step is None or self.path[step].old_accuracy < self.path[self._lowest_step].old_accuracy

    def on_before_backward(self, *_: Any) -> None:
        """In the first step after the switch, copy the head's class weights into the weights saved at the switch.

        An averaged network reorients the weight vectors of new classes when those classes first appear. It never
        predicts with the values from before that, so they would be a misleading start for the straight line.
        """
        if self.strategy.step == self.switch.start:
            class_weights = {
                key: value.detach().clone() for key, value in self._tracked_network.per_class_parameters().items()
            }
            self.weights[self.switch.start] |= class_weights

    def evaluate(self, weights: Weights, step: int) -> PathPoint:
        """Test `weights` on the old task and a sample of the new one, with the replay memory as it was at `step`."""
        logits = self._logits(weights, step, np.concatenate([self.old_indices, self.new_sample]))
        old_logits, new_logits = logits.split([len(self.old_indices), len(self.new_sample)])
        old_loss, old_accuracy = _loss_and_accuracy(old_logits, self.data.test.labels[self.old_indices])
        new_loss, new_accuracy = _loss_and_accuracy(new_logits, self.data.test.labels[self.new_sample])
        return PathPoint(old_loss, old_accuracy, new_loss, new_accuracy)

    def _sample_test_examples(self, task: int) -> np.ndarray:
        """Return the sorted indices of a fixed random sample of a task's test examples."""
        return np.sort(generator(0, "explanation").permutation(self.data.test.rows(task))[:MAX_EXPLAINED_EXAMPLES])

    def _copy_weights(self) -> Weights:
        """Return a copy of the current weights of the network that the read-out predicts with."""
        return {name: value.clone() for name, value in self._tracked_network.state_dict_with_merged_mask().items()}

    def _predict_and_verify(self, step: int, weights: Weights) -> np.ndarray:
        """Return the predictions on the old tasks seen by `step`, and raise if the run recorded other accuracies."""
        test = self.data.test
        task_count = min(self.switch.number, self.timeline.after(step).task)
        if self.served_before is not None and step == self.switch.start:
            index_by_name = {name: index for index, name in enumerate(self.network.classes)}
            predictions = np.array([index_by_name[name] for name in self.served_before[: test.bounds[task_count]]])
        else:
            predictions = self._predict_first_tasks(weights, step, task_count)
        is_correct = predictions == test.labels[: len(predictions)].cpu().numpy()
        # `bounds` has the index of each task's first test example, followed by the total number.
        correct_per_task = np.add.reduceat(is_correct, test.bounds[:task_count], dtype=int)
        accuracies = 100 * correct_per_task / np.diff(test.bounds)[:task_count]
        recorded_accuracies = self.recorded.interpolate_at(np.array([step]))[0, :task_count]

        differences = np.abs(accuracies - recorded_accuracies)
        worst = int(differences.argmax())
        self.deviation = max(self.deviation, differences[worst])
        if self.deviation > MAX_DEVIATION:
            raise UserError(
                f"Repeating the training does not reproduce this run: at step {step}, task {worst + 1} has an accuracy "
                f"of {accuracies[worst]:.2f}% where the run had {recorded_accuracies[worst]:.2f}%. The machine, a "
                "library or your code may have changed. Explain the run where it was trained, or train it again here."
            )
        return predictions

    def _update_lowest_point(self) -> None:
        """Move the switch's lowest point, if a step that the run did not evaluate has a lower accuracy."""
        step = self._lowest_step
        if step is not None and self.path[step].old_accuracy < self.path[self.switch.lowest].old_accuracy:
            self.switch = replace(self.switch, lowest=step)
            self.weights[step] = self._lowest_weights
            self.predictions[step] = self._predict_first_tasks(self._lowest_weights, step, self.switch.number)

    def _predict_first_tasks(self, weights: Weights, step: int, task_count: int) -> np.ndarray:
        """Return the predicted class index of every test example of the first `task_count` tasks."""
        indices = np.arange(self.data.test.bounds[task_count])
        return self._logits(weights, step, indices).argmax(dim=1).cpu().numpy()

    def _logits(self, weights: Weights, step: int, test_indices: np.ndarray) -> Tensor:
        """Return the read-out's logits for some test examples, with `weights` and the replay memory of `step`."""
        readouts = {self.readout: self.strategy.readouts[self.readout]}
        memory_chunks = self.data.train.chunks(self.data.context.memory.rows(step))
        self.network.load_state_dict(weights)
        with eval_mode(self.network):
            memory = embed_memory(self.network, readouts.values(), memory_chunks)
            fitted = FittedReadouts(self.network, readouts, memory)
            scores = fitted.predict(inputs for inputs, _ in self.data.test.chunks(test_indices))[self.readout]
        return fitted.as_logits(self.readout, scores, logit_scale(self.strategy.loss))


def _loss_and_accuracy(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the cross-entropy in nats and the accuracy in percent. The loss is NaN if a true class is masked."""
    labels = labels.to(logits.device)
    true_classes_are_unmasked = (logits.gather(1, labels[:, None]) > MASKED_SCORE / 2).all()
    loss = float(F.cross_entropy(logits, labels)) if true_classes_are_unmasked else np.nan
    accuracy = 100 * int((logits.argmax(dim=1) == labels).sum()) / len(labels)
    return loss, accuracy
