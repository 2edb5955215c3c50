"""Chains of updates. In each, the first `before` of 100 rows were right and the last `after` are, so that a task's
flips are the fewer of `before` and 100 − `after`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from report.made_up import write_run, write_update

from mindgap import report_tables
from mindgap.cli.main import run_command
from mindgap.report.contents import Report
from mindgap.store.verdict import write_verdict

NAMES = ["jan", "feb", "=<i>mar", "apr", "may"]
FIGURES = ["worst_drop", "live_worst_drop", "lasting_loss", "negative_flips", "new_before", "new_after", "mean_acc"]


@pytest.fixture(autouse=True)
def _chain(_isolated):
    write_update("w0", [], NAMES[:2], [90, 80], [90, 80])
    write_update("w1", ["w0"], NAMES[:3], [90, 80, 40], [88, 82, 70], dip=5)
    write_update("w2", ["w0", "w1"], NAMES[:4], [88, 82, 70, 50], [85, 82, 73, 92], dip=1)


def verdict():
    return next(iter(Report([Path("runs")]).verdicts().values()))


def test_every_week_in_one_table():
    tables = report_tables("runs")
    assert set(tables) == {"runs", "timeline", "timeline_tasks"}
    assert set(tables["runs"]["run"]) == {"w0", "w1", "w2"}
    assert tables["timeline"]["name"].tolist() == NAMES[1:4]
    expected = [[np.nan] * 6 + [85], [5, 10, 2, 15, 40, 70, 80], [3, 3, 3, 20, 50, 92, 83]]
    np.testing.assert_allclose(tables["timeline"][FIGURES], expected)
    last = tables["timeline_tasks"].query("run == 'w2'")[["before", "after", "worst_drop", "flips"]]
    np.testing.assert_allclose(last, [[88, 85, 3, 15], [82, 82, 1, 18], [70, 73, 1, 27], [50, 92, np.nan, np.nan]])
    assert "is jan, which went from 90.00% to 85.00%" in verdict().points[-1]


def test_the_timeline_leads_the_page():
    write_run("")
    assert run_command(["report", "runs"]) == 0
    page = Path("runs/report/report.html").read_text("utf-8")
    order = ["After 2 updates", "figures/timeline.pdf", "figures/drop.pdf"]
    assert sorted(order, key=page.index) == order
    assert page.count("Results on") == 1
    assert "<i>" not in page
    assert "'=<i>mar" in Path("runs/report/timeline.csv").read_text("utf-8")


def test_deleted_weeks_keep_their_place():
    shutil.rmtree("runs/w0")
    shutil.rmtree("runs/w1")
    timeline = report_tables("runs")["timeline"]
    assert timeline["status"].tolist() == ["not found", "not found", "complete"]
    np.testing.assert_allclose(timeline[["mean_acc", "worst_drop"]], [[np.nan, np.nan], [80, np.nan], [83, 3]])
    assert "No folder was found for =<i>mar" in verdict().cautions[0]


def test_an_abandoned_attempt_is_shown_but_not_followed():
    write_update("bad", ["w0"], NAMES[:3], [90, 80, 40], [50, 50, 99], dip=45)
    timeline = report_tables("runs")["timeline"]
    assert timeline[["run", "in_line"]].values.tolist() == [["w0", True], ["w1", True], ["bad", False], ["w2", True]]
    result = verdict()
    assert result.points[0] == "The update =<i>mar had the largest worst drop, 5.00 points."
    assert result.cautions[0].endswith("Other attempts: bad.")


def test_a_chain_through_a_failed_check_is_followed_only_if_it_is_longer():
    write_update("failed", ["w0"], NAMES[:3], [90, 80, 40], [50, 50, 99])
    write_verdict(Path("runs/failed"), "FAILED: It forgot.", passed=False)
    write_update("later", ["w0", "failed"], NAMES[:4], [50, 50, 99, 50], [50, 50, 99, 90])
    assert verdict().cautions[-1].endswith("Other attempts: failed, later.")

    write_update("latest", ["w0", "failed", "later"], NAMES, [50, 50, 99, 90, 10], [50, 50, 99, 90, 95])
    assert "The newest model builds on updates that failed their check: failed." in verdict().cautions


@pytest.mark.parametrize(("state", "words"), [("diverged", "may diverged"), ("collapsed", "Do not serve it")])
def test_a_failed_newest_update_is_the_answer(state, words):
    write_update("w3", ["w0", "w1", "w2"], NAMES, [85, 82, 73, 92, 10], [50] * 5, **{f"{state}_at": 5})
    assert words in verdict().answer


def test_two_chains_stay_apart():
    write_update("other", ["gone"], ["a", "b"], [90, 10], [90, 90])
    tables = report_tables("runs")
    assert [len(tables[name]) for name in ("1_timeline", "2_timeline")] == [3, 2]


def test_cut_predictions_give_no_figure():
    path = Path("runs/w2/predictions.csv")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-30]))
    report = Report([Path("runs")])
    assert np.isnan(report.frames()["timeline"]["new_before"].iloc[-1])
    assert "predictions.csv does not give the run's accuracies" in report.notes[0]
