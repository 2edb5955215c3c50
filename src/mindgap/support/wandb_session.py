"""What the user has told W&B. Its own client reads the files and variables that say so."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from mindgap.support.process import offline

if TYPE_CHECKING:
    import wandb

DEFAULT_PROJECT = "mindgap"


def wandb_settings(folder: Path) -> "wandb.Settings":
    """Those that hold in `folder` now. W&B's session reads them only once, and a notebook may change them later."""
    # The session's helper process starts here, before it is known whether anything may leave this machine.
    if offline() or "WANDB_ERROR_REPORTING" not in os.environ:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    session = wandb.setup().settings
    now = session.model_copy(update={"quiet": True, "root_dir": os.environ.get("WANDB_DIR") or str(folder)})
    now.update_from_system_settings()
    now.update_from_env_vars(dict(os.environ))
    if now.mode != "disabled" and session.mode in ("offline", "dryrun", "disabled"):
        now.mode = session.mode
    return now


def why_no_uploads(settings: "wandb.Settings") -> str | None:
    """None only for a user who is logged in and has not switched uploads off. Raises if the login fails."""
    import wandb

    if offline():
        return "MINDGAP_OFFLINE is set"
    if settings.mode not in ("online", "shared"):
        return f"its mode is {settings.mode} (see `wandb online` and WANDB_MODE)"
    if wandb.run is not None:  # the caller's own, beside which W&B takes no login
        return "your open W&B run does not upload" if wandb.run.offline or wandb.run.disabled else None
    return None if wandb.login(prompt=False) else "you are not logged in (`wandb login`)"
