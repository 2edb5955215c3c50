"""Turns the arguments of `mindgap train` into a `Composer` and its overrides, and handles flags such as `--help`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hydra.types import RunMode
from omegaconf import OmegaConf

from mindgap.config.arguments import expand_model, quote_free_text
from mindgap.config.composer import Composer
from mindgap.config.groups import GROUPS
from mindgap.config.overrides import Overrides
from mindgap.support.console import say
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path
from mindgap.support.process import add_import_paths


def read_command_line(
    arguments: Sequence[str],
    *,
    multirun: bool = False,
    config_dir: str | Path | None = None,
    config_path: str | Path | None = None,
    config_name: str | None = None,
) -> tuple[Composer, list[str], bool]:
    """Prepare `key=value` arguments for composing, and make the user's config folders importable.

    The keyword arguments are the values of Hydra's flags of the same names.

    Returns:
        A composer for the user's config folders, the overrides in Hydra's grammar, and whether they ask for a sweep.
    """
    search_path_overrides = [argument for argument in arguments if _key_of(argument) == "hydra.searchpath"]
    composer = Composer(
        user_dir=absolute_path(config_dir) if config_dir else None,
        main_dir=absolute_path(config_path) if config_path else None,
        name=(config_name or "config").removesuffix(".yaml"),
        search_path_overrides=search_path_overrides,
    )
    add_import_paths(composer.import_paths)

    if "hydra.mode=MULTIRUN" in arguments or any(_key_of(argument) == "experiment" for argument in arguments):
        multirun = True
    has_custom_primary_config = bool(config_name or config_path)
    if has_custom_primary_config and composer.app.compose(()).hydra.hydra.mode is RunMode.MULTIRUN:
        multirun = True

    overrides = []
    for argument in arguments:
        if argument in search_path_overrides:
            continue
        if _key_of(argument) in GROUPS:
            # `+experiment=x` is a common habit, which Hydra refuses for a group that already has a default.
            argument = argument.lstrip("+")
        overrides.append(quote_free_text(argument, multirun))
    return composer, overrides, multirun


def _key_of(argument: str) -> str:
    """Return the key of an argument such as `key=value` or `+key=value`."""
    return argument.lstrip("+").partition("=")[0]


def print_requested_info(composer: Composer, overrides: list[str], flags: argparse.Namespace) -> bool:
    """Print what a flag such as `--help`, `--cfg` or `--info` asks for, and return whether there was such a flag.

    Raises:
        UserError: If a flag is not supported, or has no effect without another.
    """
    if flags.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. The command that started a run also resumes it.")
    if (flags.package or flags.resolve) and not (flags.cfg or flags.help):
        raise UserError("--package and --resolve only change what --cfg prints. Add --cfg job.")
    if flags.shell_completion or flags.hydra_help:
        composer.app.print_info(flags, overrides)
        return True
    if not (flags.help or flags.cfg or flags.info):
        return False

    user_overrides = Overrides(expand_model(overrides))
    presets = composer.presets(user_overrides)
    # --cfg and --info do not use this config, but composing it reports a mistake in one line, which Hydra would not.
    cfg = composer.compose_unvalidated(user_overrides, presets)
    if flags.help:
        say(flags.parser.format_help())
        say("Groups and their options. Choose one as GROUP=OPTION:")
        for group in GROUPS:
            say(f"  {group}: {', '.join(composer.app.options(group))}")
        say("\nSettings, with the options chosen so far. docs/reference/settings.md describes each one:\n")
        say(OmegaConf.to_yaml(cfg, resolve=flags.resolve))
    else:
        composer.app.print_info(flags, [*presets, *user_overrides.command_line])
    return True
