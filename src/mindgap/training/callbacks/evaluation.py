"""The callbacks that evaluate the network on the test examples of every task so far."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from mindgap.config.settings import Eval
from mindgap.data.examples import Examples
from mindgap.methods.context import Batch
from mindgap.methods.losses import logit_scale
from mindgap.metrics.measures import LOSS
from mindgap.metrics.search import PASSES_PER_UPDATE, Cost, Search
from mindgap.store.predictions import Prediction
from mindgap.store.record import EvaluationResult, Record
from mindgap.support.errors import Diverged, UserError
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.evaluators import Evaluator, MarginFunction, TaskResult
from mindgap.training.folded_evaluator import choose_evaluator

ResultsByTask = list[dict[str, TaskResult]]  # for each task, the result of each read-out by name
PredictionsByReadout = dict[str, list[np.ndarray]]  # for each read-out, the predicted class indices on each task


class Evaluation(StepCallback):
    """Evaluates every read-out on all tasks so far, and writes the results into the run's record.

    It evaluates every `schedule.every` steps, at the first `schedule.dense` steps after a task switch, and at the end
    of each task. With `schedule.search`, it also scores small samples in between, and evaluates wherever they show that
    an earlier task has reached a new low.

    Args:
        record: The run's record.
        schedule: The run's `eval.*` settings.
        keep_predictions: Whether to keep each test example's prediction before and after the last task, for
            predictions.csv. Runs on the user's own data do.
        served_before: For an update of a deployed model, a function that returns the class name which that model
            predicted for each test example of all tasks. These count as the predictions before the last task, whatever
            this run's read-out would have predicted.

    Attributes:
        evaluation_steps: The steps at which the run is evaluated. The search adds to them as the run goes on.
        evaluators: The evaluator of the live network under False, and that of any averaged network under True.
        predictions_before: The class that the served (first) read-out predicted for each test example just before the
            last task, or None if that is not kept or has not come yet.
    """

    # This class's name is the key of its state in stored checkpoints.

    timer_name = "evaluation"

    def __init__(
        self,
        record: Record,
        schedule: Eval,
        *,
        keep_predictions: bool = False,
        served_before: Callable[[], list[str]] | None = None,
    ) -> None:
        super().__init__(record)
        self.schedule = schedule
        self.keeps_predictions = keep_predictions
        self.served_before = served_before
        self.predictions_before: Tensor | None = None
        if schedule.search:
            record.search = Search(schedule.search_budget)

    def prepare(self) -> None:
        """Work out the scheduled steps, and make an evaluator for each network."""
        self.evaluation_steps = set(self.timeline.evaluation_steps(self.schedule.every, self.schedule.dense))
        self.labels_by_task = self._split_by_task(self.data.test.labels.cpu().numpy())
        self.record.readouts = list(self.strategy.readouts)
        self.evaluators: dict[bool, Evaluator] = {}
        for network, readouts in self.strategy.readouts_by_network().items():
            evaluator_class = choose_evaluator(network, self.data.test.labels.device)
            is_averaged = network is self.strategy.averaged
            self.evaluators[is_averaged] = evaluator_class(
                network, readouts, self.data.train, self.data.test, logit_scale(self.strategy.loss)
            )

    def on_train_start(self, *args: Any, **kwargs: Any) -> None:
        """Start timing the training loop."""
        self._loop_timed_until = time.perf_counter()
        super().on_train_start(*args, **kwargs)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, *_: Any) -> None:
        """Start timing the update, and tell the search what it costs, since its budget is a multiple of that."""
        self._update_started = time.perf_counter()
        if self.record.search:
            passes = 1 if self.strategy.model.frozen else PASSES_PER_UPDATE  # A frozen backbone has no backward pass.
            self.record.search.count_update(len(batch.rows), passes)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """Record the time of the update, call `observe`, and record the time of the loop as a whole."""
        step = self.strategy.step
        if step > 0:
            if step in self.evaluation_steps:
                self.strategy.check_losses(step)  # This also waits for the device, so queued work counts as training.
            self.record.seconds["training"] += time.perf_counter() - self._update_started
        super().on_train_batch_end(*args, **kwargs)
        now = time.perf_counter()
        self.record.seconds["loop"] += now - self._loop_timed_until  # This includes Lightning and the other callbacks.
        self._loop_timed_until = now

    def observe(self, step: int) -> None:
        """Evaluate if the schedule or the search asks for it, or if the predictions before the last task are due."""
        if step not in self.evaluation_steps and self._search_wants_evaluation(step):
            self.evaluation_steps.add(step)
            self.strategy.check_losses(step)
        is_recorded = step in self.evaluation_steps
        keeps_predictions_now = self.keeps_predictions and step == self.timeline.starts[-1]
        if not is_recorded and not keeps_predictions_now:
            return

        # The predictions that are kept include those on the last task, which has not begun.
        task_count = len(self.timeline.steps) if keeps_predictions_now else self.timeline.after(step).task
        results = self._evaluate_tasks(step, task_count)
        predictions = _predictions_by_readout(results)
        served_readout = self.record.readouts[0]
        if keeps_predictions_now:
            if self.served_before:
                predictions[served_readout] = self._indices_by_task(self.served_before())
            self.predictions_before = torch.from_numpy(np.concatenate(predictions[served_readout]))

        if is_recorded:
            self._record_evaluation(step, results, predictions)
            if step == self.timeline.total and self.predictions_before is not None:
                self._record_predictions(self.predictions_before.numpy(), np.concatenate(predictions[served_readout]))

    def _evaluate_tasks(self, step: int, task_count: int) -> ResultsByTask:
        """Return the results of all read-outs of both networks on each of the first `task_count` tasks."""
        memory_indices = self.data.context.memory.rows(step)
        results: ResultsByTask = [{} for _ in range(task_count)]
        for evaluator in self.evaluators.values():
            if not self.record.history or step == self.timeline.total:  # the first evaluation, and the last
                evaluator.require_harmless_evaluation(task_count)
            network_results = evaluator.evaluate_tasks(task_count, memory_indices)
            for task_results, new_results in zip(results, network_results, strict=True):
                task_results.update(new_results)
        return results

    def _split_by_task(self, values: np.ndarray) -> list[np.ndarray]:
        """Split an array with a value for each test example into one array for each task."""
        return np.split(values, self.data.test.bounds[1:-1])

    def _indices_by_task(self, class_names: list[str]) -> list[np.ndarray]:
        """Turn a class name for each test example into an array of class indices for each task."""
        index_by_name = {name: index for index, name in enumerate(self.strategy.model.classes)}
        return self._split_by_task(np.array([index_by_name[name] for name in class_names]))

    def _record_evaluation(self, step: int, results: ResultsByTask, predictions: PredictionsByReadout) -> None:
        """Add one evaluation to the run's record, and show it to the search."""
        task, steps_done, task_length = self.timeline.after(step)
        if step > 0:
            self._record_training_scalars(step)

        # An update also records how the deployed model did on the new task, before that begins.
        recorded_task_count = len(results) if self.served_before else task
        labels = self.labels_by_task[:recorded_task_count]
        evaluation = EvaluationResult(step, task, labels, predictions, _losses_as_measures(results[:task]))
        self.record.add(evaluation)
        self.record.count_classes(evaluation, len(self.strategy.model.classes))

        if self.record.search:
            earlier_margins = [
                _stack_margins([result.margins for result in task_results.values()])
                for task_results in results[: task - 1]
            ]
            self.record.search.see_evaluation(step, task, self.data.test.bounds[task], earlier_margins)
        if steps_done == task_length:
            self.record.end_task(evaluation)

    def _record_training_scalars(self, step: int) -> None:
        """Record the mean loss since the previous evaluation, the learning rate, and what the components log."""
        previous_step = self.record.history[-1].step if self.record.history else 0
        self.record.scalars[step] |= {
            "train/loss": float(self.strategy.losses[previous_step:step].mean()),
            "train/lr": self.strategy.optimizer.param_groups[0]["lr"],
            **self.strategy.logged(),
        }

    def _record_predictions(self, before: np.ndarray, after: np.ndarray) -> None:
        """Record each test example's task, name and true class, and its predicted class before and after the last task.

        `before` and `after` hold a class index for each test example.
        """
        classes = self.strategy.model.classes
        test = self.data.test
        labels = np.concatenate(self.labels_by_task)
        tasks = test.tasks_of(np.arange(len(labels))).tolist()
        examples = zip(tasks, test.names(), labels, before, after, strict=True)
        self.record.predictions = [
            Prediction(task, name, classes[label], classes[predicted_before], classes[predicted_after])
            for task, name, label, predicted_before, predicted_after in examples
        ]

    def _search_wants_evaluation(self, step: int) -> bool:
        """Return whether the search asks for a full evaluation, after scoring samples of the earlier tasks."""
        task, steps_done, task_length = self.timeline.after(step)
        if self.record.search is None or task == 1:
            return False
        evaluators = list(self.evaluators.values())
        memory_indices = self.data.context.memory.rows(step)
        memory_passes = sum(evaluator.uses_memory for evaluator in evaluators)
        cost = Cost(per_example=len(evaluators), per_step=len(memory_indices) * memory_passes)

        with ExitStack() as stack:
            margin_functions: list[MarginFunction] = []

            def score_samples(samples: Mapping[int, np.ndarray]) -> Sequence[np.ndarray | None]:
                # Fitting the read-outs takes time, so it waits until the search's budget has allowed a first sample.
                if not margin_functions:
                    for evaluator in evaluators:
                        margin_functions.append(stack.enter_context(evaluator.sampling(memory_indices)))
                return self._sample_margins(samples, margin_functions)

            return self.record.search.wants_evaluation(step, task, task_length - steps_done, cost, score_samples)

    def _sample_margins(
        self, samples: Mapping[int, np.ndarray], margin_functions: list[MarginFunction]
    ) -> Sequence[np.ndarray | None]:
        """Return the (read-outs, examples) margins of each task's sample, or None for each if the network has diverged.

        `samples` maps tasks to indices within their own test examples. None makes the search ask for a full evaluation,
        which then reports the divergence.
        """
        first_indices = self.data.test.bounds
        test_indices = np.concatenate([first_indices[task - 1] + indices for task, indices in samples.items()])
        margins: list[Tensor] = []
        try:
            for compute_margins in margin_functions:
                margins.extend(compute_margins(test_indices).values())
        except Diverged:
            return [None] * len(samples)
        sample_ends = np.cumsum([len(indices) for indices in samples.values()])
        return np.split(_stack_margins(margins), sample_ends[:-1], axis=1)

    def state_dict(self) -> dict[str, Any]:
        """Return the predictions from before the last task. Everything else is checkpointed with the record."""
        return {"before": self.predictions_before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.predictions_before = state_dict["before"]


def _predictions_by_readout(results: ResultsByTask) -> PredictionsByReadout:
    """Return each read-out's predicted class indices, as one array for each task."""
    readouts = results[0].keys()
    return {name: [task_results[name].predictions.cpu().numpy() for task_results in results] for name in readouts}


def _stack_margins(margins_by_readout: list[Tensor]) -> np.ndarray:
    """Return the read-outs' margins as one array of shape (read-outs, examples)."""
    return torch.stack(margins_by_readout).cpu().numpy()


def _losses_as_measures(results: ResultsByTask) -> list[dict[str, dict[str, float]]]:
    """Return the test losses as the record takes them: for each task, by read-out and then by the measure's name."""
    return [{name: {LOSS: result.loss} for name, result in task_results.items()} for task_results in results]


class FinalTest(StepCallback):
    """Evaluates once on the test examples, at the end of a run that is otherwise evaluated on validation examples.

    In such a run, `data.test` holds the validation examples, and the real test examples are the split "unscored".
    """

    timer_name = "evaluation"

    def prepare(self) -> None:
        """Raise before training if a task has no test examples."""
        for task in self.data.sequence.tasks:
            if len(task.unscored) == 0:
                raise UserError(
                    f"eval.final_test=true: task '{task.name}' has no test examples. "
                    "Add some, or leave eval.final_test out."
                )

    def observe(self, step: int) -> None:
        """After the last update, record each read-out's test accuracy in percent, averaged over the tasks."""
        if step < self.timeline.total:
            return
        test = Examples(self.data.sequence, "unscored").to(self.strategy.device)
        labels_by_task = [test.labels[start:end] for start, end in pairwise(test.bounds)]
        memory_indices = self.data.context.memory.rows(step)
        for network, readouts in self.strategy.readouts_by_network().items():
            evaluator = Evaluator(network, readouts, self.data.train, test)
            results = evaluator.evaluate_tasks(len(labels_by_task), memory_indices)
            for name in readouts:
                accuracies = [
                    100 * int((task_results[name].predictions == labels).sum()) / len(labels)
                    for task_results, labels in zip(results, labels_by_task, strict=True)
                ]
                self.record.final_test_acc[name] = fmean(accuracies)
