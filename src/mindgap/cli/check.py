"""`mindgap check`."""

import argparse
from typing import Any

from mindgap.deploy.check.judgement import KINDS, check, flag
from mindgap.support.console import say
from mindgap.support.errors import UserError
from mindgap.support.files import absolute
from mindgap.support.process import add_import_paths


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("run", type=absolute, metavar="RUN", help="the folder of an update, a run or a Watcher")
    for name, kind in KINDS.items():
        flags.add_argument(flag(name), type=float, metavar="X", help=kind.meaning)
    flags.add_argument("-o", "--out", type=absolute, metavar="DIR", help="where the three files go; default: RUN")
    flags.add_argument("--no-explain", action="store_true", help="do not run the model to explain a failure")
    flags.add_argument("-cd", "--config-dir", type=absolute, metavar="DIR", help="where your own model's module lies")
    flags.add_argument("--trust", action="store_true", help="let the explanation call the code that RUN names")
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.deploy.check.pages import refuse_foreign_pages, show, write_pages  # imports matplotlib

    limits = {name: limit for name in KINDS if (limit := getattr(flags, name)) is not None}
    for name, limit in limits.items():
        if not 0 <= limit <= 100:
            raise UserError(f"{flag(name)} {limit:g}: must be a number from 0 to 100.")
    add_import_paths([*filter(None, [flags.config_dir]), absolute(".")])
    out = flags.out or flags.run
    refuse_foreign_pages(out)
    judgement = check(flags.run, limits, explain=not flags.no_explain, trust=flags.trust)
    show(judgement)
    try:
        write_pages(judgement, out)
    except OSError as error:  # exit 1 would read as a failed update
        raise UserError(f"{out} cannot be written ({error.strerror}). Choose --out.") from error
    say(f"Details: {out / 'check.html'}")
    return int(not judgement.passed)
