"""A Watcher finds the bottom of a dip, in whatever form its test sets come."""

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import mindgap

INPUTS, LABELS = torch.arange(2000.0)[:, None] + 0.5, torch.ones(2000, dtype=torch.long)
SCORED = []
pytestmark = pytest.mark.usefixtures("no_figures")


class Threshold(torch.nn.Module):
    """Gets the examples below `level` wrong, and counts those that it is given."""

    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        SCORED.append(len(inputs))
        return torch.cat([torch.zeros_like(inputs), inputs - self.level], dim=1) / 100


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(INPUTS.split(500), LABELS.split(500), strict=True)


SOURCES = {
    "tensors": lambda: (INPUTS, LABELS),
    "mapping": lambda: {"inputs": INPUTS, "labels": LABELS},
    "batches": lambda: list(zip(INPUTS.split(300), LABELS.split(300), strict=True)),
    "numpy labels": lambda: (INPUTS, LABELS.numpy()),
    "batches with names": lambda: [
        {"inputs": part, "labels": LABELS[:500], "id": ["a"] * 500} for part in INPUTS.split(500)
    ],
    "loader": lambda: DataLoader(TensorDataset(INPUTS, LABELS), 500, shuffle=True),
    "loader that drops": lambda: DataLoader(
        TensorDataset(INPUTS.repeat(2, 1)[:2100], LABELS.repeat(2)[:2100]), 500, drop_last=True
    ),
}


def level_at(step):
    """Ten percent of the examples are lost for one step, and five for good at the first."""
    return 200 if step == 73 else 100 - step % 3 - step / 1000


def watch(source, folder="run", resume_at=None, **options):
    SCORED.clear()
    model = Threshold()
    watcher = mindgap.Watcher(model, [source, source], folder, every=1000, **options)
    watcher.end_task()
    for step in range(1, 101):
        model.level.data.fill_(level_at(step))
        watcher.step()
        if step == resume_at:
            torch.save(watcher.state_dict(), "state.pt")
            watcher = mindgap.Watcher(model, [source, source], f"{folder}-resumed", every=1000, **options)
            watcher.load_state_dict(torch.load("state.pt"))
    watcher.end_task()
    return watcher.summary


@pytest.mark.parametrize("form", SOURCES)
def test_a_dip_of_one_step_is_found_by_sampling(form):
    summary = watch(SOURCES[form]())
    assert summary["metrics"]["worst_drop"] == 10
    assert (summary["search"]["steps"], summary["search"]["stride"]) == ([73], 1)
    assert summary["search"]["share"] < 0.15
    assert sum(SCORED) < 0.17 * 100 * 4000  # with the evaluations before the first step


def test_it_goes_through_the_users_predict():
    summary = watch({"x": INPUTS, "y": LABELS}, predict=lambda model, batch: (model(batch["x"]), batch["y"]))
    assert (summary["metrics"]["worst_drop"], summary["search"]["steps"]) == (10, [73])


def test_a_served_model_has_its_own_minimum():
    summary = watch((INPUTS, LABELS), served=Threshold(), search_budget=None)
    assert [summary["by_readout"][name]["worst_drop"] for name in ("served", "head")] == [0, 10]


@pytest.mark.parametrize("options", [{"dense": 20}, {"search": False}])
def test_a_fixed_schedule_misses_it(options):
    summary = watch((INPUTS, LABELS), **options)
    assert summary["metrics"]["worst_drop"] == 5
    assert "search" not in summary


def test_a_limit_is_noticed_at_that_step():
    model = Threshold()
    watcher = mindgap.Watcher(model, [(INPUTS, LABELS)] * 2, "run", max_drop={"accuracy": 8})
    watcher.end_task()
    while not watcher.stopped and watcher.steps[-1] < 100:
        model.level.data.fill_(level_at(watcher.steps[-1] + 1))
        watcher.step()
    assert watcher.steps[-1] == 73


def test_a_stream_is_evaluated_in_full_as_often_as_the_budget_allows(capsys):
    unlimited = watch(DataLoader(Streamed(), batch_size=None), search_budget=None)
    assert (unlimited["metrics"]["worst_drop"], unlimited["search"]["share"]) == (10, 1)
    limited = watch(DataLoader(Streamed(), batch_size=None))
    # Training is worth 100 × 64 × 3 examples, and an evaluation takes 4,000. Eleven more are scheduled.
    assert limited["search"]["share"] == (5 + 11) / 100
    assert "search_budget" in limited["notes"][0]
    assert "search_budget" in capsys.readouterr().err


def test_so_is_a_regression():
    targets = torch.cat([torch.zeros_like(INPUTS), INPUTS], dim=1) / 100
    summary = watch((INPUTS, targets), metrics={"mae": torchmetrics.MeanAbsoluteError()}, search_budget=None)
    assert summary["measures"]["mae"]["worst_drop"] == pytest.approx(1, rel=1e-4)


def test_a_resumed_watcher_searches_as_an_unbroken_one():
    unbroken, resumed = watch((INPUTS, LABELS), "one"), watch((INPUTS, LABELS), "other", resume_at=40)
    assert (resumed["search"], resumed["metrics"]) == (unbroken["search"], unbroken["metrics"])


@pytest.mark.parametrize(
    "options", [{"search": "yes"}, {"search_budget": 0}, {"search_budget": "1"}, {"search_budget": 2, "dense": 5}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises(mindgap.UserError, match=next(iter(options))):
        mindgap.Watcher(Threshold(), [(INPUTS, LABELS)], "run", **options)
