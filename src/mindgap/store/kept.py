"""What a run keeps of its rows: copies in `kept/`, so that it can be updated and checked after its data are gone, and
the keys of those that it trained on."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mindgap.store.migrations import FORMAT, check_format
from mindgap.support.errors import UserError
from mindgap.support.files import write_array, write_json

KEPT = "kept"
TRAINED_ROWS = "trained_rows.npy"


@dataclass(frozen=True)
class RowList:
    """In task order."""

    tasks: list[int]  # from 1
    labels: list[int]  # places in the run's `classes`
    names: list[str]


@dataclass(frozen=True)
class Rows:
    index: RowList
    inputs: np.ndarray  # as the run's data had them: bytes or floats


@dataclass(frozen=True)
class Kept:
    test: Rows  # all test rows, in the order of predictions.csv
    memory: Rows  # at most `memory_size` training rows


def write_kept(run: Path, shape: tuple[int, ...], sides: dict[str, tuple[RowList, Iterable[np.ndarray]]]) -> None:
    """`sides` has the `test` and the `memory` rows, each with their inputs in one or more chunks."""
    (run / KEPT).mkdir(0o700, exist_ok=True)
    for side, (index, chunks) in sides.items():
        write_array(run / KEPT / f"{side}.npy", (len(index.labels), *shape), chunks)
    indices = {side: asdict(index) for side, (index, _) in sides.items()}
    write_json(run / KEPT / "rows.json", {"format": FORMAT, **indices}, private=True)


def read_kept(run: Path) -> Kept | None:
    """The inputs stay on disk until they are used."""
    folder = run / KEPT
    if not folder.is_dir():
        return None
    try:
        content = json.loads((folder / "rows.json").read_text("utf-8"))
        check_format(content, folder / "rows.json")
        sides = [Rows(RowList(**content[s]), np.load(folder / f"{s}.npy", mmap_mode="r")) for s in ("test", "memory")]
        if any(len(rows.inputs) != len(rows.index.labels) for rows in sides):
            raise ValueError("its files differ in their number of rows")
    except UserError:
        raise
    except (OSError, ValueError, EOFError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged or cut short ({error}). Copy the run's folder again.") from error
    return Kept(*sides)


def write_trained_rows(run: Path, keys: np.ndarray) -> None:
    write_array(run / TRAINED_ROWS, keys.shape, [keys])


def read_trained_rows(run: Path) -> np.ndarray | None:
    """The keys of all rows that the run and those before it have trained on, if it has them."""
    try:
        return np.load(run / TRAINED_ROWS) if (run / TRAINED_ROWS).exists() else None
    except (ValueError, EOFError) as error:
        raise UserError(f"{run / TRAINED_ROWS} is damaged ({error}). Copy the run's folder again.") from error
