"""Choose the labels of run groups and the titles of comparison groups, from the settings in which they differ."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from mindgap.report.groups import TASK_AWARE_KEY, ComparisonGroup, RunGroup, format_setting
from mindgap.report.paper_names import BUILT_IN_STRATEGIES
from mindgap.report.runs import FoundRun
from mindgap.store.identity import (
    INCIDENTAL_SETTINGS,
    SETTINGS_IN_NAME,
    FlatConfig,
    deciding_settings,
    flatten,
    is_under_any,
)
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError

# A setting under this prefix holds the name of the chosen component, as "choices.loss" holds "ce".
_CHOICE_PREFIX = "choices."
# A report shows these in other places, even where the user chose them.
_NEVER_LISTED = ("strategy", "benchmark", "seed", "readouts")


def label_run_groups(groups: list[RunGroup]) -> None:
    """Choose the settings that each label shows, and sort the run groups of one comparison group in place.

    The main hyperparameters, such as `lr` and `omega`, are shown wherever they vary. Any other setting is shown only
    if it is needed to tell apart the groups of one strategy.
    """
    varied_hyperparameters = []
    for key in SETTINGS_IN_NAME:
        values = {str(group.settings[key]) for group in groups if key in group.settings}
        if len(values) > 1:
            varied_hyperparameters.append(key)

    groups_by_method = defaultdict(list)
    for group in groups:
        groups_by_method[group.strategy, group.readout].append(group)
    for similar_groups in groups_by_method.values():
        for key in _distinguishing_keys(similar_groups, varied_hyperparameters):
            _add_to_labels(similar_groups, key, always_show=key in varied_hyperparameters)

    # Two labels are still equal if runs of one strategy predict with different read-outs.
    label_counts = Counter(group.label for group in groups)
    for group in groups:
        if label_counts[group.label] > 1:
            group.label_settings["readout"] = group.readout

    groups.sort(key=_table_order)


def show_chosen_settings(comparison: ComparisonGroup) -> None:
    """Give each setting that the user chose a place in the report, if `label_run_groups` has not shown it already.

    A value that all runs share is listed once, under the main table. Any other goes into its run group's label.
    """
    settings_by_run = {run: _settings_by_typed_key(run.summary) for run in comparison.runs}
    for group in comparison.run_groups:
        for run in group.runs:
            for key in run.summary.get("explicit", ()):
                if key.endswith("._target_") and run.summary["strategy"] not in BUILT_IN_STRATEGIES:
                    continue  # The user's own strategy file gives the method its name.
                if key in _NEVER_LISTED or key in group.label_settings or key not in settings_by_run[run]:
                    continue
                value = settings_by_run[run][key]
                # A group's settings leave out what does not affect it, such as another read-out's `average_decay`.
                affects_group = value is None or key in group.settings or _CHOICE_PREFIX + key in group.settings
                if _is_shared(key, value, settings_by_run):
                    comparison.shared_settings[key] = value
                elif affects_group:
                    group.chosen_settings[key] = value


def _is_shared(key: str, value: Any, settings_by_run: dict[FoundRun, FlatConfig]) -> bool:
    """Return whether all runs have this value, or most have it and the user chose the value of each of the others.

    In the second case, the labels of the other runs show the exceptions.
    """
    exceptions = [run for run, settings in settings_by_run.items() if key not in settings or settings[key] != value]
    are_labelled = all(key in run.summary.get("explicit", ()) and key in settings_by_run[run] for run in exceptions)
    return are_labelled and 2 * len(exceptions) < len(settings_by_run)


def _settings_by_typed_key(summary: Summary) -> FlatConfig:
    """Return the settings that decide a run's result, including those that are null, by the keys that one types."""
    settings: FlatConfig = {
        key: None
        for key, value in flatten(summary["config"]).items()
        if value is None and not is_under_any(key, INCIDENTAL_SETTINGS)
    }
    for key, value in deciding_settings(summary["config"]).items():
        settings[key.removeprefix(_CHOICE_PREFIX)] = value
    return settings


def _distinguishing_keys(groups: list[RunGroup], required_keys: list[str]) -> list[str]:
    """Return `required_keys`, the component choices that vary, and any further keys that tell the groups apart."""
    all_keys = {key for group in groups for key in group.settings}
    shallow_keys_first = sorted(all_keys, key=lambda key: (key.count("."), key))
    keys = list(required_keys)
    for key in shallow_keys_first:
        if key.startswith(_CHOICE_PREFIX) and _count_combinations(groups, [key]) > 1:
            keys.append(key)
    for key in shallow_keys_first:
        if _count_combinations(groups, [*keys, key]) > _count_combinations(groups, keys):
            keys.append(key)
    return keys


def _count_combinations(groups: list[RunGroup], keys: list[str]) -> int:
    """Return how many different combinations of values the groups have for these settings."""
    return len({str([group.settings.get(key) for key in keys]) for group in groups})


def _add_to_labels(groups: list[RunGroup], key: str, always_show: bool) -> None:
    """Record a setting as varied in each group, and add it to the groups' labels.

    Unless `always_show` is set, a value that most groups share is left out of their labels. In an ablation, each label
    then names only what that group changes.
    """
    name = key.removeprefix(_CHOICE_PREFIX)
    values = [group.settings.get(key) for group in groups]
    omitted_value = None if always_show else _majority_value(values)
    for group, value in zip(groups, values, strict=True):
        if value is not None:
            group.varied_settings[name] = value
        if value != omitted_value:
            group.label_settings[name] = "null" if value is None else value


def _majority_value(values: list[Any]) -> Any:
    """Return the value that makes up more than half of `values`, or None if there is none."""
    for value in values:
        if 2 * values.count(value) > len(values):
            return value
    return None


def _table_order(group: RunGroup) -> tuple[str, list[tuple[float, str]], bool]:
    """Return a key that sorts run groups by strategy, then by their labels' values, with the main read-out first."""
    return group.strategy, [value_sort_key(value) for value in group.label_settings.values()], not group.is_main


def value_sort_key(value: Any) -> tuple[float, str]:
    """Return a key that sorts numbers by size and other values as text, so that a mix of both can be sorted."""
    if isinstance(value, int | float):
        return value, ""
    return 0, str(value)


def apply_custom_names(comparisons: list[ComparisonGroup], names: Mapping[str, str], paper_names: bool = False) -> None:
    """Give run groups the names that the user chose with `--name OLD NEW`.

    Args:
        comparisons: The comparison groups whose run groups are renamed in place.
        names: The new names, by a strategy or by a run group's label. Renaming a run group also renames the groups
            of its extra read-outs.
        paper_names: Whether to write all other names as papers do.

    Raises:
        UserError: If an old name is neither a strategy nor a label.
    """
    groups = [group for comparison in comparisons for group in comparison.run_groups]
    labels = [group.label for group in groups]
    unknown_names = set(names) - set(labels) - {group.strategy for group in groups}
    if unknown_names:
        raise UserError(
            f"--name {min(unknown_names)}: no strategy or run group has that name. "
            f"The run groups are: {'; '.join(dict.fromkeys(labels))}."
        )

    for group, label in zip(groups, labels, strict=True):
        group.uses_paper_names = paper_names
        main_label = label.removesuffix(f" [{group.readout}]")
        group.custom_strategy_name = names.get(group.strategy)
        if label != group.strategy and label in names:
            group.custom_label = names[label]
        elif main_label != group.strategy and main_label in names:
            group.custom_label = names[main_label] + group.readout_suffix(group.readout)


def title_comparison_groups(comparisons: list[ComparisonGroup]) -> list[str]:
    """Set each comparison group's title, and return notes that tell the reader why the groups are kept apart."""
    notes_by_topic = {}
    for comparison in comparisons:
        benchmark = comparison.protocol["benchmark"]
        protocols = [other.protocol for other in comparisons if other.protocol["benchmark"] == benchmark]
        keys = [key for key in differing_keys(protocols) if key != TASK_AWARE_KEY]
        details = [
            f"{key}={format_setting(comparison.protocol.get(key))}" for key in keys if key in comparison.protocol
        ]
        if comparison.protocol.get("data.validation"):
            details.append("validation examples")
        if comparison.protocol.get(TASK_AWARE_KEY):
            details.append("task-incremental")
        comparison.title = f"{benchmark} ({', '.join(details)})" if details else benchmark

        if keys:
            notes_by_topic[benchmark] = (
                f"The runs on {benchmark} differ in {', '.join(keys)}, so they are reported separately."
            )
        if comparison.is_sample:
            notes_by_topic["sample"] = (
                f"{benchmark} uses a SAMPLE of 5,000 digits, so its results cannot be compared with a paper's."
            )
    if len({comparison.protocol["benchmark"] for comparison in comparisons}) > 1:
        notes_by_topic["benchmarks"] = "Runs on different benchmarks are reported separately."
    return list(notes_by_topic.values())


def differing_keys(all_settings: list[FlatConfig]) -> list[str]:
    """Return the keys whose value is not the same in all of these dictionaries, in alphabetical order."""
    keys = set()
    for first, second in pairwise(all_settings):
        keys |= {key for key in first | second if first.get(key) != second.get(key)}
    return sorted(keys)
