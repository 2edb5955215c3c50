"""The main table in a form that is ready for the user's paper: few columns, and the methods' usual names."""

from collections.abc import Sequence

from mindgap.metrics.glossary import TERMS
from mindgap.metrics.history import LIVE
from mindgap.report.groups import ComparisonGroup, RunGroup
from mindgap.report.page import Table
from mindgap.report.table import describe_spread, format_estimate

_DEFAULT_METRICS = ("final_acc", "worst_drop", "min_acc", "wc_acc", "anytime_acc")
_STRATEGY_NAMES = {
    "aar": "AAR",
    "ace": "ER-ACE",
    "agem": "A-GEM",
    "angular": "Angular",
    "derpp": "DER++",
    "er": "ER",
    "ewc": "EWC",
    "finetune": "Fine-tuning",
    "gem": "GEM",
    "joint": "Joint",
    "lpr": "LPR",
    "lpr_online": "Online LPR",
    "lpr_released": "Released LPR",
    "lwf": "LwF",
    "mir": "MIR",
    "ncm": "NCM",
    "steady": "Steady",
    "steady_classic": "Classic Steady",
}
_SETTING_SYMBOLS = {"lr": "η", "omega": "ω", "omega0": "ω₀", "scale": "s"}
_READOUT_NAMES = {LIVE: "live", "ema": "averaged", "ncm": "NCM", "ema_ncm": "averaged NCM"}


def paper_table(comparison: ComparisonGroup, spread: str, columns: Sequence[str]) -> Table:
    """Return the main table for `summary.tex`, with a row for each run group.

    Args:
        comparison: The run groups to show.
        spread: "sd" for the standard deviation over seeds, or "sem" for the standard error.
        columns: The metrics to show. If it is empty, the table has those default metrics that have a value.
    """
    metrics = columns or [metric for metric in _DEFAULT_METRICS if comparison.has_metric(metric)]
    seed_count = max(len(group.complete_runs) for group in comparison.run_groups)
    rows = []
    for group in comparison.run_groups:
        row = {"Method": _method_name(group)}
        for metric in metrics:
            row[_column_heading(metric)] = format_estimate(group.estimate(metric, spread), seed_count)
        rows.append(row)

    if seed_count > 1:
        note = f"Each cell is the {describe_spread(spread)} over {seed_count} seeds."
    else:
        note = "The results are from one seed."
    definitions = [TERMS[metric] for metric in metrics]
    return Table(f"Results on {comparison.title}", rows, f"{note} {comparison.minima_in_words()}", definitions)


def _column_heading(metric: str) -> str:
    """Return a metric's name with a capital first letter, unless it has capitals already, as "min-ACC" does."""
    name = TERMS[metric].name
    return name.capitalize() if name.islower() else name


def _method_name(group: RunGroup) -> str:
    """Return a run group's name as a paper would print it, such as "A-GEM (η = 0.1), averaged"."""
    if group.custom_label:
        name = group.custom_label.replace(f" [{group.readout}]", _readout_suffix(group))
    else:
        name = group.custom_strategy_name or _STRATEGY_NAMES.get(group.strategy, group.strategy)
        settings = [f"{_setting_name(key, group.strategy)} = {value}" for key, value in group.label_settings.items()]
        if settings:
            name += f" ({', '.join(settings)})"
        name += _readout_suffix(group)
    if group.failure_count:
        name += f" ({group.failure_count} of {len(group.runs)} runs failed)"
    return name


def _readout_suffix(group: RunGroup) -> str:
    """Return the words that mark an extra read-out, such as ", averaged". A main read-out has none."""
    if group.is_main:
        return ""
    if (group.strategy, group.readout) == ("ncm", "ema_ncm"):
        return f", {_READOUT_NAMES['ema']}"  # the method's name already says NCM
    return f", {_READOUT_NAMES.get(group.readout, group.readout)}"


def _setting_name(key: str, strategy: str) -> str:
    """Return a setting's symbol if it has one, or else its key in words, without the strategy's prefix."""
    if key in _SETTING_SYMBOLS:
        return _SETTING_SYMBOLS[key]
    return key.removeprefix("parts.").removeprefix(f"{strategy}.").replace("_", " ")
