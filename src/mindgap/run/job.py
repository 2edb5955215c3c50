"""One run in one folder: reuse it, resume it or start it."""

import os
import time
from pathlib import Path
from typing import Any

from mindgap.config.composer import Composer, ResolvedConfig
from mindgap.config.hydra_app import resolving
from mindgap.config.hydra_jobs import run_job
from mindgap.run.init_from import init_files
from mindgap.run.plan import Plan, Planner
from mindgap.store.folder import RESULTS, RunFolder
from mindgap.store.identity import INPUTS, changed_inputs, differences
from mindgap.store.summary import Summary
from mindgap.support.console import notice
from mindgap.support.errors import Interrupted, UserError
from mindgap.support.files import write_json
from mindgap.support.process import offline


def run_request(
    composer: Composer, request: ResolvedConfig, path: Path | None = None, *, configure_logging: bool = True
) -> tuple[Summary, RunFolder]:
    """A single run, as a job of Hydra's: in `path`, or else in `hydra.run.dir`."""
    with resolving(cfg := composer.hydra_config(request)):
        path = path or Path(cfg.hydra.run.dir).absolute()
    plan, folder = Planner().place(composer, request, path)
    return run_plan(composer, plan, folder, cfg if plan.request is request else None, configure_logging), folder


def run_plan(
    composer: Composer, plan: Plan, folder: RunFolder, cfg: Any = None, configure_logging: bool = True
) -> Summary:
    """`cfg` is the plan's `Composer.hydra_config`, if that is at hand."""
    for note in plan.notes:
        notice(note)
    with folder.locked(wait=False):
        lacks_checkpoint = (folder / "run.json").exists() and not (folder / "checkpoint.pt").exists()
        lacks_checkpoint &= folder.state() == "unfinished"
        if summary := reconcile(plan, folder):
            other = " by another version of mindgap" if made_by_other_version(summary, plan) else ""
            notice(f"This run was already made{other}. To run it again, delete its folder.")
            return summary
        if lacks_checkpoint:
            notice(f"{folder.path} has run.json but no checkpoint.pt, so the run starts from its beginning.")
        cfg = cfg or composer.hydra_config(plan.request)
        run_job(lambda: execute(plan, folder)["metrics"], cfg, folder.path, configure_logging)
        return folder.finished()


def reconcile(plan: Plan, folder: RunFolder) -> Summary | None:
    """Return the summary of a run that can be reused. Otherwise make the locked folder ready for `plan`."""
    if earlier := folder.description():
        if changes := differences(earlier, plan.description):
            raise UserError(f"{folder.path} holds another run: {'; '.join(changes[:4])}. Choose another folder.")
        if any(file == folder / name for file in init_files(plan.settings) for name in RESULTS):
            raise UserError(f"init={plan.settings.init} is this run's own result. Choose another folder.")
        reasons = [f"{INPUTS[key]} changed" for key in changed_inputs(earlier, plan.description)]
        # A probe has to watch the training, so the same training is repeated for it.
        reasons += [
            f"{name} was not probed" for name in plan.settings.probes if name not in earlier["config"]["probes"]
        ]
        then, now = (run["fingerprints"].get("probes", {}) for run in (earlier, plan.description))
        reasons += [f"the probe {name} changed" for name in sorted(then.keys() & now.keys()) if then[name] != now[name]]
        if reasons:
            notice(f"Running again, because {' and '.join(reasons)}. The earlier run is now in {folder.supersede()}.")
    (folder / "error.txt").unlink(missing_ok=True)
    if summary := folder.summary():
        folder.history()  # raises if it is not whole
        return summary
    if any((folder / name).exists() for name in RESULTS):
        notice(f"Files that the run would replace are now in {folder.supersede(RESULTS)}.")
    description = plan.description.copy()
    if unfinished := folder.description():
        description["id"] = unfinished["id"]
    write_json(folder / "run.json", description)
    return None


def made_by_other_version(summary: Summary, plan: Plan) -> bool:
    return summary["fingerprints"]["code"] != plan.description["fingerprints"]["code"]


def execute(plan: Plan, folder: RunFolder, stop_file: Path | None = None) -> Summary:
    """Train in a folder that the caller has locked and reconciled."""
    started = time.perf_counter()
    (folder / "progress.json").write_text("{}")
    if offline():
        os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        from mindgap.run.fit import fit  # torch and Lightning take seconds to import

        return fit(plan, folder, started=started, stop_file=stop_file)
    except Interrupted:
        raise
    except Exception as error:
        folder.record_failure(error)
        raise
