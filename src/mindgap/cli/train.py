"""`mindgap train`."""

import argparse
from typing import Any

from mindgap.config.command_line import answer_question, read_command_line
from mindgap.config.hydra_app import hydra_flags


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = hydra_flags()
    vars(flags).update(options)
    flags.set_defaults(parser=flags)
    return flags


def run(flags: argparse.Namespace) -> int:
    places = {name: getattr(flags, name) for name in ("config_dir", "config_path", "config_name")}
    composer, overrides, multirun = read_command_line(flags.overrides, multirun=flags.multirun, **places)
    if answer_question(composer, overrides, flags):
        return 0
    if multirun:
        from mindgap.run.sweep import sweep

        return sweep(composer, overrides)
    from mindgap.run.init_from import request_run
    from mindgap.run.job import run_request
    from mindgap.run.results import show

    summary, folder = run_request(composer, request_run(composer, overrides))
    show(summary, folder.path)
    return 0
