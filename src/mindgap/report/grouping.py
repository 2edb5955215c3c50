"""Working out what varies: runs that differ only in their seed form a setting, and comparable settings a block."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from mindgap.metrics.history import LIVE, Curves
from mindgap.metrics.statistics import Estimate, estimate
from mindgap.report.runs import LOGGED, FoundRun
from mindgap.store.identity import IN_NAME, INCIDENTAL, Flat, digest, flatten, identity, under
from mindgap.store.summary import OWN_LOOP, Summary, has_accuracy, minima_in_words
from mindgap.support.console import listed
from mindgap.support.errors import UserError

_PROTOCOL = ("benchmark", "data", "eval", "steps", "looks")
# What the runs of a setting may differ in, although their identities do: a report gives each of these its own place.
_SHOWN_APART: tuple[str, ...] = (
    "seed",
    "strategy",
    "choices.strategy",
    "readouts",
    "choices.readouts",
    "average_decay",
)
_SHOWN_APART += ("choices.benchmark", "tasks")
_INPUT_NAMES = {"fingerprints.data": "data", "fingerprints.user_code": "your_code", "fingerprints.init": "init_weights"}
# A run of one of these also is a run of the other, since they train alike.
_ALIASES = {("ncm", LIVE): "er", ("er", "ncm"): "ncm"}
_AVERAGED_ALIASES = {("ncm", "ema"): "er", ("er", "ema_ncm"): "ncm"}
_TAKEN = ("benchmark", "data", "steps", "looks", "setting", "strategy", "readout", "status", "run", "n", "task")
# No strategy sets these, so a reader takes them to be equal.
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


@dataclass(eq=False)
class RunGroup:
    strategy: str
    readout: str
    values: Flat
    main: bool  # whether the strategy predicts with this read-out
    runs: list[FoundRun] = field(default_factory=list)
    varied: Flat = field(default_factory=dict)  # the values that tell it from the block's other settings
    shown: Flat = field(default_factory=dict)  # those that its label needs
    name: str | None = None  # the user's own, in place of the label
    strategy_name: str | None = None  # the user's own, in place of the label's first word

    @property
    def label(self) -> str:
        words = [self.strategy_name or self.strategy, *(f"{key}={value}" for key, value in self.shown.items())]
        return self.name or " ".join(words) + ("" if self.main else f" [{self.readout}]")

    @property
    def complete(self) -> list[FoundRun]:
        """A collapsed network has nothing to lose, so its gap would flatter the setting."""
        return [run for run in self.runs if run.status == "complete"]

    @property
    def failures(self) -> int:
        return len(self.runs) - len(self.complete)

    def curves(self, readout: str | None = None) -> list[Curves]:
        return [run.curves[readout or self.readout] for run in self.complete if run.curves]

    def task_names(self) -> list[str]:
        """Empty if they depend on the seed, as the classes of a task can."""
        first, *others = (run.summary["task_names"] for run in self.runs)
        return first if all(names == first for names in others) else []

    def metrics(self, run: FoundRun) -> dict[str, Any]:
        return {**run.summary["by_readout"][self.readout], "seconds": run.summary.get("seconds", {}).get("training")}

    def by_seed(self, metric: str) -> dict[int, float]:
        values = {run.summary["seed"]: self.metrics(run)[metric] for run in self.complete}
        return {seed: value for seed, value in values.items() if value is not None}

    def estimate(self, metric: str, spread: str = "sd") -> Estimate:
        return estimate(list(self.by_seed(metric).values()), spread)

    def mean(self, metric: str) -> float:
        return self.estimate(metric).mean

    def pooled_gaps(self) -> list[float]:
        """One for each switch and seed, as in the thesis."""
        return [gap for run in self.complete for gap in self.metrics(run)["gap_per_switch"] if gap is not None]

    def final_with_failures(self) -> list[float]:
        """Diverged runs count at chance, and collapsed ones as they ended."""
        finals = ((self.metrics(run)["final_acc"], run.summary.get("classes", ())) for run in self.runs)
        return [
            100 / len(classes) if final is None else final for final, classes in finals if final is not None or classes
        ]


@dataclass(eq=False)
class ComparisonGroup:
    """Settings with the same data, tasks and evaluation schedule."""

    protocol: Flat
    settings: list[RunGroup]
    title: str = ""

    @property
    def main(self) -> list[RunGroup]:
        return [setting for setting in self.settings if setting.main]

    @property
    def is_own_loop(self) -> bool:
        return self.protocol["benchmark"] == OWN_LOOP

    @property
    def has_accuracy(self) -> bool:
        return all(has_accuracy(run.summary) for setting in self.settings for run in setting.runs)

    def minima_in_words(self) -> str:
        return minima_in_words([run.summary for setting in self.settings for run in setting.runs])


def group(runs: Iterable[FoundRun]) -> tuple[list[ComparisonGroup], list[str]]:
    """The blocks, and notes on what was not pooled and why."""
    blocks: dict[str, ComparisonGroup] = {}
    known: dict[str, RunGroup] = {}
    repeated: set[FoundRun] = set()
    for run in sorted((run for run in runs if run.summary), key=lambda run: run.summary["seed"]):
        protocol, values = _describe(run.summary)
        block = blocks.setdefault(digest(protocol), ComparisonGroup(protocol, []))
        for readout in run.summary["by_readout"]:
            new = _setting(run.summary, readout, values)
            setting = known.setdefault(digest([protocol, new.strategy, readout, new.values], 32), new)
            if setting is new:
                block.settings.append(setting)
            setting.main |= new.main
            if all(other.summary["seed"] != run.summary["seed"] for other in setting.runs):
                setting.runs.append(run)
            elif readout == run.summary["readout"]:
                repeated.add(run)
    for block in blocks.values():
        _name_settings(block.settings)
    notes = _name_blocks(list(blocks.values()))
    notes += [f"{run.path.name} repeats the settings and seed of another run, and counts once." for run in repeated]
    return list(blocks.values()), notes


def rename(blocks: list[ComparisonGroup], names: Mapping[str, str]) -> None:
    """`names` are by a setting's label, which its other read-outs follow, or by a strategy."""
    labels = [(setting, setting.label) for block in blocks for setting in block.settings]
    if unknown := names.keys() - {own for setting, label in labels for own in (label, setting.strategy)}:
        known = "; ".join(dict.fromkeys(label for _, label in labels))
        raise UserError(f"--name {min(unknown)}: there is no such setting or strategy. The settings are: {known}.")
    for setting, label in labels:
        of_main, suffix = label.removesuffix(f" [{setting.readout}]"), f" [{setting.readout}]" * (not setting.main)
        setting.strategy_name = names.get(setting.strategy)
        if label != setting.strategy and label in names:
            setting.name = names[label]
        elif of_main != setting.strategy and of_main in names:
            setting.name = names[of_main] + suffix


def _describe(summary: Summary) -> tuple[Flat, Flat]:
    own = {key: value for key, value in identity(summary).items() if not under(key, _SHOWN_APART)}
    if summary["benchmark"] == OWN_LOOP:
        config, apart = flatten(summary["config"]), ("seed", *INCIDENTAL)
        own |= {k: v for k, v in config.items() if k not in own and v is not None and not under(k, apart)}
        own = {f"config.{key}" if key in _TAKEN else key: value for key, value in own.items()}
    if fault := own.pop("fingerprints.fault", None):  # a sentence, which the report gives apart from the labels
        own["old_fault"] = digest(fault, length=6)
    values = {_INPUT_NAMES.get(key, key): value for key, value in own.items()}
    values |= {"benchmark": summary["benchmark"], "steps": summary["steps"]}
    values |= {"looks": digest(summary["looks"])} if "looks" in summary else {}
    protocol = {key: value for key, value in values.items() if under(key.removeprefix("config."), _PROTOCOL)}
    return protocol, {key: value for key, value in values.items() if key not in protocol}


def _setting(summary: Summary, readout: str, values: Flat) -> RunGroup:
    if summary["benchmark"] in (OWN_LOOP, LOGGED):
        return RunGroup(summary["strategy"], readout, values, readout == summary["readout"])
    node = summary["config"].get("readouts", {}).get(readout, {})
    own = {f"readouts.{readout}.{key}": value for key, value in node.items() if key != "_target_"}
    own |= {"average_decay": summary["config"].get("average_decay")} if node.get("averaged") else {}
    alias = _ALIASES.get((summary["strategy"], readout))
    main = bool(alias) or readout == summary["readout"]
    strategy = alias if main else _AVERAGED_ALIASES.get((summary["strategy"], readout))
    return RunGroup(strategy or summary["strategy"], readout, values | own, main)


def _name_settings(block: list[RunGroup]) -> None:
    """Show the papers' settings wherever they vary, and whatever else tells one strategy's settings apart."""
    usual = [key for key in IN_NAME if len({str(s.values[key]) for s in block if key in s.values}) > 1]
    alike = defaultdict(list)
    for setting in block:
        alike[setting.strategy, setting.readout].append(setting)
    for members in alike.values():
        others = sorted({key for setting in members for key in setting.values}, key=lambda key: (key.count("."), key))
        keys = usual + [key for key in others if key.startswith("choices.") and _distinct(members, [key]) > 1]
        for key in others:
            if _distinct(members, [*keys, key]) > _distinct(members, keys):
                keys.append(key)
        for key in keys:
            name, values = key.removeprefix("choices."), [setting.values.get(key) for setting in members]
            # What most settings share goes without saying, so an ablation names only what each one changes.
            implied = next((v for v in values if key not in usual and 2 * values.count(v) > len(values)), None)
            for setting, value in zip(members, values, strict=True):
                if value is not None:
                    setting.varied[name] = value
                if value != implied:
                    setting.shown[name] = "null" if value is None else value
    for setting in block:
        if sum(other.label == setting.label for other in block) > 1:  # one strategy, predicting in two ways
            for other in [other for other in block if other.label == setting.label]:
                other.shown["readout"] = other.readout
    block.sort(key=lambda s: (s.strategy, [sortable(value) for value in s.shown.values()], not s.main))


def _distinct(members: list[RunGroup], keys: list[str]) -> int:
    return len({str([setting.values.get(key) for key in keys]) for setting in members})


def sortable(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (0, str(value))


def _name_blocks(blocks: list[ComparisonGroup]) -> list[str]:
    notes = {}
    for block in blocks:
        name = block.protocol["benchmark"]
        keys = _differing([other.protocol for other in blocks if other.protocol["benchmark"] == name])
        details = [f"{key}={block.protocol.get(key)}" for key in keys]
        details += ["validation rows"] if block.protocol.get("data.validation") else []
        block.title = name + (f" ({', '.join(details)})" if details else "")
        if keys:
            notes[name] = f"Runs on {name} differ in {', '.join(keys)}, so they are neither pooled nor compared."
        if name.endswith("_sample"):
            notes["sample"] = f"{name} is a SAMPLE of 5,000 digits, not a paper's experiment."
    if len({block.protocol["benchmark"] for block in blocks}) > 1:
        notes["benchmarks"] = "Runs on different benchmarks are neither pooled nor compared."
    return list(notes.values())


def confounds(block: ComparisonGroup) -> Iterator[str]:
    """Notes on the conditions that differ between a block's settings, where no label says so."""
    settings = block.main
    for condition in _CONDITIONS:
        parts = [_only(condition, setting.values) for setting in settings]
        if _differing([part for part, s in zip(parts, settings, strict=True) if not _only(condition, s.shown)]):
            keys, labels = _differing(parts), defaultdict(list)
            for setting, part in zip(settings, parts, strict=True):
                labels[" ".join(_as_typed(key, part, setting) for key in keys)].append(setting.label)
            who_has_what = " ".join(f"With {values}: {listed(names)}." for values, names in labels.items())
            yield f"On {block.title}, the settings also differ in {condition}. {who_has_what}"


def _as_typed(key: str, part: Flat, setting: RunGroup) -> str:
    slot = key.removesuffix("._target_")
    is_named = slot != key and str(part.get(key)).startswith("mindgap.methods.")
    return f"{slot}={setting.values.get(f'choices.{slot}')}" if is_named else f"{key}={part.get(key, 'null')}"


def _only(root: str, values: Flat) -> Flat:
    return {key: value for key, value in values.items() if under(key, (root,))}


def _differing(flats: list[Flat]) -> list[str]:
    """The keys whose value is not the same in all."""
    return sorted({key for one, other in pairwise(flats) for key in one | other if one.get(key) != other.get(key)})
