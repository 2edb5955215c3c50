"""The contents of `check.json`. Scripts read this file, so its keys do not change."""

from dataclasses import asdict

from mindgap.deploy.gate.blends import Blend
from mindgap.deploy.gate.evidence import Evidence, Statistic
from mindgap.deploy.gate.judgement import EXIT_PASSED, Judgement
from mindgap.deploy.gate.limits import LimitResult
from mindgap.deploy.gate.measures import MeasureCheck
from mindgap.store.migrations import FORMAT

JsonObject = dict[str, object]


def judgement_to_json(judgement: Judgement) -> JsonObject:
    """Return the whole of `check.json` as plain data."""
    return {
        "format": FORMAT,
        "verdict": judgement.verdict,
        "passed": judgement.exit_code == EXIT_PASSED,
        "headline": judgement.headline,
        "limits": _limits_to_json(judgement.limit_results),
        "measures": _measures_to_json(judgement.measures) if judgement.measures else {},
        "doubts": judgement.doubts,
        "figures": _evidence_to_json(judgement.evidence) if judgement.evidence else None,
        "explanation": asdict(judgement.explanation) if judgement.explanation else None,
        "blends": [_blend_to_json(blend) for blend in judgement.blends],
        "notes": judgement.notes,
    }


def _statistic_to_json(statistic: Statistic) -> JsonObject:
    """Return a statistic's value, confidence interval and counts. The key `rows` is the number of test examples."""
    return {
        "value": statistic.value,
        "interval": [statistic.interval.low, statistic.interval.high],
        "subject": statistic.subject,
        "rows": statistic.total,
        "right_before": statistic.correct_before,
        "right_after": statistic.correct_after,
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


def _measures_to_json(measures: MeasureCheck) -> JsonObject:
    """Return each measure's summary, limit and result, by the measure's name. A measure without a limit passes."""
    return {
        name: {
            **measure,
            "limit": measures.limits.get(name),
            "passed": name not in measures.limits or measures.meets_limit(name),
        }
        for name, measure in measures.by_name.items()
    }


def _evidence_to_json(evidence: Evidence) -> JsonObject:
    """Return every statistic, grouped by kind, whether or not a limit applies to it."""
    statistics_by_key = {
        "drops": evidence.task_drops,
        "class_drops": evidence.class_drops,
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
        "passed": blend.passes,
        "new": _statistic_to_json(blend.evidence.new_task),
        "limits": _limits_to_json(blend.limit_results),
    }
