"""The main table as a paper wants it: few columns, and the methods' usual names."""

from collections.abc import Sequence

from mindgap.metrics.glossary import TERMS
from mindgap.metrics.history import LIVE
from mindgap.report.grouping import ComparisonGroup, RunGroup
from mindgap.report.page import Table
from mindgap.report.table import cell

COLUMNS = ("final_acc", "worst_drop", "min_acc", "wc_acc", "anytime_acc")
_STRATEGIES = {name: name.upper() for name in ("er", "ncm", "lpr", "aar", "gem", "mir", "ewc")}
_STRATEGIES |= {"ace": "ER-ACE", "derpp": "DER++", "agem": "A-GEM", "lwf": "LwF", "finetune": "Fine-tuning"}
_STRATEGIES |= {"lpr_online": "Online LPR", "lpr_released": "Released LPR", "steady_classic": "Classic Steady"}
_STRATEGIES |= {name: name.capitalize() for name in ("joint", "angular", "steady")}
_SYMBOLS = {"lr": "η", "omega": "ω", "omega0": "ω₀", "scale": "s"}
_READOUTS = {LIVE: "live", "ema": "averaged", "ncm": "NCM", "ema_ncm": "averaged NCM"}


def paper_table(block: ComparisonGroup, spread: str, columns: Sequence[str]) -> Table:
    """Without `columns`, those of the usual ones that have a value."""
    columns = columns or [name for name in COLUMNS if any(setting.by_seed(name) for setting in block.settings)]
    seeds = max(len(setting.complete) for setting in block.settings)
    rows = [
        {"Method": _name(setting)} | {_heading(name): cell(setting.estimate(name, spread), seeds) for name in columns}
        for setting in block.settings
    ]
    note = f"Mean ± {spread.upper()} over {seeds} seeds." if seeds > 1 else "One seed."
    note += f" {block.minima_in_words()}"
    return Table(f"Results on {block.title}", rows, note, [TERMS[name] for name in columns])


def _heading(metric: str) -> str:
    name = TERMS[metric].name
    return name[0].upper() + name[1:] if name.islower() else name


def _name(setting: RunGroup) -> str:
    key = "ema" if (setting.strategy, setting.readout) == ("ncm", "ema_ncm") else setting.readout
    readout = "" if setting.main else f", {_READOUTS.get(key, key)}"
    failed = f" ({setting.failures} of {len(setting.runs)} failed)" if setting.failures else ""
    if setting.name:
        return setting.name.replace(f" [{setting.readout}]", readout) + failed
    details = ", ".join(f"{_symbol(key, setting)} = {value}" for key, value in setting.shown.items())
    method = setting.strategy_name or _STRATEGIES.get(setting.strategy, setting.strategy)
    return method + (f" ({details})" if details else "") + readout + failed


def _symbol(key: str, setting: RunGroup) -> str:
    return _SYMBOLS.get(key) or key.removeprefix("parts.").removeprefix(f"{setting.strategy}.").replace("_", " ")
