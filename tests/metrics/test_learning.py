import pytest

from mindgap.metrics.learning import LearningEvidence, why_not_learned


@pytest.mark.parametrize(
    ("progress", "sign"),
    [
        (LearningEvidence(after=80, before=30, earlier_tasks=[90, 95], chance=10), None),
        (
            LearningEvidence(after=91, before=91, earlier_tasks=[90, 95], stood_still=True),
            None,
        ),  # There was little left to learn.
        (LearningEvidence(after=88, before=88, earlier_tasks=[90, 95]), None),
        (LearningEvidence(after=88, before=88, earlier_tasks=[90, 95], stood_still=True), "improved nothing"),
        (LearningEvidence(after=70, earlier_tasks=[70], stood_still=True, reachable=95), "improved nothing"),
        (LearningEvidence(after=88, before=88, earlier_tasks=[90, 95], interval=(80, 93), stood_still=True), None),
        (LearningEvidence(after=35, before=30, earlier_tasks=[90, 95]), "stays far below"),  # 5 of 60 points
        (LearningEvidence(after=37, before=30, earlier_tasks=[90, 95]), None),
        (LearningEvidence(after=11, chance=10), "guessing"),
        (LearningEvidence(after=13, chance=10), None),
        (LearningEvidence(after=55, before=0, earlier_tasks=[90], chance=50, interval=(45, 65)), "guessing"),
        (LearningEvidence(after=55, before=0, earlier_tasks=[60], chance=50, interval=(45, 65)), None),
    ],
)
def test_the_signs_of_not_learning(progress, sign):
    reason = why_not_learned(progress)
    assert reason is None if sign is None else sign in reason
