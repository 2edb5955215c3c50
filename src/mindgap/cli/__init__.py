"""The `mindgap` command, with one module for each sub-command.

Each such module has `build_parser(name, summary)` and `run(flags)`, which returns the exit code. Modules that load
torch or matplotlib are imported inside `run`, so that `--help` and mistakes are reported quickly.
scripts/generate_reference.py turns the parsers into docs/reference/commands.md.
"""
