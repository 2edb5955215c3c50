"""Copying a run to a logger. The run folder is the source of truth, so no logger stops a run or changes it."""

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
from mindgap.store.identity import Flat
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.training.callbacks.base import StepCallback


class LoggerCallback(StepCallback):
    """Logs what is new in the record. It has no state to save: a resumed run catches up from the record."""

    def __init__(self, record: Record, name: str) -> None:
        super().__init__(record)
        self.name, self._working, self._rows_logged = name, False, 0

    def open(self) -> None:
        raise NotImplementedError

    def log_look(self, values: dict[str, float], step: int) -> None:
        raise NotImplementedError

    def log_results(self, summary: Summary, figures: list[Path], quiet: bool) -> None:
        raise NotImplementedError

    def close(self, finished: bool) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        self._working = True
        with self._harmless():
            self.open()

    def observe(self, step: int) -> None:
        if not self._working or self._rows_logged == len(self.record.history):
            return
        new_rows, self._rows_logged = self.record.history[self._rows_logged :], len(self.record.history)
        with self._harmless():
            for look, rows in groupby(new_rows, key=lambda row: row.step):
                self.log_look(self._accuracies(list(rows)) | self.record.scalars.get(look, {}), look)

    def finish(self, summary: Summary | None, figures: list[Path], quiet: bool) -> None:
        """Without a `summary`, the run did not reach its end."""
        if self._working:
            with self._harmless():
                if summary:
                    self.log_results(summary, figures, quiet)
                self.close(finished=summary is not None)

    def _accuracies(self, rows: list[HistoryRow]) -> dict[str, float]:
        values: dict[str, float] = {"task": rows[0].train_task}
        for readout in self.record.readouts:
            prefix = "acc" if readout == self.record.readouts[0] else f"acc_{readout}"
            own = {f"{prefix}/task_{r.eval_task}": 100 * r.correct / r.total for r in rows if r.readout == readout}
            values |= own | {f"{prefix}/mean": sum(own.values()) / len(own)}
        return values

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """A logger may fail, and may draw from the random streams that the model uses."""
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            yield
        except Exception as error:
            notice(f"{self.name} failed ({error}). The run goes on without it, and its folder holds everything.")
            self._working = False
            with suppress(Exception):
                self.close(finished=False)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])


class LightningLoggerCallback(LoggerCallback):
    """Any Lightning logger. None can say which steps it already has, so a resumed run sends them all again."""

    def __init__(self, record: Record, name: str, make_logger: Callable[[], Logger], settings: Flat) -> None:
        super().__init__(record, name)
        self.make_logger, self.settings, self._step = make_logger, settings, 0

    def open(self) -> None:
        self.logger = self.make_logger()
        self.logger.log_hyperparams(self.settings)

    def log_look(self, values: dict[str, float], step: int) -> None:
        self.logger.log_metrics(values, step)
        self.logger.save()
        self._step = step

    def log_results(self, summary: Summary, figures: list[Path], quiet: bool) -> None:
        results = final_metrics(summary) | {state: float(summary["status"] == state) for state in _BAD_STATES}
        # TensorBoard's table of runs shows settings only beside the metrics that they were logged with.
        if {"metrics", "step"} <= signature(self.logger.log_hyperparams).parameters.keys():
            self.logger.log_hyperparams(self.settings, metrics=results, step=self._step)
        else:
            self.logger.log_metrics(results, self._step)
        self.logger.save()

    def close(self, finished: bool) -> None:
        self.logger.finalize("success" if finished else "failed")


_BAD_STATES = ("collapsed", "diverged")


def final_metrics(summary: Summary) -> dict[str, float]:
    fields = {f"seconds/{name}": value for name, value in summary["seconds"].items()}
    for readout, metrics in summary["by_readout"].items():
        prefix = "" if readout == summary["readout"] else f"{readout}/"
        fields |= {prefix + name: value for name, value in metrics.items() if isinstance(value, float)}
    return fields
