"""`mindgap export`."""

import argparse
from pathlib import Path
from typing import Any

from mindgap.support.console import say
from mindgap.support.files import absolute
from mindgap.support.process import add_import_paths


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("run", type=absolute, metavar="RUN", help="a finished run's folder")
    flags.add_argument("-o", "--out", type=absolute, metavar="FILE", required=True, help=".onnx, .pt2 or .safetensors")
    flags.add_argument("-cd", "--config-dir", type=absolute, metavar="DIR", help="the folder of your model's module")
    flags.add_argument("--trust", action="store_true", help="run whatever code the run's config names")
    flags.add_argument("--force", action="store_true", help="even if the run collapsed, or did not pass its last check")
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.deploy.export.api import export

    add_import_paths([*filter(None, [flags.config_dir]), Path.cwd()])
    say(export(flags.run, flags.out, trust=flags.trust, force=flags.force))
    return 0
