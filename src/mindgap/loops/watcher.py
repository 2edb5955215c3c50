"""Watching the gap in someone else's training loop."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from mindgap.loops.arguments import describe_watched, distinct_names, named_tasks, positive, whole
from mindgap.loops.distributed import from_first, portable, rank, refuse_unknown_sharding
from mindgap.loops.drops import DropLimits, largest_drops
from mindgap.loops.evaluation.batch_scorer import Network, Predict
from mindgap.loops.evaluation.batches import Source, unwrapped
from mindgap.loops.evaluation.evaluator import Evaluator
from mindgap.loops.evaluation.networks import SERVED, frozen_copy, networks_of, still_fits, verify_networks
from mindgap.loops.evaluation.prompts import Prompts
from mindgap.loops.evaluation.results import Answers
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.evaluation.user_metrics import Metrics
from mindgap.loops.files import WatcherFiles
from mindgap.metrics.history import LIVE
from mindgap.metrics.measures import KL
from mindgap.metrics.search import SKIPPED_STEPS, Cost, Search, default_dense
from mindgap.store.identity import digest
from mindgap.store.migrations import FORMAT, upgrade_watcher
from mindgap.store.record import EvaluationResult, Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.training.random_state import leaving_randomness_alone

# The search's budget rests on these two, since a loop need not say how large its batches are, or how long its tasks.
LARGEST_ASSUMED_BATCH = 64
SHORTEST_ASSUMED_TASK = 100  # updates


class Watcher:
    """Evaluates all seen tasks as a model trains, and writes a run folder for `mindgap report` and `mindgap check`.

    Call `step()` after every update and `end_task()` after every task; the last task's end writes the results.
    Calling `end_task()` before any update scores a task as what the model already knows. In distributed training
    every process scores its share of the rows, and that of rank 0 writes.

    Args:
        model: gives class scores for each row or token, or any outputs that `metrics` take. Looking changes nothing.
        test_sets: for each task, one batch or many, such as a DataLoader; or a mapping from the tasks' names to those.
            A batch is `(inputs, labels)`, `(*inputs, labels)` or a mapping with `labels`. −100 is not scored.
        folder: where to write. An earlier Watcher's run there is moved to `superseded/`.
        name, seed, config: how reports tell runs apart. Runs that differ only in `seed` are pooled.
        every, dense: evaluate every so many steps, and at each of the first `dense` steps after a switch. By default
            those are 10, or 20 with no search.
        search: also evaluate wherever an earlier task reaches a new low. It is on unless you give `dense`.
        search_budget: the most work that the search may add, as a multiple of training's. None sets no limit.
        served: the module that you predict with, if it is not `model`. Its metrics lead, and `model` is `head`.
        metrics: torchmetrics objects by name. They get `(outputs, targets)`, which then need not be classes.
        predict: `predict(model, batch)` returns those in place of the model's own call. Batches may then be anything.
        max_drop: by measure, the drop of an earlier task at which `stopped` is set.
        prompts, tokenizer: a language model answers these before its last task and after it.
    """

    def __init__(
        self,
        model: nn.Module,
        test_sets: Sequence[Source] | Mapping[str, Source],
        folder: str | Path,
        *,
        name: str = "custom",
        seed: int = 0,
        config: Mapping[str, Any] | None = None,
        every: int = 50,
        dense: int | None = None,
        search: bool | None = None,
        search_budget: float | None = 1,
        served: nn.Module | None = None,
        metrics: Metrics | None = None,
        predict: Predict | None = None,
        task_names: Sequence[str] | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        max_drop: Mapping[str, float] | None = None,
        prompts: Sequence[str] | None = None,
        tokenizer: Any = None,
        _host: TrainerAdapter | None = None,
    ) -> None:
        self._test_sets, names = named_tasks(test_sets, task_names)
        if not isinstance(model, nn.Module) or not isinstance(served, nn.Module | None):
            raise UserError("A Watcher's model, and its served one, have to be torch modules.")
        refuse_unknown_sharding(model)
        self.model, self.served = model, served
        self.summary: Summary | None = None  # the contents of summary.json, once the run has ended
        self.latest: dict[str, float] = {}  # of the latest look, as `TASK/MEASURE` and `drop/MEASURE`
        self.stopped: str | None = None  # why training should stop, once a drop has passed `max_drop`
        self._description = describe_watched(name, seed, config, every, dense, search, search_budget)
        self._description["task_names"], self._schedule = names, self._description["config"]["eval"]
        self._class_names = None if class_names is None else distinct_names("class_names", class_names)
        self._limits, self._host = DropLimits({} if max_drop is None else max_drop), _host or TrainerAdapter()
        self._examiner = Evaluator(self._test_sets, metrics, predict, self._host)
        self._prompts = Prompts(unwrapped(model), tokenizer, prompts)
        self._record = self._new_record([LIVE] if served is None else [SERVED, LIVE])
        self.steps = [0]  # of each task so far
        self._started = time.perf_counter()
        self._verified: tuple[nn.Module | None, ...] = ()
        # At the end of the task before this one: each task's answers, and a language model's weights.
        self._at_switch, self._reference = list[Answers](), dict[str, Tensor]()
        self._known_contents: dict[int, tuple[int, str | None]] = {}
        self._check_batches()
        self._files = None if rank() else WatcherFiles(folder, self._description)

    def step(self, examples: int | None = None) -> None:
        """Call this after every update. `examples` is how many it trained on, which sets the search's budget. By
        default that is taken to be the size of the first test batch, or 64 if that is less."""
        self._check_running()
        examples = self._assumed_batch_size if examples is None else positive("examples", whole("examples", examples))
        self.steps[-1] += 1
        if self._record.search:
            # The processes' batches may differ, and they have to agree on when to evaluate.
            self._record.search.count_update(from_first(examples))
        is_dense = len(self.steps) > 1 and self.steps[-1] <= self._schedule["dense"]
        if sum(self.steps) % self._schedule["every"] == 0 or is_dense or self._search_wants_evaluation():
            self._look(task_end=False)
        elif self.steps == [1]:  # so that outputs which cannot be scored show now, and not after a whole task
            self._check_names(self._answer([1])[0])

    def end_task(self) -> None:
        """Once a limit has `stopped` the run, this ends it, whatever tasks are left."""
        self._check_running()
        task, tasks = len(self.steps), len(self._test_sets)
        if task > 1 and not self.steps[-1] and (any(self.steps) or task == tasks):
            raise UserError(f"Task {task} had no step. Call step() after every update.")
        answers = self._look(task_end=True)
        is_last = task == tasks or self.stopped is not None
        if self._record.diverged_at is None and self._examiner.has_classes:
            self._compare_rows(answers, is_last)
        if is_last:
            self._finish(answers)
            return
        self._begin_next_task(answers)
        if self._files:
            self._files.write_so_far(self._record)

    def state_dict(self) -> dict[str, Any]:
        """All that is needed to go on. Every process has to call it."""
        record = self._record
        return {
            "format": FORMAT,
            "tasks": (len(self._test_sets), record.readouts),
            "steps": list(self.steps),
            "record": record.state_dict(),
            "rest": (record.diverged_at, list(record.notes), dict(record.directions), record.new_before),
            "stopped": self.stopped,
            "has_classes": self._examiner.has_classes,
            "at_switch": [own.state_dict() for own in self._at_switch],
            "reference": portable(self._reference),
            "prompts": (self._prompts.texts, self._prompts.before),
            "test_sets": self._contents(range(1, len(self._test_sets) + 1)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Into a new Watcher with the same arguments."""
        state = upgrade_watcher(state)
        if list(state["tasks"]) != [len(self._test_sets), self._record.readouts]:
            raise UserError("This state is of a Watcher with other test sets, or another served module.")
        for task, (rows, keys) in self._contents(state["test_sets"]).items():
            if rows != (then := state["test_sets"][task])[0] or (keys and then[1] and keys != then[1]):
                raise UserError(f"Test set {task} has other rows than when this state was saved. Give the same.")
        if state["prompts"][1] and list(state["prompts"][0]) != self._prompts.texts:
            raise UserError("This state was saved with other `prompts`, or another tokenizer. Give the same.")
        if self._schedule["search"] and state["record"]["search"] is None:  # a run keeps to its fixed schedule
            dense = max(self._schedule["dense"], default_dense(search=False))
            self._schedule |= {"search": False, "search_budget": 1, "dense": dense}
        self._record = record = self._new_record(self._record.readouts)
        record.load_state_dict(state["record"])
        record.diverged_at, notes, directions, record.new_before = state["rest"]
        record.notes, self.steps, self.summary = list(notes), list(state["steps"]), None
        record.directions |= directions
        self.stopped, self._examiner.has_classes = state["stopped"], state["has_classes"]
        self._at_switch = list(map(Answers.from_state, state["at_switch"]))
        self._reference, self._prompts.before = state["reference"], state["prompts"][1]
        self._started = time.perf_counter() - record.seconds["evaluation"] - record.seconds["training"]

    def _new_record(self, readouts: list[str]) -> Record:
        search = Search(self._schedule["search_budget"]) if self._schedule["search"] else None
        return Record(readouts=readouts, directions=self._examiner.directions, search=search)

    def _contents(self, tasks: Iterable[int]) -> dict[int, tuple[int, str | None]]:
        arrived = list(filter(self._has_arrived, tasks))
        for task in (task for task in arrived if task not in self._known_contents):
            with _naming_test_set(task), self._host.evaluating():
                self._known_contents[task] = self._examiner.contents(task, self.model)
        return {task: self._known_contents[task] for task in arrived}

    def _check_running(self) -> None:
        if self.summary is not None:
            cause = (
                self.stopped or f"All {len(self._test_sets)} tasks have ended. Give the Watcher a test set for each."
            )
            raise UserError(cause)

    def _has_arrived(self, task: int) -> bool:
        """A later task's test set may be filled in when that task comes."""
        test_set = self._test_sets[task - 1]
        return task == 1 or not (test_set is None or (isinstance(test_set, list) and not test_set))

    def _check_batches(self) -> None:
        """The model is not run yet: it may still be lazy, or on another device."""
        for task in filter(self._has_arrived, range(1, len(self._test_sets) + 1)):
            with _naming_test_set(task), leaving_randomness_alone(self._test_sets[task - 1]), self._host.evaluating():
                if (first := next(self._examiner.batches(task, self.model), None)) is None:
                    raise UserError("It is empty.")
            if task == 1:
                self._assumed_batch_size = min(len(first), LARGEST_ASSUMED_BATCH)

    @contextmanager
    def _looking(self) -> Iterator[dict[str, Network]]:
        started, networks = time.perf_counter(), networks_of(self.model, self.served)
        with self._host.evaluating():
            if self._verified != (self.model, self.served):
                with _naming_test_set(1):
                    verify_networks(self.model, self.served, self._examiner.first_output(1, networks[LIVE].module))
                self._verified = self.model, self.served
            yield networks
        seconds = self._record.seconds
        seconds["evaluation"] += time.perf_counter() - started
        seconds["training"] = time.perf_counter() - self._started - seconds["evaluation"]

    def _answer(self, tasks: Sequence[int], **options: bool) -> list[Answers]:
        found = []
        with self._looking() as networks:
            leading = next(iter(networks.values())).module
            if self._reference and not still_fits(self._reference, leading):
                self._reference = {}
                self.note("Other weights are trained than at the switch, so the KL from the model then is unknown.")
            reference = Network(leading, self._reference) if self._reference and self.steps[-1] else None
            for task in tasks:
                with _naming_test_set(task):
                    if not self._has_arrived(task):
                        raise UserError("It is empty.")
                    found.append(self._examiner.answer(task, networks, reference, **options))
        return found

    def _search_wants_evaluation(self) -> bool:
        search = self._record.search
        if search is None or self._record.diverged_at is not None:
            return False
        cost = Cost(per_example=len(self._record.readouts) + bool(self._reference))
        updates_left = max(0, SHORTEST_ASSUMED_TASK - self.steps[-1])
        with ExitStack() as stack:
            networks: dict[str, Network] = {}

            def score(samples: Mapping[int, np.ndarray]) -> Iterator[np.ndarray | None]:
                if not networks:  # only now is it known that the budget allows a test
                    networks.update(stack.enter_context(self._looking()))
                for task, examples in samples.items():
                    with _naming_test_set(task):
                        margins = self._examiner.margins(task, networks, examples)
                    yield margins

            return search.wants_evaluation(sum(self.steps), len(self.steps), updates_left, cost, score)

    def _tell_search(self, search: Search, answers: list[Answers]) -> None:
        earlier = answers[:-1]
        margins = [result.margins for result in earlier if result.margins is not None]
        if not all(self._examiner.can_sample(task, self.model, result) for task, result in enumerate(earlier, start=1)):
            margins = []
        search.see_evaluation(sum(self.steps), len(answers), sum(result.examples for result in answers), margins)

    def _look(self, task_end: bool) -> list[Answers]:
        record, answers = self._record, self._answer(range(1, len(self.steps) + 1), identify=task_end)
        for values in (values for own in answers if own.language and task_end for values in own.measures.values()):
            if len(self.steps) == 1 or not self.steps[-1]:  # this is the model that the KL will be from
                values[KL] = 0.0
        self._check_names(answers[0])
        if record.diverged_at is None and not all(own.finite for own in answers):
            record.diverged_at = sum(self.steps)
            self.stopped = self.stopped or (
                f"The model diverged at step {record.diverged_at}." if self._limits else None
            )
        if record.diverged_at is None:
            record.add(self._as_look(answers))
            if record.search:
                self._tell_search(record.search, answers)
            self._update_drops(answers)
            self._host.show(self.latest)
        return answers

    def _check_names(self, answers: Answers) -> None:
        self._limits.require_measured(answers, self._examiner.directions)
        if self._class_names and answers.classes > len(self._class_names):
            raise UserError(f"class_names: there are {len(self._class_names)} names for {answers.classes} classes.")

    def _update_drops(self, answers: list[Answers]) -> None:
        """Work out the drops, and what they mean for the limits."""
        record, readout, step = self._record, self._record.readouts[0], sum(self.steps)
        drops = largest_drops(self._at_switch, answers[:-1] if self.steps[-1] else [], readout, record.directions)
        names = self._description["task_names"] or [f"task_{task}" for task in range(1, len(answers) + 1)]
        shown = *zip(names, (own.figures(readout) for own in answers), strict=False), ("drop", drops)
        self.latest = {f"{group}/{name}": value for group, figures in shown for name, value in figures.items()}
        if not self.stopped and (breach := self._limits.breach(drops, step)):
            self.stopped = breach
            self.note(f"The run was stopped. {breach}")

    def _as_look(self, answers: list[Answers]) -> EvaluationResult:
        predicted = {name: [own.predicted[name] for own in answers] for name in answers[0].predicted}
        labels, measures = [own.labels for own in answers], [own.measures for own in answers]
        return EvaluationResult(sum(self.steps), len(answers), labels, predicted, measures)

    def _begin_next_task(self, answers: list[Answers]) -> None:
        self._at_switch, self._reference, self._record.new_before = answers, {}, {}
        if len(answers) == len(self._test_sets) - 1 and self._has_arrived(len(self._test_sets)):
            self._at_switch = [*answers, *self._answer([len(self._test_sets)], identify=True, trial=True)]
            self._record.new_before = self._at_switch[-1].measures[self._record.readouts[0]]
        if answers[0].language:
            with self._looking() as networks:
                leading = next(iter(networks.values()))
                self._reference = frozen_copy(leading)
                self._prompts.note_before(leading)
        self.steps.append(0)

    def _compare_rows(self, answers: list[Answers], is_last: bool) -> None:
        """Negative flips; and at the very end, each row's answers before and after."""
        task, record = len(answers), self._record
        same = [now.put_in_order_of(before) for now, before in zip(answers, self._at_switch, strict=False)]
        if not (comparable := all(same[: task - 1])):
            self.note(
                f"Test set {same.index(False) + 1} gives other rows each time that it is read, so its curve is noisy, "
                "and flips and predictions.csv are left out. Use no random transform or masking in a test set."
            )
        if not comparable or not any(self.steps):
            record.was_right = {}
        record.end_task(self._as_look(answers))
        if task > 1 and is_last and comparable and not any(own.per_token for own in answers):
            first, names = record.readouts[0], self._classes(answers)
            for index, now in enumerate(answers):
                before = self._at_switch[index].predicted[first] if any(same[index : index + 1]) else None
                record.predictions += now.predictions(index + 1, first, before, names)

    def _classes(self, answers: list[Answers]) -> list[str]:
        count = max(own.classes for own in (*answers, *self._at_switch))
        return (self._class_names or list(map(str, range(count))))[:count]

    def _finish(self, answers: list[Answers]) -> None:
        record, description = self._record, self._description
        description["steps"], description["task_names"] = self.steps, description["task_names"][: len(answers)]
        description["fingerprints"] = {"data": digest([own.fingerprint for own in answers], 16)}
        if any(own.per_token for own in answers):
            record.notes.append("Accuracy and flips count tokens, not rows.")
        elif self._examiner.has_classes:
            description["classes"] = self._classes(answers)
        if answers[0].language:
            description["language"] = True
            if len(answers) > 1 and len({own.fingerprint for own in answers}) == 1:
                description["only_new_rows"] = True
            with self._looking() as networks:
                description["prompts"] = (
                    [] if record.diverged_at else self._prompts.compared(next(iter(networks.values())))
                )
        if self.stopped:
            description["stopped"] = self.stopped
        self._reference = {}
        self.summary = self._files.write_results(record) if self._files else record.summary(description)
        if SKIPPED_STEPS in self.summary["notes"]:
            self.warn(SKIPPED_STEPS)

    def note(self, text: str) -> None:
        """For the summary and its pages too."""
        if text not in self._record.notes:
            self._record.notes.append(text)
            self.warn(text)

    def warn(self, text: str) -> None:
        if self._files:
            notice(text)


@contextmanager
def _naming_test_set(task: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"Test set {task}: {error}") from None
