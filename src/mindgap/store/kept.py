"""What a run stores about its examples.

`kept/` holds copies of the test examples and of some training examples, so that the run can be updated and checked
after its data are gone. `trained_rows.npy` holds a hash of each example that the model was trained on, so that no
later run tests on one of those. The stored names say "rows" for examples.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from mindgap.store.migrations import FORMAT, check_format
from mindgap.support.errors import UserError
from mindgap.support.files import write_array, write_json

KEPT = "kept"
TRAINED_KEYS_FILE = "trained_rows.npy"
_OWNER_ONLY = 0o700


@dataclass(frozen=True)
class ExampleIndex:
    """The task, label and name of each of some examples, which are ordered by task.

    Attributes:
        tasks: The task numbers, counted from 1.
        labels: Indices into the run's `classes`.
        names: Each example's file path within the data, or else its number.
    """

    tasks: list[int]
    labels: list[int]
    names: list[str]


@dataclass(frozen=True)
class StoredExamples:
    """Some examples that a run has stored.

    Attributes:
        index: Their tasks, labels and names.
        inputs: Their inputs, of shape (examples, ...). They are bytes or floats, as in the run's data.
    """

    index: ExampleIndex
    inputs: np.ndarray


@dataclass(frozen=True)
class KeptExamples:
    """The contents of a run's `kept/` folder.

    Attributes:
        test: All test examples, in the order of `predictions.csv`.
        memory: At most `memory_size` training examples, for replay.
    """

    test: StoredExamples
    memory: StoredExamples


def write_kept(run: Path, shape: tuple[int, ...], splits: dict[str, tuple[ExampleIndex, Iterable[np.ndarray]]]) -> None:
    """Write the run's `kept/` folder, which only the user can read.

    Args:
        run: The run's folder.
        shape: The shape of one example.
        splits: For "test" and for "memory", the list of the examples and their inputs in one or more chunks.
    """
    folder = run / KEPT
    folder.mkdir(_OWNER_ONLY, exist_ok=True)
    indices = {}
    for split, (index, chunks) in splits.items():
        write_array(folder / f"{split}.npy", (len(index.labels), *shape), chunks)
        indices[split] = asdict(index)
    write_json(folder / "rows.json", {"format": FORMAT, **indices}, private=True)


def read_kept(run: Path) -> KeptExamples | None:
    """Return the examples in the run's `kept/` folder, or None if it has none. The inputs are memory-mapped."""
    folder = run / KEPT
    if not folder.is_dir():
        return None
    try:
        indices = json.loads((folder / "rows.json").read_text("utf-8"))
        check_format(indices, folder / "rows.json")
        splits = {}
        for split in ("test", "memory"):
            index = ExampleIndex(**indices[split])
            inputs = np.load(folder / f"{split}.npy", mmap_mode="r")
            if len(inputs) != len(index.labels):
                raise ValueError("its files differ in their number of examples")
            splits[split] = StoredExamples(index, inputs)
    except UserError:  # It is a ValueError, but already has a better message.
        raise
    except (OSError, ValueError, EOFError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is damaged or cut short ({error}). Copy the run's folder again.") from error
    return KeptExamples(**splits)


def write_trained_keys(run: Path, keys: np.ndarray) -> None:
    """Store the keys (64-bit hashes) of the examples that the run, or a run that it started from, trained on."""
    write_array(run / TRAINED_KEYS_FILE, keys.shape, [keys])


def read_trained_keys(run: Path) -> np.ndarray | None:
    """Return the keys (64-bit hashes) of the examples that the run's model was trained on, or None if not stored."""
    path = run / TRAINED_KEYS_FILE
    if not path.exists():
        return None
    try:
        return np.load(path)
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged ({error}). Copy the run's folder again.") from error
