"""`mindgap train`: train one run, or a sweep of runs."""

import argparse

from mindgap.cli.parser import CommandParser, Example
from mindgap.config.command_line import print_requested_info, read_command_line
from mindgap.config.hydra_app import hydra_flags

_EXAMPLES = (
    Example("Train with LPR on Rotated MNIST.", "mindgap train strategy=lpr lr=0.5 omega=0.01"),
    Example("Train on your own folder of images.", "mindgap train benchmark=folder data.path=photos strategy=steady"),
    Example("Sweep two strategies over three seeds.", "mindgap train -m strategy=joint,lpr seed=0,1,2"),
)
_DETAILS = (
    "A run writes a folder under `outputs/`, or the one that `hydra.run.dir` names. A sweep writes to `multirun/`, and "
    "ends with a report. If you stop either, the same command resumes it. A finished run is reused if its settings, "
    "its data and your code are the same.",
)
_EXIT_CODES = {
    0: "The run finished, even if it collapsed or diverged.",
    1: "A job of the sweep failed.",
    124: "The run reached `max_time`, and saved a checkpoint.",
    130: "The sweep reached `max_time`, or the command was stopped by Ctrl-C.",
}

# The flags are Hydra's. These are their descriptions, in the order in which the help lists them.
_FLAG_HELP = {
    "overrides": "Settings and options to change, such as `lr=0.5` or `strategy=lpr`. `+key=value` adds a key, and "
    "`~key` removes one. Paths need no inner quotes.",
    "help": "Show this help, the options of each group, and the settings that the given overrides lead to.",
    "multirun": "Run a sweep: one run for each combination of comma-separated values. `experiment=NAME` implies it.",
    "config_dir": "A folder with your own configs and modules.",
    "config_name": "The name of your own primary config. It should start with `defaults: [config, _self_]`.",
    "config_path": "A folder with your own primary config. Its files win over the built-in ones.",
    "cfg": "Print the config in place of training: the run's settings (job), Hydra's own (hydra), or both (all).",
    "package": "With --cfg, print only this section of the config, such as `eval`.",
    "resolve": "With --cfg, replace each `${...}` by its value.",
    "info": "Print how Hydra finds and composes the configs, in place of training.",
    "shell_completion": None,  # keeps the description that `hydra_flags` gives it
    "hydra_help": "Show Hydra's own help.",
    "version": "Show Hydra's version and exit.",
    "run": "Accepted because Hydra has it, but it has no effect. A single run is the default.",
    "experimental_rerun": "Not supported. Repeat the original command, which resumes the run.",
}
_VALUE_NAMES = {
    "overrides": "key=value",
    "config_dir": "DIR",
    "config_name": "NAME",
    "config_path": "DIR",
    "package": "KEY",
    "experimental_rerun": "FILE",
}


def build_parser(name: str, summary: str) -> CommandParser:
    """Return the parser of `mindgap train`, which has Hydra's flags with mindgap's descriptions."""
    hydra_parser = hydra_flags()
    position = {flag: index for index, flag in enumerate(_FLAG_HELP)}
    hydra_parser._actions.sort(key=lambda action: position.get(action.dest, len(position)))
    for action in hydra_parser._actions:
        action.help = _FLAG_HELP.get(action.dest) or action.help
        action.metavar = _VALUE_NAMES.get(action.dest)

    parser = CommandParser(
        name, summary, examples=_EXAMPLES, details=_DETAILS, exit_codes=_EXIT_CODES, flags_from=hydra_parser
    )
    parser.set_defaults(parser=parser)  # `--help` is printed later, together with the composed settings.
    return parser


def run(flags: argparse.Namespace) -> int:
    """Train one run and print its results, or run a sweep, unless a flag only asks for information."""
    composer, overrides, is_sweep = read_command_line(
        flags.overrides,
        multirun=flags.multirun,
        config_dir=flags.config_dir,
        config_path=flags.config_path,
        config_name=flags.config_name,
    )
    if print_requested_info(composer, overrides, flags):
        return 0
    if is_sweep:
        from mindgap.run.sweep import sweep

        return sweep(composer, overrides)

    from mindgap.run.init_from import resolve_run_config
    from mindgap.run.job import run_config
    from mindgap.run.results import print_summary

    summary, folder = run_config(composer, resolve_run_config(composer, overrides))
    print_summary(summary, folder.path)
    return 0
