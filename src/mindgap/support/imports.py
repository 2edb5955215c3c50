"""Finding the user's own modules."""

import sys
from pathlib import Path


def add_import_paths(folders: list[Path]) -> None:
    """Let `_target_` name the user's modules, here and in a sweep's workers, without shadowing installed ones."""
    sys.path.extend([str(folder) for folder in folders if str(folder) not in sys.path])
