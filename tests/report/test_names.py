"""A run group has one name everywhere, and whatever the user set appears in the report."""

from pathlib import Path

import pytest
from report.made_up import write_run

from mindgap.report.contents import Report
from mindgap.report.plots.leading import drop_figure


@pytest.mark.parametrize(
    ("paper_names", "names"),
    [
        (False, {"aar s_min=3", "ace", "er augment=true parts=[teacher]"}),
        (True, {"AAR (s min = 3)", "ER-ACE", "ER (augment = true, parts = [teacher])"}),
    ],
)
def test_tables_and_figures_have_the_same_names(paper_names, names):
    for overrides in ("strategy=aar s_min=3", "strategy=ace", "strategy=er parts=teacher augment=true"):
        write_run(f"{overrides} lr=0.3")
    report = Report([Path("runs")], paper_names=paper_names)
    summary = report.tables[0]
    legend = drop_figure(report.comparison_groups[0].main_groups).legends[0]
    assert {row["run group"] for row in summary.text.rows} == names
    assert {row["Method"] for row in summary.paper.rows} == names
    assert set(summary.frame["setting"]) == names
    assert {text.get_text() for text in legend.texts} > names
    assert "Every run has lr=0.3." in summary.text.note
    assert "Every run has lr=0.3." in summary.paper.note


def test_a_value_that_most_runs_were_given_is_listed_once():
    for strategy, size in (("er", 50), ("ace", 50), ("joint", 70)):
        write_run(f"strategy={strategy} memory_size={size}")
    summary = Report([Path("runs")]).tables[0]
    assert summary.frame["setting"].tolist() == ["ace", "er", "joint memory_size=70"]
    assert "Unless its label says otherwise, every run has memory_size=50." in summary.text.note


def test_a_renamed_run_group_is_still_found_as_the_baseline():
    write_run("strategy=er lr=0.1")
    write_run("strategy=er lr=0.3")
    tests = Report([Path("runs")], baseline="er lr=0.3", names={"er": "Replay"}).frames()["tests"]
    assert set(tests["baseline"]) == {"Replay lr=0.3"}
