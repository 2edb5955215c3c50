"""Warn when compared run groups differ in a way that their labels do not show, such as the size of the memory."""

from collections import defaultdict
from collections.abc import Iterator

from mindgap.report.groups import ComparisonGroup, RunGroup, format_setting
from mindgap.report.labels import differing_keys
from mindgap.store.identity import FlatConfig, is_under_any
from mindgap.support.console import format_list

# No strategy changes these settings, so a reader assumes that they are equal unless a label says otherwise.
_CONDITIONS = (
    "model",
    "init_weights",
    "freeze",
    "batch_size",
    "replay_size",
    "memory",
    "memory_size",
    "repeats",
    "augment",
    "mask_unseen",
    "one_mean",
    "loss_weights",
    "reset_optimizer",
    "precision",
)


def describe_confounds(comparison: ComparisonGroup) -> Iterator[str]:
    """Yield a note for each condition that differs between run groups whose labels do not mention it."""
    groups = comparison.main_groups
    for condition in _CONDITIONS:
        unlabelled_groups = [group for group in groups if not _settings_under(condition, group.label_settings)]
        if not _differences_in(condition, unlabelled_groups):
            continue
        keys = _differences_in(condition, groups)
        labels_by_overrides = defaultdict(list)
        for group in groups:
            overrides = " ".join(_format_override(key, group) for key in keys)
            labels_by_overrides[overrides].append(group.label)
        details = " ".join(
            f"With {overrides}: {format_list(labels)}." for overrides, labels in labels_by_overrides.items()
        )
        yield f"On {comparison.title}, the run groups also differ in {condition}, which can affect results. {details}"


def describe_unequal_averaging(comparison: ComparisonGroup) -> list[str]:
    """Return sentences which say that only some run groups are scored with averaged weights, or none if all are alike.

    Averaging smooths over a brief drop whatever the training method, so it must not pass for that method's merit.
    """
    groups = [group for group in comparison.main_groups if group.complete_runs]
    averaged = [group.label for group in groups if group.is_averaged]
    live = [group.label for group in groups if not group.is_averaged]
    if not averaged or not live:
        return []
    kind = "separately served weights" if comparison.is_own_loop else "averaged weights"  # a Watcher serves any module
    return [
        f"This compares {kind} ({format_list(averaged)}) with live ones, which are the weights being "
        f"trained ({format_list(live)}). Averaging alone can smooth over much of a drop."
    ]


def describe_late_class_means(comparisons: list[ComparisonGroup]) -> list[str]:
    """Return a sentence on any methods that cannot predict a class before its task has ended.

    Their old tasks have no new rivals for most of a task, so a small drop says little about their training.
    """
    effect = "a new class has no mean, and cannot be predicted, before then. That hides a drop during the task."
    sentences = []
    for comparison in comparisons:
        protocol = comparison.protocol
        if protocol.get("benchmark.blur") or protocol.get("benchmark.cut") not in ("class", "auto", "given"):
            continue  # Every class is there from the first task on.
        for group in comparison.main_groups:
            if group.readout not in ("ncm", "ema_ncm"):
                continue
            memory = str(group.settings.get("memory._target_", "mindgap."))
            if not memory.startswith("mindgap."):  # A report cannot know when a user's own memory fills.
                sentences.append(f"If the memory of {group.strategy_name} fills only when a task ends, {effect}")
            elif memory.endswith((".Herding", ".Finished")):
                sentences.append(f"The memory of {group.strategy_name} fills only when a task ends, so {effect}")
    return list(dict.fromkeys(sentences))


def _differences_in(condition: str, groups: list[RunGroup]) -> list[str]:
    """Return the keys under `condition`, such as "model.hidden" under "model", in which the groups differ."""
    return differing_keys([_settings_under(condition, group.settings) for group in groups])


def _settings_under(root: str, settings: FlatConfig) -> FlatConfig:
    """Return the setting named `root` and those whose key starts with `root` and a dot."""
    return {key: value for key, value in settings.items() if is_under_any(key, (root,))}


def _format_override(key: str, group: RunGroup) -> str:
    """Return a setting as one would type it, such as `memory_size=50`.

    A built-in component is given by its short name, as in `memory=balanced`, instead of its `_target_`.
    """
    value = group.settings.get(key)
    if key.endswith("._target_") and str(value).startswith("mindgap.methods."):
        component = key.removesuffix("._target_")
        return f"{component}={group.settings.get(f'choices.{component}')}"
    return f"{key}={format_setting(value)}"
