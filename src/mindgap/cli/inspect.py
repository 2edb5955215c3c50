"""`mindgap inspect`."""

import argparse
from pathlib import Path
from typing import Any

from mindgap.config.command_line import read_command_line
from mindgap.run.init_from import request_run
from mindgap.run.plan import Planner
from mindgap.run.preview import preview
from mindgap.support.files import absolute


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    flags.add_argument("-cd", "--config-dir", metavar="DIR", help="a folder of your own configs and modules")
    flags.add_argument("-cn", "--config-name", metavar="NAME", help="your own primary config")
    flags.add_argument("-o", "--out", type=Path, default="outputs/inspect.png", help="where to save the picture")
    return flags


def run(flags: argparse.Namespace) -> int:
    composer, overrides, _ = read_command_line(
        flags.overrides, config_dir=flags.config_dir, config_name=flags.config_name
    )
    preview(Planner().plan(request_run(composer, overrides)), absolute(flags.out))
    return 0
