"""`mindgap dashboard`."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mindgap.support.console import say
from mindgap.support.errors import UserError
from mindgap.support.wandb_session import DEFAULT_PROJECT, wandb_settings, why_no_uploads


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("--entity", help="your W&B user or team; default: W&B's own setting, else your login's")
    flags.add_argument("--project", help=f"default: W&B's own setting, else {DEFAULT_PROJECT}")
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
    own = wandb_settings(Path.cwd())
    import wandb

    from mindgap.report.workspace import workspace

    try:
        if not options.dry_run and (cause := why_no_uploads(own)):
            raise UserError(f"W&B is out of reach: {cause}. --dry-run checks the dashboard without saving it.")
        entity = options.entity or own.entity or ("you" if options.dry_run else wandb.Api().default_entity)
        view = workspace(str(entity), options.project or own.project or DEFAULT_PROJECT, options.tasks)
        for section in view.sections:
            say(f"{section.name}: {len(section.panels)} panels")
        say("The definition is valid, and was not saved." if options.dry_run else f"Dashboard: {view.save().url}")
    except UserError:
        raise
    except Exception as error:  # the client's errors have no common base
        raise UserError(f"W&B refused the dashboard: {error}") from error
    return 0
