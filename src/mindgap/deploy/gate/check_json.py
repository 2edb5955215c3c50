"""The contents of `check.json`. Scripts read this file, so its keys do not change."""

from collections.abc import Mapping
from dataclasses import asdict

from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.evidence import Evidence
from mindgap.deploy.gate.judgement import EXIT_PASSED, Judgement
from mindgap.deploy.gate.limits import LimitResult
from mindgap.deploy.gate.measures import MeasureChange
from mindgap.deploy.gate.statistic import Statistic
from mindgap.store.migrations import FORMAT

JsonObject = dict[str, object]


def judgement_to_json(judgement: Judgement) -> JsonObject:
    """Return the whole of `check.json` as plain data."""
    evidence = judgement.evidence
    return {
        "format": FORMAT,
        "verdict": judgement.verdict,
        "passed": judgement.exit_code == EXIT_PASSED,
        "headline": judgement.headline,
        "limits": _limits_to_json(judgement.limit_results),
        "measures": _measures_to_json(evidence, judgement.measure_limits) if evidence else {},
        "failures": judgement.failures,
        "doubts": judgement.doubts,
        "figures": _evidence_to_json(evidence) if evidence and evidence.has_accuracy else None,
        "explanation": asdict(judgement.explanation) if judgement.explanation else None,
        "blends": [_blend_to_json(blend) | {"best": blend is judgement.best_blend} for blend in judgement.blends],
        "notes": judgement.notes,
        **(_checkpoints_to_json(judgement) if judgement.checkpoints else {}),
    }


def _checkpoints_to_json(judgement: Judgement) -> JsonObject:
    """Return the results of each checkpoint, and as `best` the name of the folder of the one to ship, if any."""
    entries = []
    for checkpoint in judgement.checkpoints:
        result = judgement_to_json(checkpoint.judgement)
        kept = {key: result[key] for key in ("verdict", "headline", "limits", "measures")}
        evidence = checkpoint.judgement.evidence
        new_task = _statistic_to_json(evidence.new_task) if evidence and evidence.is_update else None
        entries.append({"name": checkpoint.folder, "step": checkpoint.step, **kept, "new": new_task})
    best = judgement.chosen_checkpoint if judgement.exit_code == EXIT_PASSED else None
    return {"best": best.folder if best else None, "checkpoints": entries}


def _statistic_to_json(statistic: Statistic) -> JsonObject:
    """Return a statistic's value, confidence interval and counts. The key `rows` is the number of test examples."""
    return {
        "value": statistic.value,
        "interval": [statistic.interval.low, statistic.interval.high],
        "subject": statistic.subject,
        "rows": statistic.total,
        "right_before": statistic.correct_before,
        "right_after": statistic.correct_after,
        "quantity": statistic.quantity,
        "before": statistic.accuracy_before,
        "after": statistic.accuracy_after,
    }


def _limits_to_json(results: list[LimitResult]) -> JsonObject:
    """Return each limit's value, worst statistic and result, by the limit's name."""
    return {
        result.name: {
            "limit": result.limit,
            **_statistic_to_json(result.worst),
            "passed": result.passed,
            "conclusive": result.conclusive,
        }
        for result in results
    }


def _measures_to_json(evidence: Evidence, limits: Mapping[str, float]) -> JsonObject:
    """Return each measure's values, limit and result, by the measure's name. A measure without a limit passes."""
    recorded = evidence.history.summary.get("measures", {}) if evidence.history else {}
    content: JsonObject = {}
    for name in dict.fromkeys(change.name for change in evidence.measures):
        changes = [change for change in evidence.measures if change.name == name]
        tasks = [change for change in changes if change.role != "slice"]
        known_drops = [change for change in tasks if change.role == "task" and change.drop is not None]
        worst = max(known_drops, key=lambda change: change.drop or 0, default=None)
        content[name] = {
            "higher_is_better": changes[0].higher_is_better,
            "tasks": [change.subject for change in tasks],
            "before": [change.before for change in tasks],
            "final": [change.after for change in tasks],
            "final_drop": worst.drop if worst else None,
            "interval": _interval_of(worst) if worst else None,
            "slices": [_slice_to_json(change) for change in changes if change.role == "slice"],
            **recorded.get(name, {}),
            "limit": limits.get(name),
            "passed": not any(change.fails(limits.get(name)) for change in changes),
        }
    return content


def _slice_to_json(change: MeasureChange) -> JsonObject:
    return {"subject": change.subject, "before": change.before, "after": change.after, "interval": _interval_of(change)}


def _interval_of(change: MeasureChange) -> list[float] | None:
    return [change.interval.low, change.interval.high] if change.interval else None


def _evidence_to_json(evidence: Evidence) -> JsonObject:
    """Return every statistic, grouped by kind, whether or not a limit applies to it."""
    statistics_by_key = {
        "drops": evidence.task_drops,
        "class_drops": evidence.class_drops,
        "precision_drops": evidence.precision_drops,
        "class_total_drops": evidence.class_drops_from_best,
        "slice_drops": evidence.slice_drops,
        "flips": evidence.flips,
        "total_drops": evidence.drops_from_best,
        "dips": evidence.worst_drops,
        "new": [evidence.new_task] if evidence.is_update else [],
        "new_classes": evidence.new_classes,
    }
    return {key: list(map(_statistic_to_json, statistics)) for key, statistics in statistics_by_key.items()}


def _blend_to_json(blend: Blend) -> JsonObject:
    """Return the results of a model that keeps only a share of the update."""
    return {
        "share": blend.share,
        "distilled": blend.is_distilled,
        "passed": blend.passes,
        "measures": _measures_to_json(blend.evidence, blend.measure_limits),
        "new": _statistic_to_json(blend.evidence.new_task),
        "limits": _limits_to_json(blend.limit_results),
    }
