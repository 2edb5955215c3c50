"""Watching the gap in someone else's training loop."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import distributed, nn
from torch.utils.data import DataLoader

from mindgap.loops.answers import Answers, answer
from mindgap.loops.arguments import check_test_sets, describe_watched
from mindgap.loops.batches import Source, unwrapped
from mindgap.loops.files import WatcherFiles
from mindgap.loops.reading import leaving_randomness_alone, read
from mindgap.metrics.history import LIVE
from mindgap.store.identity import digest
from mindgap.store.predictions import Prediction
from mindgap.store.record import Look, Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import UserError

SERVED = "served"


class Watcher:
    """Evaluates all seen tasks as a model trains, and writes a run folder for `mindgap report` and `mindgap check`.

    Call `step()` after every update and `end_task()` after every task; the last task's end writes the results.
    Calling `end_task()` before any update scores a task as what the model already knows. In distributed training
    every process scores all rows, and that of rank 0 writes.

    Args:
        model: gives class scores for each row, or for each token. Looking changes nothing in it.
        test_sets: for each task, one batch or many, such as a DataLoader. A batch is `(inputs, labels)`,
            `(*inputs, labels)` or a mapping with `labels`. Labels of −100 are not scored.
        folder: where to write. An earlier Watcher's run there is moved to `superseded/`.
        name, seed, config: how reports tell runs apart. Runs that differ only in `seed` are pooled.
        every, dense: look every so many steps, and at each of the first `dense` steps after a switch. By default
            those are 20, and the looks go on at every step for as long as an earlier task is falling.
        served: the module that you predict with, if it is not `model`. Its metrics lead, and `model` is `head`.
    """

    def __init__(
        self,
        model: nn.Module,
        test_sets: Sequence[Source],
        folder: str | Path,
        *,
        name: str = "custom",
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        every: int = 50,
        dense: int | None = None,
        served: nn.Module | None = None,
    ) -> None:
        check_test_sets(test_sets)
        if not isinstance(model, nn.Module) or not isinstance(served, nn.Module | None):
            raise UserError("A Watcher's model, and its served one, have to be torch modules.")
        self.model, self.served = model, served
        self.summary: Summary | None = None  # the contents of summary.json, once the run has ended
        self._description = describe_watched(name, seed, config, every, dense)
        self._schedule = self._description["config"]["eval"]
        self._test_sets, self._record = test_sets, Record(readouts=[SERVED] * (served is not None) + [LIVE])
        self._steps, self._started = [0], time.perf_counter()
        self._at_switch: list[Answers] = []  # by task, at the end of the one before this
        self._check_batches()
        writes = not _is_distributed() or distributed.get_rank() == 0
        self._files = WatcherFiles(folder, self._description) if writes else None

    def step(self) -> None:
        self._check_running()
        self._steps[-1] += 1
        step, schedule = sum(self._steps), self._schedule
        falling = schedule["follow"] and step <= self._record.falls.until
        if step % schedule["every"] == 0 or falling or (len(self._steps) > 1 and self._steps[-1] <= schedule["dense"]):
            self._look(task_end=False)
        elif self._steps == [1]:  # so that outputs which cannot be scored show now, and not after a whole task
            self._answer(1, first_batch_only=True)

    def end_task(self) -> None:
        self._check_running()
        task, tasks = len(self._steps), len(self._test_sets)
        if task > 1 and not self._steps[-1] and (any(self._steps) or task == tasks):
            raise UserError(f"Task {task} had no step. Call step() after every update.")
        answers = self._look(task_end=True)
        if self._record.diverged_at is None:
            self._compare_rows(answers)
        if task == tasks:
            self._finish(answers)
            return
        self._at_switch = answers
        if task == tasks - 1 and not answers[0].per_token:
            with suppress(Exception):  # the last task's rows may not have arrived, or may not fit the model yet
                self._at_switch = [*answers, self._answer(tasks, identify=True)]
        if self._files:
            self._files.write_so_far(self._record)
        self._steps.append(0)

    def _check_running(self) -> None:
        if self.summary is not None:
            raise UserError(f"All {len(self._test_sets)} tasks have ended. Give the Watcher a test set for each task.")

    def _check_batches(self) -> None:
        """The model is not run yet: it may still be lazy, or on another device."""
        for index in range(len(self._test_sets)):
            test_set = self._test_sets[index]
            if index and (test_set is None or (isinstance(test_set, list) and not test_set)):
                continue  # to be filled in when its task arrives
            with _naming_test_set(index + 1), leaving_randomness_alone(test_set):
                if next(read(test_set, self.model), None) is None:
                    raise UserError("It is empty.")

    def _answer(self, task: int, **options: bool) -> Answers:
        # Calling a distributed wrapper would change when it syncs, and a compiled one would compile again.
        models = {name: unwrapped(m) for name, m in ((SERVED, self.served), (LIVE, self.model)) if m is not None}
        started = time.perf_counter()
        with _naming_test_set(task):
            answers = answer(models, self._test_sets[task - 1], **options)
        self._record.seconds["evaluation"] += time.perf_counter() - started
        return answers

    def _look(self, task_end: bool) -> list[Answers]:
        step, task, record = sum(self._steps), len(self._steps), self._record
        answers = [self._answer(seen, identify=task_end) for seen in range(1, task + 1)]
        for seen, own in enumerate(answers, start=1):
            if not len(own.labels):
                raise UserError(f"Test set {seen} is empty, or all of its labels are −100.")
        if record.diverged_at is None and not all(own.finite for own in answers):
            record.diverged_at = step
        if record.diverged_at is not None:
            return answers
        record.add(self._as_look(answers))
        if task_end:
            self._note_doubts(task, answers[-1])
        return answers

    def _as_look(self, answers: list[Answers]) -> Look:
        predicted = {name: [own.predicted[name] for own in answers] for name in self._record.readouts}
        return Look(sum(self._steps), len(answers), [own.labels for own in answers], predicted)

    def _compare_rows(self, answers: list[Answers]) -> None:
        """Negative flips; and at the very end, each row's answers before and after."""
        task, record = len(answers), self._record
        same = [now.put_in_order_of(before) for now, before in zip(answers, self._at_switch, strict=False)]
        if not (comparable := all(same[: task - 1])):
            self._note(
                f"Test set {same.index(False) + 1} gives other rows each time that it is read, so its curve is noisy, "
                "and flips and predictions.csv are left out. Use no random transform or masking in a test set."
            )
        if not comparable or not any(self._steps):
            record.was_right = {}
        record.end_task(self._as_look(answers))
        if 1 < task == len(self._test_sets) and comparable and not any(own.per_token for own in answers):
            first = record.readouts[0]
            for index, now in enumerate(answers):
                before = self._at_switch[index].predicted[first] if any(same[index : index + 1]) else None
                columns = now.row_numbers, now.labels, [""] * len(now.labels) if before is None else before
                rows = zip(*columns, now.predicted[first], strict=True)
                record.predictions += [Prediction(index + 1, *map(str, row)) for row in rows]

    def _finish(self, answers: list[Answers]) -> None:
        record, description = self._record, self._description
        record.seconds["training"] = time.perf_counter() - self._started - record.seconds["evaluation"]
        description["steps"] = self._steps
        description["fingerprints"] = {"data": digest([own.fingerprint for own in answers], 16)}
        if any(own.per_token for own in answers):
            record.notes.append("Accuracy and flips count tokens, not rows.")
        else:
            description["classes"] = [str(index) for index in range(max(own.classes for own in answers))]
        self.summary = self._files.write_results(record) if self._files else record.summary(description)

    def _note_doubts(self, task: int, answers: Answers) -> None:
        if answers.like_probabilities:
            self._note(
                "The model's single output is read as a logit, but it stays between 0 and 1. "
                "If it is a probability, these figures are wrong: return its logit."
            )
        if beyond := int((answers.labels >= answers.classes).sum()):
            self._note(
                f"{beyond} labels of test set {task} are above {answers.classes - 1}, the model's last class, "
                "and count as wrong. Classes count from 0, and −100 marks what is not to be scored."
            )
        test_set = self._test_sets[task - 1]
        if _is_distributed() and isinstance(test_set, DataLoader):
            with suppress(TypeError):  # a data set need not have a length
                if answers.rows < (rows := len(test_set.dataset)):  # type: ignore[arg-type]
                    self._note(f"Test set {task} gave this process {answers.rows} of its {rows} rows. Do not shard it.")

    def _note(self, text: str) -> None:
        if text not in self._record.notes:
            self._record.notes.append(text)
            if self._files:
                notice(text)


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@contextmanager
def _naming_test_set(task: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Test set {task}: {error}") from None
