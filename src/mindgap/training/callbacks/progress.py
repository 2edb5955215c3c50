"""Showing where a run is, and how long it has to go."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from mindgap.store.record import Record
from mindgap.support.console import duration, err, notice
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.callbacks.evaluation import Evaluation

LONG_RUN_SECONDS = 600
STEPS_BEFORE_ESTIMATE = 5
LINE_EVERY_SECONDS = 60  # where there is no terminal to draw a bar in


class ProgressDisplay(StepCallback):
    """A bar in a terminal, plain lines in a log, and a heartbeat file for a sweep's monitor."""

    def __init__(self, record: Record, evaluation: Evaluation, heartbeat: Path, quiet: bool, cpu_hint: str) -> None:
        super().__init__(record)
        self.evaluation, self.heartbeat, self.quiet, self.cpu_hint = evaluation, heartbeat, quiet, cpu_hint
        columns = TextColumn("{task.description}", markup=False), BarColumn(20), TextColumn("{task.fields[status]}")
        self.bar = Progress(*columns, console=err, transient=True, auto_refresh=False)
        self._drawn_at = self._printed_at = time.monotonic()

    def on_train_start(self, *_: Any, **__: Any) -> None:
        self._first_step, self._batch_rows = self.strategy.step, self.strategy.batch_sizes()
        self._looks = [(s, self.data.test.bounds[self.timeline.after(s).task]) for s in self.evaluation.looks]
        self.row = self.bar.add_task("", total=self.timeline.total, status="")
        if err.is_terminal and not self.quiet:
            self.bar.start()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    on_exception = on_train_end

    def observe(self, step: int) -> None:
        now, first_estimate = time.monotonic(), step == self._first_step + STEPS_BEFORE_ESTIMATE
        if step <= self._first_step + 1:  # the first update also pays for starting up, so estimates leave it out
            self._warm = step, self.record.seconds["training"]
        if step < self._first_step + STEPS_BEFORE_ESTIMATE:
            return
        if now - self._drawn_at < 0.5 and not first_estimate and step not in self.timeline.ends:
            return
        self._drawn_at, left = now, self.seconds_left(step)
        with suppress(OSError):
            self.heartbeat.write_text(json.dumps({"step": step, "total": self.timeline.total, "seconds_left": left}))
        if self.quiet:
            return
        if first_estimate and left > LONG_RUN_SECONDS:
            hint = self.cpu_hint if self.strategy.device.type == "cpu" else ""
            notice(f"This run will take about {duration(left)}. Ctrl-C stops it, and the same command resumes. {hint}")
        task = f"task {self.timeline.after(step).task}/{len(self.timeline.steps)}"
        status = f"step {step}/{self.timeline.total}  {self._accuracies()}  {duration(left)} left"
        if err.is_terminal:
            self.bar.update(self.row, completed=step, description=task, status=status, refresh=True)
        elif step in self.timeline.ends or now - self._printed_at > LINE_EVERY_SECONDS:
            self._printed_at = now
            err.print(f"{task}  {status}", soft_wrap=True)

    def seconds_left(self, step: int) -> float:
        """By rows, not by steps: later tasks have larger batches, and more test rows to look at."""
        trained, to_train = self._rows_trained(step), self._rows_trained(self.timeline.total)
        evaluated = sum(rows for look, rows in self._looks if look <= step)
        warm_step, warm_seconds = self._warm
        per_trained = (self.record.seconds["training"] - warm_seconds) / (trained - self._rows_trained(warm_step))
        # Until there has been a look, take a forward pass as a third of an update.
        per_evaluated = self.record.seconds["evaluation"] / evaluated if evaluated else per_trained / 3
        return (to_train - trained) * per_trained + (sum(rows for _, rows in self._looks) - evaluated) * per_evaluated

    def _rows_trained(self, step: int) -> int:
        tasks = zip(self.timeline.starts, self.timeline.steps, self._batch_rows, strict=True)
        return sum(min(max(0, step - start), length) * rows for start, length, rows in tasks)

    def _accuracies(self) -> str:
        recent = self.record.history[-len(self.timeline.steps) * len(self.record.readouts) :]
        latest = [r for r in recent if r.step == recent[-1].step and r.readout == self.record.readouts[0]]
        values = [100 * row.correct / row.total for row in latest]
        if len(values) > 5:
            return f"acc first {values[0]:.1f} mean {sum(values) / len(values):.1f} last {values[-1]:.1f}"
        return "acc " + (" ".join(f"{value:.1f}" for value in values) or "-")
