"""Showing how far a run has come, and how long it has to go."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from mindgap.metrics.search import PASSES_PER_UPDATE
from mindgap.store.record import Record
from mindgap.support.console import err, format_duration, notice
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.callbacks.evaluation import Evaluation

LONG_RUN_SECONDS = 600  # A run that will take longer says so at the start.
STEPS_BEFORE_ESTIMATE = 5
REFRESH_SECONDS = 0.5
LINE_EVERY_SECONDS = 60  # where there is no terminal to draw a bar in
MAX_ACCURACIES_SHOWN = 5


class ProgressDisplay(StepCallback):
    """Shows progress as a bar in a terminal, or as plain lines in a log.

    Args:
        record: The run's record.
        evaluation: The callback that knows at which steps the run is evaluated.
        heartbeat: A JSON file to keep up to date with the progress, which a sweep's monitor reads.
        quiet: Whether to write only that file, and print nothing.
        cpu_hint: Advice to print if the run will take long on a CPU.
    """

    def __init__(self, record: Record, evaluation: Evaluation, heartbeat: Path, quiet: bool, cpu_hint: str) -> None:
        super().__init__(record)
        self.evaluation = evaluation
        self.heartbeat = heartbeat
        self.quiet = quiet
        self.cpu_hint = cpu_hint
        columns = (TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}"))
        self.bar = Progress(*columns, console=err, transient=True, auto_refresh=False)
        self._refreshed_at = time.monotonic()
        self._printed_at = self._refreshed_at
        self._seconds_of_scheduled_evaluations = 0.0
        self._seconds_of_search = 0.0

    def on_train_start(self, *_: Any, **__: Any) -> None:
        """Work out how much the run has to train and evaluate, and start the bar."""
        self._first_step = self.strategy.step
        self._counted_seconds = self.record.seconds["evaluation"]
        self._batch_sizes = self.strategy.full_batch_sizes()
        # An evaluation covers the test examples of all tasks so far.
        self._test_examples_by_step = {
            step: self.data.test.bounds[self.timeline.after(step).task] for step in self.evaluation.evaluation_steps
        }
        self._bar_id = self.bar.add_task("", total=self.timeline.total, status="")
        if err.is_terminal and not self.quiet:
            self.bar.start()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Remove the bar."""
        if self.bar.live.is_started:
            self.bar.stop()

    on_exception = on_train_end

    def observe(self, step: int) -> None:
        """Refresh the heartbeat file and the display, at most twice a second and at the end of each task."""
        self._count_evaluation_time(step)
        steps_done = step - self._first_step
        if steps_done <= 1:  # The first update also pays for starting up, so the estimates leave it out.
            self._warmup_step = step
            self._warmup_seconds = self.record.seconds["training"]
        if steps_done < STEPS_BEFORE_ESTIMATE:
            return
        now = time.monotonic()
        is_first_estimate = steps_done == STEPS_BEFORE_ESTIMATE
        if now - self._refreshed_at < REFRESH_SECONDS and not is_first_estimate and step not in self.timeline.ends:
            return
        self._refreshed_at = now

        seconds_left = self._estimate_seconds_left(step)
        progress = {"step": step, "total": self.timeline.total, "seconds_left": seconds_left}
        with suppress(OSError):
            self.heartbeat.write_text(json.dumps(progress))
        if self.quiet:
            return
        if is_first_estimate and seconds_left > LONG_RUN_SECONDS:
            self._announce_long_run(seconds_left)
        self._show_progress(step, seconds_left, now)

    def _count_evaluation_time(self, step: int) -> None:
        """Count the time of evaluating at this step as that of the fixed schedule, or as that of the search."""
        seconds = self.record.seconds["evaluation"] - self._counted_seconds
        self._counted_seconds += seconds
        if step in self._test_examples_by_step:
            self._seconds_of_scheduled_evaluations += seconds
        else:
            self._seconds_of_search += seconds

    def _announce_long_run(self, seconds_left: float) -> None:
        """Tell the user how long the run will take, and that it can be stopped and resumed."""
        hint = self.cpu_hint if self.strategy.device.type == "cpu" else ""
        notice(
            f"This run will take about {format_duration(seconds_left)}. "
            f"Ctrl-C stops it, and the same command resumes it. {hint}"
        )

    def _show_progress(self, step: int, seconds_left: float, now: float) -> None:
        """Redraw the bar. Without a terminal, print a line at the end of each task and once a minute."""
        task = f"task {self.timeline.after(step).task}/{len(self.timeline.steps)}"
        status = f"step {step}/{self.timeline.total}  {self._format_accuracies()}  {format_duration(seconds_left)} left"
        if err.is_terminal:
            self.bar.update(self._bar_id, completed=step, description=task, status=status, refresh=True)
        elif step in self.timeline.ends or now - self._printed_at > LINE_EVERY_SECONDS:
            self._printed_at = now
            err.print(f"{task}  {status}", soft_wrap=True)

    def _estimate_seconds_left(self, step: int) -> float:
        """Estimate the time for the remaining updates, the search and the scheduled evaluations.

        It counts examples rather than steps, because later tasks have larger batches and more test examples. The
        search takes time in proportion to training, as its budget does.
        """
        trained = self._examples_trained_by(step)
        left_to_train = self._examples_trained_by(self.timeline.total) - trained
        timed_seconds = self.record.seconds["training"] - self._warmup_seconds + self._seconds_of_search
        timed_examples = trained - self._examples_trained_by(self._warmup_step)
        seconds_per_trained = timed_seconds / timed_examples

        schedule = self._test_examples_by_step.items()
        evaluated = sum(count for at_step, count in schedule if self._first_step < at_step <= step)
        left_to_evaluate = sum(count for at_step, count in schedule if at_step > step)
        if evaluated > 0:
            seconds_per_evaluated = self._seconds_of_scheduled_evaluations / evaluated
        else:
            seconds_per_evaluated = seconds_per_trained / PASSES_PER_UPDATE
        return left_to_train * seconds_per_trained + left_to_evaluate * seconds_per_evaluated

    def _examples_trained_by(self, step: int) -> int:
        """Return about how many examples the batches of the first `step` updates hold in all."""
        total = 0
        for start, length, batch_size in zip(self.timeline.starts, self.timeline.steps, self._batch_sizes, strict=True):
            steps_in_task = min(max(0, step - start), length)
            total += steps_in_task * batch_size
        return total

    def _format_accuracies(self) -> str:
        """Return the served read-out's latest accuracy on each task as text, or a summary if there are many tasks."""
        max_rows_per_evaluation = len(self.timeline.steps) * len(self.record.readouts)
        recent_rows = self.record.history[-max_rows_per_evaluation:]
        accuracies = [
            100 * row.correct / row.total
            for row in recent_rows
            if row.step == recent_rows[-1].step and row.readout == self.record.readouts[0]
        ]
        if not accuracies:
            return "acc -"
        if len(accuracies) > MAX_ACCURACIES_SHOWN:
            mean = sum(accuracies) / len(accuracies)
            return f"acc first {accuracies[0]:.1f} mean {mean:.1f} last {accuracies[-1]:.1f}"
        return "acc " + " ".join(f"{accuracy:.1f}" for accuracy in accuracies)
