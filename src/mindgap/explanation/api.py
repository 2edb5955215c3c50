"""`mindgap.explain`, which repeats a finished run's training to find out why its accuracy dropped."""

from pathlib import Path
from typing import TYPE_CHECKING

from mindgap.config.groups import SINGLE_CHOICE_GROUPS
from mindgap.config.hydra_jobs import Job
from mindgap.config.overrides import Overrides, ResolvedConfig
from mindgap.config.settings import read_settings
from mindgap.deploy.update.api import rebuild_update_tasks
from mindgap.explanation.switch import choose_switch
from mindgap.metrics.history import curves_from_history
from mindgap.run.plan import Plan, Planner
from mindgap.run.results import run_title
from mindgap.run.trust import require_safe_targets
from mindgap.store.folder import EXPLANATION_FILES, RunFolder
from mindgap.store.predictions import verified_predictions
from mindgap.store.summary import OWN_LOOP, Summary, require_no_task_labels
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path
from mindgap.support.process import add_import_paths

if TYPE_CHECKING:
    from mindgap.explanation.findings import Findings

# The config groups that name code which is run when the training is repeated.
_GROUPS_WITH_CODE = {*SINGLE_CHOICE_GROUPS, "parts", "readouts", "protect"} - {"benchmark"}


def explain(
    folder: str | Path,
    switch: int | None = None,
    *,
    readout: str | None = None,
    out: str | Path | None = None,
    config_dir: str | Path | None = None,
    trust: bool = False,
) -> "Findings":
    """Find out why accuracy dropped after a switch between tasks, as the command `mindgap explain` does.

    It reports which classes dropped, which layers caused the drop, how the new task's gradient compares with that of
    replay, and whether the drop was a detour that training could have avoided. It writes the result as a page,
    `explain.html`, and its numbers as `explain.json`.

    Runs do not store the weights that this needs, so the training is repeated up to the end of the new task. That takes
    about as long as it did the first time. The run's data and initial weights have to be where they were, and for an
    update so does the run before it. Parts that were defined in a notebook work as long as they are still defined.

    Args:
        folder: The folder of a finished run or update.
        switch: Which switch to explain: K is the one from task K to task K + 1. By default, it is the one after which
            an earlier task's accuracy drops most.
        readout: Which of the run's read-outs (its ways of predicting) to examine, such as "head" for the live network
            that the optimizer trains. By default, it is the one that the run serves.
        out: The folder for the two files. By default, it is the run's folder.
        config_dir: The folder of your own plugins, if the run used any that are not in the working directory.
        trust: Whether to run any code that the run's config names. Set this only for a run whose origin you trust.

    Returns:
        The findings. Their `answer` and `points` give the result in words, and `kind` is "no gap", "read-out",
        "conflict", "new classes", "barrier" or "detour". The other attributes hold the numbers.

    Raises:
        UserError: If the folder is a Watcher's, a repair or a run that diverged; if the run has no such switch or
            read-out; if its data are missing or have changed; if its config names code that needs `trust`; or if a
            file that mindgap did not write would be replaced. Also if the repeated training differs from a recorded
            accuracy by more than 2 points, which can happen on another machine when the learning rate is high.

    Example:
        ```python
        import mindgap

        run = mindgap.train(["benchmark=split_mnist", "strategy=er", "tasks=2", "steps=10", "logger=none"])
        findings = mindgap.explain(run.folder)
        print(findings.answer)
        for point in findings.points:
            print("-", point)
        ```
    """
    run = RunFolder(absolute_path(folder))
    summary = run.require_summary()
    out_folder = absolute_path(out) if out else run.path
    _require_repeatable(run, summary)
    readout = readout or summary["readout"]
    if readout not in summary["by_readout"]:
        raise UserError(f"--readout {readout}: must be one of {', '.join(summary['by_readout'])}.")
    require_no_task_labels(summary, readout)
    foreign_files = RunFolder(out_folder).foreign_files(EXPLANATION_FILES)
    if foreign_files:
        raise UserError(
            f"{foreign_files[0]} was not written by mindgap, and would be replaced. Choose another folder with --out."
        )
    recorded = curves_from_history(run.history(), readout)
    chosen_switch = choose_switch(recorded, switch)
    served_before = _served_before_update(run, summary, readout)

    from mindgap.explanation.analysis import analyse_rerun  # these import torch
    from mindgap.explanation.page import write_pages
    from mindgap.explanation.rerun import Rerun
    from mindgap.models.devices import true_fp32
    from mindgap.run.api import preserve_process_state

    import_paths = [Path.cwd()]
    if config_dir:
        import_paths.append(absolute_path(config_dir))
    with preserve_process_state(), true_fp32():
        add_import_paths(import_paths)
        if not trust:
            groups = {name: summary["config"].get(name, {}) for name in sorted(_GROUPS_WITH_CODE)}
            require_safe_targets(groups, run.path, "If you trust it, add --trust.")
        rerun = Rerun(_rebuild_plan(run, summary), chosen_switch, readout, recorded, served_before)
        rerun.run()
        findings = analyse_rerun(rerun)
    write_pages(findings, run_title(summary).replace("\n", " "), out_folder)
    return findings


def _require_repeatable(run: RunFolder, summary: Summary) -> None:
    """Raise unless mindgap's own trainer made the run, and its training reached the end."""
    if summary["benchmark"] == OWN_LOOP:
        raise UserError(
            f"{run.path} was recorded by a Watcher. explain has to repeat the training, so it works only on runs that "
            "mindgap trained itself."
        )
    if "repair" in summary:
        raise UserError(f"{run.path} is a repair, which was not trained. Explain the update that it was made from.")
    if summary["status"] == "diverged":
        raise UserError(
            f"{run.path} diverged at step {summary['diverged_at']}. Train it again with a lower lr, or end it earlier "
            "with tasks=."
        )


def _served_before_update(run: RunFolder, summary: Summary, readout: str) -> list[str] | None:
    """Return the class that the model before an update predicted for each test example, or None if that does not apply.

    An update measures the drop of its served read-out from these predictions. Repeating the training cannot give them,
    because the earlier model may have had another read-out or another memory.
    """
    if "lineage" not in summary or readout != summary["readout"]:
        return None
    predictions = verified_predictions(run)
    if not predictions:
        raise UserError(
            f"{run / 'predictions.csv'} is missing. It holds what the model predicted before this update, which is "
            "where the drop is measured from. Copy the file again."
        )
    return [prediction.before for prediction in predictions]


def _rebuild_plan(run: RunFolder, summary: Summary) -> Plan:
    """Return the settings and the tasks with which to repeat a finished run's training."""
    # Another number of threads or kind of device would round differently.
    config = summary["config"] | {
        "threads": summary.get("threads"),
        "accelerator": "cpu" if summary.get("device") == "cpu" else "auto",
        "device": None,
        "compile": False,
    }
    is_update = "lineage" in summary
    try:
        sequence = rebuild_update_tasks(summary) if is_update else Planner().reload_tasks(run, summary)
    except UserError as error:
        raise UserError(f"{run.path} cannot be explained without repeating its training, but {error}") from error
    # There is no command line and no Hydra job, so only the settings are filled in.
    resolved = ResolvedConfig(read_settings(config), Overrides(()), [], [], Job({}, {}, []))
    return Plan(resolved, sequence, summary, [])
