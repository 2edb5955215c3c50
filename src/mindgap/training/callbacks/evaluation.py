"""The callbacks that evaluate all seen tasks."""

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
from mindgap.training.evaluators import Evaluator, Scored
from mindgap.training.folded_evaluator import choose_evaluator


class Evaluation(StepCallback):
    """Evaluates every `every` steps, at the first `dense` steps after a switch, and at each task's end. With `search`,
    it also evaluates wherever an earlier task reaches a new low."""

    clock = "evaluation"

    def __init__(
        self,
        record: Record,
        schedule: Eval,
        *,
        own_data: bool = False,
        served_before: Callable[[], list[str]] | None = None,
    ) -> None:
        """With a user's `own_data`, each example's prediction before and after the last task is kept.

        An update starts from the answers that were `served_before` it, on all tasks, whatever its own read-out is."""
        super().__init__(record)
        self.schedule, self.own_data, self.served_before = schedule, own_data, served_before
        self.before: Tensor | None = None
        if schedule.search:
            record.search = Search(schedule.search_budget)

    def prepare(self) -> None:
        self.looks = set(self.timeline.looks(self.schedule.every, self.schedule.dense))
        self.labels = np.split(self.data.test.labels.cpu().numpy(), self.data.test.bounds[1:-1])
        self.record.readouts = list(self.strategy.readouts)
        self.evaluators: dict[bool, Evaluator] = {}  # by whether it reads the averaged weights
        for network, readouts in self.strategy.readouts_by_network().items():
            kind = choose_evaluator(network, self.data.test.labels.device)
            self.evaluators[network is self.strategy.averaged] = kind(
                network, readouts, self.data.train, self.data.test, logit_scale(self.strategy.loss)
            )

    def on_train_start(self, *args: Any, **kwargs: Any) -> None:
        self._clocked_at = time.perf_counter()
        super().on_train_start(*args, **kwargs)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, *_: Any) -> None:
        self._update_started = time.perf_counter()
        if self.record.search:
            passes = 1 if self.strategy.model.frozen else PASSES_PER_UPDATE  # a frozen backbone has no backward pass
            self.record.search.count_update(len(batch.rows), passes)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if step := self.strategy.step:
            if step in self.looks:
                self.strategy.check_losses(step)  # also waits for the device, so queued work counts as training
            self.record.seconds["training"] += time.perf_counter() - self._update_started
        super().on_train_batch_end(*args, **kwargs)
        now = time.perf_counter()
        self.record.seconds["loop"] += now - self._clocked_at  # everything, Lightning and the other callbacks included
        self._clocked_at = now

    def observe(self, step: int) -> None:
        task, done, length = self.timeline.after(step)
        if step not in self.looks and self._search_wants_evaluation(step):
            self.looks.add(step)
            self.strategy.check_losses(step)
        tasks = len(self.timeline.steps)
        keeps_all = self.own_data and step == self.timeline.starts[-1]
        if step not in self.looks and not keeps_all:
            return
        scored = tasks if keeps_all else task
        by_task, served = self._scored(step, scored), self.record.readouts[0]
        answers = {name: [own[name].answers.cpu().numpy() for own in by_task] for name in by_task[0]}
        if keeps_all and self.served_before:
            places = {name: place for place, name in enumerate(self.strategy.model.classes)}
            answers[served] = np.split(
                np.array([places[name] for name in self.served_before()]), self.data.test.bounds[1:-1]
            )
        if keeps_all:
            self.before = torch.from_numpy(np.concatenate(answers[served]))
        if step not in self.looks:
            return
        if step:
            self._record_training(step)
        look = EvaluationResult(
            step, task, self.labels[: scored if self.served_before else task], answers, _losses(by_task[:task])
        )
        self.record.add(look)
        self.record.count_classes(look, len(self.strategy.model.classes))
        if self.record.search:
            earlier = [_stacked([result.margins for result in results.values()]) for results in by_task[: task - 1]]
            self.record.search.see_evaluation(step, task, self.data.test.bounds[task], earlier)
        if done == length:
            self.record.end_task(look)
        if step == self.timeline.total and self.before is not None:
            self._keep_predictions(self.before.numpy(), np.concatenate(answers[served]))

    def _search_wants_evaluation(self, step: int) -> bool:
        task, done, length = self.timeline.after(step)
        if self.record.search is None or task == 1:
            return False
        evaluators, memory_rows = self.evaluators.values(), self.data.context.memory.rows(step)
        cost = Cost(len(evaluators), len(memory_rows) * sum(evaluator.uses_memory for evaluator in evaluators))
        with ExitStack() as stack:
            scorers: list[Callable[[np.ndarray], dict[str, Tensor]]] = []

            def score(samples: Mapping[int, np.ndarray]) -> Sequence[np.ndarray | None]:
                if not scorers:  # only now is it known that the budget allows a test
                    scorers.extend(stack.enter_context(evaluator.sampling(memory_rows)) for evaluator in evaluators)
                examples = np.concatenate([self.data.test.bounds[k - 1] + drawn for k, drawn in samples.items()])
                try:
                    margins = _stacked([values for scorer in scorers for values in scorer(examples).values()])
                except Diverged:  # the full evaluation reports it
                    return [None] * len(samples)
                ends = np.cumsum([len(drawn) for drawn in samples.values()])
                return np.split(margins, ends[:-1], axis=1)

            return self.record.search.wants_evaluation(step, task, length - done, cost, score)

    def _scored(self, step: int, tasks: int) -> list[dict[str, Scored]]:
        """Each of the first `tasks` tasks, by every read-out."""
        memory_rows = self.data.context.memory.rows(step)
        by_network = [evaluator.predict(tasks, memory_rows) for evaluator in self.evaluators.values()]
        return [{name: own[task][name] for own in by_network for name in own[task]} for task in range(tasks)]

    def _keep_predictions(self, before: np.ndarray, after: np.ndarray) -> None:
        classes, test = self.strategy.model.classes, self.data.test
        tasks = np.repeat(np.arange(1, len(test.bounds)), np.diff(test.bounds)).tolist()
        columns = [[classes[c] for c in own] for own in (np.concatenate(self.labels), before, after)]
        self.record.predictions = list(map(Prediction, tasks, test.names(), *columns))

    def _record_training(self, step: int) -> None:
        previous = self.record.history[-1].step if self.record.history else 0
        self.record.scalars[step] |= {
            "train/loss": float(self.strategy.losses[previous:step].mean()),
            "train/lr": self.strategy.optimizer.param_groups[0]["lr"],
            **self.strategy.logged(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before = state_dict["before"]


def _stacked(by_readout: list[Tensor]) -> np.ndarray:
    return torch.stack(by_readout).cpu().numpy()


def _losses(by_task: list[dict[str, Scored]]) -> list[dict[str, dict[str, float]]]:
    return [{name: {LOSS: result.loss} for name, result in results.items()} for results in by_task]


class FinalTest(StepCallback):
    """The one look at the test rows of a run that is otherwise scored on validation rows."""

    clock = "evaluation"

    def prepare(self) -> None:
        if lacking := [task.name for task in self.data.sequence.tasks if not len(task.unscored)]:
            raise UserError(f"eval.final_test=true: task '{lacking[0]}' has no test rows. Add some, or leave it out.")

    def observe(self, step: int) -> None:
        if step < self.timeline.total:
            return
        test = Examples(self.data.sequence, "unscored").to(self.strategy.device)
        labels = [test.labels[start:end] for start, end in pairwise(test.bounds)]
        memory_rows = self.data.context.memory.rows(step)
        for network, readouts in self.strategy.readouts_by_network().items():
            by_task = Evaluator(network, readouts, self.data.train, test).predict(len(labels), memory_rows)
            for name in readouts:
                right = (answers[name].answers == own for answers, own in zip(by_task, labels, strict=True))
                self.record.final_test_acc[name] = fmean(100 * int(marks.sum()) / len(marks) for marks in right)
