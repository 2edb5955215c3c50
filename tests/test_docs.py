"""The manual's commands compose, its Python names exist, and its links lead somewhere."""

import re
import shlex

import pytest
from helpers import ROOT

import mindgap
from mindgap.cli.main import parser_of
from mindgap.config.command_line import read_command_line
from mindgap.run.grid import expand

PAGES = [ROOT / "README.md", ROOT / "multirun" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "").replace("python -m src.", "mindgap ")
COMMANDS = sorted(
    set(
        re.findall(
            r"(?:^|`)mindgap ((?:train|inspect|report|update|check|export|dashboard) [^`#\n]+)", TEXT, re.MULTILINE
        )
    )
)


@pytest.mark.parametrize("line", COMMANDS)
def test_command_is_valid(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    command, *arguments = shlex.split(line)
    options = parser_of(command).parse_intermixed_args(arguments)
    if command in ("train", "inspect"):
        composer, overrides, _ = read_command_line(options.overrides, multirun=True, config_dir=options.config_dir)
        jobs = expand(composer, [*overrides, "seed=0"])
        assert len(jobs) == 1 or options.multirun


def test_python_names_are_public():
    assert set(re.findall(r"\bmindgap\.([A-Za-z]\w+)", TEXT)) <= {*mindgap.__all__, "training", "json"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
