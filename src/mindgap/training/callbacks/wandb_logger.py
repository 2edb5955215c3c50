"""Copying a run to W&B: online for a user who is logged in and wants that, and otherwise offline."""

import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindgap.store.identity import Flat
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.wandb_session import wandb_settings, why_no_uploads
from mindgap.training.callbacks.logger import LoggerCallback, final_metrics

MAX_IDS = 20
_CLIENT: dict[str, Any] = {"init_timeout": 15, "finish_timeout": 60, "silent": True, "console": "off"}
_CLIENT |= {"x_disable_stats": True, "x_disable_meta": True}
_SETTING_OF = {"group": "run_group", "name": "run_name", "job_type": "run_job_type"}  # by argument of `wandb.init`


class WandbLoggerCallback(LoggerCallback):
    """`chosen` and `defaults` hold arguments of `wandb.init`. W&B's own settings rank between the two.

    A `private` run logs offline, whoever is logged in."""

    def __init__(
        self,
        record: Record,
        folder: Path,
        run_id: str,
        settings: Flat,
        chosen: Mapping[str, str],
        defaults: Mapping[str, str],
        launched_in: Path,
        private: bool = False,
    ) -> None:
        super().__init__(record, "W&B")
        self.folder, self.run_id, self.settings, self.chosen, self.defaults = folder, run_id, settings, chosen, defaults
        self.launched_in, self.private, self._next_step = launched_in, private, 0
        self.run: Any = None

    def open(self) -> None:
        own = wandb_settings(self.launched_in)
        if own.mode == "disabled":
            return
        users = {key: getattr(own, _SETTING_OF.get(key, key)) for key in ("project", "entity", *_SETTING_OF)}
        self._options = {**self.defaults, **{key: value for key, value in users.items() if value}, **self.chosen}
        try:
            if not self.private and why_no_uploads(own) is None:
                self._start(mode="online", resume="allow")
                self._next_step = self.run.step  # a resumed run already has the steps before this one
        except Exception as error:
            notice(f"W&B cannot be reached, so this run logs offline. {error}")
        if self.run is None:
            self._start(mode="offline")

    def _start(self, **options: Any) -> None:
        """W&B refuses the id of a deleted run, and one that failed to start in this process. Trying the others in one
        order finds the same run at each resume."""
        import wandb

        options |= {"dir": self.folder, "config": self.settings, "reinit": "create_new", **self._options}
        for number in range(1, MAX_IDS + 1):
            # An offline run cannot be resumed. Writing it anew keeps it to one run per job.
            for earlier in self.folder.glob(f"wandb/offline-run-*-{self.run_id}*"):
                shutil.rmtree(earlier)
            try:
                run_id = self.run_id + f"-{number}" * (number > 1)
                self.run = wandb.init(id=run_id, settings=wandb.Settings(**_CLIENT), **options)
                return
            except Exception as error:
                if number == MAX_IDS or not re.search("created and deleted|is in use", str(error)):
                    raise

    def log_look(self, values: dict[str, float], step: int) -> None:
        if self.run and step >= self._next_step:
            self.run.log(values, step=step)

    def log_results(self, summary: Summary, figures: list[Path], quiet: bool) -> None:
        if not (run := self.run):
            return
        import wandb

        run.summary.update({"status": summary["status"], **final_metrics(summary)})
        run.log({f"figures/{path.stem}": wandb.Image(str(path)) for path in figures if path.exists()})
        if not quiet:
            sync = f"logged offline. To upload: wandb sync {shlex.quote(str(Path(run.dir).parent))}"
            notice(f"W&B: {sync if run.offline else run.url}")

    def close(self, finished: bool) -> None:
        if self.run:
            self.run.finish(exit_code=0 if finished else 1)
