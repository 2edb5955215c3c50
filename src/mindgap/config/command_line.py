"""From what a user types to a `Composer` and its overrides."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hydra.types import RunMode
from omegaconf import OmegaConf

from mindgap.config.arguments import as_override, expand_model
from mindgap.config.composer import GROUPS, Composer, Overrides
from mindgap.support.console import say
from mindgap.support.errors import UserError
from mindgap.support.files import absolute
from mindgap.support.process import add_import_paths


def read_command_line(
    arguments: Sequence[str],
    *,
    multirun: bool = False,
    config_dir: str | Path | None = None,
    config_path: str | Path | None = None,
    config_name: str | None = None,
) -> tuple[Composer, list[str], bool]:
    """The composer, the overrides for it, and whether they ask for a sweep."""
    keys = [argument.lstrip("+").partition("=")[0] for argument in arguments]
    typed = list(zip(keys, arguments, strict=True))
    user_dir, main_dir = (absolute(folder) if folder else None for folder in (config_dir, config_path))
    search = [argument for key, argument in typed if key == "hydra.searchpath"]
    composer = Composer(user_dir, main_dir, (config_name or "config").removesuffix(".yaml"), search)
    add_import_paths(composer.import_paths)
    multirun |= "experiment" in keys or "hydra.mode=MULTIRUN" in arguments
    multirun |= bool(config_name or config_path) and composer.app.compose(()).hydra.hydra.mode is RunMode.MULTIRUN
    # Hydra refuses `+experiment=x`, a common habit, for a group that already has a default.
    plain = (argument.lstrip("+") if key in GROUPS else argument for key, argument in typed if argument not in search)
    return composer, [as_override(argument, multirun) for argument in plain], multirun


def answer_question(composer: Composer, overrides: list[str], flags: argparse.Namespace) -> bool:
    """If the flags ask about the app instead of running it, answer and return true."""
    if flags.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. The command that started a run also resumes it.")
    if (flags.package or flags.resolve) and not (flags.cfg or flags.help):
        raise UserError("--package and --resolve go with --cfg.")
    if flags.shell_completion or flags.hydra_help:
        composer.app.show(flags, overrides)
    elif flags.help or flags.cfg or flags.info:
        wishes = Overrides(expand_model(overrides))
        presets = composer.presets(wishes)
        cfg = composer.unchecked(wishes, presets)  # for its errors of one line, too
        if not flags.help:
            composer.app.show(flags, [*presets, *wishes.typed])
            return True
        say(flags.parser.format_help())
        for group in GROUPS:
            say(f"{group}: {', '.join(composer.app.options(group))}")
        say("\nSettings, for the parts chosen so far:\n")
        say(OmegaConf.to_yaml(cfg, resolve=flags.resolve))
    else:
        return False
    return True
