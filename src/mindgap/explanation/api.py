"""`mindgap.explain`: from a run's folder to the plan that made it, and on to the page."""

from pathlib import Path
from typing import TYPE_CHECKING

from mindgap.config.composer import Overrides, ResolvedConfig
from mindgap.config.hydra_jobs import Job
from mindgap.config.plain import SLOTS
from mindgap.config.settings import read_settings
from mindgap.deploy.update.api import tasks_of_update
from mindgap.explanation.switch import choose_switch
from mindgap.metrics.history import curves
from mindgap.run.plan import Plan, Planner
from mindgap.run.results import title
from mindgap.run.trust import require_harmless
from mindgap.store.folder import EXPLANATIONS, RunFolder
from mindgap.store.summary import OWN_LOOP, Summary
from mindgap.support.errors import UserError
from mindgap.support.files import absolute
from mindgap.support.process import add_import_paths

if TYPE_CHECKING:
    from mindgap.explanation.findings import Findings

_TRAINING = {*SLOTS, "parts", "readouts", "protect"} - {"benchmark"}  # the groups whose code a replay runs


def explain(
    folder: str | Path,
    switch: int | None = None,
    *,
    readout: str | None = None,
    out: str | Path | None = None,
    config_dir: str | Path | None = None,
    trust: bool = False,
) -> "Findings":
    """`mindgap explain` in this process. What it returns has the page's `answer` and `points`, and its numbers."""
    run = RunFolder(absolute(folder))
    summary, target = run.finished(), absolute(out) if out else run.path
    if summary["benchmark"] == OWN_LOOP:
        raise UserError(
            f"{run.path} is a Watcher's. explain repeats a run's updates, so it needs one of mindgap's own."
        )
    if "repair" in summary:
        raise UserError(f"{run.path} is a repair, which took no updates. Explain the update that it was made from.")
    readout = readout or summary["readout"]
    if readout not in summary["by_readout"]:
        raise UserError(f"--readout {readout}: must be one of {', '.join(summary['by_readout'])}.")
    if summary["status"] == "diverged":
        raise UserError(
            f"{run.path} diverged at step {summary['diverged_at']}. Lower its lr, or end it earlier with tasks=."
        )
    for path in RunFolder(target).foreign(EXPLANATIONS):
        raise UserError(f"{path} is not mindgap's, and would be replaced. Choose a folder with --out.")
    recorded = curves(run.history(), readout)
    chosen = choose_switch(recorded, switch)

    from mindgap.explanation.findings import Findings  # these import torch
    from mindgap.explanation.page import write_pages
    from mindgap.explanation.replay import Replay
    from mindgap.run.api import leaving_the_process_as_it_was
    from mindgap.run.hardware import true_fp32

    with leaving_the_process_as_it_was(), true_fp32():
        add_import_paths([Path.cwd(), *([absolute(config_dir)] if config_dir else [])])
        if not trust:
            nodes = {slot: summary["config"].get(slot, {}) for slot in sorted(_TRAINING)}
            require_harmless(nodes, run.path, "If you trust it, add --trust.")
        replay = Replay(_plan(run, summary), chosen, readout, recorded)
        replay.run()
        findings = Findings.of(replay)
    write_pages(findings, " ".join(title(summary).split("\n")), target)
    return findings


def _plan(run: RunFolder, summary: Summary) -> Plan:
    """With the run's own threads and kind of device, since others round otherwise."""
    config = summary["config"] | {"threads": summary.get("threads"), "device": None, "compile": False}
    config["accelerator"] = "cpu" if summary.get("device") == "cpu" else "auto"
    try:
        sequence = tasks_of_update(summary) if "lineage" in summary else Planner().tasks_of(run, summary)
    except UserError as error:
        raise UserError(f"{run.path} cannot be explained without repeating its updates, and {error}") from error
    return Plan(ResolvedConfig(read_settings(config), Overrides(()), [], [], Job({}, {}, [])), sequence, summary, [])
