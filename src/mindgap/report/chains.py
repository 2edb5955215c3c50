"""Chains of updates. Each run names its ancestors, so a chain is known even where their folders are gone."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mindgap.report.runs import FoundRun


@dataclass(frozen=True, eq=False)
class ChainNode:
    """One model of a chain: the one that it starts from, or an attempt at an update."""

    number: int  # of updates so far
    name: str
    run: FoundRun | None  # None if its folder was not found
    parent: FoundRun | None
    in_line: bool  # whether the chain's newest model descends from it
    accuracy: list[float | None]  # of each task at its end; empty if unknown


@dataclass(frozen=True, eq=False)
class Chain:
    weeks: list[ChainNode]  # by number, the one in line first

    @property
    def line(self) -> list[ChainNode]:
        return [week for week in self.weeks if week.in_line]

    @property
    def runs(self) -> list[FoundRun]:
        return [week.run for week in self.weeks if week.run]

    @property
    def title(self) -> str:
        return f"Updates from {self.line[0].name} to {self.line[-1].name}"


def lineage(run: FoundRun) -> list[str]:
    return run.summary.get("lineage", [])


def find_chains(runs: Iterable[FoundRun]) -> list[Chain]:
    """One for each run that updates started from, the longest first. Copies of a folder count once."""
    by_id = {run.summary["id"]: run for run in runs if "id" in run.summary}
    updates = defaultdict(list)
    for run in filter(lineage, by_id.values()):
        updates[lineage(run)[0]].append(run)
    return sorted((_chain(members, by_id) for members in updates.values()), key=lambda chain: -len(chain.line))


def _chain(updates: list[FoundRun], by_id: dict[str, FoundRun]) -> Chain:
    def recency(run: FoundRun) -> tuple[bool, int, float]:
        return run.status != "diverged", len(lineage(run)), (run.path / "summary.json").stat().st_mtime

    newest = max(updates, key=recency)
    ids = [*lineage(newest), newest.summary["id"]]
    names = newest.summary["task_names"][-len(ids) :]  # each update adds one task
    line = [by_id.get(own) for own in ids]
    weeks = []
    for number, (name, run, parent, child) in enumerate(
        zip(names, line, [None, *line], [*line[1:], None], strict=False)
    ):
        weeks.append(ChainNode(number, name, run, parent, True, _at_end(run) if run else _at_start(child)))
    for run in sorted((run for run in updates if run not in line), key=lambda run: run.path):
        name, parent = run.summary["task_names"][-1], by_id.get(lineage(run)[-1])
        weeks.append(ChainNode(len(lineage(run)), name, run, parent, False, _at_end(run)))
    return Chain(sorted(weeks, key=lambda week: week.number))


def _at_end(run: FoundRun) -> list[float | None]:
    return run.summary["metrics"]["final_acc_per_task"] or []


def _at_start(update: FoundRun | None) -> list[float | None]:
    """An update begins by scoring the model that it was given."""
    return (update.summary["metrics"]["task_end_acc"] or [])[:-1] if update else []
