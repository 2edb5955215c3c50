"""One `fit` over the whole task sequence, and the files that it leaves."""

import logging
import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from lightning.pytorch import Callback

from mindgap.config.parts import make
from mindgap.config.settings import in_seconds
from mindgap.run.assemble import assemble
from mindgap.run.hardware import describe_platform, make_trainer, true_fp32
from mindgap.run.loggers import make_mirror
from mindgap.run.plan import Plan
from mindgap.run.results import title, write_results
from mindgap.run.trained import save_trained
from mindgap.store.folder import RunFolder
from mindgap.store.kept import write_kept, write_trained_rows
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import Diverged
from mindgap.training.callbacks.checkpoint import Checkpoints
from mindgap.training.callbacks.evaluation import Evaluation, FinalTest
from mindgap.training.callbacks.progress import ProgressDisplay
from mindgap.training.callbacks.snapshot import SnapshotCallback, rows_to_keep
from mindgap.training.probes import PluginRecorder, recorder_for
from mindgap.training.strategy import Strategy


def fit(plan: Plan, folder: RunFolder, *, started: float, stop_file: Path | None = None) -> Summary:
    """Train, or go on from the folder's checkpoint. A sweep's jobs have a `stop_file`."""
    settings, description, quiet, record = plan.settings, folder.description(), stop_file is not None, Record()
    assert description is not None
    checkpoint = folder / "checkpoint.pt"
    strategy, data = assemble(replace(plan, checkpoint=checkpoint) if checkpoint.exists() else plan)
    description["head"], description["classes"] = strategy.loss.head, strategy.model.classes  # a loaded one has more
    own_data = settings.benchmark.source == "folder"
    evaluation = Evaluation(record, settings.eval, own_data=own_data, served_before=plan.served_before)
    final_test = FinalTest(record) if settings.eval.final_test and settings.data.validation else None
    keeper = SnapshotCallback(record) if own_data and not quiet else None  # a sweep's jobs would fill a disk
    probes = [recorder_for(name, make(node), record, evaluation) for name, node in settings.probes.items()]
    plugins = {own.name: own.probe for own in probes if isinstance(own, PluginRecorder)}
    deadline = started + in_seconds(settings.max_time or math.inf)
    mirror = make_mirror(settings, description, record, folder)
    callbacks: list[Callback] = [evaluation, *probes, *filter(None, [final_test, keeper, mirror])]
    callbacks += [
        ProgressDisplay(record, evaluation, folder / "progress.json", quiet, settings.benchmark.cpu_hint or ""),
        Checkpoints(record, checkpoint, settings.checkpoint_seconds, stop_file, deadline, plugins),
    ]
    summary, figures = None, []
    try:
        with quiet_libraries(), true_fp32():
            trainer = make_trainer(settings, callbacks)
            record.seconds["setup"] = time.perf_counter() - started
            try:
                trainer.fit(strategy, datamodule=data)
            except Diverged as error:
                record.diverged_at = error.step or _step_at_fault(strategy, record, evaluation)
                notice(f"Diverged at step {record.diverged_at}: {error}. A smaller lr may help.")
            else:
                final = evaluation.evaluators[strategy.readouts[record.readouts[0]].averaged]
                save_trained(folder / "model.pt", strategy.model, final.network, final.memory, data.train.shape)
                if keeper:
                    keeper.write_weights(folder / "switch.pt")
                if keeper and ("lineage" in description or not any(plan.steps)):  # an update, or an adoption
                    write_kept(folder.path, data.train.shape, rows_to_keep(plan.sequence, settings))
                if plan.sequence.trained is not None:
                    write_trained_rows(folder.path, plan.sequence.trained)
            figures = [figure for probe in probes for figure in probe.write(folder / "probes", title(description))]
            platform = describe_platform(trainer) | {"eval_path": evaluation.evaluators[False].path}
            summary = write_results(folder, record, description, platform)
            checkpoint.unlink(missing_ok=True)
    finally:
        if mirror:
            mirror.finish(summary, [folder / "accuracy.png", *figures], quiet)
    return summary


def _step_at_fault(strategy: Strategy, record: Record, evaluation: Evaluation) -> int:
    """The step just finished if its evaluation failed, and otherwise the update that was under way."""
    evaluated = bool(record.history) and record.history[-1].step == strategy.step
    return strategy.step + (evaluated or strategy.step not in evaluation.looks)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Show mindgap's own and the user's warnings as plain lines, and none of Lightning's advice."""
    with warnings.catch_warnings(), ExitStack() as undo:
        for logger in map(logging.getLogger, ("lightning", "lightning.pytorch", "lightning.fabric", "matplotlib")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"lightning|wandb|pydantic|torch\b")
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        warnings.showwarning = lambda message, *_, **__: notice(f"Warning: {message}")
        yield
