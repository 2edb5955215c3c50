"""What the figures draw, read back from their lines."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.font_manager import fontManager
from report.made_up import record_of, write_own, write_run, write_update

from mindgap.metrics.accuracy import all_metrics
from mindgap.metrics.drops import worst_drop_curve
from mindgap.metrics.history import Curves, curves_from_history
from mindgap.metrics.measures import MeasureRow
from mindgap.report.contents import Report
from mindgap.report.plots import accuracy_figure, save
from mindgap.report.plots.fonts import add_fallback_fonts
from mindgap.report.plots.leading import drop_figure
from mindgap.report.plots.listing import figures
from mindgap.report.plots.measures import measures_figure


def drawn():
    return {picture.name: picture.figure for picture in figures(Report([Path("runs")]))}


def depths(axes):
    return [max(line.get_ydata()) for line in axes.lines[:-1]]  # the last marks 0


def assert_fits(figure):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # of a collapsed layout
        figure.draw_without_rendering()
    box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert min(box.x0, box.y0, width - box.x1, height - box.y1) > -0.01
    assert height < 9.5


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(0, 2), st.integers(0, 99))
def test_the_dip_peaks_at_the_worst_drop(steps, adopted, seed):
    rng = np.random.default_rng(seed)
    record = record_of([0] * adopted + [*steps, 3], lambda *_: rng.uniform(0, 100), every=7)
    run = curves_from_history(record.history, "head")
    assert worst_drop_curve(run).drop.max() == pytest.approx(max(0, all_metrics(run)["worst_drop"]))


def test_methods_are_overlaid_and_small_dips_get_a_close_up():
    write_run("strategy=joint", gap=40)
    write_run("strategy=steady", gap=0)
    figure = drawn()["drop"]
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["steady lr=1", "steady lr=1 [head] (live)", "joint lr=0.1", "between evaluations (not measured)"]
    whole, close_up = figure.axes
    assert (depths(whole), depths(close_up)) == (pytest.approx([3, 3, 43]), pytest.approx([3, 3]))
    assert 3 < close_up.get_ylim()[0] < 4


def test_heat_maps_have_the_baseline_and_one_sense_of_good():
    write_run("strategy=joint lr=0.5", gap=40, final=80)
    write_run("strategy=lpr lr=0.5 omega=0.01", gap=1, final=95)
    write_run("strategy=lpr lr=0.5 omega=1", gap=5, final=90)
    drops, finals = (axes.images[0] for axes in drawn()["heat_map_lpr"].axes)
    np.testing.assert_allclose([drops.get_array()[0], finals.get_array()[0]], [[43, 4, 8], [80, 95, 90]])
    for image in (drops, finals):
        assert image.to_rgba(image.get_array())[0, :, :3].sum(axis=1).argsort().tolist() == [0, 2, 1]


def test_long_names_fit():
    for index in range(3):
        write_own(f"{'a long name ' * 9}$x^{index}", names=["$" + "y" * 90] * 2)
    for figure in drawn().values():
        assert_fits(figure)


def test_a_hundred_tasks_fit():
    record = record_of([2] * 100, lambda task, done, seen, readout: 90 - done * (task - seen) / 9, ("ema", "head"))
    by_readout = {readout: curves_from_history(record.history, readout) for readout in record.readouts}
    figure = accuracy_figure(by_readout, "many", [f"week number {week}" for week in range(100)])
    assert [axes.get_title() for axes in figure.axes[:2]] == ["served (ema)", "live"]
    assert_fits(figure)


@pytest.mark.parametrize("attempts", [1, 2])
def test_a_long_timeline_fits(attempts):
    ids, names = [f"w{week}" for week in range(30)], [f"arrivals of week {week}" for week in range(31)]
    for attempt in range(attempts):
        write_update(f"try{attempt}", ids, names, [90] * 31, [88] * 31, dip=50 if attempt else 3)
    assert_fits(drawn()["timeline"])


def test_runs_without_a_switch_or_an_end_are_drawn():
    write_own("adopted", steps=[0, 0])
    write_update("w1", ["w0"], ["a", "b"], [90, 10], [90, 90], diverged_at=1)
    assert set(drawn()) == {"timeline", "curves_1"}
    assert_fits(accuracy_figure({"head": curves_from_history([], "head")}, "diverged at once"))


def test_a_letter_that_the_usual_font_lacks_comes_from_another(capsys):
    figure = accuracy_figure(
        {"head": curves_from_history([], "head")}, "\N{SCRIPT SMALL G}"
    )  # matplotlib's own STIX has it
    add_fallback_fonts(figure)
    assert len(figure.texts[0].get_fontfamily()) == 2
    assert_fits(figure)
    save(figure, Path("other.pdf"))
    assert set(re.findall(rb"/FontName /\w+\+(\w+)", Path("other.pdf").read_bytes())) == {b"DejaVuSans"}
    assert not capsys.readouterr().err


def test_a_letter_that_no_font_has_is_named(monkeypatch, capsys):
    monkeypatch.setattr(fontManager, "ttflist", [font for font in fontManager.ttflist if font.name == "DejaVu Sans"])
    save(accuracy_figure({"head": curves_from_history([], "head")}, "猫"), Path("boxes.png"))
    assert "No installed font has 猫" in capsys.readouterr().err


def test_a_colour_is_a_strategys_or_a_tasks():
    def colours():
        legend = drawn()["drop"].legends[0]
        return {
            text.get_text(): line.get_color() for text, line in zip(legend.texts, legend.legend_handles, strict=True)
        }

    write_run("strategy=joint", gap=5)
    alone = colours()
    write_run("strategy=ewc")
    assert alone["joint"] == colours()["joint"] != colours()["ewc"]
    whole, close_up = drawn()["curves_1"].axes[:2]
    assert [line.get_color() for line in close_up.lines[:-1]] == [line.get_color() for line in whole.lines[:3]]


def test_each_setting_of_a_sweep_has_its_own_colour_and_dashes():
    for rate in (0.1, 0.5):
        for omega in (0.01, 1):
            write_run(f"strategy=lpr lr={rate} omega={omega}")
    lines = drop_figure(Report([Path("runs")]).comparison_groups[0].main_groups).axes[0].lines[:-1]
    assert len({line.get_color() for line in lines}) == 4
    assert len({str(line._unscaled_dash_pattern) for line in lines}) == 4


def test_a_full_line_joins_only_consecutive_evaluations():
    write_own("mine", steps=[50, 100], every=50, accuracy=lambda task, done, *_: 90 - done / 10 * (task - 1))
    line = drop_figure(Report([Path("runs")]).comparison_groups[0].main_groups).axes[0].lines[0]
    steps = np.array([*range(11), np.nan, 50, np.nan, 100])
    np.testing.assert_allclose(line.get_xydata(), np.column_stack([steps, steps / 10]))
    assert steps[line.get_markevery()].tolist() == [10, 50, 100]


def test_an_interpolated_drop_is_not_drawn_as_an_evaluation():
    # The first switch is evaluated after 1 and 10 steps, and the second, which drops less, also after 5.
    first_task = [90, 30, 90, 89, 89, 90]
    accuracy = np.array([first_task, [np.nan, *[80] * 5], [*[np.nan] * 3, *[80] * 3]]).T
    curve = worst_drop_curve(Curves(np.array([10, 11, 20, 21, 25, 30]), np.array([1, 2, 2, 3, 3, 3]), accuracy))
    assert (curve.steps_since_switch.tolist(), curve.drop.tolist()) == ([0, 1, 10], [0, 60, 0])


def test_the_loss_is_not_joined_across_a_switch():
    losses = {10: [1], 11: [3, 9], 20: [5, 2], 21: [6, 2, 8], 30: [5, 4, 1]}
    rows = [
        MeasureRow(step, len(values), task, "head", "loss", value)
        for step, values in losses.items()
        for task, value in enumerate(values, start=1)
    ]
    summary = {"steps": [10] * 3, "measures": {"loss": {"higher_is_better": False}}, "metrics": {"final_acc": 90}}
    earlier, current = (axes.lines[0].get_xydata() for axes in measures_figure({"a": [(summary, rows, "head")]}).axes)
    gap = (np.nan, np.nan)
    np.testing.assert_array_equal(earlier, [(10, 0), (11, 2), (20, 4), gap, (20, 0), (21, 1), (30, 2)])
    np.testing.assert_array_equal(current, [(10, 1), gap, (11, 9), (20, 2), gap, (21, 8), (30, 1)])
