"""The two kinds of group that a report sorts runs into: run groups and comparison groups."""

from dataclasses import dataclass, field
from typing import Any

from mindgap.metrics.drops import list_recovery_times
from mindgap.metrics.history import Curves
from mindgap.metrics.statistics import Estimate, mean_and_spread
from mindgap.report.runs import FoundRun
from mindgap.store.identity import FlatConfig
from mindgap.store.summary import OWN_LOOP, has_accuracy, minima_in_words

# The suffix of a benchmark's name when it ran on the small offline sample of MNIST instead of the full data set.
SAMPLE_SUFFIX = "_sample"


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
        label_settings: The settings that the label shows.
        custom_label: The user's replacement for the whole label.
        custom_strategy_name: The user's replacement for the strategy's name in the label.
    """

    strategy: str
    readout: str
    settings: FlatConfig
    is_main: bool
    runs: list[FoundRun] = field(default_factory=list)
    varied_settings: FlatConfig = field(default_factory=dict)
    label_settings: FlatConfig = field(default_factory=dict)
    custom_label: str | None = None
    custom_strategy_name: str | None = None

    @property
    def label(self) -> str:
        """The group's name in tables and figures, such as "lpr lr=0.5", or "er [ema]" for an extra read-out."""
        if self.custom_label:
            return self.custom_label
        words = [self.custom_strategy_name or self.strategy]
        words += [f"{key}={value}" for key, value in self.label_settings.items()]
        if not self.is_main:
            words.append(f"[{self.readout}]")
        return " ".join(words)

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

        None stands for a task that had not recovered when the new task ended.

        Args:
            task_index: Count only this earlier task. The first task is 0.
            switch_index: Count only this switch. The first switch is 0.
        """
        times = []
        for run in self.complete_runs:
            times += list_recovery_times(run.summary["by_readout"][self.readout], task_index, switch_index)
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
    """

    protocol: FlatConfig
    run_groups: list[RunGroup]
    title: str = ""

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
