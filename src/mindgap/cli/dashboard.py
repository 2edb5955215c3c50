"""`mindgap dashboard`."""

import argparse
import os
from importlib.util import find_spec
from typing import Any

from mindgap.support.console import say
from mindgap.support.environment import offline, wandb_mode
from mindgap.support.errors import UserError


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("--entity", help="your W&B user or team; default: the one you are logged in as")
    flags.add_argument("--project", default="mindgap")
    flags.add_argument("--tasks", type=int, default=4, help="how many tasks get a curve")
    flags.add_argument(
        "--dry-run", action="store_true", help="check the definition and list its panels, without saving"
    )
    return flags


def run(options: argparse.Namespace) -> int:
    if find_spec("wandb_workspaces") is None:
        raise UserError("The dashboard needs wandb-workspaces: pip install wandb-workspaces.")
    if options.tasks < 1:
        raise UserError(f"--tasks {options.tasks}: must be a whole number ≥ 1.")
    if not options.dry_run and wandb_mode() != "online":
        cause = (
            "MINDGAP_OFFLINE is set" if offline() else "you are not logged in (wandb login), or WANDB_MODE says offline"
        )
        raise UserError(f"W&B is out of reach: {cause}. --dry-run checks the dashboard without saving it.")
    if options.dry_run:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    from mindgap.report.workspace import workspace

    try:
        entity = options.entity or ("you" if options.dry_run else wandb.Api().default_entity)
        view = workspace(str(entity), options.project, options.tasks)
        for section in view.sections:
            say(f"{section.name}: {len(section.panels)} panels")
        say("The definition is valid, and was not saved." if options.dry_run else f"Dashboard: {view.save().url}")
    except wandb.Error as error:
        raise UserError(f"W&B refused the dashboard: {error}") from error
    return 0
