"""The callbacks that evaluate all seen tasks."""

import time
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mindgap.config.settings import Eval
from mindgap.data.examples import Examples
from mindgap.methods.losses import logit_scale
from mindgap.metrics.measures import LOSS
from mindgap.store.predictions import Prediction
from mindgap.store.record import Look, Record
from mindgap.support.errors import UserError
from mindgap.training.evaluators import Evaluator, Scored
from mindgap.training.fast import choose_evaluator
from mindgap.training.observer import Observer


class Evaluation(Observer):
    """Looks every `every` steps, at the first `dense` steps after a switch, and at each task's end. With `follow`,
    also at every step for as long as an earlier task is falling."""

    clock = "evaluation"

    def __init__(
        self,
        record: Record,
        schedule: Eval,
        *,
        own_data: bool = False,
        served_before: Callable[[], list[str]] | None = None,
    ) -> None:
        """A user's `own_data` are never screened, and each row's answer before and after the last task is kept.

        An update starts from the answers that were `served_before` it, on all tasks, whatever its own read-out is."""
        super().__init__(record)
        self.schedule, self.own_data, self.served_before = schedule, own_data, served_before
        self.before: Tensor | None = None

    def prepare(self) -> None:
        self.looks = set(self.timeline.looks(self.schedule.every, self.schedule.dense))
        self.labels = np.split(self.data.test.labels.cpu().numpy(), self.data.test.bounds[1:-1])
        self.record.readouts = list(self.strategy.readouts)
        self.evaluators: dict[bool, Evaluator] = {}  # by whether it reads the averaged weights
        for network, readouts in self.strategy.readouts_by_network().items():
            kind = choose_evaluator(network, readouts, self.data.test, self.schedule.exact or self.own_data)
            self.evaluators[network is self.strategy.averaged] = kind(
                network, readouts, self.data.train, self.data.test, logit_scale(self.strategy.loss)
            )

    def on_train_start(self, *args: Any, **kwargs: Any) -> None:
        self._clocked_at = time.perf_counter()
        super().on_train_start(*args, **kwargs)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._update_started = time.perf_counter()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if step := self.strategy.step:
            if self.schedule.follow and step <= self.record.falls.until:
                self.looks.add(step)
            if step in self.looks:
                self.strategy.check_losses(step)  # also waits for the device, so queued work counts as training
            self.record.seconds["training"] += time.perf_counter() - self._update_started
        super().on_train_batch_end(*args, **kwargs)
        now = time.perf_counter()
        self.record.seconds["loop"] += now - self._clocked_at  # everything, Lightning and the other callbacks included
        self._clocked_at = now

    def observe(self, step: int) -> None:
        task, done, length = self.timeline.after(step)
        tasks = len(self.timeline.steps)
        keeps_all = self.own_data and step == self.timeline.starts[-1]
        if step not in self.looks and not keeps_all:
            return
        scored = tasks if keeps_all else task
        by_task, served = self._scored(step, scored, task_end=done == length), self.record.readouts[0]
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
        look = Look(step, task, self.labels[: scored if self.served_before else task], answers, _losses(by_task[:task]))
        self.record.add(look)
        if look.measures:
            self.record.count_classes(look, len(self.strategy.model.classes))
        if done == length:
            self.record.end_task(look)
        if step == self.timeline.total and self.before is not None:
            self._keep_predictions(self.before.numpy(), np.concatenate(answers[served]))

    def _scored(self, step: int, tasks: int, task_end: bool) -> list[dict[str, Scored]]:
        """Each of the first `tasks` tasks, by every read-out."""
        memory_rows = self.data.context.memory.rows(step)
        by_network = [evaluator.predict(tasks, memory_rows, task_end) for evaluator in self.evaluators.values()]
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
        own = {f"{averaged} {e.path}": e.state_dict() for averaged, e in self.evaluators.items()}
        return own | {"before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before = state_dict["before"]
        for averaged, evaluator in self.evaluators.items():  # another device may take another path
            evaluator.load_state_dict(state_dict.get(f"{averaged} {evaluator.path}", {}))


def _losses(by_task: list[dict[str, Scored]]) -> list[dict[str, dict[str, float]]]:
    """Empty unless the look was exact."""
    known = [{name: {LOSS: own.loss} for name, own in task.items() if own.loss is not None} for task in by_task]
    return known if list(map(len, known)) == list(map(len, by_task)) else []


class FinalTest(Observer):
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
            by_task = Evaluator(network, readouts, self.data.train, test).predict(len(labels), memory_rows, True)
            for name in readouts:
                right = (answers[name].answers == own for answers, own in zip(by_task, labels, strict=True))
                self.record.final_test_acc[name] = fmean(100 * int(marks.sum()) / len(marks) for marks in right)
