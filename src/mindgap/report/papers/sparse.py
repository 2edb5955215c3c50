"""How much of the gap goes unseen at the steps on which the thesis's code evaluates LPR."""

import pandas as pd

from mindgap.metrics.accuracy import gap_seen_at
from mindgap.metrics.glossary import terms
from mindgap.metrics.statistics import estimate
from mindgap.report.grouping import Block
from mindgap.report.overview import identity
from mindgap.report.papers.published import published
from mindgap.report.table import Table, cell, columns, number

THESIS_LOOKS = (1, 5, 10)


def sparse_table(block: Block, spread: str) -> Table:
    """Empty unless the block has `lpr_released`, whose purpose is to stand beside the published tables."""
    rows, text = [], []
    reproduces = any(setting.strategy == "lpr_released" for setting in block.main)
    for setting in (setting for setting in block.main if reproduces and setting.by_seed("stability_gap")):
        if len(setting.curves()) < len(setting.complete):  # the two gaps would be of different runs
            continue
        seen = [gap for curves in setting.curves() for gap in gap_seen_at(curves, THESIS_LOOKS)]
        full, sparse = estimate(setting.pooled_gaps(), spread), estimate([g for g in seen if g is not None], spread)
        hidden, paper = full.mean - sparse.mean, published(block, setting, "stability_gap")
        numbers = columns("gap", full, spread) | columns("sparse_gap", sparse, spread)
        rows.append(identity(block, setting) | numbers | {"hidden": hidden, "published": paper})
        line = {"setting": setting.label, "all ten steps": cell(full), "steps 1, 5 and 10": cell(sparse)}
        text.append(line | {"hidden": number(hidden), "published": number(paper)})
    note = (
        f"{block.title}. Percent; mean ± {spread.upper()} over n gaps, from the same histories. The published gaps of "
        "LPR come from steps 1, 5 and 10 after a switch, and those of the baseline from all ten."
    )
    title, frames = "The gap under sparse evaluation", (pd.DataFrame(rows), pd.DataFrame(text))
    return Table("thesis_sparse", title, note, *frames, terms("stability_gap"))
