"""Evaluating networks on a user's test sets, with all processes sharing the work."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from mindgap.loops.distributed import gather_from_all, process_count
from mindgap.loops.evaluation.batch_scorer import BatchScorer
from mindgap.loops.evaluation.batches import BatchSource
from mindgap.loops.evaluation.forward_adapter import ForwardAdapter, Predict
from mindgap.loops.evaluation.label_alignment import PREDICT_HINT, LabelAlignment, NotClassLabels, find_label_alignment
from mindgap.loops.evaluation.networks import SERVED, Network
from mindgap.loops.evaluation.results import DIGEST_LENGTH, BatchResult, TaskResult
from mindgap.loops.evaluation.sampling import count_examples, take_examples
from mindgap.loops.evaluation.test_sets import (
    chunks_for_this_process,
    example_keys,
    naming_test_set,
    raw_batches,
    read_test_set,
)
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.evaluation.user_metrics import Metrics, parse_metrics
from mindgap.methods.calls import ModelBatch, device_of
from mindgap.metrics.history import LIVE
from mindgap.store.identity import digest
from mindgap.support.errors import UserError
from mindgap.training.random_state import preserve_random_state

ALIGNMENT_EXAMPLES = 4  # examples on which a model is tried, to find which score belongs to which label
VERIFICATION_EXAMPLES = 8  # examples on which a model is tried, to check that evaluating it changes nothing

# A test set's size, and a digest of its examples. The digest is None if they change from one reading to the next.
SizeAndDigest = tuple[int, str | None]


class _ProcessResults(NamedTuple):
    """What one process found on its share of a test set."""

    batch_results: list[BatchResult]
    checksums: list[tuple[int, float]]  # the size and the label sum of every batch, whoever scored it
    error: UserError | None


class Evaluator:
    """Evaluates networks on the test sets of a Watcher. Tasks are numbered from 1.

    Attributes:
        directions: For each value of the user's metrics that has been computed, whether higher is better.
        has_classes: Whether the targets are class labels. None until the first full evaluation has decided it.
    """

    def __init__(
        self,
        test_sets: Sequence[BatchSource],
        metrics: Metrics | None,
        predict: Predict | None,
        adapter: TrainerAdapter,
    ) -> None:
        if predict is not None and not callable(predict):
            raise UserError(f"predict={predict!r}: must be a function of the model and a batch.")
        self.directions: dict[str, bool] = {}
        self.has_classes: bool | None = None
        self._test_sets = test_sets
        self._metrics = parse_metrics({} if metrics is None else metrics)
        self._predict = predict
        self._adapter = adapter
        self._forward_adapters: dict[int, ForwardAdapter] = {}
        self._digests: dict[int, SizeAndDigest] = {}

    @property
    def task_count(self) -> int:
        """The number of test sets, including any that are still to be filled in."""
        return len(self._test_sets)

    def has_test_set(self, task: int) -> bool:
        """Return False while a later task's test set is None or `[]`. The user may fill it in when that task comes."""
        test_set = self._test_sets[task - 1]
        is_placeholder = test_set is None or (isinstance(test_set, list) and not test_set)
        return task == 1 or not is_placeholder

    def first_batch_sizes(self, model: nn.Module) -> list[int]:
        """Read the first batch of each test set that is there, and return their sizes. Raise if one is unreadable.

        The model is not run, because it may still be lazy or on another device.
        """
        sizes = []
        for task in filter(self.has_test_set, range(1, self.task_count + 1)):
            with naming_test_set(task), preserve_random_state(self._test_sets[task - 1]), self._adapter.evaluating():
                first_batch = next(self._batches(task, model), None)
                if first_batch is None:
                    raise UserError("It is empty.")
            sizes.append(len(first_batch))
        return sizes

    def test_set_digests(self, tasks: Iterable[int], model: nn.Module) -> dict[int, SizeAndDigest]:
        """Return the size and digest of each of these tasks' test sets that is there. Each is computed only once."""
        available_tasks = list(filter(self.has_test_set, tasks))
        for task in available_tasks:
            if task not in self._digests:
                with naming_test_set(task), self._adapter.evaluating():
                    self._digests[task] = self._compute_digest(task, model)
        return {task: self._digests[task] for task in available_tasks}

    def require_same_test_sets(self, saved_digests: Mapping[int, SizeAndDigest], model: nn.Module) -> None:
        """Raise if a test set differs from what `test_set_digests` returned before the run was resumed."""
        for task, (size, content_digest) in self.test_set_digests(saved_digests, model).items():
            saved_size, saved_digest = saved_digests[task]
            if size != saved_size or (content_digest and saved_digest and content_digest != saved_digest):
                raise UserError(f"Test set {task} has other examples than when this state was saved. Give the same.")

    def make_trial_run(self, task: int, live_model: nn.Module) -> Callable[[nn.Module], Any]:
        """Return a function that calls any module on the first few examples of this task's test set."""
        with preserve_random_state(self._test_sets[task - 1]):
            forward = self._forward_adapter(task, live_model)
            first_batch = next(self._batches(task, live_model))
            examples = next(first_batch.split_into_chunks(VERIFICATION_EXAMPLES)).to(device_of(live_model))
        return lambda module: forward.outputs_and_targets(module, examples)[0]

    def evaluate(
        self,
        task: int,
        networks: Mapping[str, Network],
        reference: Network | None = None,
        *,
        identify_examples: bool = False,
        allow_new_classes: bool = False,
    ) -> TaskResult:
        """Evaluate the networks on one task's whole test set.

        Args:
            task: The task's number.
            networks: The networks by read-out name, such as the served and the live one.
            reference: The network from which to measure a language model's KL divergence.
            identify_examples: Whether to hash the examples, so that the result can be compared with another one example
                by example, and has a valid fingerprint.
            allow_new_classes: Whether the model may lack some of the classes, as before the task has begun.
        """
        if not self.has_test_set(task):
            raise UserError("It is empty.")
        distinct_networks = _without_duplicate(networks)
        with preserve_random_state(self._test_sets[task - 1]):
            result = self._evaluate_any_targets(
                task, distinct_networks, reference, identify_examples, allow_new_classes
            )
        if len(distinct_networks) < len(networks):
            result.duplicate_readout(LIVE, new_name=SERVED)
        return result

    def can_sample(self, task: int, model: nn.Module, full_result: TaskResult) -> bool:
        """Return whether each margin in `full_result` belongs to one example that can be taken out of the test set."""
        if full_result.margins is None:
            return False
        return len(full_result.labels) == count_examples(self._test_sets[task - 1], model)

    def sample_margins(self, task: int, networks: Mapping[str, Network], indices: np.ndarray) -> np.ndarray | None:
        """Return the (networks, examples) margins of the examples at `indices`, or None if a full evaluation is needed.

        A margin is the true class's score minus the best other score.
        """
        with preserve_random_state(self._test_sets[task - 1]):
            forward = self._forward_adapter(task, networks[LIVE].module)
            scorer = BatchScorer(forward, _without_duplicate(networks), has_classes=True, metrics={})
            result = self._score_test_set(task, scorer, identify_examples=False, indices=indices)
        return result.margins if result.finite and len(result.labels) == len(indices) else None

    def _evaluate_any_targets(
        self,
        task: int,
        networks: Mapping[str, Network],
        reference: Network | None,
        identify_examples: bool,
        allow_new_classes: bool,
    ) -> TaskResult:
        """Score the targets as class labels, or as other targets if the first evaluation shows that they are not."""
        forward = self._forward_adapter(task, networks[LIVE].module)
        make_scorer = partial(
            BatchScorer, forward, networks, metrics=self._metrics, allow_new_classes=allow_new_classes
        )
        if self.has_classes is not False:
            try:
                scorer = make_scorer(has_classes=True, reference=reference)
                result = self._score_test_set(task, scorer, identify_examples)
                self.has_classes = True
                return result
            except NotClassLabels as error:
                has_other_measures = self._metrics or forward.alignment.has_loss
                if self.has_classes or not has_other_measures:
                    remedy = "For other targets, give metrics=, such as {'mse': MeanSquaredError()}."
                    raise UserError(f"{error} {remedy} {PREDICT_HINT}") from None
        self.has_classes = False
        return self._score_test_set(task, make_scorer(has_classes=False), identify_examples)

    def _score_test_set(
        self, task: int, scorer: BatchScorer, identify_examples: bool, indices: np.ndarray | None = None
    ) -> TaskResult:
        """Score a test set, or its examples at `indices`, and combine the results of all processes."""
        batches = self._batches(task, scorer.live_model, indices)
        batch_results = _gather_batch_results(_score_this_process_share(batches, scorer, identify_examples))
        if not batch_results or (scorer.has_classes and not any(len(batch.labels) for batch in batch_results)):
            raise UserError("It is empty, or all of its labels are −100.")

        result = TaskResult.from_batches(batch_results, list(scorer.networks))
        if not all(batch.has_all_classes for batch in batch_results):  # the measures would leave those batches out
            return replace(result, measures={readout: {} for readout in scorer.networks})
        for readout, accumulator in scorer.accumulators.items():
            for name, value, higher_is_better in accumulator.compute():
                result.measures[readout][name] = value
                self.directions[name] = higher_is_better
        return result

    def _batches(self, task: int, model: nn.Module, indices: np.ndarray | None = None) -> Iterator[ModelBatch]:
        """Return the batches of a task's whole test set, or only of its examples at `indices`."""
        source = self._test_sets[task - 1]
        if indices is not None:
            source = take_examples(source, model, indices)
        if not self._predict:
            return read_test_set(source, model, self._adapter.prepare_batch)
        # The user's `predict` gets each batch as it is, so it is wrapped as a single argument that is never cut.
        prepared = map(self._adapter.prepare_batch, raw_batches(source, model))
        return (ModelBatch((batch,), {}, keep_whole=True) for batch in prepared)

    def _forward_adapter(self, task: int, live_model: nn.Module) -> ForwardAdapter:
        """Return the object that calls a model on this task's batches. The first call runs the model to set it up."""
        if task not in self._forward_adapters:
            if self._predict:
                alignment = LabelAlignment()
            else:
                chunks = (
                    chunk
                    for batch in self._batches(task, live_model)
                    for chunk in batch.split_into_chunks(ALIGNMENT_EXAMPLES)
                )
                alignment = find_label_alignment(live_model, chunks, self._adapter.precision)
            self._forward_adapters[task] = ForwardAdapter(alignment, self._predict, self._adapter.precision)
        return self._forward_adapters[task]

    def _compute_digest(self, task: int, model: nn.Module) -> SizeAndDigest:
        """Read a test set twice, and return its size with a digest, or with None if the two readings differ."""

        def read_sorted_keys() -> np.ndarray:
            return np.sort(np.concatenate([example_keys(batch) for batch in self._batches(task, model)]))

        with preserve_random_state(self._test_sets[task - 1]):
            keys = read_sorted_keys()
            is_repeatable = np.array_equal(keys, read_sorted_keys())
        return len(keys), digest(keys.tolist(), DIGEST_LENGTH) if is_repeatable else None


def _without_duplicate(networks: Mapping[str, Network]) -> Mapping[str, Network]:
    """Leave out the served network if it is the live one, so that it is not run twice."""
    return {LIVE: networks[LIVE]} if networks.get(SERVED) is networks[LIVE] else networks


def _score_this_process_share(
    batches: Iterable[ModelBatch], scorer: BatchScorer, identify_examples: bool
) -> _ProcessResults:
    """Score this process's share of the batches.

    With several processes, a UserError is returned rather than raised, so that the others are not left waiting.
    """
    checksums = []

    def record_checksum(batch: ModelBatch) -> ModelBatch:
        label_sum = 0 if batch.labels is None else float(batch.labels.nan_to_num().sum())
        checksums.append((len(batch), label_sum))
        return batch

    batch_results = []
    first_error = None
    for chunk, is_filler in chunks_for_this_process(map(record_checksum, batches)):
        try:
            chunk = chunk.to(device_of(scorer.live_model))
            result = scorer.score(chunk, update_metrics=not is_filler, identify_examples=identify_examples)
            if not is_filler:
                batch_results.append(result)
        except UserError as error:
            if process_count() == 1:
                raise
            first_error = first_error or error
    return _ProcessResults(batch_results, checksums, first_error)


def _gather_batch_results(this_process: _ProcessResults) -> list[BatchResult]:
    """Return all processes' results in the order of the test set. Raise in every process if any of them failed."""
    processes = gather_from_all(this_process)
    for process in processes:
        if process.error:
            raise process.error
    if any(process.checksums != this_process.checksums for process in processes):
        raise UserError("The processes read different examples. Give each the whole test set, in the same order.")
    rounds = zip_longest(*(process.batch_results for process in processes))  # the chunks were dealt out in turn
    return [result for one_round in rounds for result in one_round if result is not None]
