"""Measuring the stability gap in a user's own training loop."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import nn

from mindgap.loops.arguments import describe_watched_run, parse_int, parse_names, parse_test_sets, require_positive_int
from mindgap.loops.distributed import (
    broadcast_from_first,
    gather_shards,
    process_rank,
    require_same_weights_in_all_processes,
    require_supported_sharding,
)
from mindgap.loops.drops import DropLimits, largest_drops
from mindgap.loops.evaluation.batches import BatchSource, unwrap_model
from mindgap.loops.evaluation.evaluator import Evaluator
from mindgap.loops.evaluation.forward_adapter import Predict
from mindgap.loops.evaluation.networks import (
    SERVED,
    Network,
    main_network,
    networks_by_readout,
    verify_networks,
)
from mindgap.loops.evaluation.prompts import PromptComparison
from mindgap.loops.evaluation.reference import ReferenceWeights
from mindgap.loops.evaluation.results import TaskResult
from mindgap.loops.evaluation.test_sets import naming_test_set
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.evaluation.user_metrics import Metrics
from mindgap.loops.files import WatcherFiles
from mindgap.loops.known_tasks import require_known_task
from mindgap.loops.recording import (
    as_evaluation,
    describe_final_results,
    describe_texts,
    predictions_before_and_after,
    resolve_class_names,
)
from mindgap.loops.searching import MAX_ASSUMED_BATCH_SIZE, report_evaluation_to_search, search_wants_evaluation
from mindgap.metrics.history import LIVE
from mindgap.metrics.measures import KL
from mindgap.metrics.schedule import default_dense_steps, is_scheduled
from mindgap.metrics.search import SKIPPED_STEPS, Search
from mindgap.models.eval_mode import Weights
from mindgap.store.migrations import FORMAT, upgrade_watcher
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import UserError


class Watcher:
    """Measures the stability gap in your own training loop, by evaluating all tasks seen so far as the model trains.

    Call `step()` after every update, and `end_task()` after every task. The end of the last task writes a run folder
    for `mindgap report` and `mindgap check`. If the model already knows a task, call `end_task()` before any update.
    Evaluating changes neither the model nor any random stream.

    Under DDP or FSDP2, create a Watcher with the whole test sets in every process, and make the same calls in each.
    They share the work, and rank 0 writes. With a schedule-free optimizer, call `optimizer.eval()` before `step()` and
    `end_task()`.

    Args:
        model: The model that trains. It returns class scores for each example or token, as a tensor or as an object
            with `.logits`. With `metrics`, it may return any outputs that those accept.
        test_sets: One test set for each task, in a list or in a mapping from the tasks' names. A test set is one batch
            of any length, a list of batches or a DataLoader. A batch is `(inputs, labels)`, `(*inputs, labels)` or a
            mapping with `labels`. Labels are class numbers from 0, and −100 is not scored. If the model cannot take a
            later task's test set yet, give None and put the test set into your list when that task comes.
        folder: Where to write. An earlier Watcher's run there is moved to `superseded/` at the first `step()` or
            `end_task()`. Your own files are never replaced or moved.
        name: The method's name in reports.
        seed: The seed that you trained with. It is only recorded. Reports pool runs that differ only in their seed.
        config: Your settings, such as `{"lr": 0.1}`. They are only recorded, and reports tell runs apart by them.
        every: Evaluate after every so many updates.
        dense: Also evaluate after each of the first `dense` updates that follow a task switch. The default is 10, or
            20 without the search.
        search: Whether to also evaluate wherever an earlier task's accuracy reaches a new low, which is found by
            scoring samples. A test set that cannot be sampled, such as a stream or a language model's, is evaluated in
            full as often as the budget allows. The search is on by default, unless you give `dense`.
        search_budget: The most work that the search may add, as a multiple of the work of training. None sets no
            limit. It assumes that a task has at least 100 updates, so a shorter one can exceed the budget.
        served: The module that you predict with, if that is not `model`, such as `Stabilizer.served`. Both are then
            evaluated. The main results are those of `served`, and `model` is reported as `head`.
        metrics: torchmetrics objects by name. They get `(outputs, targets)`, which then need not be classes. Where a
            metric does not know which direction is better, give `(metric, "higher")` or `(metric, "lower")`. A metric
            with several values is recorded as `name/0`, `name/1` and so on.
        predict: A function `predict(model, batch)` that returns `(outputs, targets)`, in place of the model's own
            call. Batches can then be anything.
        task_names: A name for each task, if `test_sets` is a list.
        class_names: A name for each class, in a list or in a mapping by number such as a model's `id2label`.
        max_drop: Limits on how much an earlier task may worsen after a switch, by measure and in its unit, such as
            `{"accuracy": 5, "loss": 0.2}`. The built-in accuracy is in percent, and most of torchmetrics' values are
            fractions. Exceeding a limit sets `stopped`, and the run then fails `mindgap check`.
        prompts: Prompts that a language model replies to before its last task and after it, for the reports.
        tokenizer: The language model's tokenizer, which `prompts` need. If it has a chat template, the model is also
            asked five everyday questions.

    Attributes:
        model: The model that trains.
        served: The module that you predict with, or None if that is `model`.
        steps: The number of updates in each task so far.
        latest: The values of the latest evaluation, as `TASK/MEASURE`. `drop/MEASURE` is the most that any earlier
            task has worsened since the switch.
        stopped: None, or the reason to stop once `max_drop` is exceeded. Leave your loop then, and call `end_task()`.
        summary: The contents of summary.json once the run has ended, and None until then.

    Raises:
        UserError: If an argument is invalid, a test set cannot be read, or a file of yours in `folder` has a name that
            the Watcher needs.

    Example:
        ```python
        import torch
        import torch.nn.functional as F

        import mindgap

        inputs = torch.randn(200, 8)
        old_task = inputs, (inputs[:, 0] > 0).long()
        new_task = inputs + 2, (inputs[:, 1] > 0).long()
        model = torch.nn.Linear(8, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

        watcher = mindgap.Watcher(model, {"old": old_task, "new": new_task}, "outputs/mine")
        for task_inputs, labels in (old_task, new_task):  # in real use, train and test on different examples
            for _ in range(20):
                optimizer.zero_grad()
                F.cross_entropy(model(task_inputs), labels).backward()
                optimizer.step()
                watcher.step()
            watcher.end_task()
        print(watcher.latest["old/accuracy"], watcher.summary["metrics"])
        ```
    """

    _adapter = TrainerAdapter()  # that of a plain loop. A callback's Watcher has its trainer's.

    def __init__(
        self,
        model: nn.Module,
        test_sets: Sequence[BatchSource] | Mapping[str, BatchSource],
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
    ) -> None:
        ordered_test_sets, task_names = parse_test_sets(test_sets, task_names)
        if not isinstance(model, nn.Module) or not isinstance(served, nn.Module | None):
            raise UserError("A Watcher's `model` and `served` have to be torch modules.")
        require_supported_sharding(model)
        self.model = model
        self.served = served
        self.steps = [0]
        self.latest: dict[str, float] = {}
        self.stopped: str | None = None
        self.summary: Summary | None = None

        self._description = describe_watched_run(name, seed, config, every, dense, search, search_budget)
        self._description["task_names"] = task_names
        self._schedule = self._description["config"]["eval"]
        self._class_names = None if class_names is None else parse_names("class_names", class_names)
        self._limits = DropLimits({} if max_drop is None else max_drop)
        self._evaluator = Evaluator(ordered_test_sets, metrics, predict, self._adapter)
        self._prompt_comparison = PromptComparison(unwrap_model(model), tokenizer, prompts)
        self._record = self._new_record([LIVE] if served is None else [SERVED, LIVE])
        self._start_time = time.perf_counter()
        self._verified_modules: tuple[nn.Module | None, ...] = ()
        self._results_at_switch: list[TaskResult] = []
        self._weights_at_switch = ReferenceWeights()  # kept only for a language model, to measure its KL from
        self._assumed_batch_size = min(self._evaluator.first_batch_sizes(model)[0], MAX_ASSUMED_BATCH_SIZE)
        self._files = WatcherFiles(folder, self._description) if process_rank() == 0 else None

    def step(self, examples: int | None = None) -> None:
        """Count one update, and evaluate if that is due. Call it after every `optimizer.step()`.

        Args:
            examples: The number of examples that the update trained on, which sets the search's budget. The default is
                the size of the first test batch, or 64 if that is less.

        Raises:
            UserError: If the run has ended, or the model's outputs cannot be scored.
        """
        self._require_running()
        if examples is None:
            examples = self._assumed_batch_size
        else:
            examples = require_positive_int("examples", parse_int("examples", examples))
        self.steps[-1] += 1
        if self._record.search:
            # The processes' batches may differ in size, and yet they have to agree on when to evaluate.
            self._record.search.count_update(broadcast_from_first(examples))

        if self._is_evaluation_scheduled() or self._search_wants_evaluation():
            self._evaluate_and_record(at_task_end=False)
        elif self.steps == [1]:
            # This evaluation is not recorded. It only makes a mistake show at once, rather than after a whole task.
            self._check_arguments_against(self._evaluate([1])[0])
        if self._files:
            self._files.begin()

    def end_task(self) -> None:
        """Evaluate, and end the current task. The next update belongs to the next task.

        After the last task, or once `stopped` is set, this ends the run: it writes the results and sets `summary`.

        Raises:
            UserError: If the run has ended, or a task that needs training had no update. Also if a pretrained
                Hugging Face classifier only guesses on a task that it should know already.
        """
        self._require_running()
        task = len(self.steps)
        is_last_task = task == self._evaluator.task_count
        # Tasks at the start may have no updates, because the model may know them already.
        if task > 1 and not self.steps[-1] and (any(self.steps) or is_last_task):
            raise UserError(f"Task {task} had no step. Call step() after every update.")

        results = self._evaluate_and_record(at_task_end=True)
        if not any(self.steps):
            require_known_task(unwrap_model(self.model), results[-1], self._main_readout, task)
        ends_run = is_last_task or self.stopped is not None
        if self._record.diverged_at is None and self._evaluator.has_classes:
            self._record_prediction_changes(results, ends_run)
        if ends_run:
            self._finish_run(results)
            return
        self._begin_next_task(results)
        if self._files:
            self._files.write_progress(self._record)

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to resume. In distributed training, every process has to call it.

        Returns:
            A dict to save with your model's checkpoint.
        """
        record = self._record
        task_count = self._evaluator.task_count
        return {
            "format": FORMAT,
            "tasks": (task_count, record.readouts),
            "steps": list(self.steps),
            "record": record.state_dict(),
            "rest": (
                record.diverged_at,
                list(record.notes),
                dict(record.higher_is_better),
                record.last_task_measures_before,
            ),
            "stopped": self.stopped,
            "has_classes": self._evaluator.has_classes,
            "at_switch": [result.state_dict() for result in self._results_at_switch],
            "reference": gather_shards(self._weights_at_switch.weights),
            "frozen_samples": self._weights_at_switch.frozen_samples,
            "prompts": (self._prompt_comparison.prompts, self._prompt_comparison.replies_before),
            "test_sets": self._evaluator.test_set_digests(range(1, task_count + 1), self.model),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume a run, in a new Watcher that was given the same arguments.

        Args:
            state: What `state_dict` returned.

        Raises:
            UserError: If the state was saved with other test sets or prompts, or only one of the two has `served`.
        """
        state = upgrade_watcher(state)
        if list(state["tasks"]) != [self._evaluator.task_count, self._record.readouts]:
            raise UserError("This state was saved with other test sets, or another `served`. Give the same.")
        self._evaluator.require_same_test_sets(state["test_sets"], self.model)
        saved_prompts, replies_before = state["prompts"]
        if replies_before and list(saved_prompts) != self._prompt_comparison.prompts:
            raise UserError("This state was saved with other `prompts`, or another tokenizer. Give the same.")
        if self._schedule["search"] and state["record"]["search"] is None:
            # A run that began without the search goes on without it.
            dense = max(self._schedule["dense"], default_dense_steps(search=False))
            self._schedule |= {"search": False, "search_budget": 1, "dense": dense}

        record = self._new_record(self._record.readouts)
        record.load_state_dict(state["record"])
        record.diverged_at, notes, directions, record.last_task_measures_before = state["rest"]
        record.notes = list(notes)
        record.higher_is_better |= directions
        self._record = record
        self.steps = list(state["steps"])
        self.summary = None
        self.stopped = state["stopped"]
        self._evaluator.has_classes = state["has_classes"]
        self._results_at_switch = [TaskResult.from_state_dict(saved) for saved in state["at_switch"]]
        self._weights_at_switch = ReferenceWeights(state["reference"], state["frozen_samples"])
        self._prompt_comparison.replies_before = replies_before
        self._start_time = time.perf_counter() - record.seconds["evaluation"] - record.seconds["training"]

    @property
    def _main_readout(self) -> str:
        """The name of the network whose results lead: the served one if there is one, and else the live one."""
        return self._record.readouts[0]

    def _replaced_live_weights(self) -> Weights:
        """Return the live weights, if a callback has put the served ones into the model in their place."""
        return {}

    def _new_record(self, readouts: list[str]) -> Record:
        search = Search(self._schedule["search_budget"]) if self._schedule["search"] else None
        return Record(readouts=readouts, higher_is_better=self._evaluator.directions, search=search)

    def _require_running(self) -> None:
        """Raise if the run has ended, with the reason."""
        if self.summary is not None:
            all_ended = f"All {self._evaluator.task_count} tasks have ended. Give the Watcher a test set for each task."
            raise UserError(self.stopped or all_ended)

    def _is_evaluation_scheduled(self) -> bool:
        """Return whether `every` or `dense` asks for an evaluation after the update that was just counted."""
        *switches, step = accumulate(self.steps)
        return is_scheduled(step, switches, self._schedule["every"], self._schedule["dense"])

    def _search_wants_evaluation(self) -> bool:
        """Return whether the search for minima asks for a full evaluation. It may score samples to decide."""
        search = self._record.search
        if search is None or self._record.diverged_at is not None:
            return False
        network_count = len(self._record.readouts) + (1 if self._weights_at_switch else 0)
        return search_wants_evaluation(search, self._evaluator, self._evaluation_context, self.steps, network_count)

    @contextmanager
    def _evaluation_context(self) -> Iterator[dict[str, Network]]:
        """Give the networks by read-out name, ready to be evaluated, and count the time inside as evaluation time.

        Modules that have not been evaluated before are checked first.
        """
        entered = time.perf_counter()
        networks = networks_by_readout(self.model, self.served, self._replaced_live_weights())
        with self._adapter.evaluating():
            if self._verified_modules != (self.model, self.served):
                with naming_test_set(1):
                    trial_run = self._evaluator.make_trial_run(1, networks[LIVE].module)
                    verify_networks(self.model, self.served, trial_run)
                self._verified_modules = (self.model, self.served)
            yield networks
        seconds = self._record.seconds
        seconds["evaluation"] += time.perf_counter() - entered
        seconds["training"] = time.perf_counter() - self._start_time - seconds["evaluation"]

    def _evaluate(
        self, tasks: Sequence[int], *, identify_examples: bool = False, allow_new_classes: bool = False
    ) -> list[TaskResult]:
        """Return the results on these tasks' whole test sets, without recording them. Tasks are numbered from 1."""
        require_same_weights_in_all_processes(unwrap_model(self.model))  # Each scores a share of the examples.
        results = []
        with self._evaluation_context() as networks:
            reference = self._kl_reference(main_network(networks).module)
            for task in tasks:
                with naming_test_set(task):
                    result = self._evaluator.evaluate(
                        task,
                        networks,
                        reference,
                        identify_examples=identify_examples,
                        allow_new_classes=allow_new_classes,
                    )
                results.append(result)
        return results

    def _kl_reference(self, module: nn.Module) -> Network | None:
        """Return a language model as it was at the last switch, or None if there is no KL to measure from it."""
        if self._weights_at_switch and (mismatch := self._weights_at_switch.describe_mismatch(module)):
            self._weights_at_switch = ReferenceWeights()
            self._add_note(f"{mismatch}, so the KL cannot be measured.")
        if self._weights_at_switch and self.steps[-1]:
            return Network(module, self._weights_at_switch.weights)
        return None

    def _evaluate_and_record(self, at_task_end: bool) -> list[TaskResult]:
        """Evaluate all tasks seen so far, and return their results. They are recorded unless the model has diverged."""
        record = self._record
        step = sum(self.steps)
        results = self._evaluate(range(1, len(self.steps) + 1), identify_examples=at_task_end)
        if at_task_end and (len(self.steps) == 1 or not self.steps[-1]):
            _set_kl_to_zero(results)  # this very model is the one that the KL will be measured from
        self._check_arguments_against(results[0])

        if record.diverged_at is None and not all(result.finite for result in results):
            record.diverged_at = step
            if self._limits and not self.stopped:
                self.stopped = f"The model diverged at step {step}."
        if record.diverged_at is None:
            record.add(as_evaluation(step, results))
            if record.search:
                report_evaluation_to_search(record.search, self._evaluator, self.model, step, results)
            self._update_latest_and_stopped(results)
            self._adapter.log(self.latest)
        return results

    def _check_arguments_against(self, result: TaskResult) -> None:
        """Raise if `max_drop` or `class_names` does not fit what the model turned out to give."""
        self._limits.require_enforceable(result, self._evaluator.directions)
        if self._class_names and result.classes > len(self._class_names):
            raise UserError(f"class_names: there are {len(self._class_names)} names for {result.classes} classes.")

    def _update_latest_and_stopped(self, results: list[TaskResult]) -> None:
        """Put the results and the drops since the switch into `latest`, and set `stopped` if a drop is too large."""
        earlier_results = results[:-1] if self.steps[-1] else []
        drops = largest_drops(
            self._results_at_switch, earlier_results, self._main_readout, self._record.higher_is_better
        )

        task_names = self._description["task_names"] or [f"task_{task}" for task in range(1, len(results) + 1)]
        self.latest = {}
        for task_name, result in zip(task_names, results, strict=False):
            for measure, value in result.accuracy_and_measures(self._main_readout).items():
                self.latest[f"{task_name}/{measure}"] = value
        for measure, value in drops.items():
            self.latest[f"drop/{measure}"] = value

        violation = self._limits.describe_violation(drops, sum(self.steps))
        if violation and not self.stopped:
            self.stopped = violation
            self._add_note(f"The run was stopped. {violation}")

    def _record_prediction_changes(self, results: list[TaskResult], ends_run: bool) -> None:
        """Record which examples turned wrong during this task, and at the run's end also each one's predictions."""
        record = self._record
        has_same_examples = [
            result.reorder_like(before) for result, before in zip(results, self._results_at_switch, strict=False)
        ]
        earlier_task_count = len(results) - 1
        is_comparable = all(has_same_examples[:earlier_task_count])
        if not is_comparable:
            self._add_note(
                f"Test set {has_same_examples.index(False) + 1} gives different examples each time that it is read, so "
                "its curve is noisy, and flips and predictions.csv are left out. Use no random transform or masking in "
                "a test set."
            )
        if not is_comparable or not any(self.steps):
            record.was_right = {}  # with nothing to compare with, the record counts no flips for this task
        record.end_task(as_evaluation(sum(self.steps), results))

        if ends_run and earlier_task_count and is_comparable and not any(result.per_token for result in results):
            class_names = resolve_class_names(self._class_names, [*results, *self._results_at_switch])
            record.predictions += predictions_before_and_after(
                results, self._results_at_switch, has_same_examples, self._main_readout, class_names
            )

    def _begin_next_task(self, results: list[TaskResult]) -> None:
        """Store the results at the switch, from which drops are measured, and start counting the next task's updates.

        For a language model, also store its weights, to measure the KL from, and its replies to the prompts.
        """
        self._results_at_switch = results
        self._weights_at_switch = ReferenceWeights()
        self._record.last_task_measures_before = {}
        next_task = len(results) + 1
        if next_task == self._evaluator.task_count and self._evaluator.has_test_set(next_task):
            # `mindgap check` needs the last task's result from before its training, to tell whether it was learned.
            (untrained_result,) = self._evaluate([next_task], identify_examples=True, allow_new_classes=True)
            self._results_at_switch = [*results, untrained_result]
            self._record.last_task_measures_before = untrained_result.measures[self._main_readout]
        if results[0].language:
            with self._evaluation_context() as networks:
                self._weights_at_switch = ReferenceWeights.of(main_network(networks))
                self._prompt_comparison.record_replies_before(main_network(networks))
        self.steps.append(0)

    def _finish_run(self, results: list[TaskResult]) -> None:
        """Complete the run's description from the final results, write the run folder, and set `summary`."""
        record = self._record
        description = self._description
        if any(result.per_token for result in results):
            record.notes.append("Accuracy and flips count tokens, not examples.")
            description["texts"] = describe_texts(results, self._results_at_switch, self._main_readout)
        elif self._evaluator.has_classes:
            description["classes"] = resolve_class_names(self._class_names, [*results, *self._results_at_switch])
        describe_final_results(description, self.steps, results)
        if results[0].language:
            with self._evaluation_context() as networks:
                replies = [] if record.diverged_at else self._prompt_comparison.compare_replies(main_network(networks))
            description["prompts"] = replies
        if self.stopped:
            description["stopped"] = self.stopped

        self._weights_at_switch = ReferenceWeights()
        self.summary = self._files.write_results(record) if self._files else record.summary(description)
        if SKIPPED_STEPS in self.summary["notes"]:
            self._warn(SKIPPED_STEPS)

    def _add_note(self, text: str) -> None:
        """Print a notice once, and keep it for the run's summary and reports."""
        if text not in self._record.notes:
            self._record.notes.append(text)
            self._warn(text)

    def _warn(self, text: str) -> None:
        """Print a notice, in the one process that writes the files."""
        if self._files:
            notice(text)


def _set_kl_to_zero(results: Sequence[TaskResult]) -> None:
    """Record a KL of 0 for every network in each result of a language model."""
    for result in results:
        if result.language:
            for measures in result.measures.values():
                measures[KL] = 0.0
