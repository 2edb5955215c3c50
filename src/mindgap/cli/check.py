"""`mindgap check`."""

import argparse
from typing import Any

from mindgap.cli.gate import add_gate_flags, deliver, read_gate_flags
from mindgap.deploy.check.limits import KINDS
from mindgap.deploy.check.runs import check
from mindgap.support.files import absolute


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("run", type=absolute, metavar="RUN", help="the folder of an update, a run or a Watcher")
    flags.add_argument("-o", "--out", type=absolute, metavar="DIR", help="where the three files go; default: RUN")
    add_gate_flags(flags, KINDS)
    flags.add_argument("--no-explain", action="store_true", help="do not run the model after a failure")
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.deploy.check.pages import refuse_foreign_pages  # imports matplotlib

    limits, out = read_gate_flags(flags), flags.out or flags.run
    refuse_foreign_pages(out)
    return deliver(check(flags.run, limits, explain=not flags.no_explain, trust=flags.trust), flags, out, flags.run)
