"""A run's own CSV files, read back."""

from pathlib import Path

import pytest

from mindgap.metrics.history import HistoryRow
from mindgap.store.folder import read_history, write_history
from mindgap.store.predictions import Prediction, read_predictions, write_predictions
from mindgap.support.errors import UserError

pytestmark = pytest.mark.parametrize(
    ("write", "read", "record"),
    [
        (write_history, read_history, HistoryRow(3, 2, 1, "head", 7, 10)),
        (write_predictions, read_predictions, Prediction(1, "a,b.png", "=é", "", "-")),
    ],
)
FILE = Path("records.csv")


def test_saved_again_by_a_spreadsheet(write, read, record):
    write(FILE, [record] * 2)
    FILE.write_text(FILE.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert read(FILE) == [record] * 2


def test_a_line_cut_short_is_named(write, read, record):
    write(FILE, [record] * 2)
    FILE.write_bytes(FILE.read_bytes().rpartition(b",")[0])
    with pytest.raises(UserError, match=r"records\.csv is damaged at line 3"):
        read(FILE)
