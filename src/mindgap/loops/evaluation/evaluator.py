"""A user's test sets, each scored by all processes together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
from torch import nn

from mindgap.loops.distributed import from_all, process_count
from mindgap.loops.evaluation.batch_scorer import BatchScorer, ForwardAdapter, Network, Predict
from mindgap.loops.evaluation.batches import Source
from mindgap.loops.evaluation.label_alignment import PREDICT, LabelAlignment, NotClasses, find_pairing
from mindgap.loops.evaluation.networks import SERVED
from mindgap.loops.evaluation.results import Answers
from mindgap.loops.evaluation.sampling import count_examples, take_examples
from mindgap.loops.evaluation.test_sets import given_batches, read, row_keys, shares
from mindgap.loops.evaluation.trainer_adapter import TrainerAdapter
from mindgap.loops.evaluation.user_metrics import Metrics, with_directions
from mindgap.methods.calls import ModelBatch, device_of
from mindgap.metrics.history import LIVE
from mindgap.store.identity import digest
from mindgap.support.errors import UserError
from mindgap.training.random_state import leaving_randomness_alone


class Evaluator:
    """`has_classes` is decided by the first test set that is scored in whole."""

    def __init__(
        self, test_sets: Sequence[Source], metrics: Metrics | None, predict: Predict | None, host: TrainerAdapter
    ) -> None:
        if predict is not None and not callable(predict):
            raise UserError(f"predict={predict!r}: must be a function of the model and a batch.")
        self.test_sets, self.predict, self.host = test_sets, predict, host
        self.metrics = with_directions({} if metrics is None else metrics)
        self.directions: dict[str, bool] = {}  # of the metrics' values: whether higher is better
        self.has_classes: bool | None = None
        self._callers: dict[int, ForwardAdapter] = {}

    def batches(self, task: int, model: nn.Module, examples: np.ndarray | None = None) -> Iterator[ModelBatch]:
        """The whole test set, or only the `examples` with these numbers."""
        source = self.test_sets[task - 1]
        if examples is not None:
            source = take_examples(source, model, examples)
        if not self.predict:
            return read(source, model, self.host.prepare)
        return (ModelBatch((self.host.prepare(batch),), {}, whole=True) for batch in given_batches(source, model))

    def contents(self, task: int, model: nn.Module) -> tuple[int, str | None]:
        """The number of rows; and their digest, unless they change from one reading to the next."""
        with leaving_randomness_alone(self.test_sets[task - 1]):
            one, other = (np.sort(np.concatenate(list(map(row_keys, self.batches(task, model))))) for _ in range(2))
        return len(one), digest(one.tolist(), 16) if np.array_equal(one, other) else None

    def first_output(self, task: int, live: nn.Module) -> Callable[[nn.Module], Any]:
        """A function that calls a model on the test set's first rows."""
        with leaving_randomness_alone(self.test_sets[task - 1]):
            caller, batch = self._caller(task, live), next(next(self.batches(task, live)).cut(8)).to(device_of(live))
        return lambda model: caller.outputs_and_targets(model, batch)[0]

    def answer(
        self,
        task: int,
        networks: Mapping[str, Network],
        reference: Network | None = None,
        *,
        identify: bool = False,
        trial: bool = False,
    ) -> Answers:
        """`identify` also fills in the keys, the row numbers and the fingerprint.

        A `trial` is of a task that has not begun, so the model may still lack some of its classes."""
        if networks.get(SERVED) is networks[LIVE]:
            answers = self.answer(task, {LIVE: networks[LIVE]}, reference, identify=identify, trial=trial)
            answers.also_as(SERVED, LIVE)
            return answers
        live = networks[LIVE].module
        with leaving_randomness_alone(self.test_sets[task - 1]):
            caller = self._caller(task, live)
            if self.has_classes is not False:
                try:
                    answers = self._answer(
                        task, BatchScorer(caller, networks, reference, self.metrics, True, trial), identify
                    )
                    self.has_classes = True
                    return answers
                except NotClasses as error:
                    if self.has_classes or not (self.metrics or caller.pairing.has_loss):
                        remedy = "For other targets, give metrics=, such as {'mse': MeanSquaredError()}."
                        raise UserError(f"{error} {remedy} {PREDICT}") from None
            self.has_classes = False
            return self._answer(task, BatchScorer(caller, networks, None, self.metrics, False, trial), identify)

    def can_sample(self, task: int, model: nn.Module, answers: Answers) -> bool:
        """Whether each of these answers on the whole test set is that of an example which can be taken out of it."""
        return answers.margins is not None and len(answers.labels) == count_examples(self.test_sets[task - 1], model)

    def margins(self, task: int, networks: Mapping[str, Network], examples: np.ndarray) -> np.ndarray | None:
        """Those of some examples, in the form of `Answers.margins`. None if only a full evaluation can tell."""
        live = networks[LIVE]
        distinct = {LIVE: live} if networks.get(SERVED) is live else networks
        with leaving_randomness_alone(self.test_sets[task - 1]):
            exam = BatchScorer(self._caller(task, live.module), distinct, None, metrics={}, classes=True, trial=False)
            answers = self._answer(task, exam, identify=False, examples=examples)
        return answers.margins if answers.finite and len(answers.labels) == len(examples) else None

    def _caller(self, task: int, live: nn.Module) -> ForwardAdapter:
        if task not in self._callers:
            pieces = (piece for batch in self.batches(task, live) for piece in batch.cut(4))
            pairing = LabelAlignment() if self.predict else find_pairing(live, pieces, self.host.precision)
            self._callers[task] = ForwardAdapter(pairing, self.predict, self.host.precision)
        return self._callers[task]

    def _answer(self, task: int, exam: BatchScorer, identify: bool, examples: np.ndarray | None = None) -> Answers:
        pieces, seen, failure = [], list[float](), None

        def noted(batch: ModelBatch) -> ModelBatch:
            seen.extend([len(batch), 0 if batch.labels is None else float(batch.labels.nan_to_num().sum())])
            return batch

        for batch, counts in shares(map(noted, self.batches(task, exam.live, examples))):
            try:
                piece = exam.score(batch.to(device_of(exam.live)), counts, identify)
                pieces += [piece] * counts
            except UserError as error:
                if process_count() == 1:
                    raise
                failure = failure or error  # the others must not be left waiting for this process
        everyone = from_all((pieces, seen, failure))
        for failure in filter(None, (theirs for *_, theirs in everyone)):
            raise failure
        if any(theirs != seen for _, theirs, _ in everyone):
            raise UserError("The processes read other rows. Give each the whole test set, in the same order.")
        pieces = [piece for dealt in zip_longest(*(own for own, *_ in everyone)) for piece in dealt if piece]
        if not pieces or (exam.classes and not any(len(piece.labels) for piece in pieces)):
            raise UserError("It is empty, or all of its labels are −100.")
        answers = Answers.of(pieces, list(exam.networks))
        if not all(piece.fits for piece in pieces):
            return replace(answers, measures={readout: {} for readout in exam.networks})
        for readout, tally in exam.tallies.items():
            for name, value, higher in tally.results():
                answers.measures[readout][name], self.directions[name] = value, higher
        return answers
