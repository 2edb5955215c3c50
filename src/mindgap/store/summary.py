"""The keys of `run.json` and `summary.json`, and how those files are read.

`run.json` is written when a run starts, and holds a `Description`. `summary.json` is written when the run ends, and
holds a `Summary`, which adds the results. The keys are stored names, so some say "rows" for examples and "looks" for
evaluations.
"""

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
from mindgap.metrics.measures import MeasureSummary
from mindgap.metrics.search import SearchSummary
from mindgap.store.benchmark_name import name_after_data
from mindgap.store.migrations import FORMAT, check_format, upgrade_description
from mindgap.support.errors import UserError

# A resolved config as nested plain data. Users' plugins and Watchers can put anything there.
Config = dict[str, Any]
# The `benchmark` of a run that a Watcher recorded in the user's own training loop.
OWN_LOOP = "own_loop"


class Fingerprints(TypedDict, total=False):
    """Hashes of what a run's result depends on besides its settings. A Watcher's run has only `data`.

    Attributes:
        data: The hash of the examples and of their split into training and test examples.
        code: The hash of mindgap's source files. If only this differs, a run is still reused, with a notice.
        user_code: The hash of the user's code that the config names, or None if it names none.
        init: The hash of the initial weights and of their file of class names, or None if `init` is not set.
        probes: The hash of the arguments and code of each probe that the user wrote, by the probe's name.
        fault: Not a hash, but a sentence on a bug in the release that made the run, if that bug may have changed the
            result. It keeps the run from being reused, and from being pooled with correct ones.
    """

    data: str
    code: str
    user_code: str | None
    init: str | None
    probes: dict[str, str]
    fault: str


class PromptReplies(TypedDict):
    """A language model's replies to one prompt, before and after training.

    Attributes:
        prompt: The text that the model was given.
        before: Its reply before training.
        after: Its reply after training.
        plain: Whether the prompt is one of mindgap's built-in everyday questions, and not one of the user's.
        surprise: The largest rise in the loss of any one token of the earlier reply, in nats.
    """

    prompt: str
    before: str
    after: str
    plain: bool
    surprise: float


class Shortfall(TypedDict):
    """How far a class is below its best in a chain of updates, and how many examples have changed since that best."""

    points: float
    turned_wrong: int
    turned_right: int


class Texts(TypedDict):
    """The texts or images in a test set that has a label for each token or pixel.

    Attributes:
        count: How many there are.
        drop_error: The standard error of the accuracy's drop over the last task, in points, with each text as one
            draw. None if it is unknown.
    """

    count: int
    drop_error: float | None


class RunMetadata(TypedDict):
    """What was run, and on which data.

    Attributes:
        strategy: The name of the training strategy, such as "lpr".
        benchmark: The name of the benchmark. It is "own_loop" for a Watcher's run, and ends in "_sample" if `sample`
            is true. Other data under a built-in benchmark put their own name into it, as in "split_FashionMNIST".
        seed: The random seed.
        config: The resolved config. For a Watcher, it holds what the user passed, and the evaluation schedule.
        task_names: The name of each task, in training order.
        fingerprints: Hashes of the data, the code and the initial weights.
        steps: The number of training steps of each task. A Watcher knows it only at the end.
        classes: The class names, in the order of the model's outputs. A Watcher knows them only at the end.
        id: A random name for the run. It stays the same when the run resumes.
        rows: The number of examples in the data set, training and test examples together.
        sample: Whether the run used the small bundled sample of MNIST in place of the full data set.
        split: How test examples are chosen where the data have none. "stable" goes by a hash of each example, so
            adding data moves no example between the splits. "shuffled" draws them at random within each class.
        presets: The overrides that the strategy's recipe chose, such as "lr=0.01".
        explicit: The keys of the settings that the user chose.
        head: The kind of classification head, "linear" or "cosine".
        trained_on: Present only if `trained_rows.npy` covers every example that the model ever learned. It says
            whether those were hashed as image "files" or as "arrays", because the two give different hashes.
        lineage: For an update, the `id` of each run that led to it, oldest first.
        earlier_data_forms: For an update, whether those runs had their data as image "files", as "arrays" or as both.
        below_best: For an update, how many points each earlier task was below its best accuracy when the update began.
        classes_below_best: The same for the classes that were below their best, by "accuracy" or "precision" and then
            by the class's name.
        measures_below_best: The same for each other measure by its name, in its own unit and for each earlier task.
        repair: For a repair, the `id` of the update that it is made from (`of`), the `method` that was asked for,
            whether the update was `distilled`, and the fraction of the update or of its distilled form that it keeps
            in general (`share`) and for the new classes (`new_class_share`).
        language: For a Watcher, true if the model is a language model.
        texts: For a Watcher that counts tokens or pixels, an entry for each task's test set.
        only_new_rows: For a Watcher of a language model, true if every task has the same test set. The run then has
            no test examples of the old data.
        stopped: For a Watcher, the reason why one of its limits ended the training.
        prompts: For a Watcher of a language model, its replies before and after training.
        looks: For accuracies that were logged by another tool, the steps at which they were evaluated.
        defaults: Values, by dotted key, that stand in for the defaults of the config files. They are the defaults
            that the run began with, where a later release has changed those, or the preprocessing that `init` states.
    """

    strategy: str
    benchmark: str
    seed: int
    config: Config
    task_names: list[str]
    fingerprints: Fingerprints
    steps: NotRequired[list[int]]
    classes: NotRequired[list[str]]

    # Runs of mindgap's trainer.
    id: NotRequired[str]
    rows: NotRequired[int]
    sample: NotRequired[bool]
    split: NotRequired[str]
    presets: NotRequired[list[str]]
    explicit: NotRequired[list[str]]
    head: NotRequired[str]
    trained_on: NotRequired[str]
    defaults: NotRequired[dict[str, Any]]

    # Updates and repairs.
    lineage: NotRequired[list[str]]
    earlier_data_forms: NotRequired[list[str]]
    below_best: NotRequired[list[float]]
    classes_below_best: NotRequired[dict[str, dict[str, Shortfall]]]
    measures_below_best: NotRequired[dict[str, list[float]]]
    repair: NotRequired[dict[str, Any]]

    # Watchers.
    language: NotRequired[bool]
    texts: NotRequired[list[Texts]]
    only_new_rows: NotRequired[bool]
    stopped: NotRequired[str]
    prompts: NotRequired[list[PromptReplies]]

    # Logs from other tools.
    looks: NotRequired[list[int]]


class Description(RunMetadata):
    """The contents of `run.json`: what is known about a run from its start.

    Attributes:
        format: The version of the file format that the run was stored in.
        mindgap: The version of mindgap that wrote the file.
    """

    format: int
    mindgap: str


class Platform(TypedDict, total=False):
    """The hardware and software that computed a run. A Watcher records none of this.

    Attributes:
        versions: The versions of Python, torch, torchvision, Lightning and NumPy, by name.
        device: The GPU's name, or else the type of the device, such as "cpu".
        threads: The number of CPU threads that torch used.
        precision: Lightning's name for the precision, such as "32-true".
        matrix_kernel: "onednn" if oneDNN did the matrix products on a CPU, and otherwise "default".
        eval_path: "folded" if evaluation folded BatchNorm into the layers before it, which changes only rounding, and
            otherwise "plain". Runs from before version 0.4 can have "screened".
        tf32: Whether cuDNN was allowed to compute in TF32.
        deterministic_cudnn: Whether cuDNN used only deterministic kernels.
    """

    versions: dict[str, str]
    device: str
    threads: int
    precision: str
    matrix_kernel: str
    eval_path: str
    tf32: bool
    deterministic_cudnn: bool


class Summary(Description, Platform):
    """The contents of `summary.json`: a run's description, its platform and its results.

    A read-out is a way to turn the network into predictions, such as its head, class means or averaged weights.

    Attributes:
        status: "complete"; "collapsed" if the model predicted one class for nearly every example at the end of a task;
            or "diverged" if a value stopped being finite, which ends the run.
        diverged_at: The step at which the run diverged, or None.
        collapsed_at: The first step at which the run was found to have collapsed, or None.
        readout: The name of the served read-out, which is the one that the run predicts with.
        metrics: The metrics of the served read-out.
        by_readout: The metrics of every read-out, by name. "head" is the live network, as it is being trained.
        seconds: The time spent on `setup`, `training`, `evaluation`, `probes` and `other`. `loop` is all the time from
            the first update to the last evaluation.
        notes: Sentences on what the user should know about these results.
        measures: A summary of each measure other than accuracy, such as the test loss, for the served read-out.
        search: What the search for the lowest accuracies did. It is absent under a fixed evaluation schedule.
    """

    status: Literal["complete", "collapsed", "diverged"]
    diverged_at: int | None
    collapsed_at: int | None
    readout: str
    metrics: Metrics
    by_readout: dict[str, Metrics]
    seconds: dict[str, float]
    notes: NotRequired[list[str]]
    measures: NotRequired[dict[str, MeasureSummary]]
    search: NotRequired[SearchSummary]


def has_accuracy(summary: Summary) -> bool:
    """Return whether the run predicted classes. A run on regression targets has only other measures."""
    return "measures" not in summary or summary["metrics"]["final_acc"] is not None


def is_task_aware(summary: Summary, readout: str) -> bool:
    """Return whether one of a run's read-outs was told each test example's task."""
    if summary["benchmark"] == OWN_LOOP:  # The config is the user's own.
        return False
    return bool(summary["config"].get("readouts", {}).get(readout, {}).get("task_aware"))


def require_no_task_labels(summary: Summary, readout: str | None = None) -> None:
    """Raise if a read-out, by default the served one, was scored with task labels. A saved model gets none."""
    readout = readout or summary["readout"]
    if is_task_aware(summary, readout):
        raise UserError(
            f"The read-out {readout} is told each test example's task, but a saved model is not. This command "
            "examines the model, so it cannot use those scores. Use readouts=[head,task_aware]."
        )


def searched_steps_of(summary: Summary) -> list[int]:
    """Return the steps that were evaluated outside the schedule, because the search found a new low accuracy there."""
    return summary["search"]["steps"] if "search" in summary else []


def origin_of_minima(summary: Summary) -> Literal["every step", "search", "fixed schedule"]:
    """Return how the steps were chosen among which the run's lowest accuracies were found."""
    if _evaluated_every_step(summary):
        return "every step"
    return "search" if "search" in summary else "fixed schedule"


def _evaluated_every_step(summary: Summary) -> bool:
    """Return whether every step after the first task was evaluated."""
    first_task_steps, *later_task_steps = summary["steps"]
    if "looks" in summary:  # The accuracies were logged by another tool, which lists its evaluated steps.
        steps_after_first_task = range(first_task_steps + 1, sum(summary["steps"]) + 1)
        return set(steps_after_first_task) <= set(summary["looks"])
    schedule = summary["config"]["eval"]
    # `dense` is the number of steps after each switch that are all evaluated.
    dense_covers_tasks = isinstance(schedule["dense"], int) and schedule["dense"] >= max(later_task_steps, default=0)
    return schedule["every"] == 1 or dense_covers_tasks


def minima_in_words(summaries: Sequence[Summary]) -> str:
    """Return a sentence on how the lowest accuracies were found, for runs with the same evaluation settings."""
    origin = origin_of_minima(summaries[0])
    if origin == "every step":
        return "The lowest accuracies come from a full evaluation at every step."
    if origin == "fixed schedule":
        return "The lowest accuracies come from a fixed schedule, which can miss a drop between two evaluations."
    searches = [summary["search"] for summary in summaries]
    stride = max(search["stride"] or 1 for search in searches)
    if stride > 1:
        return f"The lowest accuracies come from a search that, to stay in budget, looked up to {stride} steps apart."
    tolerance = searches[0]["tolerance"]
    return f"The lowest accuracies come from a search that tested every step, with a tolerance of {tolerance:g} points."


def describe(**metadata: Unpack[RunMetadata]) -> Description:
    """Return a new run's description: its metadata, with the current file format and version of mindgap."""
    return {"format": FORMAT, "mindgap": __version__, **metadata}


def read_run_file(path: Path, schema: type, read_history: Callable[[Any], list[HistoryRow]]) -> Any:
    """Return a `run.json` or `summary.json`, upgraded to the current format and validated, or None if it is missing.

    Args:
        path: The file.
        schema: `Description` or `Summary`.
        read_history: Returns the run's history, given its summary. It is called only for old summaries, whose missing
            metrics are computed from the history.
    """
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    check_format(content, path)
    try:
        content = upgrade_description(content, read_history)
        _validator_for(schema).validate_python(content)
        _name_stored_run_after_data(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: {error!r}.") from error
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise UserError(f"{path} is damaged: {key}: {problem['msg']}.") from error
    return content


def _name_stored_run_after_data(run: dict[str, Any]) -> None:
    """Give a stored run the benchmark name that a new run on its data gets, in place, so that reports pool the two."""
    config = run["config"]
    if run["benchmark"] != OWN_LOOP and run["benchmark"] == config.get("choices", {}).get("benchmark"):
        run["benchmark"] = name_after_data(run, config.get("data", {}).get("path"))


@cache
def _validator_for(schema: type) -> TypeAdapter:
    return TypeAdapter(schema)
