"""Saving a run's model, and making sure that what is saved is what was evaluated."""

from pathlib import Path

import torch
from torch import Tensor

from mindgap.methods.readouts import Readout
from mindgap.metrics.history import LIVE
from mindgap.models.eval_mode import eval_mode
from mindgap.models.invariants import equal_up_to_rounding
from mindgap.run.load import rebuild_model
from mindgap.run.trained import TrainedModel, save_model
from mindgap.store.record import Record
from mindgap.store.summary import Description
from mindgap.store.tensors import read_model
from mindgap.support.errors import UserError
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.callbacks.evaluation import Evaluation
from mindgap.training.evaluators import Evaluator
from mindgap.training.random_state import preserve_random_state


class ModelSaver(StepCallback):
    """Writes `model.pt` after the last evaluation, and raises unless the loaded file repeats that on a sample.

    A run with the user's own parts also tries this at the end of its first task, so that it fails early.

    Args:
        record: The run's record.
        evaluation: The run's evaluation, which has to come earlier among the callbacks.
        description: The contents of the run's `run.json`.
        path: The file to write.
    """

    def __init__(self, record: Record, evaluation: Evaluation, description: Description, path: Path) -> None:
        super().__init__(record)
        self.evaluation = evaluation
        self.description = description
        self.path = path

    def observe(self, step: int) -> None:
        """Save and verify the model if that is due. Only the final model is kept."""
        is_final = step == self.timeline.total
        first_task_end = next((end for end in self.timeline.ends if end > 0), 0)
        if not is_final and not (step == first_task_end and self._users_parts()):
            return
        draft = self.path.with_name(f".{self.path.name}.unverified")
        try:
            served = self._evaluator_of(self.record.readouts[0])
            memory = served.memory_features_and_labels
            save_model(draft, self.strategy.model, served.network, memory, self.data.train.shape)
            self._verify(draft)
            if is_final:
                draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _verify(self, path: Path) -> None:
        """Load the file as `mindgap.load` does, and compare its served and its live network with the run's."""
        saved = read_model(path)
        served_readout = self.record.readouts[0]
        loaded = rebuild_model(self.description["config"], self.description["head"], served_readout, saved, self.path)
        self._require_same_scores(loaded, served_readout)
        if served_readout != LIVE:
            # A layer that is missing from the file is also missing from the average, so only the live network shows it.
            loaded_live = TrainedModel(loaded.network, Readout(), saved | {"state_dict": saved["live_state_dict"]})
            self._require_same_scores(loaded_live, LIVE)

    def _require_same_scores(self, loaded: TrainedModel, readout: str) -> None:
        """Raise unless the loaded model scores a sample of the test examples as the run does with this read-out."""
        evaluator = self._evaluator_of(readout)
        inputs = evaluator.sample_inputs(task_count=self.timeline.after(self.strategy.step).task)
        loaded.to(inputs.device)
        # Both start from the same random state, because a model may draw random numbers even in eval mode.
        with preserve_random_state(), eval_mode(evaluator.network):
            expected = evaluator.score_as_in_latest_evaluation(inputs)[readout]
        with preserve_random_state(), eval_mode(loaded):
            actual = loaded(inputs)
        if not equal_up_to_rounding(actual, expected, loaded):
            raise UserError(
                f"The saved model would not repeat this run's evaluation: {_describe_difference(actual, expected)}. "
                f"{self._likely_cause()}"
            )

    def _likely_cause(self) -> str:
        """Return sentences on why the saved model may differ, and on what to do about it."""
        if parts := self._users_parts():
            return (
                f"If {' or '.join(parts)} changes what the model computes, by a hook or by replacing a layer, make "
                "that change in its `add_layers` method. Use `model.add_layer` there rather than a hook of your own, "
                "and keep whatever the layers depend on in their parameters and buffers."
            )
        return (
            "The model or the read-out computes with something that is not in the model's state_dict. Keep every "
            "such value in a parameter or a persistent buffer."
        )

    def _evaluator_of(self, readout: str) -> Evaluator:
        return self.evaluation.evaluators[self.strategy.readouts[readout].averaged]

    def _users_parts(self) -> list[str]:
        """Return the class names of the run's parts that are not built in."""
        classes = [type(part) for part in self.strategy.parts.values()]
        return [cls.__name__ for cls in classes if not cls.__module__.startswith("mindgap.")]


def _describe_difference(actual: Tensor, expected: Tensor) -> str:
    """Say how two batches of scores differ."""
    changed_count = int((actual.argmax(dim=1) != expected.argmax(dim=1)).sum())
    if changed_count:
        return f"it predicts another class for {changed_count} of {len(expected)} sampled test examples"
    largest_difference = float(torch.nan_to_num(actual - expected).abs().max())
    return f"its scores on a sample of the test examples differ by up to {largest_difference:.2g}"
