"""Settings that come from the environment."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def offline() -> bool:
    """`MINDGAP_OFFLINE=1` means that nothing touches the network."""
    return os.environ.get("MINDGAP_OFFLINE", "").lower() not in ("", "0", "false", "no")


def data_root(configured: str | None) -> Path:
    return Path(configured or os.environ.get("MINDGAP_DATA") or user_cache_path("mindgap")).expanduser()
