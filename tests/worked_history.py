"""A history whose metrics were worked out by hand."""

from mindgap.metrics.accuracy import all_metrics
from mindgap.metrics.history import HistoryRow, curves_from_history

# Three tasks that end at steps 10, 30 and 50: {step: the accuracy of each seen task}.
WORKED = {5: [60], 10: [90], 11: [70, 20], 12: [50, 30], **{t: [80, 40] for t in range(13, 21)}}
WORKED |= {25: [89, 60], 30: [92, 80], **{t: [93, 79, 10] for t in range(31, 41)}, 45: [85, 50, 40], 50: [88, 70, 76]}


def rows(table):
    return [
        HistoryRow(t, len(seen), i, "head", a, 100) for t, seen in table.items() for i, a in enumerate(seen, start=1)
    ]


def metrics(table):
    return all_metrics(curves_from_history(rows(table), "head"))
