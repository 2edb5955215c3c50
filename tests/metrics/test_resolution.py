from worked_history import metrics, rows

from mindgap.metrics.drops import missed_minimum_warning
from mindgap.metrics.history import curves_from_history


def warning(*after_the_switch):
    table = {10: [90]} | {step: [value, 50] for step, value in zip((11, 12, 13, 28), after_the_switch, strict=True)}
    return missed_minimum_warning(curves_from_history(rows(table), "head"))


def test_a_drop_that_is_still_deepening_at_the_last_dense_evaluation():
    assert "at step 3, and the next evaluation is 15 steps later" in warning(85, 80, 70, 88)
    assert [warning(85, 70, 80, 88), warning(85, 80, 70, 60), warning(90, 90, 89.5, 90)] == [None] * 3


def test_leading_tasks_of_no_steps_have_no_switch_between_them():
    found = metrics({0: [90, 80], **{step: [85, 60, 30] for step in range(1, 11)}, 20: [88, 75, 70]})
    assert (found["stability_gap"], found["worst_drop"], found["transient_drop"]) == (5, 20, 15)
    assert (found["task_end_acc"], found["worst_drop_per_switch"]) == ([90, 80, 70], [None, 20])
