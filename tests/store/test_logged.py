import pytest
from worked_history import WORKED, metrics, rows

from mindgap import UserError, metrics_from_csv
from mindgap.store.history import write_history

LONG = "step,eval_task,accuracy\n" + "".join(f"{r.step},{r.eval_task},{r.correct}\n" for r in rows(WORKED))


WIDE = "Step;acc/task_0;acc/task_1;acc/task_2\r\n" + "".join(
    f"{step};{';'.join(f'{a / 100}'.replace('.', ',') for a in seen)}\r\n" for step, seen in WORKED.items()
)


@pytest.mark.parametrize("text", [LONG, WIDE, "My log\n\n" + LONG.replace("\n", "%\n").replace("y%", "y (%)")])
def test_metrics_from_a_csv(text, tmp_path):
    (tmp_path / "log.csv").write_text(text, "utf-8-sig")
    found, expected = metrics_from_csv(tmp_path / "log.csv"), metrics(WORKED)
    for key in ("final_acc", "stability_gap", "wc_acc", "anytime_acc"):
        assert found[key] == pytest.approx(expected[key])


def test_a_history_is_such_a_csv(tmp_path):
    write_history(tmp_path / "history.csv", rows(WORKED))
    assert metrics_from_csv(tmp_path / "history.csv") == metrics(WORKED)


def test_csv_with_future_tasks_needs_the_switches(tmp_path):
    (tmp_path / "log.csv").write_text("step,task_1,task_2\n1,90,10\n2,60,50\n3,80,70\n")
    with pytest.raises(UserError, match="when the tasks switch"):
        metrics_from_csv(tmp_path / "log.csv")
    assert metrics_from_csv(tmp_path / "log.csv", switches=[1])["worst_drop"] == 30


@pytest.mark.parametrize(("line", "cause"), [("1,1,high", "not a number"), ("1,1,140", "between"), ("5,1,1", "second")])
def test_bad_csv_names_the_line(line, cause, tmp_path):
    (tmp_path / "log.csv").write_text(f"step,task,acc\n5,1,50\n{line}\n")
    with pytest.raises(UserError, match=f"line 3.*{cause}"):
        metrics_from_csv(tmp_path / "log.csv")
