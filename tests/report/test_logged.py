import re
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from worked_history import WORKED, metrics, rows

from mindgap import UserError, metrics_from_csv
from mindgap.store.folder import write_history

SWITCHES = [step for step, following in pairwise(WORKED) if len(WORKED[following]) > len(WORKED[step])]
LONG = "step,eval_task,accuracy\n" + "".join(f"{r.step},{r.eval_task},{r.correct}\n" for r in rows(WORKED))


WIDE = "Step;acc/task_0;acc/task_1;acc/task_2\r\n" + "".join(
    f"{step};{';'.join(f'{a / 100}'.replace('.', ',') for a in seen)}\r\n" for step, seen in WORKED.items()
)


@pytest.mark.parametrize("text", [LONG, WIDE, "My log\n\n" + LONG.replace("\n", "%\n").replace("y%", "y (%)")])
def test_metrics_from_a_csv(text, tmp_path):
    (tmp_path / "log.csv").write_text(text, "utf-8-sig")
    found, expected = metrics_from_csv(tmp_path / "log.csv", SWITCHES), metrics(WORKED)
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


# Task 1 ends at step 500 with 95%, and is lowest at step 502.
LOOKS = {250: [90], 500: [95], 501: [80, 20], 502: [60.25, 30], 503: [70, 40], 504: [85.5, 50], 750: [93, 90]}
LOOKS |= {1000: [93.5, 93.5]}


def wide(header, row="{step},{a},{b}", scale=1, looks=LOOKS):
    cells = {step: [a if a == "" else a / scale for a in [*seen, ""]] for step, seen in looks.items()}
    return f"{header}\n" + "".join(f"{row.format(step=t, a=c[0], b=c[1], k=1 + (t > 500))}\n" for t, c in cells.items())


def read(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(text, "utf-8")
    return metrics_from_csv(tmp_path / "log.csv", **options)


AS_LOGGED = {
    "steps with decimals": wide("step,task_1,task_2", "{step}.000,{a},{b}"),
    "validation": wide("step,train_acc_task_1,val_acc_task_1,val_acc_task_2,val_loss_task_1", "{step},99,{a},{b},7"),
    "test before validation": wide("step,val_acc_task_1,test/acc/task1,test/acc/task2", "{step},9,{a},{b}"),
    "Lightning": wide("epoch,step,val_acc/dataloader_idx_0,val_acc/dataloader_idx_1", "0,{step},{a},{b}", 100),
    "Lightning's own rows": wide(
        "step,train_task,val_acc/dataloader_idx_0,val_acc/dataloader_idx_1", "{step},,{a},{b}\n{step},{k}.0,,", 100
    ),
    "a remark below": wide("step,task_1,task_2") + "Exported on Monday\n",
    "bare numbers": wide("step,1,2"),
    "task names": wide("step,train_task,eval_task,acc", "{step},task_{k},task_1,{a}\n{step},task_{k},Task 2,{b}"),
    "a row for each switch": wide("step,task_1,task_2,train_task\n0,,,1").replace("\n501,", "\n500,,,2\n501,"),
    "W&B's chart": wide(
        '"trainer/global_step","run-7 - _step","run-7 - acc/task_1","run-7 - acc/task_1__MIN","run-7 - acc/task_2"',
        '"{step}","3","{a}","{a}","{b}"',
    ),
    "W&B's history": wide("_step,trainer/global_step,eval/task_1/acc,eval/task_2/acc", "7,{step},{a},{b}"),
    "a fraction above 1": wide("step,task_1,task_2", scale=100).replace("250,0.9", "250,1.0000001"),
}


@pytest.mark.parametrize("form", AS_LOGGED)
def test_logs_as_loggers_write_them(form, tmp_path, capsys):
    told = "train_task" in AS_LOGGED[form]
    if not told:
        with pytest.raises(UserError, match=r"switches=\[500\].*--switches"):
            read(tmp_path, AS_LOGGED[form])
    found = read(tmp_path, AS_LOGGED[form], switches=None if told else [500])
    assert (found["worst_drop"], found["final_acc"]) == pytest.approx((34.75, 93.5))
    assert found["recovery_steps"] == [[None]]
    assert "switches" not in capsys.readouterr().err


def test_a_file_for_each_task(tmp_path):
    (folder := tmp_path / "export").mkdir()
    for task, name in enumerate(["run-v3-tag-acc_task_1.csv", "run-v3-tag-acc_task_2.csv"]):
        lines = [f"1.7e9,{step},{seen[task] / 100}\n" for step, seen in LOOKS.items() if seen[task:]]
        for file in (folder / name, tmp_path / f"{'ba'[task]}.csv"):
            file.write_text("Wall time,Step,Value\n" + "".join(lines))
    for files in (folder, sorted(folder.iterdir(), reverse=True), [tmp_path / "b.csv", tmp_path / "a.csv"]):
        assert metrics_from_csv(files, switches=[500])["worst_drop"] == pytest.approx(34.75)
    with pytest.raises(UserError, match="each file's task"):
        metrics_from_csv([tmp_path / "a.csv", tmp_path / "b.csv"], switches=[500])
    with pytest.raises(UserError, match="one for each task"):
        metrics_from_csv(tmp_path / "a.csv")


def test_small_percentages_stay_small(tmp_path):
    assert read(tmp_path, "step,task_1\n1,0.2%\n2,0.3 %\n")["final_acc"] == 0.3
    for text, cause in (("1,0.93\n2,50%\n", "all one way"), ("1,0.93\n2,1.2\n", "too large for a fraction")):
        with pytest.raises(UserError, match=cause):
            read(tmp_path, "step,task_1\n" + text)


def with_a_gap_in_train_task(looks):
    return wide("step,task_1,task_2,train_task\n0,,,1\n250,,,1\n750,,,2\n1000,,,2", looks=looks)


@pytest.mark.parametrize("marks", ["0,,,1\n250,,,1\n750,,,2\n1000,,,2", "500,,,1\n1000,,,2", "0,,,1", "0,,,1\n250,,,1"])
def test_a_gap_that_leaves_the_switch_open_is_refused(marks, tmp_path):
    with pytest.raises(UserError, match=r"switches=\[500\]"):
        read(tmp_path, wide(f"step,task_1,task_2,train_task\n{marks}"))


@pytest.mark.parametrize("marks", ["500,,,1\n501,,,2", "300,,,1\n500,,,1\n501,,,2\n700,,,2"])
def test_other_gaps_have_one_reading(marks, tmp_path):
    assert read(tmp_path, wide(f"step,task_1,task_2,train_task\n{marks}"))["worst_drop"] == 34.75


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (wide("step,acc_task_1,val_acc_task_1,val_acc_task_2", "{step},99,{a},{b}"), "could both be"),
        ("step,task,accuracy,val_accuracy\n500,1,99,95\n501,2,99,20\n", "could both be"),
        ("step,task_1,task_2\n500,95,\n501,80,0.9\n", "task 2 never scores above 1"),
    ],
)
def test_accuracies_with_two_readings_are_refused(text, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text, switches=[500])


@pytest.mark.parametrize(
    "change",
    [
        {500: [95, 10]},
        {step: LOOKS[step][:1] for step in (501, 502, 503, 504)},
        {step: LOOKS[step][:1] for step in (501, 502)},
    ],
)
def test_an_ambiguous_switch_is_refused(change, tmp_path):
    text = with_a_gap_in_train_task(LOOKS | change)
    with pytest.raises(UserError, match=r"does not show when the tasks switch.*switches="):
        read(tmp_path, text)
    assert read(tmp_path, text, switches=[500])["worst_drop"] == 34.75


@given(st.lists(st.integers(12, 90), min_size=2, max_size=4), st.integers(1, 40), st.integers(0, 10), st.randoms())
def test_the_suggestion_is_right_where_every_seen_task_is_scored(lengths, every, dense, random):
    ends = np.cumsum(lengths).tolist()
    steps = {*range(every, ends[-1], every), *ends, *(end + 1 + n for end in ends[:-1] for n in range(dense))}
    looks = {t: [random.randint(88, 92) for _ in range(1 + np.searchsorted(ends, t))] for t in sorted(steps)}
    text = "step,task,acc\n" + "".join(f"{r.step},{r.eval_task},{r.correct}\n" for r in rows(looks))
    with tempfile.TemporaryDirectory() as scratch:
        with pytest.raises(UserError, match=re.escape(f"switches={ends[:-1]}")):
            read(Path(scratch), text)
        assert read(Path(scratch), text, switches=ends[:-1]) == metrics(looks)


@pytest.mark.parametrize(("switch", "cause"), [(12, "disagrees with its train_task"), (30, "leaves a task without")])
def test_switches_have_to_fit_the_log(switch, cause, tmp_path):
    text = "step,train_task,task_1,task_2\n5,1,80,\n10,1,90,\n11,2,40,20\n12,2,60,40\n20,2,88,90"
    assert read(tmp_path, text, switches=[10])["worst_drop"] == 50
    with pytest.raises(UserError, match=cause):
        read(tmp_path, text, switches=[switch])


def avalanche(label, experience):
    return f"Top1_Acc_Exp/eval_phase/test_stream/Task{label:03}/Exp{experience:03}"


@pytest.mark.parametrize("labels", [(0, 0, 0), (0, 1, 2), (0, 0, 1), (5, 3, 3)])
def test_each_of_avalanches_experiences_is_a_task(labels, tmp_path, capsys):
    mean = "Top1_Acc_Stream/eval_phase/test_stream/Task000"
    header = ",".join(["step", *(avalanche(label, index) for index, label in enumerate(labels)), mean])
    text = f"{header}\n100,90,,,90\n200,89,88,,88\n250,89,30,85,68\n300,89,50,92,77\n"
    found = read(tmp_path, text, switches=[100, 200])
    assert (found["worst_drop"], found["final_acc"]) == pytest.approx((88 - 30, (89 + 50 + 92) / 3))
    assert f"left out: {mean}." in capsys.readouterr().err


@pytest.mark.parametrize("heading", ["acc_task_3_masked", "task_3_svhn", "3", "top5_acc", "valAcc", "train_acc_task_1"])
def test_an_accuracy_column_that_is_not_read_is_named(heading, tmp_path, capsys):
    read(
        tmp_path, wide(f"step,task_1,task_2,loss_task_1,grad_accum,{heading}", "{step},{a},{b},1,2,50"), switches=[500]
    )
    assert f"left out: {heading}." in capsys.readouterr().err


def test_a_task_that_the_switches_never_reach_is_named(tmp_path, capsys):
    read(tmp_path, wide("step,task_0,task_1,task_2", "{step},{a},{b},10"), switches=[500])
    assert "the accuracies of task 2 are left out" in capsys.readouterr().err
    read(tmp_path, AS_LOGGED["W&B's chart"], switches=[500])
    assert not capsys.readouterr().err
