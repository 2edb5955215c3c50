"""The generated reference pages are up to date, and describe every setting, option, flag and metric."""

import importlib.util
import shlex
import shutil

import pytest
from helpers import ROOT

from mindgap.cli.main import COMMANDS, build_command_parser, build_top_parser
from mindgap.config.command_line import read_command_line
from mindgap.config.composer import Composer
from mindgap.config.groups import GROUPS
from mindgap.config.recipes import CASE_DESCRIPTIONS, which_cases_hold
from mindgap.config.validation import COMPONENT_ARGUMENT_TYPES
from mindgap.metrics import glossary
from mindgap.metrics.accuracy import Metrics
from mindgap.metrics.measures import MeasureSummary
from mindgap.metrics.search import SearchSummary
from mindgap.run.grid import expand_sweep

spec = importlib.util.spec_from_file_location("generate_reference", ROOT / "scripts" / "generate_reference.py")
generator = importlib.util.module_from_spec(spec)
spec.loader.exec_module(generator)


def committed(name):
    return (generator.PAGES / name).read_text("utf-8")


@pytest.mark.parametrize("name", generator.BUILDERS)
def test_the_committed_page_is_up_to_date(name):
    assert committed(name) == generator.BUILDERS[name](), "Run: python scripts/generate_reference.py"


def test_every_setting_is_on_the_page():
    sections = {"choices", "eval", "data", "wandb", "sweep", "tune", "tune.space"}
    keys = {*generator.setting_descriptions(), *COMPONENT_ARGUMENT_TYPES} - sections
    assert [key for key in sorted(keys) if f"`{key}`" not in committed("settings.md")] == []


def test_every_group_is_on_the_page():
    assert {folder.name for folder in (ROOT / "conf").iterdir() if folder.is_dir()} == {*GROUPS, "hydra", "recipes"}


def test_every_recipe_case_is_described():
    cases = which_cases_hold(Composer().resolve_config([]).settings.config, (), None, False)
    assert set(CASE_DESCRIPTIONS) == set(cases)


def test_every_stored_metric_is_defined():
    assert set(glossary.METRIC_DEFINITIONS) == set(Metrics.__annotations__)
    assert set(glossary.MEASURE_SUMMARY_KEYS) == set(MeasureSummary.__annotations__)
    assert set(glossary.SEARCH_SUMMARY_KEYS) == set(SearchSummary.__annotations__)


@pytest.mark.parametrize(
    ("file", "text", "culprit"),
    [
        ("loss/new.yaml", "_target_: mine.Loss\n", "conf/loss/new.yaml"),
        ("loss/new.yaml", "# A new loss.\nmargin: 1\n", "loss.margin"),
        ("config.yaml", "## Training\nspeed: 1\n", "speed"),
    ],
)
def test_a_missing_description_is_an_error(file, text, culprit, tmp_path, monkeypatch):
    conf = shutil.copytree(ROOT / "conf", tmp_path / "conf")
    (conf / file).write_text(text)
    monkeypatch.setattr(generator, "CONF", conf)
    with pytest.raises(generator.MissingDescription, match=culprit):
        generator.settings_page()


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_starts_with_valid_examples(command):
    parser = build_command_parser(command) if command else build_top_parser()
    assert parser.format_help().startswith("Examples:\n")
    assert len(parser.examples) >= (3 if command in (None, "train") else 1)
    for example in parser.examples:
        program, name, *arguments = shlex.split(example.command)
        assert (program, name) == ("mindgap", command or name)
        flags = build_command_parser(name).parse_intermixed_args(arguments)
        if name in ("train", "inspect"):
            composer, overrides, _ = read_command_line(flags.overrides, multirun=True)
            assert expand_sweep(composer, overrides)
