"""`mindgap compare`: judge any two models, or what they predicted, on the same labelled examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.inputs.classes import ClassIndex
from mindgap.deploy.gate.inputs.column import quote
from mindgap.deploy.gate.inputs.conversion import number_tasks, to_evidence_table
from mindgap.deploy.gate.inputs.harness import read_harness_evidence
from mindgap.deploy.gate.inputs.harness_logs import is_harness_output
from mindgap.deploy.gate.inputs.joining import JoinedTables, join_tables
from mindgap.deploy.gate.inputs.options import CLASS_METRICS, EXACT_MATCH, METRICS, SCORE_METRICS, TableOptions
from mindgap.deploy.gate.inputs.scores import DEFAULT_THRESHOLD, find_positive_class
from mindgap.deploy.gate.inputs.sources import InputTable, TableSource, is_table, open_table
from mindgap.deploy.gate.judgement import Judgement, judge
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.measures import MEASURE_DROP_FLAG, MeasureLimits
from mindgap.deploy.gate.table import MarkedAnswers, PairedLabelSets, PairedNumbers, PairedPredictions
from mindgap.deploy.gate.table_measures import measure_table
from mindgap.metrics.accuracy import has_collapsed
from mindgap.support.errors import UserError

if TYPE_CHECKING:
    from mindgap.deploy.gate.compared_models import ScoredData  # imports torch

UNNAMED_TASK = "all"


@dataclass(frozen=True)
class Comparison:
    """What to compare.

    Attributes:
        old: The old model's run folder, checkpoint, table of predictions or harness logs.
        new: The same for the new model.
        data: The labelled test data, or None if the tables or logs hold the labels.
        options: What the user has said about the tables.
        overrides: The user's `key=value` settings of the models and the data.
        config_dir: The folder with the user's own configs and modules.
        trust: Whether to run any code that a run's config names.
    """

    old: TableSource
    new: TableSource
    data: TableSource | None = None
    options: TableOptions = field(default_factory=TableOptions)
    overrides: Sequence[str] = ()
    config_dir: Path | None = None
    trust: bool = False


def judge_comparison(comparison: Comparison, limits: Limits, measure_limits: MeasureLimits) -> Judgement:
    """Judge whether a new model is fit to replace an old one. The limits are those that the user set."""
    _require_distinct_inputs(comparison)
    old, new = comparison.old, comparison.new
    has_logs = [isinstance(source, Path) and is_harness_output(source) for source in (old, new)]
    has_model = not any(has_logs) and not (is_table(old) and is_table(new))
    if comparison.overrides and not has_model:
        raise UserError(f"{comparison.overrides[0]}: settings are for models, but OLD and NEW are none. Remove it.")

    scored = None
    if any(has_logs):
        evidence = _evidence_from_logs(comparison, are_both_logs=all(has_logs))
    else:
        options = _complete_options(comparison.options, measure_limits)
        if has_model:
            from mindgap.deploy.gate.compared_models import run_compared_models  # Tables need neither Hydra nor torch.

            scored = run_compared_models(comparison)
        evidence = _evidence_from_tables(comparison, options, scored, measure_limits)

    judgement = judge(evidence, limits, measure_limits)
    if isinstance(old, Path) and isinstance(new, Path):
        old_name, new_name = _distinguishing_names(old, new)
        judgement.notes.insert(0, f"The old model is {old_name}, and the new one is {new_name}.")
    if scored:
        judgement.get_input = scored.get_input
    return judgement


def _require_distinct_inputs(comparison: Comparison) -> None:
    """Raise unless all paths exist, and the data are not also given as a model."""
    paths = [source for source in (comparison.old, comparison.new, comparison.data) if isinstance(source, Path)]
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
    data = comparison.data
    if isinstance(data, Path) and any(map(data.samefile, paths[:-1])):
        raise UserError(
            f"{data} cannot be both a model's predictions and the labels. The order is OLD NEW DATA. Leave DATA out if "
            "the models' tables hold the labels."
        )


def _distinguishing_names(old: Path, new: Path) -> tuple[str, str]:
    """Return the ends of two paths, with as many folders as it takes to tell them apart."""
    length = 1
    while old != new and old.parts[-length:] == new.parts[-length:]:
        length += 1
    return "/".join(old.parts[-length:]), "/".join(new.parts[-length:])


def _evidence_from_logs(comparison: Comparison, are_both_logs: bool) -> Evidence:
    if not are_both_logs:
        raise UserError("Only one of OLD and NEW holds logs of lm-evaluation-harness. Give the logs of both models.")
    if comparison.data is not None or comparison.options != TableOptions(metrics=comparison.options.metrics):
        raise UserError("The harness's logs hold their own labels and tasks. Leave out DATA and the flags for columns.")
    return read_harness_evidence(comparison.old, comparison.new, comparison.options.metrics)


def _complete_options(options: TableOptions, measure_limits: MeasureLimits) -> TableOptions:
    """Add the metrics that have a limit, or AUROC for scores without any. Raise if the options conflict."""
    if unknown := [name for name in measure_limits if name not in METRICS]:
        raise UserError(
            f"{MEASURE_DROP_FLAG} {unknown[0]}: the metrics are {', '.join(METRICS)}. Accuracy has its own limit, "
            "--max-drop."
        )
    metrics = list(dict.fromkeys([*options.metrics, *measure_limits]))
    if options.score and not metrics:
        metrics = ["auroc"]
    options = replace(options, metrics=metrics)

    for name in metrics:
        if name not in (*METRICS, EXACT_MATCH):
            raise UserError(f"--metric {name}: the metrics are {', '.join(METRICS)} and {EXACT_MATCH}.")
        if name in SCORE_METRICS and not options.score:
            raise UserError(f"--metric {name} needs scores, such as probabilities. Name their column with --score.")
    if not options.has_classes:
        needs_classes = options.score or options.separator or options.positive or set(metrics) & set(CLASS_METRICS)
        if needs_classes or (options.is_regression and EXACT_MATCH in metrics):
            raise UserError(
                "mae and rmse are for numbers, and exact_match is for free answers. Neither goes with other metrics, "
                "or with --score, --separator or --positive."
            )
    has_threshold = options.threshold is not None
    if has_threshold and (not options.score or options.prediction or not math.isfinite(options.threshold or 0)):
        raise UserError("--threshold is a number that turns the --score into predictions, in place of --prediction.")
    return options


def _evidence_from_tables(
    comparison: Comparison, options: TableOptions, scored: "ScoredData | None", measure_limits: MeasureLimits
) -> Evidence:
    """Return the evidence from the user's tables, and from those that mindgap made by running a model."""
    named = [options.id, options.prediction, options.label, options.score, *options.slices]
    named_headings = [name for names in named if names for name in (names, *names.split(","))]

    def open_source(role: str, source: TableSource) -> InputTable:
        if scored and role in scored.tables:
            return scored.tables[role]
        if not is_table(source):
            raise UserError(f"{source} is not a table. Two tables of predictions need a table of labels.")
        return open_table(source, str(source) if isinstance(source, Path) else f"the {role} table", named_headings)

    data = comparison.data
    tables = join_tables(
        open_source("old", comparison.old),
        open_source("new", comparison.new),
        None if data is None else open_source("data", data),
        options,
        spare_ids=scored.unscored_ids if scored else pd.Index([], dtype=object),
    )
    tasks, task_names = number_tasks(tables, _default_task_name(data))
    model_classes = scored.model_classes if scored else {}
    table = to_evidence_table(tables, tasks, options, list(model_classes.values()))
    notes = [*tables.notes, *(scored.notes if scored else ())]
    evidence = Evidence(task_names, table, notes=notes, has_one_unnamed_task=tables.task is None)
    if isinstance(table, MarkedAnswers):
        return evidence
    if isinstance(table, PairedNumbers):
        return replace(evidence, measures=measure_table(table, task_names, options.metrics, None, measure_limits))

    positive = _positive_class(table, options)
    classes = ClassIndex([table.classes])
    return replace(
        evidence,
        measures=measure_table(table, task_names, options.metrics, positive, measure_limits) if options.metrics else [],
        old_classes={table.classes[classes.add(name)] for name in model_classes.get("old", ())},
        failures=_collapse(table, tables),
        notes=notes + _describe_reading(table, tables, options, positive),
    )


def _default_task_name(data: TableSource | None) -> str:
    """Return the name of the only task of data without tasks, which is that of their file or folder."""
    if not isinstance(data, Path):
        return UNNAMED_TASK
    return data.name if data.is_dir() else data.stem


def _positive_class(table: PairedPredictions, options: TableOptions) -> int | None:
    """Return the positive class of a binary classifier, or None if the metrics are means over all classes."""
    if table.scores and len(table.scores.classes) == 1:
        return table.scores.classes[0]
    is_binary = len(set(table.labels.tolist())) <= 2 == len(table.classes) and not isinstance(table, PairedLabelSets)
    if options.positive is not None and not is_binary:
        raise UserError(f"--positive applies to two classes, and there are {len(table.classes)}. Leave it out.")
    if is_binary and (options.positive is not None or set(options.metrics) - {"log_loss"}):
        return find_positive_class(ClassIndex([table.classes]), options.positive)
    return None


def _collapse(table: PairedPredictions, tables: JoinedTables) -> list[str]:
    """Return a failure if the new model predicts one class. For scores, that may only be the threshold's doing."""
    if tables.new.prediction and has_collapsed(table.after, table.labels):
        return ["The new model predicts one class for nearly all examples."]
    return []


def _describe_reading(
    table: PairedPredictions, tables: JoinedTables, options: TableOptions, positive: int | None
) -> list[str]:
    """Return sentences on the positive class, on how scores became predictions, and on several labels."""
    sentences = []
    if positive is not None:
        sentences.append(f"The positive class is {quote(table.classes[positive])}.")
    has_label_sets = isinstance(table, PairedLabelSets)
    if table.scores and not (tables.old.prediction and tables.new.prediction):
        if options.threshold is not None or len(table.scores.classes) == 1 or not table.has_one_label_each:
            threshold = DEFAULT_THRESHOLD if options.threshold is None else options.threshold
            sentences.append(f"A score of at least {threshold:g} predicts its class (--threshold).")
        else:
            sentences.append("The class with the highest score is the prediction.")
    if has_label_sets:
        sentences.append("An example is right if all of its labels are. Each label is also judged as a class.")
    return [" ".join(sentences)] if sentences else []
