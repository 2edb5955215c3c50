"""The verdict on a comparison group: which run group did best, in sentences that claim no more than the seeds show."""

from collections.abc import Iterator

from mindgap.metrics.glossary import Term, look_up_terms
from mindgap.metrics.history import LIVE
from mindgap.metrics.statistics import mean_and_spread
from mindgap.report.confounds import describe_unequal_averaging
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.measures import describe_first_measures
from mindgap.report.page import Verdict
from mindgap.report.ranking import (
    MAX_FEATURED,
    choose_featured_groups,
    evidence_of_no_learning,
    find_contenders,
    near_best_accuracy,
    reference_groups,
    sort_by_worst_drop,
)
from mindgap.report.significance import SIGNIFICANCE_LEVEL, compare_with_baselines
from mindgap.report.table import format_number
from mindgap.support.console import count_of, format_list

_MIN_SEEDS = 3  # with fewer, the verdict asks for more
_ROUNDS_TO_ZERO = 0.005  # a smaller difference does not show in two decimals
_BASIC_TERMS = (
    Term("run group", "a set of runs that differ only in their seed. Its results are means over those seeds"),
    Term("switch", "the moment when training moves on to a new task"),
    Term("points", "percentage points of accuracy"),
)
_READOUT_DESCRIPTIONS = {
    "ema": "a moving average of its weights",
    "served": "a separate served model",
    "ncm": "the nearest class mean",
    "ema_ncm": "the nearest class mean under a moving average of its weights",
}


def judge_comparison(comparison: ComparisonGroup, baseline: str | None) -> Verdict:
    """Return the verdict that opens a comparison group's report. `baseline` is the user's choice, if they made one."""
    measure_sentences = describe_first_measures(comparison.main_groups[:MAX_FEATURED])
    if measure_sentences and _is_judged_by_measures(comparison):
        return _verdict_on_measures(comparison, measure_sentences)

    featured_groups = choose_featured_groups(comparison, baseline)
    if not featured_groups:
        return _verdict_without_ranking(comparison)

    winner = featured_groups[0]
    points = list(_describe_against_references(comparison, featured_groups, baseline))
    definitions = [*_BASIC_TERMS, *look_up_terms("worst_drop", "final_acc")]
    if None in winner.recovery_times():
        points.append(_describe_missing_recovery(winner))
    points += _describe_readouts(comparison, featured_groups)
    ranked = sort_by_worst_drop(comparison.main_groups)
    for group in comparison.main_groups:
        if group.complete_runs and group not in ranked:
            points.append(f"{_describe_unranked(group)} Without both a drop and a final accuracy, it is not ranked.")
    conclusion = _state_conclusion(winner, ranked)
    return Verdict(comparison.title, conclusion, points, _list_cautions(comparison), definitions)


def _is_judged_by_measures(comparison: ComparisonGroup) -> bool:
    """Return whether a measure such as the loss matters more than accuracy, as in regression or a language model."""
    if not comparison.has_accuracy:
        return True
    return bool(comparison.main_groups[0].runs[0].summary.get("language"))


def _verdict_on_measures(comparison: ComparisonGroup, sentences: list[str]) -> Verdict:
    """Return a verdict that leads with the first of these sentences, and names no winner."""
    cautions = _list_cautions(comparison)
    if not cautions and any(len(group.complete_runs) < _MIN_SEEDS for group in comparison.main_groups):
        cautions = [f"Run {_MIN_SEEDS} or more seeds before relying on this result."]
    points = [*sentences[1:], *describe_unequal_averaging(comparison)]
    return Verdict(comparison.title, sentences[0], points, cautions)


def _verdict_without_ranking(comparison: ComparisonGroup) -> Verdict:
    """Return the verdict for runs of which none has both a worst drop and a final accuracy."""
    cautions = _list_cautions(comparison)
    groups = [group for group in comparison.main_groups if group.complete_runs]
    if not groups:
        return Verdict(comparison.title, "No run completed, so there is no result.", cautions=cautions)

    points = [_describe_unranked(group) for group in groups[:MAX_FEATURED]]
    if comparison.has_metric("worst_drop"):
        terms = look_up_terms("worst_drop", "final_acc")
        return Verdict(comparison.title, points[0], points[1:], cautions, terms)
    if _trains_after_a_switch(groups[0]):
        conclusion = "No earlier task was evaluated both at a switch and after it, so there is no drop to measure."
    else:
        conclusion = "No task was trained after another, so there is no accuracy drop to measure."
    return Verdict(comparison.title, conclusion, points, cautions, look_up_terms("final_acc"))


def _trains_after_a_switch(group: RunGroup) -> bool:
    """Return whether a run group's runs have any training steps after their first task."""
    return any(group.runs[0].summary["steps"][1:])


def _describe_unranked(group: RunGroup) -> str:
    """Give the results of a run group that completed and lacks a worst drop or a final accuracy."""
    if group.has_metric("final_acc"):
        return f"{group.label} has a final accuracy of {_format_accuracy(group)}."

    final_accuracies = group.run_metrics(group.complete_runs[0])["final_acc_per_task"] or []
    missing_tasks = [f"task {task}" for task, value in enumerate(final_accuracies, start=1) if value is None]
    lack = "has no final accuracy"
    if missing_tasks:
        lack += f", because its last evaluation leaves out {format_list(missing_tasks)} (counting from 1)"
    if group.has_metric("worst_drop"):
        return f"{group.label} has a worst drop of {_format_drop(group)}. It {lack}."
    return f"{group.label} {lack}."


def _format_drop(group: RunGroup) -> str:
    """Return a run group's mean worst drop, such as "2.73 points"."""
    return f"{format_number(group.mean('worst_drop'))} points"


def _format_accuracy(group: RunGroup) -> str:
    """Return a run group's mean final accuracy, such as "96.24%"."""
    return f"{format_number(group.mean('final_acc'))}%"


def _state_conclusion(winner: RunGroup, ranked: list[RunGroup]) -> str:
    """Return the verdict's opening sentences. `ranked` has all run groups, the smallest worst drop first."""
    winner_results = (
        f"{winner.label} has a worst drop of {_format_drop(winner)} and a final accuracy of {_format_accuracy(winner)}."
    )
    if evidence_of_no_learning(winner):
        subject = "No run group learns" if len(ranked) > 1 else f"{winner.label} does not learn"
        return f"{subject}, so a small accuracy drop means nothing. {winner_results}"
    if len(ranked) == 1:
        return winner_results

    contenders = find_contenders(ranked)
    if len(contenders) == 1:
        return f"{winner_results} Every other run group had a failed run or did not learn."
    if contenders[0] is winner:
        conclusion = (
            f"{_describe_smallest_drop(winner, contenders)} {_describe_runner_up(winner, contenders[1], ranked)}"
        )
    else:
        conclusion = _describe_trade_off(winner, contenders)
    if len(contenders) < len(ranked):
        return f"Apart from run groups that had a failed run or did not learn, {conclusion}"
    return conclusion


def _describe_smallest_drop(winner: RunGroup, contenders: list[RunGroup]) -> str:
    """Say that the winner has the smallest worst drop, and how its final accuracy compares with the best one."""
    most_accurate = max(contenders, key=lambda group: group.mean("final_acc"))
    points_behind = round(most_accurate.mean("final_acc") - winner.mean("final_acc"), 2)
    if points_behind == 0:
        return (
            f"{winner.label} has both the smallest worst drop ({_format_drop(winner)}) "
            f"and the highest final accuracy ({_format_accuracy(winner)})."
        )
    return (
        f"{winner.label} has the smallest worst drop ({_format_drop(winner)}). Its final accuracy "
        f"({_format_accuracy(winner)}) is {format_number(points_behind)} points below that of {most_accurate.label}."
    )


def _describe_trade_off(winner: RunGroup, contenders: list[RunGroup]) -> str:
    """Say why the winner wins although the first contender has a smaller worst drop, and what that drop costs."""
    finalist_count = len(near_best_accuracy(contenders))
    if finalist_count > 1:
        reason = (
            f"{winner.label} has the smallest worst drop ({_format_drop(winner)}) of the {finalist_count} run groups "
            f"within one point of the best final accuracy. Its final accuracy is {_format_accuracy(winner)}."
        )
    else:
        reason = (
            f"{winner.label} has the highest final accuracy ({_format_accuracy(winner)}), "
            f"with a worst drop of {_format_drop(winner)}."
        )
    steadiest = contenders[0]
    accuracy_cost = winner.mean("final_acc") - steadiest.mean("final_acc")
    return (
        f"{reason} {steadiest.label} has a smaller worst drop ({_format_drop(steadiest)}), "
        f"but its final accuracy is {format_number(accuracy_cost)} points lower."
    )


def _describe_runner_up(winner: RunGroup, runner_up: RunGroup, ranked: list[RunGroup]) -> str:
    """Say which run group has the next smallest worst drop, and whether the seeds show that the difference is real."""
    if winner.mean("worst_drop") > runner_up.mean("worst_drop") - _ROUNDS_TO_ZERO:
        return f"{runner_up.label} has an equally small worst drop."

    # All groups are tested, so that Holm's correction counts every comparison with the winner.
    tests = compare_with_baselines(ranked, [winner], "worst_drop")
    test = next(test for test in tests if test.group is runner_up)
    if test.shared_seeds < 2:
        evidence = f"With {test.caveat}, the difference may be chance."
    elif test.difference <= 0 or test.p_two_sided >= SIGNIFICANCE_LEVEL:
        evidence = f"Over {test.shared_seeds} seeds, the difference may be chance."
    elif test.p_two_sided < SIGNIFICANCE_LEVEL:
        evidence = f"The difference is statistically significant over {test.shared_seeds} seeds."
    else:  # the p-value is NaN, because the differences have no spread
        evidence = f"The difference is the same in all {test.shared_seeds} seeds."
    return f"The next smallest worst drop is that of {runner_up.label} ({_format_drop(runner_up)}). {evidence}"


def _describe_against_references(
    comparison: ComparisonGroup, groups: list[RunGroup], baseline: str | None
) -> Iterator[str]:
    """Yield a sentence for each of `groups` that compares it with its baseline, or with the winner if there is none."""
    references = reference_groups(comparison, baseline)
    drop_tests = {test.group: test for test in compare_with_baselines(comparison.main_groups, references, "worst_drop")}
    accuracy_tests = {
        test.group: test for test in compare_with_baselines(comparison.main_groups, references, "final_acc")
    }
    for group in groups:
        if group in drop_tests:
            yield (
                f"{group.label} compared with {drop_tests[group].baseline.label}: "
                f"its worst drop of {_format_drop(group)} is {drop_tests[group].describe()}. "
                f"Its final accuracy of {_format_accuracy(group)} is {accuracy_tests[group].describe()}."
            )


def _describe_missing_recovery(group: RunGroup) -> str:
    """Say how often an earlier task had not recovered from its drop when the new task ended."""
    times = group.recovery_times()
    return (
        f"With {group.label}, earlier tasks do not always recover. In {times.count(None)} of "
        f"{count_of(len(times), 'case')} (one for each seed, switch and earlier task), accuracy was still more "
        "than one point down when training on the new task ended."
    )


def _describe_readouts(comparison: ComparisonGroup, featured_groups: list[RunGroup]) -> list[str]:
    """Say which results are not those of a live network, and give the drops that compare like with like."""
    winner = featured_groups[0]
    sentences = describe_unequal_averaging(comparison)
    has_unequal_averaging = bool(sentences)
    for group in featured_groups:
        differs_from_live = group.readout != LIVE and not group.is_task_aware
        if differs_from_live and (group is winner or (has_unequal_averaging and group.is_averaged)):
            sentences.append(_describe_live_network(group))
    if not has_unequal_averaging:
        return sentences

    runs_without_average = [group.runs for group in featured_groups if not group.is_averaged]
    for group in comparison.run_groups:
        if group.is_averaged and group.runs in runs_without_average and group.has_metric("worst_drop"):
            sentences.append(f"With averaged weights too, {group.label} has a worst drop of {_format_drop(group)}.")
    return sentences


def _describe_live_network(group: RunGroup) -> str:
    """Say what a run group predicts with, and give the worst drop of the live network behind it."""
    live_drops = [run.summary["by_readout"][LIVE]["worst_drop"] or 0 for run in group.complete_runs]
    readout = _READOUT_DESCRIPTIONS.get(group.readout, f"its {group.readout} read-out")
    return (
        f"{group.label} predicts with {readout}. The live network, which is the one being trained, "
        f"has a worst drop of {format_number(mean_and_spread(live_drops).mean)} points."
    )


def _list_cautions(comparison: ComparisonGroup) -> list[str]:
    """Return the reasons to doubt the verdict, as sentences."""
    ranked = sort_by_worst_drop(comparison.main_groups)
    cautions = []
    if comparison.is_sample:
        cautions.append("These runs use a SAMPLE of 5,000 digits, so their results cannot be compared with a paper's.")

    failures = [
        f"{group.label} ({group.failure_count} of {count_of(len(group.runs), 'run')})"
        for group in comparison.main_groups
        if group.failure_count
    ]
    if failures:
        cautions.append(f"Some runs collapsed or diverged, and these results leave them out: {format_list(failures)}.")

    evidence_by_group = {group: evidence_of_no_learning(group) for group in ranked}
    non_learners = [f"{group.label} ({evidence})" for group, evidence in evidence_by_group.items() if evidence]
    if non_learners:
        cautions.append(
            f"A small drop means nothing where little or nothing is learned: {format_list(non_learners, 2)}."
        )

    if any(len(group.complete_runs) < _MIN_SEEDS for group in ranked):
        cautions.append(_ask_for_more_seeds(ranked))
    if len(ranked) > MAX_FEATURED:
        cautions.append(
            f"The best of {len(ranked)} run groups were picked on the same examples that they are scored on, "
            "so their results are probably too optimistic."
        )
    return cautions


def _ask_for_more_seeds(groups: list[RunGroup]) -> str:
    """Return a caution that names those of the run groups that have too few seeds."""
    short_of_seeds = [group for group in groups if len(group.complete_runs) < _MIN_SEEDS]
    seed_counts = sorted({len(group.complete_runs) for group in short_of_seeds})
    seeds = "1 seed" if seed_counts == [1] else f"{' or '.join(map(str, seed_counts))} seeds"
    if len(short_of_seeds) == len(groups) and len(groups) > 1:
        names = "each run group"
    else:
        names = format_list([group.label for group in short_of_seeds])
    return f"Only {seeds} completed for {names}. Run {_MIN_SEEDS} or more before relying on this result."
