"""Gaps in the test data that could hide a large drop in accuracy. Any such doubt makes a verdict UNDECIDED."""

from mindgap.deploy.gate.evidence import Evidence, Statistic
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, limit_flag
from mindgap.deploy.gate.wording import counted_things
from mindgap.metrics.statistics import paired_drop_interval, unpaired_drop_interval
from mindgap.support.console import format_list

LARGE_EXCESS = 5  # The test data have to rule out a drop that is this many points beyond --max-drop.
LARGE_CLASS_DROP = 50  # A class's drop of more than this many points is a doubt even if chance can explain it.
MAX_CLASSES_NAMED = 10


def find_doubts(evidence: Evidence, limits: dict[str, float]) -> list[str]:
    """Return a message for each gap in the evidence, with advice on closing it. `limits` are the active limits."""
    doubts = [
        _doubt_about_untested_classes(evidence),
        _doubt_about_small_classes(evidence, limits),
        _doubt_about_small_tasks(evidence, limits),
        _doubt_about_missing_predictions(evidence, limits),
    ]
    return [doubt for doubt in doubts if doubt]


def _doubt_about_untested_classes(evidence: Evidence) -> str | None:
    """Return a message if the model can predict a class that has no test examples."""
    names = evidence.untested_classes
    if not names:
        return None
    return (
        f"The model can predict classes that have no test examples: {format_list(names, MAX_CLASSES_NAMED)}. "
        "Add at least 20 test examples of each."
    )


def _doubt_about_small_classes(evidence: Evidence, limits: dict[str, float]) -> str | None:
    """Return a message if a class dropped very far, and passed its limit only because it has so few examples."""
    if "max_class_drop" not in limits:
        return None
    threshold = max(LARGE_CLASS_DROP, limits["max_class_drop"])
    names = [drop.subject for drop in evidence.class_drops if drop.by_chance and drop.value > threshold]
    if not names:
        return None
    return (
        f"Accuracy dropped by more than {LARGE_CLASS_DROP} points on classes that have too few test examples to rule "
        f"out chance: {format_list(names, MAX_CLASSES_NAMED)}. Give each at least 20 test examples."
    )


def _doubt_about_small_tasks(evidence: Evidence, limits: dict[str, float]) -> str | None:
    """Return a message if a task meets `--max-drop`, but its confidence interval reaches far beyond that limit."""
    if "max_drop" not in limits:
        return None
    large_drop = limits["max_drop"] + LARGE_EXCESS
    additions = []
    for drop in evidence.task_drops:
        if drop.value <= limits["max_drop"] and drop.interval.high > large_drop:
            missing = _examples_needed(drop, large_drop) - drop.total
            additions.append(f"about {missing:,} to task '{drop.subject}'")
    if not additions:
        return None
    things = counted_things(evidence)
    return f"There are too few {things} to rule out a drop of {large_drop:g} points. Add {format_list(additions)}."


def _doubt_about_missing_predictions(evidence: Evidence, limits: dict[str, float]) -> str | None:
    """Return a message if a limit could not be tested because the run recorded only counts."""
    if evidence.predictions or evidence.is_language_model:  # A vocabulary is not a set of classes to test one by one.
        return None
    untested_limits = [name for name in limits if not LIMIT_DEFINITIONS[name].statistics(evidence)]
    if not untested_limits:
        return None
    flags = " ".join(f"{limit_flag(name)} off" for name in untested_limits)
    return (
        "This run did not record a prediction for each test example, so some limits could not be tested. "
        f"To judge it by the accuracy of its tasks alone, add {flags}."
    )


def _examples_needed(drop: Statistic, large_drop: float) -> int:
    """Return about how many test examples a task needs for its confidence interval to end below `large_drop`.

    This assumes that further examples turn right and wrong at the same rates as the present ones. The candidate sizes
    grow by a tenth at a time.
    """
    has_paired_predictions = len(drop.indices) > 0
    attempt = 0
    while True:
        attempt += 1
        total = int(drop.total * 1.1**attempt) + attempt
        if has_paired_predictions:
            turned_wrong = total * drop.turned_wrong / drop.total
            turned_right = total * drop.turned_right / drop.total
            interval = paired_drop_interval(turned_wrong, turned_right, total)
        else:
            correct_before = round(total * (drop.correct_before or 0) / drop.total)
            correct_after = round(total * drop.correct_after / drop.total)
            interval = unpaired_drop_interval(correct_before, correct_after, total)
        if interval.high <= large_drop:
            return total
