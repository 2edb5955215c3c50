"""Pairing two models' logs of lm-evaluation-harness, document by document."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.inputs.harness_logs import MetricKey, TaskLog, read_harness_logs
from mindgap.deploy.gate.measures import MeasureChange
from mindgap.deploy.gate.table import MarkedAnswers
from mindgap.metrics.measures import measure_drop
from mindgap.metrics.statistics import clustered_standard_error, t_interval
from mindgap.support.console import format_list
from mindgap.support.errors import UserError

_PREFERRED_METRICS = ("acc", "exact_match")
# Without a results file, only these names say that higher is better.
_ACCURACY_NAMES = re.compile(r"(.+_)?acc(_.+)?|exact_match|em|pass(@|_at_)\d+")


def read_harness_evidence(old: Path, new: Path, chosen_metrics: Sequence[str]) -> Evidence:
    """Return the evidence from the logs of two models.

    One metric of each task that is right or wrong for each document counts as its accuracy. That is the first of the
    `chosen_metrics` that the task has, or else `acc` or `exact_match`. Its other metrics are measures.
    """
    old_logs = read_harness_logs(old)
    new_logs = read_harness_logs(new)
    if missing := [task for task in old_logs if task not in new_logs]:
        raise UserError(f"{new} lacks the tasks {format_list(missing)}, which {old} has.")

    accuracy_keys = {}
    measures = []
    gaps = []
    for task, old_log in old_logs.items():
        new_log = new_logs[task]
        _require_same_documents(task, old_log, new_log)
        accuracy_key = _choose_accuracy(old_log, new_log, chosen_metrics)
        if accuracy_key:
            accuracy_keys[task] = accuracy_key
        other_keys = [key for key in old_log.values if key != accuracy_key and _direction(old_log, key) is not None]
        measures += [_measure_change(task, key, old_log, new_log, accuracy_key is None) for key in other_keys]
        if not accuracy_key and not other_keys:
            gaps.append(
                f"The task '{task}' cannot be judged without the harness's results file. Keep it beside the samples."
            )
    _require_used_metrics(chosen_metrics, accuracy_keys, old_logs)

    notes = []
    for name in dict.fromkeys(_name(old_logs[task], key) for task, key in accuracy_keys.items()):
        tasks = [task for task, key in accuracy_keys.items() if _name(old_logs[task], key) == name]
        notes.append(f"Accuracy is the harness's {name} for {format_list(tasks, 5)}.")
    if extra := [task for task in new_logs if task not in old_logs]:
        notes.append(f"Ignored, because only the new model has them: the tasks {format_list(extra, 5)}.")
    table = _marked_answers(accuracy_keys, old_logs, new_logs) if accuracy_keys else None
    return Evidence(list(accuracy_keys), table, measures=measures, gaps=gaps, notes=notes)


def _require_same_documents(task: str, old: TaskLog, new: TaskLog) -> None:
    """Raise unless both models were given the same documents with the same prompts, and scored in the same way."""
    if unshared := old.documents.keys() ^ new.documents.keys():
        raise UserError(
            f"In the task {task}, only one model was scored on the documents {format_list(sorted(unshared))}. Run "
            "both with the same --limit."
        )
    for document_id, document in old.documents.items():
        other = new.documents[document_id]
        if document.content_hash != other.content_hash:
            raise UserError(
                f"In the task {task}, the document {document_id} differs between the models. Run both on the same "
                "version of the task and its data."
            )
        if document.prompt_hash != other.prompt_hash:
            raise UserError(
                f"In the task {task}, the prompt for the document {document_id} differs between the models. Run both "
                "with the same --num_fewshot, seed, system instruction and chat template."
            )
    if missing := [key for key in old.values if key not in new.values]:
        raise UserError(f"In the task {task}, only the old model has the metric {_name(old, missing[0])}.")


def _name(log: TaskLog, key: MetricKey) -> str:
    """Return a metric's name, with its filter if the task has several: "exact_match:strict-match"."""
    has_several_filters = len({other.filter for other in log.values}) > 1
    return f"{key.metric}:{key.filter}" if has_several_filters else key.metric


def _direction(log: TaskLog, key: MetricKey) -> bool | None:
    """Return whether higher is better for a metric, or None if that is unknown."""
    return log.higher_is_better.get(key.metric, True if _ACCURACY_NAMES.fullmatch(key.metric) else None)


def _choose_accuracy(old: TaskLog, new: TaskLog, chosen_metrics: Sequence[str]) -> MetricKey | None:
    """Return the metric that counts as a task's accuracy, or None if no metric is right or wrong for each document."""

    def is_right_or_wrong(key: MetricKey) -> bool:
        values = [log.values[key].get(document_id) for log in (old, new) for document_id in old.documents]
        return bool(_direction(old, key)) and all(value in (0, 1) for value in values)

    candidates = list(filter(is_right_or_wrong, old.values))
    for name in (*chosen_metrics, *_PREFERRED_METRICS):
        for key in candidates:
            if name in (key.metric, _name(old, key)):
                return key
    return candidates[0] if candidates else None


def _require_used_metrics(chosen: Sequence[str], accuracy_keys: dict[str, MetricKey], logs: dict[str, TaskLog]) -> None:
    used = {name for task, key in accuracy_keys.items() for name in (key.metric, _name(logs[task], key))}
    if unused := [name for name in chosen if name not in used]:
        names = dict.fromkeys(_name(log, key) for log in logs.values() for key in log.values)
        raise UserError(
            f"--metric {unused[0]}: for the harness's logs, this flag chooses one right-or-wrong metric of a task as "
            f"its accuracy. The others are shown anyway. The logs have {format_list(names, 10)}."
        )


def _marked_answers(
    accuracy_keys: dict[str, MetricKey], old_logs: dict[str, TaskLog], new_logs: dict[str, TaskLog]
) -> MarkedAnswers:
    """Return the table of evidence for the tasks that have an accuracy."""
    examples = [(task, document_id) for task in accuracy_keys for document_id in old_logs[task].documents]
    number_of_task = {task: number for number, task in enumerate(accuracy_keys, start=1)}

    def marks(logs: dict[str, TaskLog]) -> np.ndarray:
        return np.array([logs[task].values[accuracy_keys[task]][document_id] for task, document_id in examples], bool)

    documents = [new_logs[task].documents[document_id] for task, document_id in examples]
    return MarkedAnswers(
        example_names=[f"{task}, document {document_id}" for task, document_id in examples],
        tasks=np.array([number_of_task[task] for task, _ in examples]),
        marks_before=marks(old_logs),
        marks_after=marks(new_logs),
        chances=np.array([document.chance for document in documents]),
        targets=[document.target for document in documents],
        answers=[document.answer for document in documents],
    )


def _measure_change(task: str, key: MetricKey, old: TaskLog, new: TaskLog, needs_limit: bool) -> MeasureChange:
    """Return one metric's values for both models, with a paired interval if the documents' own values give one."""
    higher_is_better = bool(_direction(old, key))
    old_values, new_values = ([log.values[key].get(document_id) for document_id in old.documents] for log in (old, new))
    before = _total(old, key, old_values)
    after = _total(new, key, new_values)
    interval = None
    if before is not None and after is not None:
        standard_error = _standard_error(key.metric, old_values, new_values, after)
        if standard_error is not None and math.isfinite(standard_error):
            drop = measure_drop(key.metric, higher_is_better, before, after)
            interval = t_interval(drop, standard_error, len(old_values))
    name = _name(old, key)
    total = len(old_values)
    return MeasureChange(
        name, task, higher_is_better, before, after, interval=interval, total=total, needs_limit=needs_limit
    )


def _total(log: TaskLog, key: MetricKey, values: list[Any]) -> float | None:
    """Return the harness's own value for a whole task, or the mean of an accuracy. None if it is not finite."""
    total = log.totals.get(key)
    if total is None and _ACCURACY_NAMES.fullmatch(key.metric) and _are_numbers(values):
        total = float(np.mean(values))
    return total if total is not None and math.isfinite(total) else None


def _standard_error(metric: str, old_values: list[Any], new_values: list[Any], total: float) -> float | None:
    """Return the standard error of a metric's change, or None for a metric of the whole corpus, such as BLEU."""
    if metric in ("word_perplexity", "byte_perplexity", "bits_per_byte"):
        # A value is a document's log-likelihood, with its number of words or bytes.
        old_likelihoods, lengths = np.array(old_values, float).T
        differences = old_likelihoods - np.array(new_values, float)[:, 0]
    elif _are_numbers(old_values + new_values) and (metric == "perplexity" or math.isclose(np.mean(new_values), total)):
        differences = np.array(old_values, float) - np.array(new_values, float)
        lengths = np.ones(len(differences))
    else:
        return None
    standard_error = clustered_standard_error(differences, lengths)
    if standard_error is None:
        return None
    if metric.endswith("perplexity"):  # It is the exponential of a mean, so its slope is its value.
        return standard_error * total
    return standard_error / math.log(2) if metric == "bits_per_byte" else standard_error


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)
