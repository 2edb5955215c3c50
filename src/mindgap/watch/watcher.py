"""Watching the gap in someone else's training loop."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mindgap.metrics.accuracy import has_collapsed
from mindgap.metrics.history import LIVE, Row
from mindgap.models.classifier import observing
from mindgap.run.results import write_results
from mindgap.store.folder import OBSERVATIONS, RunFolder
from mindgap.store.identity import digest
from mindgap.store.record import Record
from mindgap.store.summary import Summary, describe
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import write_json

TestSet = Sequence[Tensor] | Iterable[Sequence[Tensor]]
CHUNK_ROWS = 512


class Watcher:
    """Evaluates all seen tasks as a model trains, and writes a run folder that `mindgap report` reads.

    Call `step()` after every update and `end_task()` after every task; the last task's end writes the results.
    Calling `end_task()` before any update scores the first task as what the model already knows.

    Args:
        model: maps a batch of inputs to (N, classes) scores. Looking changes nothing in it.
        test_sets: for each task, a pair of tensors (inputs, labels), or batches of them such as a DataLoader.
        folder: where to write. An earlier run there is moved to `superseded/`.
        name, seed, config: how reports tell runs apart. Runs that differ only in `seed` are pooled.
        every, dense: look every so many steps, and at each of the first `dense` steps after a switch.
    """

    def __init__(
        self,
        model: nn.Module,
        test_sets: Sequence[TestSet],
        folder: str | Path,
        *,
        name: str = "custom",
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        every: int = 50,
        dense: int = 20,
    ) -> None:
        if every < 1 or dense < 0 or not test_sets:
            raise UserError("A Watcher needs every ≥ 1, dense ≥ 0 and at least one test set.")
        if any(isinstance(test_set, Iterator) for test_set in test_sets):
            raise UserError("A test set is read many times, so it cannot be a generator. Make it a list.")
        self.summary: Summary | None = None  # the contents of summary.json, once the run has ended
        self._model, self._test_sets, self._every, self._dense = model, test_sets, every, dense
        self._folder, self._record = RunFolder(Path(folder).expanduser()), Record()
        self._steps, self._classes, self._started = [0], 0, time.perf_counter()
        self._contents: dict[int, str] = {}
        own = {"seed": seed, "eval": {"every": every, "dense": dense}}
        self._description = describe(
            strategy=name,
            benchmark="own_loop",
            seed=seed,
            task_names=[],
            config={**(config or {}), **own},
            fingerprints={},
        )
        self._folder.refuse_if_foreign(OBSERVATIONS)
        self._folder.path.mkdir(parents=True, exist_ok=True)
        if self._folder.description():
            notice(f"The earlier run in this folder is now in {self._folder.supersede()}.")
        write_json(self._folder / "run.json", self._description)

    def step(self) -> None:
        self._check_running()
        self._steps[-1] += 1
        if sum(self._steps) % self._every == 0 or (len(self._steps) > 1 and self._steps[-1] <= self._dense):
            self._look(task_end=False)

    def end_task(self) -> None:
        self._check_running()
        if len(self._steps) > 1 and not self._steps[-1]:
            raise UserError(f"Task {len(self._steps)} had no step. Call step() after every update.")
        self._look(task_end=True)
        self._record.write(self._folder.path)
        if len(self._steps) < len(self._test_sets):
            self._steps.append(0)
            return
        self._record.seconds["training"] = time.perf_counter() - self._started - self._record.seconds["evaluation"]
        self._description["steps"] = self._steps
        self._description["classes"] = [str(index) for index in range(self._classes)]
        self._description["fingerprints"] = {"data": digest(list(self._contents.values()), 16)}
        self.summary = write_results(self._folder, self._record, self._description)

    def _check_running(self) -> None:
        if self.summary is not None:
            raise UserError(f"All {len(self._test_sets)} tasks have ended. Give the Watcher a test set for each task.")

    def _look(self, task_end: bool) -> None:
        started, step, task, record = time.perf_counter(), sum(self._steps), len(self._steps), self._record
        with observing(self._model):
            answers = [self._predict(seen) for seen in range(1, task + 1)]
        if not all(finite for _, _, finite in answers) and record.diverged_at is None:
            record.diverged_at = step
        if record.diverged_at is None:
            if not record.history or record.history[-1].step != step:
                counts = [(int((predicted == labels).sum()), len(labels)) for predicted, labels, _ in answers]
                record.history += [Row(step, task, seen, LIVE, *count) for seen, count in enumerate(counts, start=1)]
            predicted, labels = (np.concatenate([answer[side] for answer in answers]) for side in (0, 1))
            if task_end and step and record.collapsed_at is None and has_collapsed(predicted, labels):
                record.collapsed_at = step
        record.seconds["evaluation"] += time.perf_counter() - started

    def _predict(self, task: int) -> tuple[np.ndarray, np.ndarray, bool]:
        """The predictions, the labels, and whether the scores were finite."""
        batches: Any = self._test_sets[task - 1]
        if isinstance(batches, Sequence) and len(batches) == 2 and isinstance(batches[0], Tensor):
            if len(batches[0]) != len(batches[1]):
                raise UserError(f"Test set {task} has {len(batches[0])} inputs but {len(batches[1])} labels.")
            batches = zip(*(tensor.split(CHUNK_ROWS) for tensor in batches), strict=True)
        device, scores, labels, sums = next(self._model.parameters()).device, [], [], []
        for inputs, own_labels, *_ in batches:
            scores.append(self._model(inputs.to(device)).cpu())
            labels.append(own_labels.cpu().reshape(-1).long())
            if task not in self._contents:
                sums.append(inputs.cpu().double().sum(dim=0).flatten()[:4096])
        if not sum(map(len, labels)):
            raise UserError(f"Test set {task} is empty.")
        joined = torch.cat(scores)
        if sums:  # whatever the order of the rows
            ramps = sum(float(values @ torch.arange(1.0, len(values) + 1).double()) for values in sums)
            self._contents[task] = f"{torch.cat(labels).bincount().tolist()} {ramps:.6g}"
        self._classes = max(self._classes, joined.shape[1])
        return joined.argmax(dim=1).numpy(), torch.cat(labels).numpy(), bool(joined.amax(dim=1).isfinite().all())
