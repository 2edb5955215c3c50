"""`mindgap repair`."""

import argparse
from typing import Any

from mindgap.cli.gate import add_gate_flags, deliver, read_gate_flags
from mindgap.deploy.gate.limits import KINDS
from mindgap.support.files import absolute


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("run", type=absolute, metavar="RUN", help="the folder of an update")
    flags.add_argument("-o", "--out", type=absolute, metavar="NEXT", required=True, help="a new folder")
    add_gate_flags(flags, [name for name in KINDS if name != "max_dip"])
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.deploy.gate.pages import show
    from mindgap.deploy.gate.repair import repair  # imports torch

    judgement = repair(flags.run, flags.out, read_gate_flags(flags), flags.trust)
    if judgement.failures:
        show(judgement)
        return judgement.exit_code
    return deliver(judgement, flags, flags.out, flags.out)
