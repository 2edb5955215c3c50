"""`mindgap explain`."""

import argparse
from typing import Any

from mindgap.support.console import say
from mindgap.support.files import absolute


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("run", type=absolute, metavar="RUN", help="the folder of a run or an update")
    flags.add_argument("--switch", type=int, metavar="K", help="the one from task K to the next; default: the worst")
    flags.add_argument("--readout", help="such as head, for the live network; default: the one that is served")
    flags.add_argument("-o", "--out", type=absolute, metavar="DIR", help="where the two files go; default: RUN")
    flags.add_argument("--config-dir", metavar="DIR", help="the folder of the run's plugins")
    flags.add_argument("--trust", action="store_true", help="run whatever code the run's config names")
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.explanation.api import explain

    options = {name: getattr(flags, name) for name in ("readout", "out", "config_dir", "trust")}
    findings = explain(flags.run, flags.switch, **options)
    say("\n- ".join([findings.answer, *findings.points]))
    say(f"\nPage: {(flags.out or flags.run) / 'explain.html'}")
    return 0
