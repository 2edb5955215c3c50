"""The table of methods by benchmarks."""

from pathlib import Path

from report.made_up import write_run
from scipy.stats import ttest_rel

import mindgap
from mindgap.cli.main import run_command

FINAL_ACCURACIES = {
    ("split_mnist", "er lr=0.1"): [90, 80, 70],
    ("split_mnist", "ace lr=0.1"): [89, 79.1, 68.9],  # It is close, but behind in every seed.
    ("split_mnist", "aar"): [70, 85, 61],  # It is further behind, but not reliably.
    ("split_fashion_mnist", "er lr=0.03"): [50, 51, 52],
    ("split_fashion_mnist", "ace lr=0.3"): [70, 71.2, 72],
}


def test_the_best_is_bold_and_ties_follow_the_paired_test(no_figures):
    for (benchmark, strategy), accuracies in FINAL_ACCURACIES.items():
        for seed, accuracy in enumerate(accuracies):
            write_run(f"benchmark={benchmark} strategy={strategy}", seed, final=accuracy)
    best, close, erratic = list(FINAL_ACCURACIES.values())[:3]
    assert 2 * ttest_rel(best, close).pvalue < 0.05 < ttest_rel(best, erratic).pvalue

    assert run_command(["report", "runs", "--columns", "final_acc,worst_drop", "--paper-names"]) == 0
    markdown = Path("runs/report/report.md").read_text("utf-8")
    assert "| ER | **80.00 ± 10.00** | **5.00 ± 0.00** | 51.00 ± 1.00 | **5.00 ± 0.00** |" in markdown
    assert "| ER-ACE | 79.00 ± 10.05 | **5.00 ± 0.00** | **71.07 ± 1.01** | **5.00 ± 0.00** |" in markdown
    assert "| AAR | †72.00 ± 12.12 | **5.00 ± 0.00** | – | – |" in markdown
    latex = Path("runs/report/benchmarks.tex").read_text("utf-8")
    assert r"\multicolumn{2}{c}{Split MNIST} & \multicolumn{2}{c}{Split Fashion-MNIST}" in latex
    assert r"ER & \textbf{\boldmath 80.00 $\pm$ 10.00}" in latex
    assert latex.isascii()
    assert "<b>71.07 ± 1.01</b>" in Path("runs/report/report.html").read_text("utf-8")


def test_variants_of_a_method_keep_their_own_rows_and_a_lower_drop_is_better(no_figures):
    for benchmark in ("split_mnist", "split_fashion_mnist"):
        for size, gap in ((200, 9), (500, 2)):
            write_run(f"benchmark={benchmark} strategy=er memory_size={size}", gap=gap)
    assert run_command(["report", "runs", "--columns", "worst_drop"]) == 0
    table = mindgap.report_tables("runs")["benchmarks"].query("metric == 'wc_acc' and rank == 'best'")
    assert table["method"].tolist() == ["er memory_size=500"] * 2
    assert "| er memory_size=500 | **6.00** | **6.00** |" in Path("runs/report/report.md").read_text("utf-8")


def test_an_unequal_setting_is_in_the_name_and_one_seed_shows_no_tie():
    for benchmark, extra in (("split_mnist", ""), ("split_fashion_mnist", " stream=joint")):
        write_run(f"benchmark={benchmark} strategy=er memory_size=20{extra}", final=50)
        write_run(f"benchmark={benchmark} strategy=ace memory_size=2000")
    table = mindgap.report_tables("runs")["benchmarks"]
    assert set(table["method"]) == {"ace memory_size=2000", "er memory_size=20", "er memory_size=20 stream=joint"}
    assert set(table["rank"]) == {"best", ""}


def test_the_note_says_which_class_means_come_late(no_figures):
    for benchmark in ("split_mnist", "split_fashion_mnist"):
        for strategy in ("icarl", "ncm"):
            write_run(f"benchmark={benchmark} strategy={strategy}")
    assert run_command(["report", "runs"]) == 0
    markdown = Path("runs/report/report.md").read_text("utf-8")
    assert "The memory of icarl fills only when a task ends" in markdown
    assert "The memory of ncm" not in markdown
