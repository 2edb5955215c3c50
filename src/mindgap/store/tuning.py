"""`tuning.json`, which `mindgap tune` leaves in a run's folder to say how the run's settings were chosen."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from mindgap.store.migrations import FORMAT, check_format
from mindgap.support.errors import UserError
from mindgap.support.files import write_json

TUNING_FILE = "tuning.json"
TRIALS_FOLDER = "trials"
TRIALS_FILE = "trials.csv"  # It lists the trials, and marks their folder as one that reports do not enter.


class Tuning(BaseModel):
    """The search that chose a run's settings.

    Attributes:
        search: A name for the method and its fixed settings. A later search of that name replaces this one.
        metric: The metric that was optimised.
        budget: The number of trials that each method was allowed.
        trials: The number that were run. It is lower only if the space has no more points.
        failed: How many of those diverged, collapsed or ended in an error.
        seed: The seed of the trials.
        validation: The fraction of the training examples that scored them.
        space: The values that could be tried, in words, by the setting's key.
        chosen: The winner's value of each of those settings, as one would type it.
        score: The winner's metric on the validation examples. None if no trial was complete, and the first stands in.
    """

    format: int = FORMAT
    search: str
    metric: str
    budget: int
    trials: int
    failed: int
    seed: int
    validation: float
    space: dict[str, str]
    chosen: dict[str, str]
    score: float | None


def write_tuning(run: Path, tuning: Tuning) -> None:
    """Record in a run's folder how its settings were chosen."""
    write_json(run / TUNING_FILE, tuning.model_dump())


def read_tuning(run: Path) -> Tuning | None:
    """Return how a run's settings were chosen, or None if `mindgap tune` did not choose them."""
    path = run / TUNING_FILE
    if not path.is_file():
        return None
    try:
        tuning = Tuning.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {error.errors()[0]['msg']}.") from error
    check_format(tuning.model_dump(), path)
    return tuning
