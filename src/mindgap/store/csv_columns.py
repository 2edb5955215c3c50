"""The columns of the CSV files in a run folder."""

from collections.abc import Sequence
from typing import NamedTuple

from mindgap.metrics.history import HistoryRow
from mindgap.metrics.measures import MeasureRow


class Prediction(NamedTuple):
    """One line of `predictions.csv`: what the model predicted for one test example.

    Attributes:
        task: The number of the task that the example belongs to, counted from 1.
        row: The example's name, which is its file's path within the data, or else its number.
        label: The name of the true class.
        before: The class that was predicted just before the last task began. It is empty if that was not evaluated.
        after: The class that was predicted at the end of the run.
    """

    task: int
    row: str
    label: str
    before: str
    after: str


class ClassCount(NamedTuple):
    """One line of `classes.csv`: how many test examples of one class were predicted correctly at one step."""

    step: int
    readout: str
    class_name: str
    correct: int
    total: int


SCALAR_COLUMNS = ("step", "name", "value")
CLASS_COLUMNS = ("step", "readout", "class", "correct", "total")
COLUMNS_BY_FILE: dict[str, Sequence[str]] = {
    "history.csv": HistoryRow._fields,
    "scalars.csv": SCALAR_COLUMNS,
    "predictions.csv": Prediction._fields,
    "measures.csv": MeasureRow._fields,
    "classes.csv": CLASS_COLUMNS,
}
