"""Copying a run's results to a logger.

The run's folder is the source of truth, so no logger can stop a run or change its results.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from inspect import signature
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.loggers import Logger

from mindgap.metrics.history import HistoryRow
from mindgap.store.identity import FlatConfig
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.training.callbacks.base import StepCallback

_FAILED_STATUSES = ("collapsed", "diverged")


class LoggerCallback(StepCallback):
    """The base class of the callbacks that send each new evaluation in the run's record to a logger.

    A subclass implements `open`, `log_evaluation`, `log_results` and `close`. If one of them raises, the user is told
    and the run goes on without the logger. There is no state to save, since a resumed run catches up from the record.

    Args:
        record: The run's record.
        name: The logger's name, for messages.
    """

    def __init__(self, record: Record, name: str) -> None:
        super().__init__(record)
        self.name = name
        self._is_working = False
        self._logged_row_count = 0  # of the table `record.history`

    def open(self) -> None:
        """Connect to the logger, and send it the run's settings."""
        raise NotImplementedError

    def log_evaluation(self, values: dict[str, float], step: int) -> None:
        """Send the accuracies and other values of one evaluation."""
        raise NotImplementedError

    def log_results(self, summary: Summary, figures: list[Path], quiet: bool) -> None:
        """Send the final metrics and the figures. With `quiet`, print nothing."""
        raise NotImplementedError

    def close(self, finished: bool) -> None:
        """Disconnect from the logger, and tell it whether the run reached its end."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Open the logger."""
        self._is_working = True
        with self._isolated_from_run():
            self.open()

    def observe(self, step: int) -> None:
        """Send the evaluations that the record has gained since the last call."""
        history = self.record.history
        if not self._is_working or self._logged_row_count == len(history):
            return
        new_rows = history[self._logged_row_count :]
        self._logged_row_count = len(history)
        with self._isolated_from_run():
            for evaluated_step, rows in groupby(new_rows, key=lambda row: row.step):
                values = self._accuracy_metrics(list(rows)) | self.record.scalars.get(evaluated_step, {})
                self.log_evaluation(values, evaluated_step)

    def finish(self, summary: Summary | None, figures: list[Path], quiet: bool) -> None:
        """Send the run's results, and close the logger. `summary` is None if the run did not reach its end."""
        if not self._is_working:
            return
        with self._isolated_from_run():
            if summary:
                self.log_results(summary, figures, quiet)
            self.close(finished=summary is not None)

    def _accuracy_metrics(self, rows: list[HistoryRow]) -> dict[str, float]:
        """Turn one evaluation's rows of the history into the task in training and accuracies in percent.

        The served (first) read-out has the keys "acc/task_1", "acc/mean" and so on. Any other has "acc_NAME/task_1".
        """
        metrics: dict[str, float] = {"task": rows[0].train_task}
        for readout in self.record.readouts:
            prefix = "acc" if readout == self.record.readouts[0] else f"acc_{readout}"
            accuracies = {
                f"{prefix}/task_{row.eval_task}": 100 * row.correct / row.total
                for row in rows
                if row.readout == readout
            }
            metrics |= accuracies
            metrics[f"{prefix}/mean"] = sum(accuracies.values()) / len(accuracies)
        return metrics

    @contextmanager
    def _isolated_from_run(self) -> Iterator[None]:
        """Run a block that calls the logger, such that it cannot affect the run.

        An error switches the logger off. The global random generators, which the model uses too, are restored.
        """
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        torch_state = torch.get_rng_state()
        try:
            yield
        except Exception as error:
            notice(f"{self.name} failed ({error}). The run goes on without it, and its folder holds all the results.")
            self._is_working = False
            with suppress(Exception):
                self.close(finished=False)
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)


class LightningLoggerCallback(LoggerCallback):
    """Sends a run to any of Lightning's loggers, such as TensorBoard's.

    None of them can say which steps it already has, so a resumed run sends all steps again.

    Args:
        record: The run's record.
        name: The logger's name, for messages.
        make_logger: Builds the logger.
        settings: The run's settings, which are logged as hyperparameters.
    """

    def __init__(self, record: Record, name: str, make_logger: Callable[[], Logger], settings: FlatConfig) -> None:
        super().__init__(record, name)
        self.make_logger = make_logger
        self.settings = settings
        self._last_logged_step = 0

    def open(self) -> None:
        """Build the logger, and send it the run's settings."""
        self.logger = self.make_logger()
        self.logger.log_hyperparams(self.settings)

    def log_evaluation(self, values: dict[str, float], step: int) -> None:
        """Send the values of one evaluation, and flush them."""
        self.logger.log_metrics(values, step)
        self.logger.save()
        self._last_logged_step = step

    def log_results(self, summary: Summary, figures: list[Path], quiet: bool) -> None:
        """Send the final metrics, and 1 or 0 for whether the run collapsed or diverged. Figures are not sent."""
        results = final_metrics(summary)
        for status in _FAILED_STATUSES:
            results[status] = float(summary["status"] == status)
        # TensorBoard's table of runs shows settings only beside the metrics that they were logged with.
        takes_metrics = {"metrics", "step"} <= signature(self.logger.log_hyperparams).parameters.keys()
        if takes_metrics:
            self.logger.log_hyperparams(self.settings, metrics=results, step=self._last_logged_step)
        else:
            self.logger.log_metrics(results, self._last_logged_step)
        self.logger.save()

    def close(self, finished: bool) -> None:
        """Finalise the logger with the run's outcome."""
        self.logger.finalize("success" if finished else "failed")


def final_metrics(summary: Summary) -> dict[str, float]:
    """Return a run's timings and numeric metrics as one flat dict.

    The served read-out's metrics keep their names, such as "final_acc". Another read-out's are like "head/final_acc".
    """
    flat = {f"seconds/{name}": seconds for name, seconds in summary["seconds"].items()}
    for readout, metrics in summary["by_readout"].items():
        prefix = "" if readout == summary["readout"] else f"{readout}/"
        flat |= {prefix + name: value for name, value in metrics.items() if isinstance(value, float)}
    return flat
