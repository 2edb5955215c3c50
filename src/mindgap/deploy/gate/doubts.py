"""Gaps in the evidence that could hide a large drop. Any such doubt makes a verdict UNDECIDED."""

from collections.abc import Iterator, Mapping, Sequence

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.learning import is_learning_unknown
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, limit_flag
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG, MeasureChange
from mindgap.deploy.gate.statistic import Statistic
from mindgap.deploy.gate.wording import ALL_EXAMPLES, counted_things, describe_subject, quoted_list
from mindgap.metrics.measures import KL, LOSS
from mindgap.metrics.search import UNSEEN_UPDATES
from mindgap.metrics.statistics import paired_drop_interval, unpaired_drop_interval
from mindgap.support.console import format_list

LARGE_EXCESS = 5  # The test data have to rule out a drop that is this many points beyond --max-drop.
LARGE_MEASURE_EXCESS = 0.25  # The same for a measure, as a share of its old value.
LARGE_GROUP_DROP = 50  # A class's or slice's drop of more than this many points is a doubt even if it may be chance.
MIN_TELLING_LOSS = 3  # So is a net loss of this many examples, if it is half of those that were right.
MIN_EXAMPLES = 20  # With fewer, a bootstrap's interval or an interval over texts cannot be trusted.
MAX_SURPRISE = 5.0  # in nats: beyond this, a token of an old reply has become 150 times less likely
MAX_QUOTED_CHARACTERS = 60
MIN_NEW_EXAMPLES = 5
MAX_NAMED = 10
_RANKING_MEASURES = ("auroc", "average_precision")


def find_doubts(evidence: Evidence, limits: Mapping[str, float], measure_limits: Mapping[str, float]) -> list[str]:
    """Return a message for each gap in the evidence, with advice on closing it. The limits are the active ones."""
    return [
        *_doubts_about_old_model(evidence, measure_limits),
        *_doubts_about_untested_classes(evidence),
        *_doubts_about_small_groups(evidence, limits),
        *_doubts_about_small_tasks(evidence, limits),
        *_doubts_about_missing_predictions(evidence, limits),
        *_doubts_about_untested_steps(evidence, limits),
        *_doubts_about_measures(evidence, measure_limits),
        *_doubts_about_new_task(evidence, measure_limits),
        *_doubts_about_replies(evidence),
        *evidence.gaps,
    ]


def _doubts_about_old_model(evidence: Evidence, measure_limits: Mapping[str, float]) -> Iterator[str]:
    """Yield a message if the old model had nothing to lose, which usually means that it was loaded or read wrongly."""
    predictions = evidence.predictions
    if predictions and predictions.scores:
        if not predictions.old_scores_beat_guessing:
            yield (
                "The old model's scores are not clearly better than guessing, so no drop could show. Check that the "
                "ids match, and that --score and --positive mean the same class."
            )
        elif not evidence.old_model_beats_guessing and not set(_RANKING_MEASURES) & set(measure_limits):
            # Where a class is rare, no score may reach the threshold, and only the ranking shows what a model knows.
            yield (
                "The old model's scores rank well, but its predictions are no better than guessing. Give the "
                f"--threshold that you use, or limit the ranking with {MEASURE_DROP_FLAG} auroc=X."
            )
        return
    if evidence.old_model_beats_guessing is not False:
        return
    finding = "The old model is not clearly better than guessing"
    if evidence.flips:
        (pooled,) = evidence.flips
        finding += f" ({pooled.correct_before:,} of {pooled.total:,} {counted_things(evidence)} right)"
    advice = "Check that the ids match, and that its classes have the same names or numbers as the labels."
    if evidence.texts:
        advice = "Check that the old data are text that it can read."
    elif evidence.is_update:
        advice = "Check that it was loaded with its trained head, and that its classes are in the right order."
    yield f"{finding}, so no drop could show. {advice}"


def _doubts_about_untested_classes(evidence: Evidence) -> Iterator[str]:
    """Yield a message if a model can predict a class that has no test examples."""
    if names := evidence.untested_classes:
        has_tables = not (evidence.is_update or evidence.old_classes)
        alternative = " If these are free answers, add --metric exact_match instead." if has_tables else ""
        yield (
            f"A model can predict classes that have no test examples: {quoted_list(names, MAX_NAMED)}. "
            f"Add at least {MIN_EXAMPLES} test examples of each.{alternative}"
        )


def _doubts_about_small_groups(evidence: Evidence, limits: Mapping[str, float]) -> Iterator[str]:
    """Yield a message if a class or slice dropped very far, and met its limit only because it is so small."""
    for limit_name, groups in (("max_class_drop", "classes"), ("max_slice_drop", "slices")):
        if limit_name not in limits:
            continue
        drops = LIMIT_DEFINITIONS[limit_name].statistics(evidence)
        failed = {drop.subject for drop in drops if not drop.by_chance and drop.value > limits[limit_name]}
        names = [
            drop.subject
            for drop in drops
            if drop.value > limits[limit_name] and drop.subject not in failed and _is_large_loss(drop)
        ]
        if names:
            yield (
                f"These {groups} got much worse, but have too few test examples to rule out chance: "
                f"{quoted_list(list(dict.fromkeys(names)), MAX_NAMED)}. "
                f"Give each at least {MIN_EXAMPLES} test examples."
            )


def _is_large_loss(drop: Statistic) -> bool:
    """Return whether a class or slice has lost most of what it had."""
    net_loss = drop.turned_wrong - drop.turned_right
    lost_half = 2 * drop.value >= (drop.accuracy_before or 0)
    if net_loss >= MIN_TELLING_LOSS and lost_half:
        return True
    if (
        drop.quantity == "precision"
    ):  # One wrong prediction can halve the precision of a class that is rarely predicted.
        return False
    return drop.value > LARGE_GROUP_DROP or (drop.correct_after == 0 and net_loss > 1)


def _doubts_about_small_tasks(evidence: Evidence, limits: Mapping[str, float]) -> Iterator[str]:
    """Yield a message if a task meets `--max-drop`, but its confidence interval reaches far beyond that limit."""
    if evidence.is_language_model:
        if not all(drop.texts for drop in evidence.task_drops):
            yield "This run did not record how many texts it was tested on, so its intervals are unknown. Repeat it."
            return
        if short := [drop.subject for drop in evidence.task_drops if (drop.texts or 0) < MIN_EXAMPLES]:
            yield (
                f"A few texts cannot show what a model has forgotten, however long they are. Give at least "
                f"{MIN_EXAMPLES} test texts to each of these tasks: {quoted_list(short, MAX_NAMED)}."
            )
            return
    if "max_drop" not in limits:
        return
    large_drop = limits["max_drop"] + LARGE_EXCESS
    additions = []
    for drop in evidence.task_drops:
        if drop.value <= limits["max_drop"] and drop.interval.high > large_drop:
            missing = _examples_needed(drop, large_drop) - (drop.texts or drop.total)
            additions.append(f"about {missing:,} to {describe_subject('max_drop', drop, evidence)}")
    if additions:
        advice = f"Add {format_list(additions)}."
        yield f"There are too few test examples to rule out a drop of {large_drop:g} points. {advice}"


def _doubts_about_missing_predictions(evidence: Evidence, limits: Mapping[str, float]) -> Iterator[str]:
    """Yield a message if a limit could not be tested because the run recorded only counts."""
    # A vocabulary is not a set of classes to test one by one.
    if evidence.table or evidence.is_language_model or not evidence.has_accuracy:
        return
    definitions = {name: LIMIT_DEFINITIONS[name] for name in limits}
    untested = [
        name for name, limit in definitions.items() if not limit.needs_slices and not limit.statistics(evidence)
    ]
    if untested:
        flags = " ".join(f"{limit_flag(name)} off" for name in untested)
        yield (
            "This run did not record a prediction for each test example, so some limits could not be tested. "
            f"To judge it by the accuracy of its tasks alone, add {flags}."
        )


def _doubts_about_untested_steps(evidence: Evidence, limits: Mapping[str, float]) -> Iterator[str]:
    """Yield a message if a drop beyond `--max-dip` may lie between two evaluations."""
    if "max_dip" not in limits or not evidence.history:
        return
    doubt = f"so a drop beyond {limit_flag('max_dip')} may have been missed"
    if UNSEEN_UPDATES in evidence.notes:
        yield f"Some batches made several updates, {doubt}. Use a Watcher, and call its step() after each update."
        return
    if evidence.history.evaluated_every_step:
        return

    search = evidence.history.summary.get("search")
    if not search or search["stride"] != 1:  # With a stride of 1, the search has sampled every step.
        yield (
            f"Some steps of the update were not tested, {doubt}. Repeat it in a new folder with eval.search=true "
            "eval.search_budget=null, or give a Watcher search=True and search_budget=None."
        )
        return
    tolerance = search["tolerance"]
    if any(drop.value + tolerance > limits["max_dip"] for drop in evidence.worst_drops):
        yield (
            f"The search finds the lowest accuracy only to within {tolerance:g} points, {doubt}. Repeat the update "
            "in a new folder with eval.every=1, or give a Watcher every=1."
        )


def _doubts_about_measures(evidence: Evidence, limits: Mapping[str, float]) -> Iterator[str]:
    """Yield a message if a measure has no value, if a task is protected by no limit, or if its interval is wide."""
    for name in dict.fromkeys(change.name for change in evidence.measures):
        changes = [change for change in evidence.measures if change.name == name]
        if unknown := [change.subject for change in changes if _lacks_needed_value(change, limits)]:
            yield (
                f"There is no finite value of {name} on {_name_tasks(unknown, evidence)}, so a drop could not show. "
                "Look for missing targets, or for a class without test examples."
            )

    unprotected = [change for change in evidence.measures if change.needs_limit and change.role != "slice"]
    protected_subjects = {change.subject for change in unprotected if change.name in limits}
    if without_limit := [change for change in unprotected if change.subject not in protected_subjects]:
        subjects = list(dict.fromkeys(change.subject for change in without_limit))
        yield (
            f"No limit protects {_name_tasks(subjects, evidence)}. Measures have no default limit, because a "
            f"sensible one depends on their unit. Set one with {MEASURE_DROP_FLAG} {without_limit[0].name}=X."
        )
    if uncertain := _too_uncertain(unprotected, limits):
        yield f"There are too few test examples to rule out a large change on {_name_tasks(uncertain, evidence)}."
    if slices := [change.subject for change in evidence.measures if _is_large_chance_drop(change, limits)]:
        yield (
            "A metric got much worse on these slices, but they have too few test examples to rule out chance: "
            f"{quoted_list(list(dict.fromkeys(slices)), MAX_NAMED)}. Add test examples to them."
        )


def _name_tasks(names: Sequence[str], evidence: Evidence) -> str:
    return ALL_EXAMPLES if evidence.has_one_unnamed_task else quoted_list(names, MAX_NAMED)


def _is_large_chance_drop(change: MeasureChange, limits: Mapping[str, float]) -> bool:
    """Return whether a slice's error has doubled, and meets its limit only because that may be chance."""
    limit = limits.get(change.name)
    if limit is None or not change.by_chance or change.drop is None or change.drop <= limit:
        return False
    # One example can halve the recall of a small slice, so this does not go for the metrics of classes.
    return change.needs_limit and change.drop >= abs(change.before or 0)


def _lacks_needed_value(change: MeasureChange, limits: Mapping[str, float]) -> bool:
    """Return whether a value is missing, other than one that mindgap records by itself and nobody relies on."""
    is_incidental = change.name in (LOSS, KL) and change.name not in limits and not change.needs_limit
    if is_incidental or change.fails(limits.get(change.name)):
        return False
    return change.after is None or (change.before is None and change.role != "new task")


def _too_uncertain(changes: Sequence[MeasureChange], limits: Mapping[str, float]) -> list[str]:
    """Return the tasks on which a measure meets its limit, but its interval reaches far beyond that."""
    subjects = []
    for change in changes:
        limit = limits.get(change.name)
        if limit is None or change.total is None or change.fails(limit):
            continue
        large_drop = limit + LARGE_MEASURE_EXCESS * abs(change.before or 0)
        if change.total < MIN_EXAMPLES or (change.interval and change.interval.high > large_drop):
            subjects.append(change.subject)
    return list(dict.fromkeys(subjects))


def _doubts_about_new_task(evidence: Evidence, measure_limits: Mapping[str, float]) -> Iterator[str]:
    """Yield a message if it is unknown whether an update learned, or if it was tested only on what it learned."""
    if evidence.has_new_task and len(evidence.new_task.indices) < MIN_NEW_EXAMPLES:
        yield f"Fewer than {MIN_NEW_EXAMPLES} new examples were tested, which cannot show what was learned. Add more."
    if is_learning_unknown(evidence):
        yield (
            "Nothing shows that the update learned its new task. That task has no value from before the update, and "
            "did not improve after its first evaluation. Give the Watcher that test set from the start."
        )
    if evidence.history and evidence.history.summary.get("only_new_rows") and KL not in measure_limits:
        yield (
            "The earlier tasks were tested on the same examples as the new task, so forgetting could not show. "
            f"Test them on other examples, or set {MEASURE_DROP_FLAG} {KL}=X."
        )


def _doubts_about_replies(evidence: Evidence) -> Iterator[str]:
    """Yield a message if a chat model's replies to most of mindgap's everyday questions have changed a lot."""
    everyday = [prompt for prompt in evidence.replies if prompt["plain"]]
    changed = [
        prompt for prompt in everyday if prompt["surprise"] > MAX_SURPRISE and prompt["before"] != prompt["after"]
    ]
    if len(changed) > len(everyday) / 2:
        question = changed[0]["prompt"]
        reply = changed[0]["after"][:MAX_QUOTED_CHARACTERS]
        yield (
            f"The model's replies to {len(changed)} of {len(everyday)} everyday questions have changed a lot. To "
            f"“{question}” it now replies “{reply}”. Read its replies in check.html, and add chats to the test "
            "examples of the earlier tasks."
        )


def _examples_needed(drop: Statistic, large_drop: float) -> int:
    """Return about how many test examples a task needs for its confidence interval to end below `large_drop`.

    This assumes that further examples turn right and wrong at the same rates as the present ones. The candidate sizes
    grow by a tenth at a time.
    """
    if drop.texts:  # The interval's width shrinks with the root of the number of texts.
        return int(drop.texts * ((drop.interval.high - drop.value) / (large_drop - drop.value)) ** 2) + 1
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
