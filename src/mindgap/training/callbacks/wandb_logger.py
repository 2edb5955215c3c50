"""Copying a run's results to Weights & Biases (W&B): online for a user who is logged in, and otherwise offline."""

import re
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindgap.store.identity import FlatConfig
from mindgap.store.record import Record
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.wandb_session import is_agent_trial, wandb_settings, why_no_uploads
from mindgap.training.callbacks.logger import LoggerCallback, final_metrics

MAX_ID_ATTEMPTS = 20
_CLIENT_SETTINGS: dict[str, Any] = {
    "init_timeout": 15,
    "finish_timeout": 60,
    "silent": True,
    "console": "off",
    "x_disable_stats": True,
    "x_disable_meta": True,
}
# The attribute of `wandb.Settings` that corresponds to each argument of `wandb.init`.
_SETTING_BY_INIT_ARGUMENT = {
    "project": "project",
    "entity": "entity",
    "group": "run_group",
    "name": "run_name",
    "job_type": "run_job_type",
}


class WandbLoggerCallback(LoggerCallback):
    """Sends a run to W&B. If uploading is not possible or not wanted, it writes an offline run that can be synced.

    In a trial of `wandb agent`, W&B chooses the run's id, project and entity, and its sweep waits for the results.

    Args:
        record: The run's record.
        folder: The run's folder, in which W&B keeps its files.
        run_id: The run's id. W&B gets the same, so that a resumed run continues there too.
        settings: The run's settings, which become W&B's config.
        chosen: The arguments of `wandb.init` that the user set in mindgap's config. They override W&B's own settings.
        defaults: mindgap's default arguments of `wandb.init`. W&B's own settings, such as WANDB_PROJECT, override them.
        launched_in: The folder in which the command was started, which may hold W&B's own settings.
        private: Whether to log offline even if the user is logged in. A trial is uploaded all the same, but only its
            numbers: the settings and the figures, which have the names of the user's data, are left out.

    Attributes:
        run: W&B's run, or None if it has not started or W&B is disabled.
    """

    def __init__(
        self,
        record: Record,
        folder: Path,
        run_id: str,
        settings: FlatConfig,
        chosen: Mapping[str, str],
        defaults: Mapping[str, str],
        launched_in: Path,
        private: bool = False,
    ) -> None:
        super().__init__(record, "W&B")
        self.folder = folder
        self.run_id = run_id
        self.settings = settings
        self.chosen_arguments = chosen
        self.default_arguments = defaults
        self.launched_in = launched_in
        self.private = private
        self.run: Any = None
        self._first_unlogged_step = 0
        self._is_trial = is_agent_trial()
        self._is_callers_run = False

    def open(self) -> None:
        """Start W&B's run online if that is allowed and works, and otherwise offline. Do nothing if W&B is disabled."""
        user_settings = wandb_settings(self.launched_in)
        if user_settings.mode == "disabled":
            return
        if self._is_trial and self._join_callers_trial():
            return
        arguments = self._init_arguments(user_settings)
        if self._is_trial and (ignored := [key for key in ("project", "entity") if key in self.chosen_arguments]):
            notice(f"W&B's sweep decides where its runs go, so wandb.{ignored[0]} has no effect.")
        try:
            if (self._is_trial or not self.private) and why_no_uploads(user_settings) is None:
                self._start_run({"mode": "online", "resume": "allow", **arguments})
                self._first_unlogged_step = self.run.step  # A resumed run already has the steps before this one.
        except Exception as error:
            notice(f"W&B cannot be reached, so this run logs offline. {error}")
        if self.run is None:
            self._start_run({"mode": "offline", **arguments})

    def _join_callers_trial(self) -> bool:
        """Log to the trial's run if the caller has opened it, since a trial has only one. Return whether they have."""
        import wandb

        if wandb.run is None:
            return False
        self.run = wandb.run
        self._is_callers_run = True
        self._first_unlogged_step = self.run.step
        return True

    @property
    def _sends_only_numbers(self) -> bool:
        """Whether the run is uploaded for a sweep although its data are private."""
        return self._is_trial and self.private

    def _init_arguments(self, user_settings: Any) -> dict[str, Any]:
        """Return the arguments of `wandb.init`: the defaults, overridden by W&B's settings, and those by the config."""
        arguments: dict[str, Any] = {"dir": self.folder, "reinit": "create_new"}
        if not self._sends_only_numbers:
            arguments["config"] = self.settings
        arguments.update(self.default_arguments)
        for argument, setting in _SETTING_BY_INIT_ARGUMENT.items():
            if value := getattr(user_settings, setting):
                arguments[argument] = value
        arguments.update(self.chosen_arguments)
        return arguments

    def _start_run(self, arguments: dict[str, Any]) -> None:
        """Call `wandb.init` with the first id that W&B accepts, out of ID, ID-2, ID-3 and so on.

        W&B refuses the id of a deleted run, and one that failed to start in this process. Trying the others in a fixed
        order finds the same run at each resume.
        """
        import wandb

        for attempt in range(1, MAX_ID_ATTEMPTS + 1):
            # An offline run cannot be resumed. Writing it anew keeps it to one run per job.
            for offline_run in self.folder.glob(f"wandb/offline-run-*-{self.run_id}*"):
                shutil.rmtree(offline_run)
            run_id = self.run_id if attempt == 1 else f"{self.run_id}-{attempt}"
            try:
                self.run = wandb.init(id=run_id, settings=wandb.Settings(**_CLIENT_SETTINGS), **arguments)
                return
            except Exception as error:
                is_id_refused = re.search("created and deleted|is in use", str(error))
                if not is_id_refused or attempt == MAX_ID_ATTEMPTS:
                    raise

    def log_evaluation(self, values: dict[str, float], step: int) -> None:
        """Send the values of one evaluation, unless W&B already has that step."""
        if self.run and step >= self._first_unlogged_step:
            self.run.log(values, step=step)

    def log_results(self, summary: Summary, figures: list[Path], quiet: bool) -> None:
        """Send the final metrics and the figures. Unless `quiet`, say where the run is or how to upload it."""
        if not self.run:
            return
        import wandb

        self.run.summary.update({"status": summary["status"], **final_metrics(summary)})
        if self._is_trial:  # W&B asks that a sweep's metric is logged, and not only put into the summary.
            self.run.log(final_metrics(summary))
        if not self._sends_only_numbers:
            self.run.log({f"figures/{path.stem}": wandb.Image(str(path)) for path in figures if path.exists()})
        if quiet:
            return
        if self.run.offline:
            offline_folder = shlex.quote(str(Path(self.run.dir).parent))
            notice(f"W&B: logged offline. To upload: wandb sync {offline_folder}")
        else:
            notice(f"W&B: {self.run.url}")

    def close(self, finished: bool) -> None:
        """Finish W&B's run, and mark it as failed if the run did not reach its end."""
        if self.run and not self._is_callers_run:
            self.run.finish(exit_code=0 if finished else 1)
