"""`mindgap update`."""

import argparse
from typing import Any

from mindgap.support.errors import UserError
from mindgap.support.files import absolute


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("run", type=absolute, metavar="RUN", help="the folder of a finished run or update")
    flags.add_argument("data", type=absolute, metavar="DATA", help="the new data: a folder, a list or an .npz file")
    flags.add_argument("overrides", nargs="*", metavar="key=value", help="settings that differ from RUN's")
    flags.add_argument("-o", "--out", type=absolute, metavar="NEXT", required=True, help="a new folder")
    flags.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of your own configs and modules")
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.config.command_line import read_command_line
    from mindgap.deploy.update.api import update
    from mindgap.run.results import show

    if not flags.data.exists():
        raise UserError(f"{flags.data} does not exist.")
    composer, overrides, _ = read_command_line(flags.overrides, config_dir=flags.config_dir)
    summary = update(composer, flags.run, flags.data, flags.out, overrides)
    show(summary, flags.out)
    return int(summary["status"] == "diverged")  # it left no model to go on from
