"""A paper's tables are made only for runs that follow its protocol."""

from pathlib import Path

import pytest
from report.made_up import write_run

from mindgap import report_tables
from mindgap.cli.main import run_command

THESIS_TABLES = {"thesis_1", "thesis_2", "thesis_3", "thesis_4", "thesis_5", "thesis_sparse"}
AAR_TABLES = {"aar_1", "aar_2"}


def paper_tables():
    return {name for name in report_tables("runs") if "thesis_" in name or "aar_" in name}


@pytest.mark.parametrize("sweep", ["experiment=thesis", ""])
def test_the_thesis_gets_its_tables_as_a_named_sweep_or_typed_by_hand(sweep):
    write_run(f"{sweep} strategy=joint lr=0.5")
    write_run(f"{sweep} strategy=lpr_released lr=0.5 omega=0.01")
    assert paper_tables() == THESIS_TABLES


@pytest.mark.parametrize(
    "protocol",
    [
        "experiment=aar_paper benchmark=cifar100",
        "experiment=aar_paper benchmark=mini_imagenet",
        "experiment=aar_paper benchmark=clrs",
        "experiment=aar_cifar100 benchmark=cifar100",
        "benchmark=cifar100",
    ],
)
def test_the_aar_paper_gets_its_tables_as_a_named_sweep_or_typed_by_hand(protocol):
    for strategy in ("ncm", "ace", "angular", "aar"):
        write_run(f"{protocol} strategy={strategy}")
    assert paper_tables() == AAR_TABLES
    assert report_tables("runs")["aar_1"]["published"].notna().tolist() == [True] * 5


def test_a_narrow_network_does_not_follow_the_aar_protocol():
    for strategy in ("ncm", "aar"):
        write_run(f"benchmark=cifar100 model.width=20 strategy={strategy}")
    assert paper_tables() == set()


@pytest.mark.parametrize("normalize", [True, False])
def test_the_aar_tables_say_if_ncm_differs_from_the_published_one(normalize):
    write_run(f"benchmark=cifar100 strategy=ncm readouts.ncm.normalize={normalize}")
    assert run_command(["report", "runs", "--out", "report"]) == 0
    assert ("normalise their features" in Path("report/report.md").read_text("utf-8")) == normalize


@pytest.mark.parametrize("protocol", ["experiment=de_lange", "experiment=quick", "benchmark=split_mnist"])
def test_a_sweep_that_only_has_the_papers_strategies_gets_no_such_table(protocol):
    for strategy in ("joint", "lpr", "lpr_released", "ncm", "aar"):
        write_run(f"{protocol} strategy={strategy}")
    assert paper_tables() == set()


def test_another_benchmark_gets_no_column_in_the_aar_tables():
    write_run("benchmark=cifar100 strategy=ncm")
    write_run("benchmark=split_mnist strategy=ncm")
    assert set(report_tables("runs")["aar_2"]["benchmark"]) == {"cifar100"}
