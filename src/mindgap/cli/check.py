"""`mindgap check`."""

import argparse
import math
from contextlib import suppress
from typing import Any

from mindgap.cli.gate import add_gate_flags, deliver, read_gate_flags
from mindgap.deploy.gate.limits import KINDS
from mindgap.deploy.gate.measures import FLAG
from mindgap.deploy.gate.runs import check
from mindgap.support.errors import UserError
from mindgap.support.files import absolute


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("run", type=absolute, metavar="RUN", help="the folder of an update, a run or a Watcher")
    flags.add_argument("-o", "--out", type=absolute, metavar="DIR", help="where the three files go; default: RUN")
    add_gate_flags(flags, KINDS)
    meaning = "each earlier task's final drop in that measure, in its unit; default: loss=0.1 for a language model"
    flags.add_argument(FLAG, metavar="NAME=X|off", action="append", default=[], help=meaning)
    flags.add_argument("--no-explain", action="store_true", help="do not run the model after a failure")
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.deploy.gate.pages import refuse_foreign_pages  # imports matplotlib

    limits, out = read_gate_flags(flags), flags.out or flags.run
    refuse_foreign_pages(out)
    measure_limits = dict(map(_measure_limit, flags.max_measure_drop))
    return deliver(check(flags.run, limits, not flags.no_explain, flags.trust, measure_limits), flags, out, flags.run)


def _measure_limit(text: str) -> tuple[str, float | None]:
    name, _, limit = text.rpartition("=")
    if name and limit.lower() == "off":
        return name, None
    with suppress(ValueError):
        if name and 0 <= float(limit) < math.inf:
            return name, float(limit)
    raise UserError(f"{FLAG} {text}: must be a measure and a number ≥ 0, such as mse=0.1; or mse=off.")
