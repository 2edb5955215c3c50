"""Find chains of updates: a first model, and the runs of `mindgap update` that descend from it.

Each run stores the ids of its ancestors, so a chain is known even if some of its folders were deleted.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mindgap.report.runs import FoundRun
from mindgap.store.verdict import read_verdict
from mindgap.support.errors import UserError


@dataclass(frozen=True, eq=False)
class ChainNode:
    """One model in a chain: the first one, or the result of an update.

    Attributes:
        number: How many updates led to this model. It is 0 for the first model.
        name: The name of the newest task that the model has learned.
        run: The run that made the model, or None if its folder was not found.
        parent: The run that the update started from, or None if there is none or its folder was not found.
        on_main_line: Whether this is the chain's newest model or one of its ancestors. The other nodes are attempts
            that were abandoned.
        accuracies: The model's accuracy on each task, in percent. Empty if unknown.
    """

    number: int
    name: str
    run: FoundRun | None
    parent: FoundRun | None
    on_main_line: bool
    accuracies: list[float | None]


@dataclass(frozen=True, eq=False)
class Chain:
    """A first model and all updates that descend from it.

    Attributes:
        nodes: The models, oldest first. Among those with the same number, the one on the main line comes first.
    """

    nodes: list[ChainNode]

    @property
    def main_line(self) -> list[ChainNode]:
        """The models from the first to the newest, without the abandoned attempts."""
        return [node for node in self.nodes if node.on_main_line]

    @property
    def runs(self) -> list[FoundRun]:
        """The runs whose folders were found."""
        return [node.run for node in self.nodes if node.run]

    @property
    def title(self) -> str:
        """The chain's heading in a report."""
        return f"Updates from {self.main_line[0].name} to {self.main_line[-1].name}"


def ancestor_ids(run: FoundRun) -> list[str]:
    """Return the ids of the runs that `run` descends from, oldest first. Only `mindgap update` sets them."""
    return run.summary.get("lineage", [])


def find_chains(runs: Iterable[FoundRun]) -> list[Chain]:
    """Return a chain for each first model that has updates, the longest first. Copies of a folder count once."""
    runs_by_id = {run.summary["id"]: run for run in runs if "id" in run.summary}
    updates_by_first_model = defaultdict(list)
    for run in runs_by_id.values():
        ancestors = ancestor_ids(run)
        if ancestors:
            updates_by_first_model[ancestors[0]].append(run)
    chains = [_build_chain(updates, runs_by_id) for updates in updates_by_first_model.values()]
    return sorted(chains, key=lambda chain: -len(chain.main_line))


def _build_chain(updates: list[FoundRun], runs_by_id: dict[str, FoundRun]) -> Chain:
    """Arrange the updates of one first model into a main line and abandoned attempts."""
    nodes = _main_line_to(_choose_newest(updates, runs_by_id), runs_by_id)
    main_line_runs = [node.run for node in nodes]
    abandoned_runs = [run for run in updates if run not in main_line_runs]
    for run in sorted(abandoned_runs, key=lambda run: run.path):
        ancestors = ancestor_ids(run)
        node = ChainNode(
            number=len(ancestors),
            name=run.summary["task_names"][-1],
            run=run,
            parent=runs_by_id.get(ancestors[-1]),
            on_main_line=False,
            accuracies=_final_accuracies(run),
        )
        nodes.append(node)
    return Chain(sorted(nodes, key=lambda node: node.number))


def _choose_newest(updates: list[FoundRun], runs_by_id: dict[str, FoundRun]) -> FoundRun:
    """Return the update that ends the main line.

    One that did not diverge is preferred, then the one with the most ancestors, then the one whose line has the fewest
    models that did not pass their check, and then the one that was written last.
    """
    rejected_ids = {run_id for run_id, run in runs_by_id.items() if _did_not_pass_check(run)}

    def preference(run: FoundRun) -> tuple[bool, int, int, float]:
        rejected_count = len(rejected_ids & {*ancestor_ids(run), run.summary["id"]})
        modified_time = (run.path / "summary.json").stat().st_mtime
        return run.status != "diverged", len(ancestor_ids(run)), -rejected_count, modified_time

    return max(updates, key=preference)


def _did_not_pass_check(run: FoundRun) -> bool:
    """Return whether a run was checked, and did not pass."""
    try:
        last_check = read_verdict(run.path)
    except UserError:  # The timeline reports a damaged verdict.
        return False
    return last_check is not None and not last_check.passed


def _main_line_to(newest: FoundRun, runs_by_id: dict[str, FoundRun]) -> list[ChainNode]:
    """Return a node for each ancestor of `newest` and for `newest` itself, even where the folder is missing."""
    ids = [*ancestor_ids(newest), newest.summary["id"]]
    names = newest.summary["task_names"][-len(ids) :]  # each update adds one task
    runs = [runs_by_id.get(run_id) for run_id in ids]
    parents = [None, *runs[:-1]]
    children = [*runs[1:], None]
    nodes = []
    for number, (name, run, parent, child) in enumerate(zip(names, runs, parents, children, strict=False)):
        accuracies = _final_accuracies(run) if run else _accuracies_before(child)
        nodes.append(ChainNode(number, name, run, parent, on_main_line=True, accuracies=accuracies))
    return nodes


def _final_accuracies(run: FoundRun) -> list[float | None]:
    """Return each task's accuracy at the end of a run. Empty if the run diverged."""
    return run.summary["metrics"]["final_acc_per_task"] or []


def _accuracies_before(update: FoundRun | None) -> list[float | None]:
    """Return the accuracies of the model that an update started from, which it measures before it trains."""
    if update is None:
        return []
    task_end_accuracies = update.summary["metrics"]["task_end_acc"] or []
    return task_end_accuracies[:-1]  # the last one is of the update's new task
