"""`mindgap dashboard`: save a Weights & Biases workspace for mindgap's runs."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mindgap.cli.parser import CommandParser, Example
from mindgap.support.console import say
from mindgap.support.errors import UserError
from mindgap.support.wandb_session import DEFAULT_PROJECT, wandb_settings, why_no_uploads

_EXAMPLES = (
    Example("Save the workspace for your team.", "mindgap dashboard --entity my-team --project mindgap"),
    Example("List its panels without contacting W&B.", "mindgap dashboard --dry-run"),
)
_DETAILS = (
    "The workspace shows each task's accuracy, the gap against the learning rate and LPR's strength, the trade-off "
    "between the drop and the final accuracy, and the probes. The command needs mindgap's `dashboard` extra.",
)


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap dashboard`."""
    parser = CommandParser(name, summary, examples=_EXAMPLES, details=_DETAILS)
    parser.add_argument(
        "--entity",
        metavar="NAME",
        help="Your W&B user or team. Default: `WANDB_ENTITY` or `wandb init`, or else your login.",
    )
    parser.add_argument(
        "--project",
        metavar="NAME",
        help=f"The W&B project. Default: `WANDB_PROJECT` or `wandb init`, or else `{DEFAULT_PROJECT}`.",
    )
    parser.add_argument(
        "--tasks", type=int, default=4, metavar="N", help="The number of tasks that get an accuracy curve. Default: 4."
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Check the workspace's definition and list its panels, without saving it.",
    )
    return parser


def run(flags: argparse.Namespace) -> int:
    """Check the flags and create the workspace. Any error of the W&B client becomes a `UserError`."""
    if find_spec("wandb_workspaces") is None:
        raise UserError("The dashboard needs the package wandb-workspaces. Run: pip install wandb-workspaces")
    if flags.tasks < 1:
        raise UserError(f"--tasks {flags.tasks}: must be a whole number ≥ 1.")
    client_settings = wandb_settings(Path.cwd())
    try:
        _create_workspace(flags, client_settings)
    except UserError:
        raise
    except Exception as error:  # The client's errors have no common base class.
        raise UserError(f"W&B refused the dashboard: {error}") from error
    return 0


def _create_workspace(flags: argparse.Namespace, client_settings: Any) -> None:
    """Build the workspace and list its sections. Unless this is a dry run, save it and print its address."""
    import wandb

    from mindgap.report.workspace import build_workspace

    entity = flags.entity or client_settings.entity
    project = flags.project or client_settings.project or DEFAULT_PROJECT
    if flags.dry_run:
        entity = entity or "you"  # Asking for the login's entity would need the network.
    else:
        obstacle = why_no_uploads(client_settings)
        if obstacle:
            raise UserError(f"W&B is out of reach: {obstacle}. --dry-run checks the dashboard without saving it.")
        entity = entity or wandb.Api().default_entity

    dashboard = build_workspace(str(entity), project, flags.tasks)
    for section in dashboard.sections:
        say(f"{section.name}: {len(section.panels)} panels")
    if flags.dry_run:
        say("The definition is valid, and was not saved.")
    else:
        say(f"Dashboard: {dashboard.save().url}")
