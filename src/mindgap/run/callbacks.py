"""Choose the Lightning callbacks of a run."""

import math
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback

from mindgap.config.parts import build_component
from mindgap.config.value_types import duration_in_seconds
from mindgap.run.loggers import make_logger_callback
from mindgap.run.plan import Plan
from mindgap.run.saving import ModelSaver
from mindgap.store.folder import RunFolder
from mindgap.store.record import Record
from mindgap.store.summary import Description
from mindgap.training.callbacks.checkpoint import Checkpoints
from mindgap.training.callbacks.evaluation import Evaluation, FinalTest
from mindgap.training.callbacks.logger import LoggerCallback
from mindgap.training.callbacks.progress import ProgressDisplay
from mindgap.training.callbacks.snapshot import SnapshotCallback
from mindgap.training.probes import ProbeCallback, UserProbeCallback, make_probe_callback


@dataclass(frozen=True)
class RunCallbacks:
    """The callbacks of one run. Those that the run does not need are None.

    Attributes:
        evaluation: Evaluates the model on the test sets during training.
        probes: Record further measurements, such as feature norms.
        final_test: Evaluates on the test split at the end of a run that otherwise evaluates on validation data.
        snapshots: Keeps the weights from before the last task and from its worst drop, for `mindgap check`.
        model_saver: Writes `model.pt`, and verifies that it repeats the last evaluation.
        logger: Copies the measurements to W&B or to a Lightning logger.
        progress: Shows the progress, and writes it to `progress.json`.
        checkpoints: Saves and restores `checkpoint.pt`, and stops the run at a signal or at its time limit.
    """

    evaluation: Evaluation
    probes: list[ProbeCallback]
    final_test: FinalTest | None
    snapshots: SnapshotCallback | None
    model_saver: ModelSaver
    logger: LoggerCallback | None
    progress: ProgressDisplay
    checkpoints: Checkpoints

    def in_order(self) -> list[Callback]:
        """Return the callbacks for the Trainer. Evaluation comes first and saving last, since each uses the earlier."""
        callbacks = [
            self.evaluation,
            *self.probes,
            self.final_test,
            self.snapshots,
            self.model_saver,
            self.logger,
            self.progress,
            self.checkpoints,
        ]
        return [callback for callback in callbacks if callback is not None]


def make_callbacks(
    plan: Plan, description: Description, record: Record, folder: RunFolder, started: float, stop_file: Path | None
) -> RunCallbacks:
    """Return the callbacks that a run's settings ask for. They all write their measurements to `record`.

    Args:
        plan: The run's settings and tasks.
        description: The contents of its `run.json`, for the logger.
        record: Collects the measurements.
        folder: The run's folder.
        started: The `time.perf_counter()` from which `max_time` counts.
        stop_file: For a job of a sweep, the file whose existence tells it to stop. None for a single run.
    """
    settings = plan.settings
    in_sweep = stop_file is not None
    uses_own_data = settings.benchmark.source == "folder"

    evaluation = Evaluation(record, settings.eval, keep_predictions=uses_own_data, served_before=plan.served_before)
    probes = [
        make_probe_callback(name, build_component(node), record, evaluation) for name, node in settings.probes.items()
    ]
    plugin_probes = {recorder.name: recorder.probe for recorder in probes if isinstance(recorder, UserProbeCallback)}
    deadline = started + duration_in_seconds(settings.max_time or math.inf)
    return RunCallbacks(
        evaluation=evaluation,
        probes=probes,
        final_test=FinalTest(record) if settings.eval.final_test and settings.data.validation else None,
        # The snapshots of all the jobs of a sweep would fill a disk.
        snapshots=SnapshotCallback(record) if uses_own_data and not in_sweep else None,
        model_saver=ModelSaver(record, evaluation, description, folder / "model.pt"),
        logger=make_logger_callback(settings, description, record, folder),
        progress=ProgressDisplay(
            record, evaluation, folder / "progress.json", quiet=in_sweep, cpu_hint=settings.benchmark.cpu_hint or ""
        ),
        checkpoints=Checkpoints(
            record, folder / "checkpoint.pt", settings.checkpoint_seconds, stop_file, deadline, plugin_probes
        ),
    )
