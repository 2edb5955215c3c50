"""Mirroring a run to W&B. The run folder is the source of truth, so no failure here stops a run."""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mindgap.metrics.history import Row
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.environment import wandb_mode
from mindgap.training.observer import Observer

CONNECT_SECONDS = 15


class WandbMirror(Observer):
    """Logs what is new in the record, so a resumed run first catches up. `init` goes to `wandb.init`."""

    def __init__(self, record: Record, folder: Path, **init: Any) -> None:
        super().__init__(record)
        self.folder, self.init = folder, init
        self.run: Any = None
        self._rows_logged, self._next_step = 0, 0

    def prepare(self) -> None:
        with self._harmless():
            if wandb_mode() == "online":
                try:
                    self._start("online")
                    self._next_step = self.run.step  # a resumed run already has the steps before this one
                    return
                except Exception as error:
                    notice(f"W&B cannot be reached ({type(error).__name__}), so this run logs offline.")
            # An offline run cannot be resumed. Writing it anew keeps it to one run per job.
            for earlier in self.folder.glob(f"wandb/offline-run-*-{self.init['id']}"):
                shutil.rmtree(earlier)
            self._start("disabled" if wandb_mode() == "disabled" else "offline")

    def observe(self, step: int) -> None:
        if self.run is None or self._rows_logged == len(self.record.history):
            return
        by_step: dict[int, list[Row]] = {}
        for row in self.record.history[self._rows_logged :]:
            by_step.setdefault(row.step, []).append(row)
        self._rows_logged = len(self.record.history)
        with self._harmless():
            for look, rows in by_step.items():
                if look >= self._next_step:
                    self.run.log(self._accuracies(rows) | self.record.scalars.get(look, {}), step=look)

    def finish(self, summary: Summary | None, figures: list[Path], quiet: bool) -> None:
        """Close the run. Without a `summary`, it did not reach its end."""
        if self.run is None:
            return
        run = self.run
        with self._harmless():
            import wandb

            if summary:
                run.log({f"figures/{path.stem}": wandb.Image(str(path)) for path in figures})
                run.summary.update(_summary_fields(summary))
            hint = f"wandb sync {shlex.quote(str(Path(run.dir).parent))}" if run.offline else run.url
            if hint and summary and not quiet:
                notice(f"W&B: logged offline. To upload: {hint}" if run.offline else f"W&B: {hint}")
        with self._harmless():
            run.finish(exit_code=0 if summary else 1)

    def _start(self, mode: str) -> None:
        if mode != "online":
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        settings = wandb.Settings(
            silent=True, console="off", init_timeout=CONNECT_SECONDS, x_disable_stats=True, x_disable_meta=True
        )
        if "finish_timeout" in wandb.Settings.model_fields:
            settings.finish_timeout = 4 * CONNECT_SECONDS
        options: dict[str, Any] = {"mode": mode, "resume": "allow" if mode == "online" else None, **self.init}
        self.run = wandb.init(dir=self.folder, reinit="create_new", settings=settings, **options)

    def _accuracies(self, rows: list[Row]) -> dict[str, float]:
        values: dict[str, float] = {"task": rows[0].train_task}
        for readout in self.record.readouts:
            prefix = "acc" if readout == self.record.readouts[0] else f"acc_{readout}"
            own = {f"{prefix}/task_{r.eval_task}": 100 * r.correct / r.total for r in rows if r.readout == readout}
            values |= own | {f"{prefix}/mean": sum(own.values()) / len(own)}
        return values

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notice(f"W&B failed ({error}). The run goes on without it, and its folder holds everything.")
            run, self.run = self.run, None
            with suppress(Exception):
                run.finish(exit_code=1)


def _summary_fields(summary: Summary) -> dict[str, Any]:
    fields: dict[str, Any] = {"status": summary["status"], **{f"seconds/{k}": v for k, v in summary["seconds"].items()}}
    for readout, metrics in summary["by_readout"].items():
        prefix = "" if readout == summary["readout"] else f"{readout}/"
        fields |= {prefix + name: value for name, value in metrics.items() if isinstance(value, float)}
    return fields
