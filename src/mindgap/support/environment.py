"""Settings that come from the environment."""

import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from platformdirs import user_cache_path


def offline() -> bool:
    """`MINDGAP_OFFLINE=1` means that nothing touches the network."""
    return os.environ.get("MINDGAP_OFFLINE", "").lower() not in ("", "0", "false", "no")


def data_root(configured: str | None) -> Path:
    return Path(configured or os.environ.get("MINDGAP_DATA") or user_cache_path("mindgap")).expanduser()


def wandb_mode() -> str:
    """Online only for a user who is logged in, because W&B would otherwise prompt or raise."""
    wanted = os.environ.get("WANDB_MODE", "online")
    if wanted == "disabled":
        return wanted
    return "online" if wanted == "online" and not offline() and _logged_in() else "offline"


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    for path in filter(None, (os.environ.get("NETRC"), Path.home() / ".netrc", Path.home() / "_netrc")):
        with suppress(OSError, netrc.NetrcParseError):
            return host in netrc.netrc(str(path)).hosts
    return False
