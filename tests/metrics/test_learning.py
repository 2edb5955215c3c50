import pytest

from mindgap.metrics.learning import TaskProgress, why_not_learned


@pytest.mark.parametrize(
    ("progress", "sign"),
    [
        (TaskProgress(after=80, before=30, earlier_tasks=[90, 95], chance=10), None),
        (TaskProgress(after=91, before=91, earlier_tasks=[90, 95]), None),  # There was little left to learn.
        (TaskProgress(after=88, before=88, earlier_tasks=[90, 95]), "did not rise"),
        (TaskProgress(after=88, before=88, earlier_tasks=[90, 95], interval=(80, 93)), None),
        (TaskProgress(after=35, before=30, earlier_tasks=[90, 95]), "stays far below"),  # 5 of 60 points
        (TaskProgress(after=37, before=30, earlier_tasks=[90, 95]), None),
        (TaskProgress(after=11, chance=10), "guessing"),
        (TaskProgress(after=13, chance=10), None),
        (TaskProgress(after=55, before=0, earlier_tasks=[90], chance=50, interval=(45, 65)), "guessing"),
        (TaskProgress(after=55, before=0, earlier_tasks=[60], chance=50, interval=(45, 65)), None),
    ],
)
def test_the_signs_of_not_learning(progress, sign):
    reason = why_not_learned(progress)
    assert reason is None if sign is None else sign in reason
