"""`kept/`: the rows that let a run be updated and checked after its data are gone."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mindgap.store.migrations import FORMAT, check_format
from mindgap.support.errors import UserError
from mindgap.support.files import write_array, write_json

KEPT = "kept"
WEIGHTS = "weights.pt"  # the served network just `before` the last task, and at the `lowest` point of its dip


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
    (run / KEPT).mkdir(exist_ok=True)
    for side, (index, chunks) in sides.items():
        write_array(run / KEPT / f"{side}.npy", (len(index.labels), *shape), chunks)
    write_json(run / KEPT / "rows.json", {"format": FORMAT} | {side: asdict(own[0]) for side, own in sides.items()})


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
