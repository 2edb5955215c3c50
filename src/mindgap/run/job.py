"""Carry out one run in one folder: reuse its results, resume it, or start it."""

import os
import time
from pathlib import Path
from typing import Any

from mindgap.config.composer import Composer
from mindgap.config.hydra_app import use_hydra_config
from mindgap.config.hydra_jobs import run_job
from mindgap.config.overrides import ResolvedConfig
from mindgap.run.init_from import init_files
from mindgap.run.plan import Plan, Planner
from mindgap.store.folder import RESULT_FILES, RunFolder
from mindgap.store.identity import INPUT_DESCRIPTIONS, changed_inputs, describe_conflicts
from mindgap.store.migrations import is_too_old_to_reuse
from mindgap.store.summary import Description, Summary
from mindgap.support.console import notice
from mindgap.support.errors import Interrupted, UserError
from mindgap.support.files import write_json
from mindgap.support.process import offline
from mindgap.support.wandb_session import is_agent_trial

_MAX_CONFLICTS_SHOWN = 4


def run_config(
    composer: Composer, resolved: ResolvedConfig, path: Path | None = None, *, configure_logging: bool = True
) -> tuple[Summary, RunFolder]:
    """Plan and carry out a single run, and return its summary and its folder.

    Args:
        composer: The composer that resolved the config.
        resolved: The run's config.
        path: The run's folder. By default it is `hydra.run.dir`.
        configure_logging: Whether Hydra may set up Python's `logging`, as it does for a command.
    """
    hydra_config = composer.hydra_config(resolved)
    with use_hydra_config(hydra_config):
        path = path or Path(hydra_config.hydra.run.dir).absolute()
    plan, folder = Planner().plan_and_locate(composer, resolved, path)
    if plan.resolved_config is not resolved:  # A stored run continues with the defaults that it began with.
        hydra_config = composer.hydra_config(plan.resolved_config)
    return run_plan(composer, plan, folder, hydra_config, configure_logging), folder


def run_plan(
    composer: Composer, plan: Plan, folder: RunFolder, hydra_config: Any = None, configure_logging: bool = True
) -> Summary:
    """Train as a Hydra job in `folder`, unless that already has this run's results, and return the summary.

    Args:
        composer: The composer that resolved the plan's config.
        plan: The run's settings and tasks.
        folder: The run's folder.
        hydra_config: The result of `composer.hydra_config(plan.resolved_config)`, if the caller has it already.
        configure_logging: Whether Hydra may set up Python's `logging`, as it does for a command.
    """
    for note in plan.notes:
        notice(note)
    with folder.locked(wait=False):
        was_started = (folder / "run.json").exists() and folder.state() == "unfinished"
        lacks_checkpoint = was_started and not (folder / "checkpoint.pt").exists()

        if summary := reuse_or_prepare(plan, folder):
            by_whom = " by another version of mindgap" if made_by_other_version(summary, plan) else ""
            notice(f"This run was already made{by_whom}. To run it again, delete its folder.")
            if is_agent_trial() and plan.settings.logger == "wandb":  # W&B's sweep waits for this trial's metrics.
                from mindgap.run.loggers import log_stored_results  # This imports Lightning.

                log_stored_results(plan.settings, plan.description, summary, folder)
            return summary

        if lacks_checkpoint:
            notice(f"{folder.path} has run.json but no checkpoint.pt, so the run starts from its beginning.")
        hydra_config = hydra_config or composer.hydra_config(plan.resolved_config)
        run_job(lambda: train_in_folder(plan, folder)["metrics"], hydra_config, folder.path, configure_logging)
        return folder.require_summary()


def reuse_or_prepare(plan: Plan, folder: RunFolder) -> Summary | None:
    """Return the folder's summary if its results can be reused. Otherwise prepare it for training, and return None.

    Preparing writes `run.json`, and moves outdated results to `superseded/`. The checkpoint of the same run is left in
    place, so training will resume from it. The caller must hold the folder's lock.

    Raises:
        UserError: The folder holds a different run.
    """
    if stored := folder.description():
        _require_replaceable(stored, plan, folder)
        if reasons := _reasons_to_train_again(stored, plan):
            moved_to = folder.supersede()
            notice(f"Running again, because {' and '.join(reasons)}. The earlier run is now in {moved_to}.")
    (folder / "error.txt").unlink(missing_ok=True)

    if summary := folder.summary():
        folder.history()  # This raises if history.csv is incomplete.
        return summary

    if any((folder / name).exists() for name in RESULT_FILES):
        moved_to = folder.supersede(RESULT_FILES)
        notice(f"Files that the run would replace are now in {moved_to}.")
    description = plan.description.copy()
    if unfinished := folder.description():
        description["id"] = unfinished["id"]
    write_json(folder / "run.json", description)
    return None


def _require_replaceable(stored: Description, plan: Plan, folder: RunFolder) -> None:
    """Raise unless the planned run may reuse, resume or replace the run that is `stored` in the folder."""
    if conflicts := describe_conflicts(stored, plan.description):
        shown = "; ".join(conflicts[:_MAX_CONFLICTS_SHOWN])
        raise UserError(f"{folder.path} holds another run: {shown}. Choose another folder.")
    result_files = [folder / name for name in RESULT_FILES]
    if any(file in result_files for file in init_files(plan.settings)):
        raise UserError(f"init={plan.settings.init} is this run's own result. Choose another folder.")
    # A finished update may be deployed, or be the start of later updates, so it is never trained again in its place.
    if "lineage" in stored and is_too_old_to_reuse(stored):
        raise UserError(
            f"{folder.path} holds an update that mindgap {stored['mindgap']} made, which is too old to reuse and may "
            "be in use. Choose another folder."
        )


def _reasons_to_train_again(stored: Description, plan: Plan) -> list[str]:
    """Return a phrase for each reason why a stored run cannot stand in for the planned one. Usually there are none."""
    if is_too_old_to_reuse(stored):
        return [f"the results of mindgap {stored['mindgap']} are too old to reuse"]
    reasons = [f"{INPUT_DESCRIPTIONS[key]} changed" for key in changed_inputs(stored, plan.description)]

    # A probe has to watch the training, so the same training is repeated for a new or an edited one.
    for name in plan.settings.probes:
        if name not in stored["config"]["probes"]:
            reasons.append(f"the probe {name} was added")
    stored_hashes = stored["fingerprints"].get("probes", {})
    planned_hashes = plan.description["fingerprints"].get("probes", {})
    for name in sorted(stored_hashes.keys() & planned_hashes.keys()):
        if stored_hashes[name] != planned_hashes[name]:
            reasons.append(f"the probe {name} changed")
    return reasons


def made_by_other_version(summary: Summary, plan: Plan) -> bool:
    """Return whether mindgap's source code has changed since the finished run was made."""
    return summary["fingerprints"]["code"] != plan.description["fingerprints"]["code"]


def train_in_folder(plan: Plan, folder: RunFolder, stop_file: Path | None = None) -> Summary:
    """Call `fit` in a folder that the caller has locked and prepared, and record any failure in `error.txt`.

    A job of a sweep passes `stop_file`, whose existence tells it to save a checkpoint and stop.
    """
    started = time.perf_counter()
    (folder / "progress.json").write_text("{}")  # From here on, the folder's state is "running".
    if offline():
        os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        from mindgap.run.fit import fit  # torch and Lightning take seconds to import.

        return fit(plan, folder, started=started, stop_file=stop_file)
    except Interrupted:
        raise
    except Exception as error:
        folder.record_failure(error)
        raise
