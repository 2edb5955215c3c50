"""The name, unit and definition of each metric, for tables, captions and docs/reference/metrics.md."""

from collections.abc import Iterable
from typing import NamedTuple

from mindgap.metrics.history import LIVE


class Term(NamedTuple):
    """A heading in a table or a figure, with a phrase that explains it."""

    name: str
    meaning: str


class Definition(NamedTuple):
    """The documentation of one stored value.

    Attributes:
        name: What tables and figures call it.
        unit: Its unit, and what it is indexed by if it is a list.
        text: Its exact definition, in Markdown and in the symbols of `NOTATION`.
        brief: A phrase that explains it under a table. It is empty for values that no table shows.
    """

    name: str
    unit: str
    text: str
    brief: str = ""


NOTATION = (
    "A(i, t) is the accuracy on the test examples of task i after t updates, in percent. K is the number of tasks, and "
    "e(k) is the last step of task k. *Switch* k is the moment e(k), at which training moves from task k to task "
    "k + 1. During task k + 1, the *drop* of an earlier task i is A(i, e(k)) − A(i, t), in percentage points. It is "
    "negative if accuracy has risen."
)


def _define_windowed_metric(abbreviation: str, full_name: str, change: str, window: int) -> Definition:
    """Return the definition of WF or WP for one window. `change` is "decrease" or "increase"."""
    return Definition(
        f"{abbreviation}{window}",
        "points",
        f"{full_name} (De Lange et al. 2023): each task's largest {change} in accuracy within {window} consecutive "
        "evaluations, averaged over the tasks. It is undefined unless every step was evaluated (`eval.every=1`).",
        brief=f"the mean over tasks of each one's largest {change} in accuracy within {window} evaluations",
    )


METRIC_DEFINITIONS = {
    "worst_drop": Definition(
        "worst drop",
        "points",
        "The largest A(i, e(k)) − A(i, t), over all switches k, earlier tasks i ≤ k and evaluated steps t of task "
        "k + 1. It also sees a drop that comes late. When tasks add classes, an earlier task has to compete with more "
        "classes for good, and this metric includes that lasting drop.",
        brief="the most points that an earlier task drops below its accuracy before a switch; a rise is negative",
    ),
    "final_acc": Definition(
        "final accuracy",
        "percent",
        "The mean of A(i, e(K)) over all tasks i.",
        brief="the mean accuracy over all tasks at the end of training, in percent",
    ),
    "final_test_acc": Definition(
        "final test accuracy",
        "percent",
        "The final accuracy on the test split, in a run whose other metrics come from the validation split. It needs "
        "`data.validation` and `eval.final_test=true`.",
        brief="the final accuracy on the test examples, in a run whose other figures come from validation examples",
    ),
    "transient_drop": Definition(
        "transient drop",
        "points",
        "The amount of a drop that is recovered by the end of the new task, as opposed to lasting forgetting. It is "
        "the drop at step t minus the drop at e(k + 1), where a negative drop counts as 0. The metric is the largest "
        "such amount over all switches, earlier tasks and evaluated steps.",
        brief="the most points of a drop that are recovered by the end of the new task",
    ),
    "negative_flips": Definition(
        "flips",
        "percent",
        "The percentage of the earlier tasks' test examples that were right at e(k) and are wrong at e(k + 1) (Yan et "
        "al. 2021). The metric is the largest such percentage over the switches.",
        brief="the percentage of earlier test examples that go from right to wrong over one task, at the worst switch",
    ),
    "stability_gap": Definition(
        "gap",
        "points",
        "The stability gap as the LPR thesis (Hage 2025) measures it: the largest A(1, e(k)) − A(1, t) in the ten "
        "steps after switch k, averaged over the switches. It covers only task 1. It is negative if accuracy only "
        "rises, and undefined unless all ten steps were evaluated.",
        brief="the points that task 1 drops within ten steps of a switch, averaged over switches; a rise is negative",
    ),
    "wc_acc": Definition(
        "WC-ACC",
        "percent",
        "The worst-case accuracy (De Lange et al. 2023): A(K, e(K)) / K + (1 − 1/K) · `min_acc`.",
        brief="the worst-case accuracy, which averages each earlier task's lowest accuracy after its training with the "
        "last task's final accuracy",
    ),
    "min_acc": Definition(
        "min-ACC",
        "percent",
        "The lowest A(i, t) for t > e(i), averaged over all tasks i but the last (De Lange et al. 2023).",
        brief="the mean over earlier tasks of each one's lowest accuracy after its training ended",
    ),
    "anytime_acc": Definition(
        "anytime accuracy",
        "percent",
        "The mean accuracy on the tasks seen so far, averaged over training. Each scheduled evaluation is weighted by "
        "the number of steps since the one before. Evaluations that the search for minima added are left out, because "
        "they were chosen for being low.",
        brief="the mean accuracy on the tasks seen so far, averaged over training",
    ),
    "avg_inc_acc": Definition(
        "incremental accuracy",
        "percent",
        "The average incremental accuracy (Rebuffi et al. 2017): the mean of A(i, e(k)) over i ≤ k, averaged over all "
        "k from 1 to K. Each task counts alike, as in `final_acc`, however many classes it has.",
        brief="the mean accuracy on the tasks so far, averaged over the ends of all tasks",
    ),
    "bwt": Definition(
        "BWT",
        "points",
        "Backward transfer (Lopez-Paz and Ranzato 2017): A(i, e(K)) − A(i, e(i)), averaged over all tasks i but the "
        "last. Forgetting makes it negative.",
        brief="backward transfer, the mean over earlier tasks of each one's final accuracy minus that at its own end",
    ),
    "forgetting": Definition(
        "forgetting",
        "points",
        "The largest A(i, e(k)) for i ≤ k < K, minus A(i, e(K)), averaged over all tasks i but the last.",
        brief="the mean over earlier tasks of each one's best accuracy at any switch, minus its final accuracy",
    ),
    "worst_fall": Definition(
        "worst fall",
        "points",
        "The largest A(i, s) − A(i, t) for s ≤ t, over all tasks i. It measures from a task's own peak and not from a "
        "switch, so it also shows a slow decline over many tasks.",
        brief="the most points that any task is ever below its own earlier peak",
    ),
    "wf10": _define_windowed_metric("WF", "Windowed forgetting", "decrease", 10),
    "wf100": _define_windowed_metric("WF", "Windowed forgetting", "decrease", 100),
    "wp10": _define_windowed_metric("WP", "Windowed plasticity", "increase", 10),
    "wp100": _define_windowed_metric("WP", "Windowed plasticity", "increase", 100),
    "task_end_acc": Definition(
        "at its end",
        "percent, for each task",
        "A(k, e(k)): the accuracy on task k when its own training ended.",
        brief="the task's accuracy when its own training ended, in percent",
    ),
    "final_acc_per_task": Definition("final accuracy by task", "percent, for each task", "A(i, e(K)) for each task i."),
    "worst_drop_per_task": Definition(
        "worst drop by task",
        "points, for each task",
        "The largest drop of a task after any later switch. It is undefined for the last task.",
    ),
    "worst_drop_per_switch": Definition(
        "worst drop by switch",
        "points, for each switch",
        "The largest drop of any earlier task, at any evaluated step of task k + 1.",
    ),
    "gap_per_switch": Definition(
        "gap by switch",
        "points, for each switch",
        "The largest drop of task 1 in the ten steps after the switch. It is undefined unless all ten were evaluated.",
    ),
    "gap_per_task": Definition(
        "gap by task",
        "points, for each switch and earlier task",
        "The same as `gap_per_switch`, but for every earlier task.",
    ),
    "flips_per_switch": Definition(
        "flips by switch",
        "percent, for each switch",
        "The percentage of the earlier tasks' test examples that were right at e(k) and are wrong at e(k + 1).",
    ),
    "recovery_steps": Definition(
        "recovery",
        "steps, for each switch and earlier task",
        "The number of updates after the switch until the task's drop is at most one point and stays so until "
        "e(k + 1). It is 0 if the drop never exceeded a point. It is undefined if the task did not recover. It is also "
        "undefined if no drop was seen and the evaluations could have missed one: ruling a drop out takes an "
        "evaluation within ten steps of the switch, before the new task's end.",
        brief="the steps after a switch until an earlier task is back within a point of its accuracy, and stays there",
    ),
    "not_recovered": Definition(
        "not recovered",
        "true or false, for each switch and earlier task",
        "Whether the task's drop is still more than one point at e(k + 1).",
    ),
    "safe_after": Definition(
        "safe after",
        "steps, for each switch",
        "The number of updates after the switch until every earlier task has recovered, as in `recovery_steps`.",
    ),
}

# The metrics that are one number for a whole run, and for each whether a higher value is better.
HIGHER_IS_BETTER = {
    "worst_drop": False,
    "final_acc": True,
    "final_test_acc": True,
    "transient_drop": False,
    "worst_fall": False,
    "negative_flips": False,
    "stability_gap": False,
    "wc_acc": True,
    "min_acc": True,
    "anytime_acc": True,
    "avg_inc_acc": True,
    "forgetting": False,
    "bwt": True,
    "wf10": False,
    "wf100": False,
    "wp10": True,
    "wp100": True,
}

MEASURE_DEFINITIONS = {
    "loss": Definition(
        "loss",
        "nats for each example or token",
        "The mean cross-entropy. Where the targets are not classes, it is the model's own loss. In `mindgap train` it "
        "is computed from the read-out's scores, with cosines multiplied by `scale` or `s_min`.",
    ),
    "perplexity": Definition("perplexity", "no unit", "e to the power of a language model's loss."),
    "kl": Definition(
        "KL divergence",
        "nats for each token",
        "The mean KL divergence of a language model from itself at the latest switch. Its value is its drop.",
    ),
}

# The keys of `summary["measures"][NAME]`.
MEASURE_SUMMARY_KEYS = {
    "higher_is_better": "Whether an increase in the measure is an improvement.",
    "worst_drop": "The largest drop of any earlier task, at any evaluation after any switch.",
    "final_drop": "The largest drop of any earlier task from the last switch to the end.",
    "before": "Each task's value at the last switch.",
    "final": "Each task's value at the end.",
}

# The keys of `summary["search"]`.
SEARCH_SUMMARY_KEYS = {
    "tolerance": "How many points below the lowest recorded accuracy a step may lie without being evaluated.",
    "stride": "The most steps from one sample or evaluation to the next, after the first switch. 1 means that every "
    "step was tested.",
    "share": "The number of test examples scored by samples and evaluations together, as a fraction of what a full "
    "evaluation at every step would score.",
    "steps": "The steps that were evaluated because a sample showed a new low.",
}

# The values of `summary["status"]` that mark a run whose training went wrong.
FAILED_STATUSES = {
    "collapsed": "At the end of a trained task, the live network predicted one class for 95% or more of the test "
    "examples. Such a network has no accuracy left to drop, so its gap looks perfect. Reports leave it out of gaps, "
    "tests and rankings.",
    "diverged": "A loss, an output or LPR's matrix stopped being finite, at the step `diverged_at`. The run has no "
    "metrics.",
}

# The headings that tables and captions explain, by the metric's key.
TERMS = {key: Term(metric.name, metric.brief) for key, metric in METRIC_DEFINITIONS.items() if metric.brief}
TERMS["seconds"] = Term("training (s)", "the seconds spent on updates, without evaluation")
TERMS["live"] = Term(
    "live", "the network as it is being trained, in a run whose predictions come from another read-out"
)


def look_up_terms(*keys: str) -> list[Term]:
    """Return the heading and the explanation of each of these metrics."""
    return [TERMS[key] for key in keys]


def describe_terms(used_terms: Iterable[Term]) -> str:
    """Return a caption that explains some terms, each in the form "Name: meaning."."""
    return " ".join(f"{name[0].upper()}{name[1:]}: {meaning}." for name, meaning in used_terms)


def readout_label(readout: str, served: str) -> str:
    """Return the label of a read-out in tables and legends. `served` names the one that makes the run's predictions."""
    if readout == served:
        return f"served ({readout})"
    return "live" if readout == LIVE else readout
