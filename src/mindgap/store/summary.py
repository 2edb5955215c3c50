"""What `run.json` and `summary.json` hold. docs/run-folder.md explains each key."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError
from typing_extensions import NotRequired, TypedDict, Unpack

from mindgap import __version__
from mindgap.metrics.accuracy import Metrics
from mindgap.metrics.history import HistoryRow
from mindgap.metrics.measures import Measure
from mindgap.metrics.search import SearchSummary
from mindgap.store.migrations import FORMAT, check_format, upgrade_description
from mindgap.support.errors import UserError

Config = dict[str, Any]  # a resolved config as plain data. Users' parts and Watchers can put anything there.
OWN_LOOP = "own_loop"  # the benchmark of a Watcher's run


class Fingerprints(TypedDict, total=False):
    data: str
    code: str
    user_code: str | None
    init: str | None
    probes: dict[str, str]  # of the user's own, by name
    fault: str  # of the release that made the run, where that may have changed its result


class Prompted(TypedDict):
    """A language model's answers to one prompt."""

    prompt: str
    before: str
    after: str
    plain: bool  # one of mindgap's everyday questions, and not the user's
    surprise: float  # the most that the loss of a token of `before` has risen, in nats


class RunMetadata(TypedDict):
    strategy: str
    benchmark: str
    seed: int
    config: Config
    task_names: list[str]
    fingerprints: Fingerprints
    # A Watcher learns these two only at its end, and has none of the rest.
    steps: NotRequired[list[int]]
    classes: NotRequired[list[str]]
    id: NotRequired[str]
    rows: NotRequired[int]
    sample: NotRequired[bool]
    split: NotRequired[str]
    presets: NotRequired[list[str]]
    explicit: NotRequired[list[str]]
    head: NotRequired[str]
    trained_on: NotRequired[str]  # files or arrays, if trained_rows.npy has all the rows that its model learned
    lineage: NotRequired[list[str]]
    below_best: NotRequired[list[float]]  # of an update: each earlier task's, in points, as it began
    repair: NotRequired[dict[str, Any]]
    language: NotRequired[bool]  # this and the next three are a Watcher's
    only_new_rows: NotRequired[bool]  # the earlier test sets are the last one again
    stopped: NotRequired[str]  # why a limit ended the run
    prompts: NotRequired[list[Prompted]]
    looks: NotRequired[list[int]]
    defaults: NotRequired[dict[str, Any]]  # those that it began under, where they have changed since


class Description(RunMetadata):
    """What is known of a run from its start."""

    format: int
    mindgap: str


class Platform(TypedDict, total=False):
    versions: dict[str, str]
    device: str
    threads: int
    precision: str
    matrix_kernel: str
    eval_path: str
    tf32: bool
    deterministic_cudnn: bool


class Summary(Description, Platform):
    status: Literal["complete", "collapsed", "diverged"]
    diverged_at: int | None
    collapsed_at: int | None
    readout: str
    metrics: Metrics
    by_readout: dict[str, Metrics]
    seconds: dict[str, float]
    notes: NotRequired[list[str]]
    measures: NotRequired[dict[str, Measure]]
    search: NotRequired[SearchSummary]


def has_accuracy(summary: Summary) -> bool:
    """Whether the run's targets were classes."""
    return "measures" not in summary or summary["metrics"]["final_acc"] is not None


def lows_of(summary: Summary) -> list[int]:
    """The steps that were evaluated because the search found a new low there."""
    return summary["search"]["steps"] if "search" in summary else []


def origin_of_minima(summary: Summary) -> Literal["every step", "search", "fixed schedule"]:
    """Which steps a run's lowest accuracies were taken from."""
    first_task, *later_tasks = summary["steps"]
    if "looks" in summary:  # a log from elsewhere
        at_every_step = set(range(first_task + 1, sum(summary["steps"]) + 1)) <= set(summary["looks"])
    else:
        every, dense = summary["config"]["eval"]["every"], summary["config"]["eval"]["dense"]
        at_every_step = every == 1 or (isinstance(dense, int) and dense >= max(later_tasks, default=0))
    if at_every_step:
        return "every step"
    return "search" if "search" in summary else "fixed schedule"


def minima_in_words(summaries: Sequence[Summary]) -> str:
    """A sentence on that, for runs with the same evaluation settings."""
    origin = origin_of_minima(summaries[0])
    if origin == "every step":
        return "Minima come from a full evaluation at every step."
    if origin == "fixed schedule":
        return "Minima come from a fixed schedule, which can miss a dip between two evaluations."
    searches = [summary["search"] for summary in summaries]
    stride = max(search["stride"] or 1 for search in searches)
    if stride > 1:
        return f"Minima come from a search whose budget left up to {stride} steps between two tests."
    return f"Minima come from a search that tested every step, with a tolerance of {searches[0]['tolerance']:g} points."


def describe(**facts: Unpack[RunMetadata]) -> Description:
    return {"format": FORMAT, "mindgap": __version__, **facts}


def read_checked(path: Path, shape: type, history: Callable[[Any], list[HistoryRow]]) -> Any:
    """The `Description` or `Summary` in `path`, in today's format, or None if there is no such file."""
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    check_format(content, path)
    try:
        content = upgrade_description(content, history)
        _checker(shape).validate_python(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: {error!r}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    return content


@cache
def _checker(shape: type) -> TypeAdapter:
    return TypeAdapter(shape)
