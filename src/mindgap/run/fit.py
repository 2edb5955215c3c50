"""Train a run from its config: build the objects, call `Trainer.fit` once for all tasks, and write the results."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from mindgap.models.devices import true_fp32
from mindgap.run.assemble import assemble
from mindgap.run.callbacks import RunCallbacks, make_callbacks
from mindgap.run.hardware import describe_platform, make_trainer
from mindgap.run.plan import Plan
from mindgap.run.results import run_title, write_results
from mindgap.store.folder import RunFolder
from mindgap.store.kept import write_kept, write_trained_keys
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import Diverged
from mindgap.training.callbacks.evaluation import Evaluation
from mindgap.training.callbacks.snapshot import examples_to_keep
from mindgap.training.datamodule import TaskDataModule
from mindgap.training.strategy import Strategy


def fit(plan: Plan, folder: RunFolder, *, started: float, stop_file: Path | None = None) -> Summary:
    """Train the run that `plan` describes, or resume it from its checkpoint, and return its summary.

    Args:
        plan: The run's resolved config, with its data cut into tasks.
        folder: The run's folder, which is locked and already has `run.json`.
        started: The `time.perf_counter()` at which the job began.
        stop_file: For a job of a sweep, the file whose existence tells it to stop. None for a single run.
    """
    checkpoint = folder / "checkpoint.pt"
    if checkpoint.exists():
        plan = replace(plan, checkpoint=checkpoint)
    description = folder.description()
    assert description is not None

    strategy, data = assemble(plan)
    description["head"] = strategy.loss.head
    description["classes"] = strategy.model.classes  # A loaded model may know more classes than the data have.
    record = Record()
    callbacks = make_callbacks(plan, description, record, folder, started, stop_file)

    summary = None
    probe_figures: list[Path] = []
    try:
        with quiet_libraries(), true_fp32():
            trainer = make_trainer(plan.settings, callbacks.in_order())
            record.seconds["setup"] = time.perf_counter() - started
            try:
                trainer.fit(strategy, datamodule=data)
            except Diverged as error:
                record.diverged_at = error.step or _find_diverged_step(strategy, record, callbacks.evaluation)
                notice(
                    f"Training diverged at step {record.diverged_at}: {error}. A smaller lr may help. If your inputs "
                    "have large values, standardise them."
                )
            else:
                _save_files_for_updates(plan, folder, data, callbacks)

            for probe in callbacks.probes:
                probe_figures += probe.write(folder / "probes", run_title(description))
            # The evaluators are keyed by whether they read averaged weights. Every run has the one that does not.
            platform = describe_platform(trainer, eval_path=callbacks.evaluation.evaluators[False].eval_path)
            summary = write_results(folder, record, description, platform)
            checkpoint.unlink(missing_ok=True)
    finally:
        if callbacks.logger:
            in_sweep = stop_file is not None
            callbacks.logger.finish(summary, [folder / "accuracy.png", *probe_figures], in_sweep)
    return summary


def _save_files_for_updates(plan: Plan, folder: RunFolder, data: TaskDataModule, callbacks: RunCallbacks) -> None:
    """Write what `mindgap update` and `mindgap check` will need beside `model.pt` to continue from this run."""
    if callbacks.snapshots:
        callbacks.snapshots.write_weights(folder / "switch.pt")
        is_update = "lineage" in plan.description
        is_adoption = not any(plan.steps)  # It only evaluates an existing model, as the start of later updates.
        if is_update or is_adoption:
            write_kept(folder.path, data.train.shape, examples_to_keep(plan.sequence, plan.settings))
    if plan.sequence.trained_keys is not None:
        write_trained_keys(folder.path, plan.sequence.trained_keys)


def _find_diverged_step(strategy: Strategy, record: Record, evaluation: Evaluation) -> int:
    """Return the step to blame for a value that is not finite, where the error does not name one.

    That is the step just finished if its evaluation was due and is missing. Otherwise it is the next step, which was
    under way.
    """
    was_due = strategy.step in evaluation.evaluation_steps
    was_evaluated = bool(record.history) and record.history[-1].step == strategy.step
    return strategy.step if was_due and not was_evaluated else strategy.step + 1


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the advice and warnings of Lightning and other libraries, and show all other warnings as plain lines."""
    with warnings.catch_warnings(), ExitStack() as undo:
        for name in ("lightning", "lightning.pytorch", "lightning.fabric", "matplotlib"):
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"lightning|wandb|pydantic|torch\b")
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        warnings.showwarning = lambda message, *_, **__: notice(f"Warning: {message}")
        yield
