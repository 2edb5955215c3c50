"""The two kinds of group that a report sorts runs into: run groups and comparison groups."""

from dataclasses import dataclass, field
from typing import Any

from mindgap.metrics.drops import list_recovery_times
from mindgap.metrics.history import LIVE, Curves
from mindgap.metrics.statistics import Estimate, mean_and_spread
from mindgap.report.paper_names import paper_readout_suffix, paper_setting_name, paper_strategy_name
from mindgap.report.runs import FoundRun
from mindgap.store.identity import FlatConfig
from mindgap.store.summary import OWN_LOOP, has_accuracy, minima_in_words
from mindgap.store.tuning import Tuning

# The suffix of a benchmark's name when it ran on the small offline sample of MNIST instead of the full data set.
SAMPLE_SUFFIX = "_sample"
# A comparison group has this key in its protocol if its read-outs are told each test example's task.
TASK_AWARE_KEY = "task_aware"


def format_setting(value: Any) -> str:
    """Return a setting's value as one types it on the command line, such as `[teacher]`, `true` or `null`."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{','.join(format_setting(item) for item in value)}]"
    return str(value)


def _join_as_typed(name: str, settings: FlatConfig) -> str:
    """Return a name followed by settings as one types them, such as "er lr=0.1 parts=[teacher]"."""
    return " ".join([name, *(f"{key}={format_setting(value)}" for key, value in settings.items())])


@dataclass(eq=False)
class RunGroup:
    """Runs that differ only in their seed, as scored by one read-out. It is one row of a report's main table.

    A read-out is a way to predict, such as the live network's head or its averaged weights. A run that records
    several read-outs belongs to one run group for each.

    Attributes:
        strategy: The name of the training strategy.
        readout: The name of the read-out.
        settings: The settings that the runs share, by dotted key, except those in the comparison group's protocol.
        is_main: Whether the strategy predicts with this read-out, rather than recording it as an extra.
        runs: One run for each seed, including those that collapsed or diverged.
        varied_settings: The settings that tell this group from the others in its comparison group.
        label_settings: The settings that the label needs, to tell the group from the others.
        chosen_settings: Further settings that the label shows, because the user chose them for only some groups.
        custom_label: The user's replacement for the whole label.
        custom_strategy_name: The user's replacement for the strategy's name in the label.
        uses_paper_names: Whether the label is written as in a paper, and not as on the command line.
    """

    strategy: str
    readout: str
    settings: FlatConfig
    is_main: bool
    runs: list[FoundRun] = field(default_factory=list)
    varied_settings: FlatConfig = field(default_factory=dict)
    label_settings: FlatConfig = field(default_factory=dict)
    chosen_settings: FlatConfig = field(default_factory=dict)
    custom_label: str | None = None
    custom_strategy_name: str | None = None
    uses_paper_names: bool = False

    @property
    def label(self) -> str:
        """The group's one name in all text, tables and figures, such as "lpr lr=0.5".

        An extra read-out is marked, as in "er [ema]".
        """
        if self.custom_label:
            return self.custom_label
        name = self.name_with(self.shown_settings)
        return name if self.is_main else name + self.readout_suffix(self.readout)

    @property
    def label_with_failures(self) -> str:
        """The label, with the number of the group's runs that collapsed or diverged if there are any."""
        if self.failure_count:
            return f"{self.label} ({self.failure_count} of {len(self.runs)} runs failed)"
        return self.label

    @property
    def live_label(self) -> str:
        """For a main group, the name of its runs' live network in a legend."""
        name = self.label + self.readout_suffix(LIVE)
        return name if self.uses_paper_names else f"{name} (live)"

    @property
    def shown_settings(self) -> FlatConfig:
        """All the settings in the label."""
        return self.label_settings | self.chosen_settings

    @property
    def strategy_name(self) -> str:
        """The strategy's name, as the label has it."""
        if self.custom_strategy_name:
            return self.custom_strategy_name
        return paper_strategy_name(self.strategy) if self.uses_paper_names else self.strategy

    def name_with(self, settings: FlatConfig) -> str:
        """Return the strategy's name with these settings, in the style of the label."""
        if not self.uses_paper_names or not settings:
            return _join_as_typed(self.strategy_name, settings)
        phrases = [
            f"{paper_setting_name(key, self.strategy)} = {format_setting(value)}" for key, value in settings.items()
        ]
        return f"{self.strategy_name} ({', '.join(phrases)})"

    def typed_names(self) -> list[str]:
        """Return the names by which `--baseline` finds the group, however it is renamed."""
        return [_join_as_typed(self.strategy, settings) for settings in ({}, self.label_settings, self.shown_settings)]

    def readout_suffix(self, readout: str) -> str:
        """Return the end of a label that marks an extra read-out."""
        return paper_readout_suffix(self.strategy, readout) if self.uses_paper_names else f" [{readout}]"

    @property
    def is_averaged(self) -> bool:
        """Whether the group's read-out predicts with a moving average of the weights.

        A Watcher's "served" model counts as one, because it is usually a Stabilizer's average.
        """
        has_averaged_name = self.readout in ("ema", "ema_ncm", "served")
        return has_averaged_name or bool(self.settings.get(f"readouts.{self.readout}.averaged"))

    @property
    def is_task_aware(self) -> bool:
        """Whether the group's read-out is told each test example's task."""
        return bool(self.settings.get(f"readouts.{self.readout}.task_aware"))

    @property
    def tuning(self) -> Tuning | None:
        """How `mindgap tune` chose the group's settings, or None if it did not choose them for this read-out."""
        return next((run.tuning for run in self.runs if run.tuning and run.summary["readout"] == self.readout), None)

    @property
    def complete_runs(self) -> list[FoundRun]:
        """The runs that neither collapsed nor diverged, which are the ones that the group's metrics come from.

        A collapsed network has no accuracy to lose, so its small drop would make the group look better than it is.
        """
        return [run for run in self.runs if run.status == "complete"]

    @property
    def failure_count(self) -> int:
        """The number of runs that collapsed or diverged."""
        return len(self.runs) - len(self.complete_runs)

    def has_numeric_settings(self, *keys: str) -> bool:
        """Return whether the group has all of these settings, each with a number as its value."""
        return all(isinstance(self.settings.get(key), int | float) for key in keys)

    def curves(self, readout: str | None = None) -> list[Curves]:
        """Return the accuracy curves of each complete run that has a history, by default for the group's read-out."""
        return [run.curves[readout or self.readout] for run in self.complete_runs if run.curves]

    def task_names(self) -> list[str]:
        """Return the tasks' names, or an empty list if they depend on the seed, as the classes of a task can."""
        names = self.runs[0].summary["task_names"]
        if all(run.summary["task_names"] == names for run in self.runs):
            return names
        return []

    def run_metrics(self, run: FoundRun) -> dict[str, Any]:
        """Return one run's metrics for the group's read-out, with its training time under the key "seconds"."""
        training_seconds = run.summary.get("seconds", {}).get("training")
        return {**run.summary["by_readout"][self.readout], "seconds": training_seconds}

    def values_by_seed(self, metric: str) -> dict[int, float]:
        """Return a metric's value in each complete run in which it is defined."""
        values = {run.summary["seed"]: self.run_metrics(run)[metric] for run in self.complete_runs}
        return {seed: value for seed, value in values.items() if value is not None}

    def has_metric(self, metric: str) -> bool:
        """Return whether a metric is defined in at least one complete run."""
        return bool(self.values_by_seed(metric))

    def estimate(self, metric: str, spread: str = "sd") -> Estimate:
        """Return a metric's mean over the complete runs, its spread ("sd" or "sem") and the number of runs."""
        return mean_and_spread(list(self.values_by_seed(metric).values()), spread)

    def mean(self, metric: str) -> float:
        """Return a metric's mean over the complete runs, or NaN if none has it."""
        return self.estimate(metric).mean

    def pooled_gaps(self) -> list[float]:
        """Return the stability gap at every switch of every complete run. The LPR thesis pools its gaps like this."""
        gaps = [gap for run in self.complete_runs for gap in self.run_metrics(run)["gap_per_switch"]]
        return [gap for gap in gaps if gap is not None]

    def recovery_times(self, task_index: int | None = None, switch_index: int | None = None) -> list[int | None]:
        """Return the steps that an earlier task took to recover, for each complete run, switch and earlier task.

        None stands for a task that had not recovered when the new task ended. A task that was already forgotten at a
        switch has no recovery time for that switch.

        Args:
            task_index: Count only this earlier task. The first task is 0.
            switch_index: Count only this switch. The first switch is 0.
        """
        times = []
        for run in self.complete_runs:
            metrics = run.summary["by_readout"][self.readout]
            times += list_recovery_times(metrics, task_index, switch_index, run.curves.get(self.readout))
        return times

    def final_accuracies_of_all_runs(self) -> list[float]:
        """Return every run's final accuracy, counting a collapsed run as it ended and a diverged run at chance."""
        accuracies = []
        for run in self.runs:
            final_accuracy = self.run_metrics(run)["final_acc"]
            classes = run.summary.get("classes", ())
            if final_accuracy is not None:
                accuracies.append(final_accuracy)
            elif classes:
                accuracies.append(100 / len(classes))
        return accuracies


@dataclass(eq=False)
class ComparisonGroup:
    """Run groups that can be compared, because they have the same data, tasks and evaluation schedule.

    Each comparison group gets its own verdict, tables and figures.

    Attributes:
        protocol: The settings that describe the data, the tasks and the evaluation schedule, by dotted key.
        run_groups: The run groups, in the order of a table's rows.
        title: The benchmark's name, with whatever tells this group from others on the same benchmark.
        shared_settings: The settings that the user chose and that all runs have, unless a label says otherwise.
    """

    protocol: FlatConfig
    run_groups: list[RunGroup]
    title: str = ""
    shared_settings: FlatConfig = field(default_factory=dict)

    @property
    def main_groups(self) -> list[RunGroup]:
        """The run groups whose read-out is the one that their strategy predicts with."""
        return [group for group in self.run_groups if group.is_main]

    @property
    def runs(self) -> list[FoundRun]:
        """The runs of all run groups. A run appears once for each of its read-outs."""
        return [run for group in self.run_groups for run in group.runs]

    @property
    def is_own_loop(self) -> bool:
        """Whether a `Watcher` recorded the runs in the user's own training loop."""
        return self.protocol["benchmark"] == OWN_LOOP

    @property
    def is_sample(self) -> bool:
        """Whether the runs used the small offline sample of MNIST instead of the full data set."""
        return self.protocol["benchmark"].endswith(SAMPLE_SUFFIX)

    @property
    def has_accuracy(self) -> bool:
        """Whether all runs measured accuracy, which a regression model does not."""
        return all(has_accuracy(run.summary) for run in self.runs)

    def has_metric(self, metric: str) -> bool:
        """Return whether a metric is defined in at least one run group."""
        return any(group.has_metric(metric) for group in self.run_groups)

    def minima_in_words(self) -> str:
        """Return a sentence on how the lowest accuracies were found: at every step, by search or on a schedule."""
        return minima_in_words([run.summary for run in self.runs])

    def describe_shared_settings(self) -> list[str]:
        """Return a sentence that lists the settings which the user chose for all runs, or none if there are none."""
        if not self.shared_settings:
            return []
        settings = " ".join(f"{key}={format_setting(value)}" for key, value in self.shared_settings.items())
        if any(key in group.shown_settings for group in self.run_groups for key in self.shared_settings):
            return [f"Unless its label says otherwise, every run has {settings}."]
        return [f"Every run has {settings}."]
