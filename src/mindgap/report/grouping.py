"""Sort runs into run groups (same settings, different seeds) and comparison groups (same data and evaluation)."""

from collections.abc import Iterable

from mindgap.metrics.history import LIVE
from mindgap.report.groups import TASK_AWARE_KEY, ComparisonGroup, RunGroup
from mindgap.report.labels import label_run_groups, show_chosen_settings, title_comparison_groups
from mindgap.report.runs import LOGGED_ELSEWHERE, FoundRun
from mindgap.store.identity import INCIDENTAL_SETTINGS, FlatConfig, digest, flatten, identity, is_under_any
from mindgap.store.summary import OWN_LOOP, Summary, is_task_aware

# Runs are compared only if they agree in these settings and in everything under them.
_PROTOCOL_KEYS = ("benchmark", "data", "eval", "steps", "evaluated_steps")

# These are left out of a run's settings, because a report has a separate place for each of them.
_KEYS_REPORTED_SEPARATELY = (
    "seed",
    "strategy",
    "choices.strategy",
    "readouts",
    "choices.readouts",
    "average_decay",
    "choices.benchmark",
    "tasks",
    "epochs",
)

# What labels call the hashes of a run's inputs.
_FINGERPRINT_NAMES = {
    "fingerprints.data": "data",
    "fingerprints.user_code": "your_code",
    "fingerprints.init": "init_weights",
}

# A report uses these as keys or columns. In a Watcher's free-form config, they get the prefix "config.".
_RESERVED_KEYS = (
    "benchmark",
    "data",
    "steps",
    "evaluated_steps",
    "setting",
    "strategy",
    "readout",
    "status",
    "run",
    "n",
    "task",
)

# `er` and `ncm` train alike and differ only in how they predict, so a run of one can also count as a run of the other.
# Both tables map (the strategy that was run, a read-out) to the strategy that the result is reported under.
_STRATEGY_OF_MAIN_READOUT = {("ncm", LIVE): "er", ("ncm", "task_aware"): "er", ("er", "ncm"): "ncm"}
_STRATEGY_OF_AVERAGED_READOUT = {("ncm", "ema"): "er", ("er", "ema_ncm"): "ncm"}


def group_runs(runs: Iterable[FoundRun]) -> tuple[list[ComparisonGroup], list[str]]:
    """Sort the runs that have results into labelled run groups and comparison groups.

    Returns:
        The comparison groups, and notes for the reader on which runs were not pooled and why.
    """
    comparisons_by_key: dict[str, ComparisonGroup] = {}
    groups_by_key: dict[str, RunGroup] = {}
    duplicate_runs: list[FoundRun] = []
    runs_with_results = [run for run in runs if run.summary]
    for run in sorted(runs_with_results, key=lambda run: run.summary["seed"]):
        run_protocol, settings = _split_protocol(_comparable_settings(run.summary))
        for readout in run.summary["by_readout"]:
            new_group = _create_run_group(run.summary, readout, settings)
            # Knowing each example's task makes the problem easier, so such scores are only compared with each other.
            protocol = run_protocol | {TASK_AWARE_KEY: True} if new_group.is_task_aware else run_protocol
            comparison = comparisons_by_key.setdefault(digest(protocol), ComparisonGroup(protocol, []))
            key = digest([protocol, new_group.strategy, readout, new_group.settings], length=32)
            if key not in groups_by_key:
                groups_by_key[key] = new_group
                comparison.run_groups.append(new_group)
            group = groups_by_key[key]
            group.is_main |= new_group.is_main
            if all(other.summary["seed"] != run.summary["seed"] for other in group.runs):
                group.runs.append(run)
            elif readout == run.summary["readout"]:
                duplicate_runs.append(run)

    comparisons = list(comparisons_by_key.values())
    for comparison in comparisons:
        label_run_groups(comparison.run_groups)
        show_chosen_settings(comparison)
    notes = title_comparison_groups(comparisons)
    for run in duplicate_runs:
        notes.append(f"{run.path.name} has the same settings and seed as another run, so their result counts once.")
    return comparisons, notes


def _comparable_settings(summary: Summary) -> FlatConfig:
    """Return the settings, by dotted key, in which runs must agree to be pooled."""
    settings = {
        key: value for key, value in identity(summary).items() if not is_under_any(key, _KEYS_REPORTED_SEPARATELY)
    }
    if summary["benchmark"] == OWN_LOOP:
        settings = _add_watcher_config(settings, summary)

    # A run can carry a sentence about a known bug that affected it. The report's notes show the sentence, so a short
    # hash is enough to keep such runs apart.
    fault = settings.pop("fingerprints.fault", None)
    if fault:
        settings["old_fault"] = digest(fault, length=6)

    settings = {_FINGERPRINT_NAMES.get(key, key): value for key, value in settings.items()}
    settings["benchmark"] = summary["benchmark"]
    settings["steps"] = _task_lengths(summary)
    if "looks" in summary:  # the stored name for the steps at which a log from elsewhere was evaluated
        settings["evaluated_steps"] = digest(summary["looks"])
    return settings


def _task_lengths(summary: Summary) -> list[int] | str:
    """Return each task's number of steps, or the rule that gives it if a task's size may depend on the seed."""
    config = summary["config"]
    if summary["benchmark"] in (OWN_LOOP, LOGGED_ELSEWHERE):
        return summary["steps"]
    if config.get("epochs") is None and config.get("steps") != "one_pass":
        return summary["steps"]
    length = "one pass" if config.get("epochs") is None else f"{config['epochs']} epochs"
    repeats = f" × {config['repeats']}" if config["repeats"] > 1 else ""
    return f"{len(summary['steps'])} tasks of {length} in batches of {config['batch_size']}{repeats}"


def _add_watcher_config(settings: FlatConfig, summary: Summary) -> FlatConfig:
    """Return `settings` with the rest of the config that a user gave to a Watcher, where any key may matter."""
    settings = dict(settings)
    for key, value in flatten(summary["config"]).items():
        if key not in settings and value is not None and not is_under_any(key, ("seed", *INCIDENTAL_SETTINGS)):
            settings[key] = value
    return {(f"config.{key}" if key in _RESERVED_KEYS else key): value for key, value in settings.items()}


def _split_protocol(settings: FlatConfig) -> tuple[FlatConfig, FlatConfig]:
    """Return the settings that describe the data, tasks and evaluation, and then all the other settings."""
    protocol = {
        key: value for key, value in settings.items() if is_under_any(key.removeprefix("config."), _PROTOCOL_KEYS)
    }
    other_settings = {key: value for key, value in settings.items() if key not in protocol}
    return protocol, other_settings


def _create_run_group(summary: Summary, readout: str, settings: FlatConfig) -> RunGroup:
    """Return the run group, still without runs, that one read-out of a run belongs in."""
    strategy = summary["strategy"]
    is_main = readout == summary["readout"]
    if summary["benchmark"] in (OWN_LOOP, LOGGED_ELSEWHERE):
        # Here the user chose the strategy's name, so "er" or "ncm" need not be mindgap's.
        return RunGroup(strategy, readout, settings, is_main)

    # The first read-out with task labels is a main result, and so is the first without.
    is_aware = is_task_aware(summary, readout)
    readouts = [summary["readout"], *summary["by_readout"]]
    is_main = readout == next(name for name in readouts if is_task_aware(summary, name) == is_aware)
    readout_config = summary["config"].get("readouts", {}).get(readout, {})
    readout_settings = {
        f"readouts.{readout}.{key}": value for key, value in readout_config.items() if key != "_target_"
    }
    if readout_config.get("averaged"):
        readout_settings["average_decay"] = summary["config"].get("average_decay")

    if (strategy, readout) in _STRATEGY_OF_MAIN_READOUT:
        strategy = _STRATEGY_OF_MAIN_READOUT[strategy, readout]
        is_main = True
    elif not is_main:
        strategy = _STRATEGY_OF_AVERAGED_READOUT.get((strategy, readout), strategy)
    return RunGroup(strategy, readout, settings | readout_settings, is_main)
