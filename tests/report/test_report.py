"""Reports on run folders whose curves are made up, so that every figure can be worked out by hand."""

import copy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from mindgap import report_tables
from mindgap.cli.main import run_command
from mindgap.config.composer import Composer
from mindgap.data.timeline import Timeline
from mindgap.metrics.history import Row
from mindgap.store.record import Record
from mindgap.support.files import write_json

COMPOSER = Composer()


def write_run(overrides, seed=0, gap=1.0, final=90.0, data="mnist", **facts):
    """Every task stays at `final`, but for a dip of `gap` + k points at the second step after switch k."""
    config = copy.deepcopy(COMPOSER.checked(COMPOSER.complete([*overrides.split(), f"seed={seed}"]))[1])
    steps = config["steps"] if isinstance(config["steps"], list) else [config["steps"]] * (config["tasks"] or 20)
    timeline, name = Timeline(steps), facts.pop("strategy", config["choices"]["strategy"])
    record = Record(list(dict.fromkeys([*config["readouts"], "head"])), **facts)
    for step in timeline.looks(10**6, 10):
        task, done, _ = timeline.after(step)
        accuracy = final - (gap + task - 1 if done == 2 else 0)
        for offset, readout in enumerate(record.readouts):
            record.history += [
                Row(step, task, i, readout, round(100 * (accuracy - offset)), 10000) for i in range(1, task + 1)
            ]
    folder = Path("runs") / str(len(list(Path("runs").glob("*"))))
    folder.mkdir(parents=True)
    record.write(folder)
    benchmark = config["choices"]["benchmark"]
    summary = {"format": 1, "strategy": name, "benchmark": benchmark, "seed": seed, "steps": steps, "config": config}
    summary |= {
        "rows": 70000 if "mnist" in benchmark else 60000,
        "classes": list("0123456789"),
        "fingerprints": {"data": data},
    }
    write_json(folder / "summary.json", summary | record.results())
    return folder


@pytest.fixture
def grid():
    for seed in range(3):
        write_run("strategy=joint lr=0.5", seed, gap=30 + 10 * seed, final=96 + seed)
        write_run("strategy=lpr_released lr=0.5 omega=0.01", seed, gap=2 + seed)
        write_run("strategy=lpr_released lr=0.5 omega=1", seed, gap=8 + 3 * seed)
        write_run("strategy=lpr_released lr=0.5 omega=10", seed, gap=-3, final=10, collapsed_at=500)


def test_thesis_tables_and_tests(grid):
    tables = report_tables("runs", spread="sem")
    joint = tables["thesis_4"].iloc[0]
    assert (joint["mean"], joint["sem"], joint["n"], joint["published"]) == pytest.approx((97, 3**-0.5, 3, 96.51))
    ours, theirs = ([gap + k for gap in gaps for k in (1, 2, 3)] for gaps in ((2, 3, 4), (30, 40, 50)))
    welch = stats.ttest_ind(ours, theirs, equal_var=False, alternative="less").pvalue
    (best,) = tables["thesis_2"].to_dict("records")  # never the collapsed setting, whose gap is 0
    assert (best["omega"], best["n"], best["reduction"], best["p_welch"]) == pytest.approx((0.01, 9, 37, welch))
    test = tables["tests"].query("metric == 'stability_gap' and omega == 0.01").iloc[0]
    paired = [stats.ttest_rel(gaps, [30, 40, 50], alternative="less").pvalue for gaps in ([2, 3, 4], [8, 11, 14])]
    assert (test["p_paired"], test["p_holm"]) == pytest.approx((paired[0], 2 * min(paired)))
    assert tables["problems"]["status"].tolist() == ["collapsed"] * 3
    assert {f"thesis_{number}" for number in range(1, 6)} <= set(tables)


def test_sparse_evaluation_misses_a_dip_at_the_second_step(grid):
    table = report_tables("runs")["thesis_sparse"]
    assert table[["gap", "sparse_gap", "hidden"]].values.tolist() == [[42, 0, 42], [5, 0, 5], [13, 0, 13]]
    assert table["published"].tolist() == [48.12, 0.65, 1.2]


def test_lost_history_costs_only_what_needs_it(grid, no_figures, capsys):
    Path("runs/1/history.csv").unlink()
    assert run_command(["report", "runs"]) == 0
    assert "sparse evaluation on rotated_mnist is missing" in capsys.readouterr().err
    assert len(pd.read_csv("runs/report/thesis_5.csv")) == 4


def test_best_omega_is_compared_only_at_its_own_learning_rate():
    write_run("strategy=joint lr=0.1", gap=15)
    write_run("strategy=lpr lr=0.1", gap=1)
    write_run("strategy=lpr lr=0.5", gap=1)
    table = report_tables("runs")["thesis_2"].set_index("lr")
    assert table.loc[0.1, "reduction"] == pytest.approx(14)
    assert table.loc[0.5, ["reduction", "p_welch"]].isna().all()


def test_diverged_cell_is_given_twice():
    for seed in range(5):
        write_run("strategy=joint lr=1", seed, final=96, diverged_at=None if seed else 7)
    row = report_tables("runs")["summary"].iloc[0]
    assert (row["final_acc"], row["n"], row["diverged"], row["final_acc_all"]) == pytest.approx((96, 4, 1, 78.8))


@pytest.mark.parametrize("other", ["batch_size=64", "data.path=fashion", "steps=[50,50,50,50]", "optimizer=adam"])
def test_no_published_value_beside_another_protocol(other):
    write_run(f"strategy=joint {other}")
    write_run(f"strategy=lpr_released {other}")
    assert report_tables("runs")["thesis_4"]["published"].isna().all()


def test_one_ncm_run_gives_two_rows_of_the_aar_tables():
    write_run("benchmark=cifar100 strategy=ncm", final=45)
    write_run("benchmark=cifar100 strategy=aar", final=46)
    tables = report_tables("runs")
    assert tables["aar_2"][["strategy", "mean", "published"]].values.tolist() == [
        ["er", 44, 37.3],
        ["ncm", 45, 44.9],
        ["aar", 46, 45.4],
    ]
    assert set(tables["tests"]["baseline"]) == {"ncm"}


def test_unlike_runs_are_never_pooled(no_figures, capsys):
    write_run("", 0)
    write_run("logger=none probes=all", 1)
    write_run("", 1)
    write_run("eval.every=7", 2)
    write_run("", 3, data="other")
    write_run("readouts=[ema]", 4)
    write_run("model.hidden=[9]", 5)
    assert run_command(["report", "runs", "runs/0"]) == 0
    counts = pd.read_csv("runs/report/runs.csv").groupby(["benchmark", "setting"]).size()
    assert sorted(counts) == [1, 1, 1, 1, 3]  # the live network of seed 4 is the same as that of seeds 0 and 1
    notes = capsys.readouterr().err
    assert "differ in data, eval.every" in notes
    assert "counts once" in notes


def test_an_ablation_names_what_each_setting_changes():
    for change in ("", "loss=ce", "schedule=constant lr=2", "refresh=9", "max_step=null"):
        write_run(f"strategy=steady {change}")
    tests = report_tables("runs", baseline="steady lr=1")["tests"]
    changes = "lr=1 loss=ce", "lr=2 schedule=constant", "lr=1 refresh=9", "lr=1 max_step=null"
    assert set(tests["setting"]) == {f"steady {change}" for change in changes}
    assert set(tests["loss"]) == {"ce", "smoothed"}


def test_files_without_torch_and_with_names_as_text(grid):
    write_run("lr=0.5", strategy="=<b>x</b>|$_&")
    (write_run("lr=0.2") / "summary.json").rename("runs/13/run.json")
    (write_run("lr=0.3") / "summary.json").write_text("{")
    script = "import sys, mindgap.cli.main as m; print(m.run_command(['report', 'runs']), 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.endswith("0 False\n"), result.stderr
    report = Path("runs/report")
    page = (report / "report.html").read_text("utf-8")
    assert "<b>x" not in page
    assert "=&lt;b&gt;x" in page
    assert page.count('src="') == page.count('src="data:image/png') == len(list(report.glob("figures/*.pdf"))) == 4
    assert "'=<b>x</b>|$_&" in (report / "summary.csv").read_text("utf-8")
    assert r"=\<b\>x\</b\>\|\$\_\&" in (report / "report.md").read_text("utf-8")
    assert r"=$<$b$>$x$<$/b$>$$|$\$\_\&" in (report / "report.tex").read_text("utf-8")
    assert {"unfinished", "unreadable"} < set(pd.read_csv(report / "problems.csv")["status"])


def test_refusals(grid, refusal):
    Path("empty").mkdir()
    assert "holds no runs" in refusal("report", "empty")
    assert "Found: joint, lpr_released" in refusal("report", "runs", "--baseline", "jiont")


def test_csv_logged_elsewhere(no_figures):
    Path("mine.csv").write_text("step,task,acc\n5,1,90\n6,1,70\n6,2,50\n9,1,80\n9,2,60\n")
    assert run_command(["report", "mine.csv"]) == 0
    assert pd.read_csv("report/summary.csv")[["strategy", "worst_drop"]].values.tolist() == [["mine", 20]]
