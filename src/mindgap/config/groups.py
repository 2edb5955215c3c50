"""The folder of built-in configs, and the groups of options in it."""

from functools import cache
from pathlib import Path

from mindgap.support.errors import UserError

# The groups of which a run has exactly one option. A run stores the names of those options under `choices`.
SINGLE_CHOICE_GROUPS = (
    "strategy",
    "benchmark",
    "stream",
    "memory",
    "loss",
    "precondition",
    "schedule",
    "model",
    "optimizer",
)
# Every group that a user chooses from as GROUP=OPTION.
GROUPS = (*SINGLE_CHOICE_GROUPS, "protect", "parts", "readouts", "probes", "logger", "experiment")


@cache
def config_dir() -> Path:
    """Return the folder of built-in configs.

    In a checkout this is the checkout's own conf/, because the copy that an editable install makes goes stale.
    """
    package = Path(__file__).resolve().parents[1]
    checkout_conf = package.parents[1] / "conf"
    if package.parent.name == "src" and (checkout_conf / "config.yaml").exists():
        return checkout_conf
    return package / "conf"


def check_user_config_dir(folder: Path) -> None:
    """Raise if the user's `--config-dir` is not a folder, or holds a file that a built-in config would hide."""
    if not folder.is_dir():
        raise UserError(f"--config-dir: {folder} is not a folder.")
    if folder == config_dir():
        return
    for file in folder.glob("*/*.yaml"):
        if (config_dir() / file.relative_to(folder)).exists():
            raise UserError(f"{file} has the name of a built-in config, so Hydra would ignore it. Rename it.")
