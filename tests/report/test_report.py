"""Reports on run folders whose curves are made up, so that every figure can be worked out by hand."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from report.made_up import write_own, write_run
from scipy import stats

from mindgap import report_tables
from mindgap.cli.main import run_command
from mindgap.metrics.drops import recovery_in_words
from mindgap.report.contents import Report


def shown(name):
    (table,) = (table for table in Report([Path("runs")]).tables if table.name == name)
    return table.text.rows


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
    assert "1: history.csv is missing" in capsys.readouterr().err
    assert len(pd.read_csv("runs/report/thesis_5.csv")) == 4
    assert len(pd.read_csv("runs/report/thesis_sparse.csv")) == 2


@pytest.mark.parametrize(
    "kept", [lambda text: "", lambda text: text[:-3], lambda text: text[: text.rindex("\n", 0, -1) + 1]]
)
def test_a_truncated_history_is_named_with_its_remedy(kept):
    write_run("", 0)
    history = write_run("", 1) / "history.csv"
    history.write_text(kept(history.read_text()))
    tables = report_tables("runs")
    ((run, status, detail),) = tables["problems"].values
    assert (run, status, tables["summary"]["n"].tolist()) == ("1", "unreadable", [1])
    assert re.search("history.csv is .* Copy it again", detail)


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
    assert not any("published" in table for table in report_tables("runs").values())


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


@pytest.mark.parametrize(
    ("change", "follows"),
    [
        ("precision=bf16-mixed", True),
        ("protect=lpr", False),
        ("memory=balanced", False),
        ("memory._target_=mine.Memory", False),
        ("one_mean=true", False),
    ],
)
def test_what_counts_as_the_aar_papers_protocol(change, follows):
    write_run(f"benchmark=cifar100 strategy=ncm {change}")
    tables = report_tables("runs")
    assert ("aar_2" in tables) == follows
    if follows:
        assert tables["aar_2"]["published"].notna().tolist() == [True, True]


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
    assert page.count('src="') == page.count('src="data:image/png') == len(list(report.glob("figures/*.pdf"))) == 5
    order = ['class="answer"', "figures/drop.pdf", "figures/trade_off.pdf", "<table", "Thesis", "figures/curves_1.pdf"]
    assert sorted(order, key=page.index) == order
    for pdf in report.glob("figures/*.pdf"):
        assert b"/Type3" not in pdf.read_bytes()
        assert re.search(rb"/MediaBox \[ 0 0 (237.6|496.8) ", pdf.read_bytes())  # a column, or a page
    assert "'=<b>x</b>|$_&" in (report / "summary.csv").read_text("utf-8")
    assert r"=\<b\>x\</b\>\|\$\_\&" in (report / "report.md").read_text("utf-8")
    assert r"=$<$b$>$x$<$/b$>$$|$\$\_\&" in (report / "report.tex").read_text("utf-8")
    assert {"unfinished", "unreadable"} < set(pd.read_csv(report / "problems.csv")["status"])


def test_refusals(grid, refusal):
    Path("empty").mkdir()
    assert "holds no runs" in refusal("report", "empty")
    assert "found are: joint, lpr_released" in refusal("report", "runs", "--baseline", "jiont")


def test_csv_logged_elsewhere(no_figures):
    Path("mine.csv").write_text("step,task,acc\n5,1,90\n6,1,70\n6,2,50\n9,1,80\n9,2,60\n")
    assert run_command(["report", "mine.csv", "--switches", "5"]) == 0
    assert pd.read_csv("report/summary.csv")[["strategy", "worst_drop"]].values.tolist() == [["mine", 20]]


def test_switches_place_the_tasks_of_a_csv_file(no_figures, refusal, capsys):
    Path("mine.csv").write_text("step,task,acc\n5,1,90\n6,1,70\n9,1,80\n9,2,60\n")  # a guess would put it at step 6
    assert run_command(["report", "mine.csv", "--switches", "5"]) == 0
    assert pd.read_csv("report/summary.csv")["worst_drop"].tolist() == [20]
    assert report_tables("mine.csv", switches=[6])["summary"]["worst_drop"].tolist() == [-10]
    write_run("")
    assert "for CSV files of accuracies, and none was given" in refusal("report", "runs", "--switches", "5,9")
    with pytest.raises(SystemExit):
        run_command(["report", "mine.csv", "--switches", "5;9"])
    assert "is not a list of steps" in capsys.readouterr().err


@pytest.mark.parametrize(("change", "follows"), [("", True), ("batch_size=64", False)])
def test_the_papers_tables_are_written_only_for_their_protocols(change, follows, no_figures):
    write_run(f"strategy=joint lr=0.5 {change}")
    write_run(f"strategy=lpr_released lr=0.5 omega=0.01 {change}")
    assert run_command(["report", "runs"]) == 0
    for page in ("html", "md", "tex"):
        assert ("Thesis, Table" in Path(f"runs/report/report.{page}").read_text("utf-8")) == follows
    assert len(list(Path("runs/report").glob("thesis_*.csv"))) == (6 if follows else 0)


def test_every_metric_is_defined_under_its_table(grid):
    tables = {table.name: table.text for table in Report([Path("runs")]).tables}
    for name, plain in (
        ("summary", {"run group", "seeds", "final accuracy, all runs"}),
        ("per_task", {"run group", "task"}),
    ):
        assert set(tables[name].header) - plain == {term.name for term in tables[name].terms}
    assert {row["metric"] for row in tables["tests"].rows} == {term.name for term in tables["tests"].terms}


def test_a_loss_shows_as_a_loss():
    ours, theirs = [82, 82.5, 81.5], [90, 90.25, 89.75]
    for seed in range(3):
        write_run("strategy=joint", seed, final=theirs[seed])
        write_run("strategy=lpr", seed, final=ours[seed])
    (row,) = (row for row in shown("tests") if row["metric"] == "final accuracy")
    assert (row["result"], row["p-value"]) == ("worse by 8.00", f"{stats.ttest_rel(ours, theirs).pvalue:.2g}")


def test_averages_hide_neither_opposite_gaps_nor_what_never_recovers():
    def accuracy(task, done, seen, _):
        return {1: (80, 84, 78), 2: (0, 70, 70), 3: (0, 0, 60)}[seen][task - 1]

    write_own("mine", steps=[10, 10, 10], accuracy=accuracy, names=["a", "b", "c"])
    (summary,) = shown("summary")
    assert list(summary)[:4] == ["run group", "seeds", "worst drop", "final accuracy"]
    assert (summary["worst drop"], summary["gap"]) == ("6.00", "1.00 (-4.00 to 6.00)")
    assert [(row["task"], row["worst drop"], row["recovery"]) for row in shown("per_task")] == [
        ("1: a", "6.00", recovery_in_words([0, None])),
        ("2: b", "0.00", recovery_in_words([0])),
        ("3: c", "–", "–"),
    ]


def test_the_runs_notes_are_shown_once(no_figures, capsys):
    for seed in range(3):
        write_run("", seed, notes=["Rows <overlap>."] * (seed > 0))
    assert run_command(["report", "runs"]) == 0
    assert capsys.readouterr().err == "1, 2: Rows <overlap>.\n"
    assert "1, 2: Rows &lt;overlap&gt;." in Path("runs/report/report.html").read_text("utf-8")


def test_a_users_name_is_no_strategy_of_ours():
    write_own("ncm")
    Path("ncm.csv").write_text("step,train_task,eval_task,acc\n5,1,1,90\n6,2,1,70\n6,2,2,50\n")
    assert report_tables("runs", "ncm.csv")["runs"]["strategy"].tolist() == ["ncm", "ncm"]


@pytest.mark.parametrize("key", ["data", "readouts", "strategy", "benchmark", "steps", "tasks", "init", "lr", "n"])
def test_a_users_config_is_free_form(key, no_figures):
    for seed, value in enumerate(["mnist", "mnist", ["svhn"]]):
        write_own("joint", {key: value}, seed)
    assert run_command(["report", "runs"]) == 0
    runs = pd.read_csv("runs/report/runs.csv")
    assert set(runs["strategy"]) == {"joint"}
    assert sorted(runs.groupby(["benchmark", "setting"]).size()) == [1, 2]


@pytest.mark.usefixtures("no_figures")
def test_the_papers_table_has_the_users_columns_and_names(refusal):
    for seed in range(2):
        for overrides in ("strategy=agem lr=0.1", "strategy=agem lr=0.5", "strategy=er readouts=[head,ema]"):
            write_run(overrides, seed, gap=seed)
    names = ["--name", "agem lr=0.5", "Ours & co", "--name", "er", "Replay", "--paper-names"]
    assert run_command(["report", "runs", "--columns", "worst_drop,final_acc", *names]) == 0
    table = Path("runs/report/summary.tex").read_text("utf-8")
    assert [line.removesuffix(r" \\").split(" & ")[:2] for line in table.splitlines() if " & " in line] == [
        ["Method", "Worst drop"],
        *([name, r"3.50 $\pm$ 0.71"] for name in (r"A-GEM ($\eta$ = 0.1)", r"Ours \& co")),
        *([rf"Replay ($\eta$ = 0.1){end}", r"3.50 $\pm$ 0.71"] for end in ("", ", averaged")),
    ]
    assert r"\label{tab:summary}" in table
    assert "Ours &amp; co" in Path("runs/report/report.html").read_text("utf-8")
    assert "agem lr=0.1; agem lr=0.5" in refusal("report", "runs", "--name", "gem", "GEM")
    assert "wf10" in refusal("report", "runs", "--columns", "acc")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.usefixtures("no_figures")
def test_every_table_compiles_and_fits_a_page():
    for rate in range(1, 13):
        write_run(f"strategy=lpr lr=0.{rate}1", names=["0°", "a_b", "50%", "[x]"])
    assert run_command(["report", "runs"]) == 0
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(preamble + r"\begin{document}Text.\input{runs/report/report}\end{document}")
    log = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, check=True).stdout
    assert (b"Overfull" in log, b"too large" in log) == (False, False)


@pytest.mark.parametrize(
    ("first_task", "times"),
    [
        ((95, 0, 0), [None]),
        ((95, 20, 20), [None]),
        ((0, 0, 0), []),
        ((95, 90, 90), [None, 0]),
        ((95, 20, 10), [None, None]),
    ],
)
@pytest.mark.parametrize("has_history", [True, False])
def test_a_forgotten_task_does_not_count_as_recovered(first_task, times, has_history):
    folder = write_own(
        "mine", steps=[10] * 3, accuracy=lambda task, _, seen, __: first_task[task - 1] if seen == 1 else 80
    )
    if not has_history:
        (folder / "history.csv").unlink()
    (group,) = Report([folder]).comparison_groups[0].run_groups
    assert group.recovery_times(task_index=0) == times
