"""The table at the end of a run."""

import json

import pytest
from report.made_up import write_own, write_update

from mindgap.run.results import print_summary, run_title
from mindgap.store.folder import RunFolder


@pytest.fixture
def rows(capsys):
    def shown(folder):
        print_summary(RunFolder(folder).summary(), folder)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return shown


def test_each_task_has_its_name_and_its_own_drop(rows):
    lines = rows(write_update("w1", ["w0"], ["[b]jan", "feb", "mar"], [90, 80, 40], [70, 82, 75], dip=5))
    assert {"accuracy final worst worst drop", "task before update accuracy drop (live) recovery"} < set(lines)
    assert "1: [b]jan 90.00 70.00 20.00 20.00 did not recover" in lines
    assert "2: feb 80.00 82.00 5.00 10.00 within 3 steps" in lines
    assert "3: mar - 75.00 - - -" in lines


def test_the_table_is_followed_only_by_the_overall_result_and_the_folder(rows):
    folder = write_update("w1", ["w0"], ["jan", "feb", "mar"], [90, 80, 40], [70, 82, 75], dip=5)
    *_, last_task, served, live, location = filter(None, rows(folder))
    assert last_task.startswith("3: mar")
    assert served == "Served model (ema): final accuracy 75.67%, worst drop 20.00 points."
    assert live.startswith("Live network (as trained): final accuracy")
    assert location == f"Run folder: {folder}"


def test_a_run_of_the_first_release_has_its_drops_too(rows):
    folder = write_own("old")
    summary = json.loads((folder / "summary.json").read_text()) | {"format": 1}
    for metrics in (summary["metrics"], summary["by_readout"]["head"]):
        del metrics["worst_drop_per_task"], metrics["transient_drop"]
    (folder / "summary.json").write_text(json.dumps(summary))
    assert "1 95.00 95.00 3.00 within 3 steps" in rows(folder)


def test_an_adopted_model_has_no_drop(rows):
    lines = rows(write_update("w0", [], ["jan", "feb"], [90, 80], [90, 80]))
    assert {"1: jan 90.00", "2: feb 80.00"} < set(lines)
    assert "drop" not in " ".join(lines).lower()


def test_of_many_tasks_the_hardest_hit_are_listed(rows):
    lines = rows(write_own("many", steps=[2] * 50, accuracy=lambda task, done, seen, _: 90 - 9 * (task > seen == 42)))
    listed = [line for line in lines if line[:1].isdigit()]
    assert len(listed) == 20
    assert "42 90.00 81.00 9.00 did not recover after 1 of 8 switches" in listed


@pytest.mark.parametrize("data", ["mnist", None, ["a"], {"validation": 0.1}])
def test_a_users_config_does_not_break_the_title(data):
    assert run_title(RunFolder(write_own("ncm", {"data": data})).summary()) == "ncm on own_loop (seed=0)"
