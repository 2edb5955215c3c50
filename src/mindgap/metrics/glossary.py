"""Each metric's name and definition in words, for every place that shows it."""

from collections.abc import Iterable
from typing import NamedTuple

from mindgap.metrics.history import LIVE


class Term(NamedTuple):
    name: str
    meaning: str


TERMS = {
    "worst_drop": Term(
        "worst drop",
        "the most points that an earlier task falls below its accuracy before a switch; a rise is negative",
    ),
    "final_acc": Term("final accuracy", "the mean over all tasks at the end of training, in percent"),
    "final_test_acc": Term(
        "final test accuracy", "the final accuracy on the test rows, where all other figures are from validation rows"
    ),
    "transient_drop": Term("transient drop", "the largest part of a drop that is back by the end of the new task"),
    "negative_flips": Term(
        "flips", "the percentage of earlier test rows that go from right to wrong over one task, at the worst switch"
    ),
    "stability_gap": Term(
        "gap",
        "how many points task 1 falls in the ten steps after a switch, averaged over switches; a rise is negative",
    ),
    "wc_acc": Term(
        "WC-ACC", "the mean over tasks of each earlier one's lowest accuracy after its end, and the last one's final"
    ),
    "min_acc": Term("min-ACC", "the mean over earlier tasks of each one's lowest accuracy after its end"),
    "anytime_acc": Term("anytime accuracy", "the mean accuracy on the tasks seen so far, averaged over training"),
    "forgetting": Term(
        "forgetting", "the mean over earlier tasks of each one's best accuracy at any task's end, minus its final one"
    ),
    "worst_fall": Term("worst fall", "the most points that any task falls from its own earlier peak, at any time"),
    **{
        f"{key}{window}": Term(
            f"{key.upper()}{window}", f"the mean over tasks of each one's largest {change} within {window} looks"
        )
        for key, change in (("wf", "fall"), ("wp", "rise"))
        for window in (10, 100)
    },
    "seconds": Term("training (s)", "the seconds spent on updates, without evaluation"),
    "task_end_acc": Term("at its end", "the task's accuracy when its own training ended, in percent"),
    "recovery_steps": Term(
        "recovery", "the steps after a switch until an earlier task is back within a point, and stays there"
    ),
    "live": Term(
        "live", "the network as it is being trained, where another read-out is served (makes the predictions)"
    ),
}


def terms(*keys: str) -> list[Term]:
    return [TERMS[key] for key in keys]


def in_words(used: Iterable[Term]) -> str:
    return " ".join(f"{name[0].upper()}{name[1:]}: {meaning}." for name, meaning in used)


def role(readout: str, served: str) -> str:
    """What to call one of a run's read-outs."""
    return f"served ({readout})" if readout == served else "live" if readout == LIVE else readout
