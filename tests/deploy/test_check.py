import csv
import json
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from helpers import PLUGINS
from weeks import QUIET, adopted, update, write_week

import mindgap
from mindgap.cli.main import run_command
from mindgap.metrics.history import HistoryRow
from mindgap.report import render
from mindgap.run.results import write_results
from mindgap.store.folder import RunFolder
from mindgap.store.predictions import Prediction, read_predictions, verified_predictions, write_predictions
from mindgap.store.record import Record
from mindgap.store.summary import describe
from mindgap.store.verdict import read_verdict

pytestmark = pytest.mark.usefixtures("no_figures")
HOSTILE = "=1+<b>|*x*"


def stored(folder="run", scale=1, horse="horse", predictions=True, **record):
    """10 of 20 horses become dogs, and 2 of 80 dogs turn right: 95% falls through 70% to 87%. The new task: 60%."""
    rows = [(horse, horse, "dog")] * 10 + [(horse,) * 3] * 10 + [("dog", horse, "dog")] * 2
    rows += [("dog", horse, horse)] * 3 + [("dog",) * 3] * 75
    new = [("dog", horse, "dog")] * 6 + [("dog", horse, horse)] * 4
    answers = [Prediction(task, f"{HOSTILE}.png", *row) for task, own in ((1, rows), (2, new)) for row in own * scale]
    looks = [(0, 1, 1, 95, 100), (1, 2, 1, 70, 100), (1, 2, 2, 1, 10), (2, 2, 1, 87, 100), (2, 2, 2, 6, 10)]
    history = [HistoryRow(step, k, i, "head", right * scale, total * scale) for step, k, i, right, total in looks]
    facts = {"strategy": "mine", "benchmark": "own_loop", "seed": 0, "config": {}, "fingerprints": {}}
    Path(folder).mkdir()
    description = describe(**facts, task_names=["old", "new"], steps=[0, 2], classes=["dog", horse])
    write_results(
        RunFolder(Path(folder)), Record(history=history, predictions=answers * predictions, **record), description
    )


def only(line):
    """These limits and no others."""
    others = [
        flag for flag in ("--max-drop", "--max-class-drop", "--max-flips", "--max-total-drop") if flag not in line
    ]
    return " ".join([line, *(f"{flag} off" for flag in others), "--allow-undecided"])


def checked(line, folder="run"):
    code = run_command(["check", folder, *line.split()])
    result = json.loads(Path(folder, "check.json").read_text("utf-8"))
    assert code == (0 if result["passed"] else {"FAILED": 1, "UNDECIDED": 3}[result["verdict"]])
    return result


@pytest.mark.parametrize(
    ("name", "value", "beyond"),
    [
        ("max_drop", 8, 7.9),
        ("max_total_drop", 8, 7.9),
        ("max_dip", 25, 24.9),
        ("max_class_drop", 50, 49),
        ("max_flips", 10, 9.9),
        ("min_new", 60, 61),
    ],
)
def test_each_limit_holds_up_to_its_value(name, value, beyond):
    stored()
    flag = f"--{name.replace('_', '-')}"
    kept, broken = checked(only(f"{flag} {value}")), checked(only(f"{flag} {beyond}"))
    assert (kept["passed"], broken["passed"]) == (True, False)
    assert kept["limits"][name]["value"] == pytest.approx(value)
    assert kept["limits"][name]["interval"][0] < value < kept["limits"][name]["interval"][1]


def test_the_first_line_says_why(capsys):
    stored()
    checked(only("--max-class-drop 20"))
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert second.startswith("Accuracy on the new task 'new' went from 0.00% to 60.00% (10 test examples).")
    assert first == (
        "FAILED: Accuracy on class 'horse' dropped by 50.00 points (from 20 to 10 correct of 20 test examples). "
        "The limit is 20 points (--max-class-drop)."
    )
    assert "| horse | 20 | 100.00 | 50.00 | -50.00 (-69.78 to -21.13) | yes | 'dog' (10×) |" in Path(
        "run/check.md"
    ).read_text("utf-8")


def test_every_failed_limit_is_described_in_the_headline_and_on_a_line_of_its_own(capsys):
    stored()
    failures = [
        "10 of 100 old test examples (10.00%) were right before the update and are wrong now. "
        "The limit is 3% (--max-flips).",
        "Accuracy on task 'old' is 8.00 points below its best (it was 95.00% and is 87.00%). "
        "The limit is 1 point (--max-total-drop).",
        "At step 1 of the update, accuracy on task 'old' had dropped by 25.00 points "
        "(from 95 to 70 correct of 100 test examples). The limit is 5 points (--max-dip).",
        "Accuracy on the new task 'new' is 60.00% (from 0 to 6 correct of 10 test examples). "
        "The minimum is 70% (--min-new).",
    ]
    result = checked(only("--max-flips 3 --max-total-drop 1 --max-dip 5 --min-new 70"))
    assert result["headline"] == f"FAILED: {' '.join(failures)}"
    lines = [f"- {failure}" for failure in failures]
    assert capsys.readouterr().out.splitlines()[:5] == ["FAILED: There are several reasons.", *lines]
    assert Path("run/check.md").read_text("utf-8").splitlines()[:6] == [
        "**FAILED: There are several reasons.**",
        "",
        *lines,
    ]


def test_too_few_rows_leave_it_undecided_until_those_that_it_asks_for_are_added():
    limits = "--max-drop 8 --max-class-drop off --max-flips off --max-total-drop off"
    stored("few")
    stored("many", scale=2)
    few = checked(limits, "few")
    assert few["verdict"] == "UNDECIDED"
    assert 50 < int(re.search(r"about (\d+) to task 'old'", few["headline"])[1]) <= 100
    assert checked(f"{limits} --allow-undecided", "few")["passed"]
    assert checked(limits, "many")["headline"] == "PASSED: Every limit is met."


def test_a_flag_replaces_only_its_own_default():
    stored()
    limits = {name: own["limit"] for name, own in checked("--min-new 10 --max-flips off")["limits"].items()}
    assert limits == {"max_drop": 1, "max_class_drop": 5, "max_total_drop": 3, "min_new": 10}
    assert checked("--min-new 10")["verdict"] == "FAILED"


def test_a_collapsed_run_fails_whatever_the_limits():
    stored(collapsed_at=2)
    assert checked(only("--max-drop 100"))["headline"].startswith("FAILED: The run collapsed")


def test_a_check_that_is_cut_short_leaves_no_pass(monkeypatch):
    stored()
    assert checked(only("--max-drop 100"))["passed"]
    monkeypatch.setattr(render, "write", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
    assert run_command(["check", "run"]) == 130
    assert not list(Path("run").glob("check.*"))
    assert not read_verdict(Path("run")).passed


def test_names_stay_text():
    stored(horse=HOSTILE)
    checked("--max-class-drop 5")
    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), texts.append
    page.feed(Path("run/check.html").read_text("utf-8"))
    assert HOSTILE in texts
    assert "b" not in tags
    assert r"=1+\<b\>\|\*x\*" in Path("run/check.md").read_text("utf-8")
    with open("run/predictions.csv", newline="") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    assert read_predictions(Path("run/predictions.csv"))[0].label == HOSTILE


def test_bad_input_exits_with_2(refusal):
    stored()
    stored("counts", predictions=False)
    Path("mine").mkdir()
    Path("mine/check.md").write_text("my notes")
    assert "did not record" in checked("--max-drop 50 --max-total-drop 50", "counts")["headline"]
    assert checked(only("--max-drop 8 --max-dip 25 --min-new 60"), "counts")["passed"]
    assert "--max-flips cannot be evaluated" in refusal("check", "counts", "--max-flips", 3)
    assert "is not a run folder" in refusal("check", "nowhere")
    assert "from 0 to 100" in refusal("check", "run", "--max-drop", "nan")
    assert "would be replaced" in refusal("check", "run", "--out", "mine")
    lines = Path("run/predictions.csv").read_text().splitlines(keepends=True)
    Path("run/predictions.csv").write_text("".join(lines[:-1]))
    assert "cut short or edited" in refusal("check", "run")


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [],
        lambda lines: lines * 2,
        lambda lines: [*lines, lines[0]._replace(task=3)],
        lambda lines: [lines[0]._replace(before="dog"), *lines[1:]],
        lambda lines: [lines[0]._replace(after="horse"), *lines[1:]],
    ],
)
def test_predictions_have_to_give_the_runs_counts(edit):
    stored()
    folder = RunFolder(Path("run"))
    write_predictions(folder / "predictions.csv", edit(verified_predictions(folder)))
    with pytest.raises(mindgap.UserError, match="cut short or edited"):
        verified_predictions(folder)


def test_the_last_task_may_have_no_earlier_answers():
    stored()
    folder = RunFolder(Path("run"))
    lines = [line._replace(before="") if line.task == 2 else line for line in verified_predictions(folder)]
    write_predictions(folder / "predictions.csv", lines)
    assert verified_predictions(folder, [HistoryRow(0, 1, 2, "head", 3, 10), *folder.history()]) == lines
    assert checked(only("--max-flips 10"))["passed"]


def test_a_check_needs_neither_torch_nor_pandas():
    stored()
    script = "import sys, mindgap.cli.main as m; m.run_command(['check', 'run']); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "pandas"} & set(output.split())


def test_a_diverged_update_fails():
    stored(diverged_at=2)
    assert checked("--max-drop 100")["headline"] == "FAILED: The update diverged at step 2."


def test_a_watchers_folder():
    model, inputs = torch.nn.Linear(2, 2, bias=False), torch.eye(2).repeat(10, 1)
    model.weight.data = torch.eye(2)
    watcher = mindgap.Watcher(model, [(inputs, inputs.argmax(dim=1))] * 2, "run")
    watcher.end_task()
    model.weight.data[0, 1] = 2  # class 1 is now taken for class 0
    watcher.step()
    watcher.end_task()
    limits = checked("--max-drop 1 --max-class-drop 1 --max-flips 1")["limits"]
    assert [limit["value"] for limit in limits.values()] == [50, 100, 50, 50]


@pytest.mark.parametrize(
    ("schedule", "verdict_with_dip", "verdict_without_dip"),
    [
        ({"every": 1}, "FAILED", "PASSED"),
        ({"search_budget": None}, "FAILED", "PASSED"),
        ({"dense": 0}, "UNDECIDED", "UNDECIDED"),
        ({"dense": 0, "search": True, "search_budget": 0.001}, "UNDECIDED", "UNDECIDED"),
    ],
)
@pytest.mark.parametrize("has_dip", [True, False])
def test_max_dip_passes_only_if_every_step_was_tested(schedule, verdict_with_dip, verdict_without_dip, has_dip):
    model, inputs = torch.nn.Linear(2, 2, bias=False), torch.eye(2).repeat(100, 1)
    model.weight.data = torch.eye(2)
    watcher = mindgap.Watcher(model, [(inputs, inputs.argmax(dim=1))] * 2, "run", **schedule)
    watcher.end_task()
    for step in range(1, 31):
        model.weight.data[0, 1] = 2 if has_dip and step == 23 else 0  # for one step, class 1 is taken for class 0
        watcher.step()
    watcher.end_task()
    result = checked("--max-dip 5")
    verdict = verdict_with_dip if has_dip else verdict_without_dip
    assert result["verdict"] == verdict
    assert ("steps of the update were not tested" in result["headline"]) == (verdict == "UNDECIDED")
    assert checked("")["verdict"] == "PASSED"
    if not has_dip:  # Only a full evaluation at every step can rule out a drop that is within the search's tolerance.
        assert checked("--max-dip 0.2")["passed"] == (schedule == {"every": 1})


@pytest.mark.parametrize(("updates_per_batch", "verdict"), [(1, "PASSED"), (3, "UNDECIDED")])
def test_a_limit_on_the_dip_is_undecided_if_a_batch_makes_several_updates(updates_per_batch, verdict):
    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.weight = torch.nn.Parameter(torch.eye(2))

        def forward(self, inputs):
            return inputs @ self.weight

        def training_step(self, batch):
            for _ in range(updates_per_batch):
                self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    examples = torch.eye(2).repeat(100, 1), torch.arange(2).repeat(100)
    callback = mindgap.WatcherCallback([examples] * 2, "run", switches=[0], every=1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*examples), batch_size=50)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=[callback])
    trainer.fit(Manual(), loader)
    assert checked("--max-dip 5")["verdict"] == verdict


def test_wrong_labels_are_traced_to_the_head_and_shown(refusal):
    adopted()
    assert "no update to check" in refusal("check", "w0")
    write_week("mislabelled", ("cat", "owl"), labels={"cat": "dog"})
    update("w0", "mislabelled", "w1", "strategy=finetune", "freeze=true", "lr=0.5", "steps=40")
    result = checked(only("--max-class-drop 5"), "w1")
    assert (result["limits"]["max_class_drop"]["subject"], result["explanation"]["loss"]) == ("cat", 100)
    assert result["explanation"]["parts"] == [{"name": "head", "loss": 0}]
    assert "drop on class 'cat'" in Path("w1/check.md").read_text("utf-8")
    flipped = sum(p.before == p.label != p.after and p.task < 3 for p in read_predictions(Path("w1/predictions.csv")))
    assert Path("w1/check.html").read_text("utf-8").count("data:image/png") == flipped + 2

    checked(only("--max-flips 5"), "w1")  # Flips are no drop in accuracy, which may even have risen.
    assert "of the forgetting on" in Path("w1/check.md").read_text("utf-8")


def test_a_shift_is_traced_to_batchnorms_statistics():
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    for name, shift in (("old", 0), ("new", np.array([6, 0, 0]))):
        np.savez(name, x=np.eye(3)[labels] + rng.normal(0, 0.1, (600, 3)) + shift, y=labels)
    first = ["benchmark=folder", "data.path=old.npz", "benchmark.task_count=1", "model._target_=faults.Net"]
    assert run_command(["train", *PLUGINS, *first, "+model.inputs=3", "steps=80", *QUIET, "hydra.run.dir=w0"]) == 0
    update("w0", "new.npz", "w1", "strategy=finetune", "lr=1e-6", "steps=30", *PLUGINS)
    for limit in ("--max-drop 5", "--max-dip 5"):
        result = checked(only(limit), "w1")
        assert result["explanation"]["loss"] == pytest.approx(*(own["value"] for own in result["limits"].values()))
        assert {"name": "BatchNorm statistics", "loss": 0} in result["explanation"]["parts"]
