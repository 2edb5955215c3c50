"""`mindgap compare`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindgap.cli.gate import add_gate_flags, deliver, read_gate_flags
from mindgap.deploy.gate.limits import KINDS
from mindgap.support.errors import UserError
from mindgap.support.files import absolute

if TYPE_CHECKING:
    from mindgap.deploy.gate.compare import Side


def parser(**options: Any) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(**options)
    flags.add_argument("old", type=absolute, metavar="OLD", help="a run, a checkpoint, or a table of id,prediction")
    flags.add_argument("new", type=absolute, metavar="NEW", help="the same for the model that is to replace it")
    flags.add_argument("data", type=absolute, metavar="DATA", help="labelled rows; for two tables, a table of id,label")
    flags.add_argument("overrides", nargs="*", metavar="key=value", help="as in train; old.key and new.key are for one")
    flags.add_argument("-o", "--out", type=absolute, metavar="DIR", default="comparison", help="default: comparison")
    add_gate_flags(flags, [name for name, kind in KINDS.items() if not kind.needs_update])
    return flags


def run(flags: argparse.Namespace) -> int:
    from mindgap.deploy.gate.compare import compare
    from mindgap.deploy.gate.pages import refuse_foreign_pages
    from mindgap.deploy.gate.prediction_tables import is_table

    def side(name: str, path: Path) -> "Side":
        from mindgap.config.command_line import read_command_line
        from mindgap.deploy.gate.compared_models import side_of_model  # imports torch

        composer, overrides, _ = read_command_line(flags.overrides, config_dir=flags.config_dir)
        return side_of_model(composer, overrides, flags.data, flags.trust, name, path)

    limits = read_gate_flags(flags)
    if flags.overrides and is_table(flags.old) and is_table(flags.new):
        raise UserError(f"{flags.overrides[0]}: settings are for models, and these are two tables.")
    if (flags.out / "run.json").exists():
        raise UserError(f"--out {flags.out} is a run, whose own check this would replace. Choose another folder.")
    refuse_foreign_pages(flags.out)
    return deliver(compare(flags.old, flags.new, flags.data, limits, side), flags, flags.out)
