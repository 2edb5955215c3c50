"""The answer in words. It claims no more than the seeds show."""

from collections.abc import Iterator

from mindgap.metrics.drops import recoveries
from mindgap.metrics.glossary import terms
from mindgap.metrics.history import LIVE
from mindgap.metrics.statistics import estimate
from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.report.measures import in_sentences
from mindgap.report.page import Verdict
from mindgap.report.ranking import CLOSE, FEATURED, contenders, featured, idleness, measured, references
from mindgap.report.significance import compare
from mindgap.report.table import counted, number
from mindgap.support.console import listed

FEW_SEEDS = 3


def verdict(block: ComparisonGroup, baseline: str | None) -> Verdict:
    shown, cautions = featured(block, baseline), list(_cautions(block))
    measured_by = in_sentences(block.main[:FEATURED])
    if measured_by and (not block.has_accuracy or block.main[0].runs[0].summary.get("language")):
        few = ["Run 3 seeds or more before relying on this."] * any(len(s.complete) < FEW_SEEDS for s in block.main)
        return Verdict(block.title, measured_by[0], measured_by[1:], cautions or few)
    if not shown:
        finals = [f"{s.label}: final accuracy {_final(s)}." for s in block.main if s.by_seed("final_acc")]
        if not finals:
            return Verdict(block.title, "No run completed, so there is no result.", cautions=cautions)
        answer = "No task was trained after another, so there is no drop to measure."
        return Verdict(block.title, answer, finals[:FEATURED], cautions, terms("final_acc"))
    first, used = shown[0], terms("worst_drop", "final_acc")
    points = [*_against_references(block, shown, references(block, baseline)), *_recovery(first)]
    if first.readout != LIVE:
        live = estimate([run.summary["by_readout"][LIVE]["worst_drop"] or 0 for run in first.complete]).mean
        points.append(
            f"{first.label} serves its {first.readout} read-out. Its live network drops {number(live)} points."
        )
        used += terms("live")
    return Verdict(block.title, _answer(first, measured(block.main)), points, cautions, used)


def _drop(setting: RunGroup) -> str:
    return f"{number(setting.mean('worst_drop'))} points"


def _final(setting: RunGroup) -> str:
    return f"{number(setting.mean('final_acc'))}%"


def _answer(first: RunGroup, everyone: list[RunGroup]) -> str:
    figures = f"a worst drop of {_drop(first)} and a final accuracy of {_final(first)}"
    if idleness(first):
        who = "No setting learns" if len(everyone) > 1 else f"{first.label} does not learn"
        return f"{who}, so a small drop means nothing: {first.label} has {figures}."
    if len(everyone) == 1:
        return f"{first.label} has {figures}."
    field = contenders(everyone)
    steadiest, top = field[0], max(field, key=lambda setting: setting.mean("final_acc"))
    behind = round(top.mean("final_acc") - first.mean("final_acc"), 2)
    among = "" if len(field) == len(everyone) else "Apart from those that fail or do not learn, "
    if steadiest is not first:
        loss = number(first.mean("final_acc") - steadiest.mean("final_acc"))
        close = sum(setting.mean("final_acc") >= top.mean("final_acc") - CLOSE for setting in field)
        rank = f"drops least of the {close} settings within a point of the best final accuracy"
        return (
            f"{among}{first.label} {rank if close > 1 else 'ends highest'}, with {figures}. "
            f"{steadiest.label} drops less, {_drop(steadiest)}, but ends {loss} points lower."
        )
    if len(field) == 1:
        return f"{first.label} has {figures}. Every other setting fails or does not learn."
    rank = f"drops least, and ends {number(behind)} points below {top.label}" if behind else "does best on both counts"
    return f"{among}{first.label} {rank}, with {figures}. {_lead(first, field[1], everyone)}"


def _lead(first: RunGroup, second: RunGroup, everyone: list[RunGroup]) -> str:
    (test,) = (test for test in compare(everyone, [first], "worst_drop") if test.setting is second)
    if first.mean("worst_drop") > second.mean("worst_drop") - 0.005:
        return f"{second.label} drops just as little."
    if test.seeds < 2:
        how = f"with {test.doubt}, the difference may be chance"
    elif test.difference <= 0 or test.doubt == "not significant":
        how = f"over {test.seeds} seeds, the difference may be chance"
    else:
        how = f"the difference holds over {test.seeds} seeds"
    return f"Next is {second.label} at {_drop(second)}; {how}."


def _against_references(block: ComparisonGroup, shown: list[RunGroup], candidates: list[RunGroup]) -> Iterator[str]:
    drops, finals = (
        {test.setting: test for test in compare(block.main, candidates, metric)}
        for metric in ("worst_drop", "final_acc")
    )
    for setting in (setting for setting in shown if setting in drops):
        drop, final = drops[setting], finals[setting]
        yield (
            f"{setting.label} against {drop.baseline.label}: worst drop {_drop(setting)}, {drop.reading}; "
            f"final accuracy {_final(setting)}, {final.reading}."
        )


def _recovery(setting: RunGroup) -> Iterator[str]:
    metrics = [run.summary["by_readout"][setting.readout] for run in setting.complete]
    cases = [steps for own in metrics for steps in recoveries(own)]
    if never := cases.count(None):
        yield (
            f"With {setting.label}, some loss lasts: in {never} of {counted(len(cases), 'case')}, an earlier task "
            "does not get back within a point before the new task ends."
        )


def _cautions(block: ComparisonGroup) -> Iterator[str]:
    everyone = measured(block.main)
    if block.protocol["benchmark"].endswith("_sample"):
        yield "These runs use a SAMPLE of 5,000 digits, and are no paper's experiment."
    if failed := [f"{s.label} ({s.failures} of {len(s.runs)})" for s in block.main if s.failures]:
        yield f"Runs collapsed or diverged, and these figures leave them out: {listed(failed)}."
    if idle := [f"{setting.label} ({why})" for setting in everyone if (why := idleness(setting))]:
        yield f"Little or nothing is learned, so a small drop is no merit: {listed(idle, 2)}."
    if few := [setting for setting in everyone if len(setting.complete) < FEW_SEEDS]:
        seeds = " or ".join(str(count) for count in sorted({len(setting.complete) for setting in few}))
        who = listed([s.label for s in few]) if len(few) < len(everyone) or len(few) == 1 else "each setting"
        yield f"Only {seeds} seed{'s' * (seeds != '1')} for {who}. Run {FEW_SEEDS} or more before relying on this."
    if len(everyone) > FEATURED:
        yield f"The best of {len(everyone)} settings were picked on the rows that score them, which flatters them."
