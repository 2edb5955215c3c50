"""`history.csv`."""

from collections.abc import Iterable
from pathlib import Path

from mindgap.metrics.history import Row
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError
from mindgap.support.files import read_csv, write_csv


def write_history(path: Path, rows: Iterable[Row]) -> None:
    write_csv(path, Row._fields, rows)


def read_history(path: Path) -> list[Row]:
    def row(cells: list[str]) -> Row:
        step, task, eval_task, readout, correct, total = cells
        return Row(int(step), int(task), int(eval_task), readout, int(correct), int(total))

    return read_csv(path, Row._fields, row)


def check_whole(path: Path, summary: Summary) -> None:
    """Raise unless the file reaches the run's last look, which scores every task by every read-out."""
    if summary["status"] == "diverged":
        return
    steps, content = summary["steps"], path.read_bytes() if path.exists() else b""
    last_look = content.count(b"\n%d," % sum(steps))
    if last_look != len(steps) * len(summary["by_readout"]) or not content.endswith(b"\n"):
        raise UserError(
            f"{path} is {'cut short' if content else 'missing'}: the run ended at step {sum(steps)}. "
            "Copy it again, or delete the folder and repeat the run."
        )
