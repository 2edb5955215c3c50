"""The user's Weights & Biases (W&B) settings and login, as W&B's own client reads them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from mindgap.support.process import offline

if TYPE_CHECKING:
    import wandb

DEFAULT_PROJECT = "mindgap"


def is_agent_trial() -> bool:
    """Return whether `wandb agent` started this process, or called this function, for one trial of a W&B sweep."""
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def wandb_settings(folder: Path) -> "wandb.Settings":
    """Return the current W&B settings for a run that keeps its files in `folder`.

    W&B's session reads its files and environment variables only once. They are read again here, because a notebook
    may have changed them since.
    """
    # wandb.setup() starts a helper process before it is known whether anything may leave this machine.
    if offline() or "WANDB_ERROR_REPORTING" not in os.environ:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    session_settings = wandb.setup().settings
    root_dir = os.environ.get("WANDB_DIR") or str(folder)
    settings = session_settings.model_copy(update={"quiet": True, "root_dir": root_dir})
    settings.update_from_system_settings()
    settings.update_from_env_vars(dict(os.environ))
    # A session that was started without uploads stays that way.
    if settings.mode != "disabled" and session_settings.mode in ("offline", "dryrun", "disabled"):
        settings.mode = session_settings.mode
    return settings


def why_no_uploads(settings: "wandb.Settings") -> str | None:
    """Return the reason why nothing may be uploaded to W&B, as a clause for a message.

    The result is None only if the user is logged in and has not switched uploads off. If the login fails, W&B's error
    is raised.
    """
    import wandb

    if offline():
        return "MINDGAP_OFFLINE is set"
    if settings.mode not in ("online", "shared"):
        return f"its mode is {settings.mode} (see `wandb online` and WANDB_MODE)"
    if wandb.run is not None:  # The user has a run open, and W&B ignores a login while one is.
        return "your open W&B run does not upload" if wandb.run.offline or wandb.run.disabled else None
    return None if wandb.login(prompt=False) else "you are not logged in (`wandb login`)"
