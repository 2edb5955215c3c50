"""What the user can say about how tables are to be read."""

from collections.abc import Sequence
from dataclasses import dataclass

REGRESSION_METRICS = ("mae", "rmse")
SCORE_METRICS = ("auroc", "average_precision", "log_loss")
CLASS_METRICS = ("precision", "recall", "f1")
METRICS = (*CLASS_METRICS, *SCORE_METRICS, *REGRESSION_METRICS)
# This is not a further measure. It says that the predictions are free answers, which are only right or wrong.
EXACT_MATCH = "exact_match"


@dataclass(frozen=True)
class TableOptions:
    """The values of the flags of the same names. None means that the user did not give the flag.

    Attributes:
        id: The heading of the column by which examples are matched.
        prediction: The heading of the predictions, or the old and the new model's headings with a comma between them.
        label: The heading of the labels.
        score: Like `prediction`, for probabilities or other scores. A `*` stands for the name of each class.
        slices: The headings of the columns whose values are judged one by one.
        metrics: The names of the measures to compute.
        separator: The text between several labels in one cell.
        positive: Which of two classes is the positive one.
        threshold: The score from which on a class is predicted.
    """

    id: str | None = None
    prediction: str | None = None
    label: str | None = None
    score: str | None = None
    slices: Sequence[str] = ()
    metrics: Sequence[str] = ()
    separator: str | None = None
    positive: str | None = None
    threshold: float | None = None

    @property
    def is_regression(self) -> bool:
        """Whether the labels and predictions are numbers."""
        return any(name in REGRESSION_METRICS for name in self.metrics)

    @property
    def has_classes(self) -> bool:
        """Whether the labels are classes, and not numbers or free answers."""
        return not self.is_regression and EXACT_MATCH not in self.metrics
