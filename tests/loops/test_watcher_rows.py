"""What a Watcher counts, row by row."""

import copy
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mindgap
from mindgap.store.folder import RunFolder
from mindgap.store.predictions import read_predictions

pytestmark = pytest.mark.usefixtures("no_figures")


def rows(seed, count=30):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, (count, 4), generator=generator).float(), torch.randint(3, (count,), generator=generator)


def watch_one_change(test_sets, folder="run", **options):
    """A known task, then one update that draws new weights. Returns the summary, and the model before and after."""
    torch.manual_seed(0)
    model = nn.Linear(4, 3)
    watcher, before = mindgap.Watcher(model, test_sets, folder, **options), copy.deepcopy(model)
    watcher.end_task()
    model.reset_parameters()
    watcher.step()
    watcher.end_task()
    return watcher.summary, before, model


class Reshuffled:
    """A loader of the user's own, whose order nothing can undo."""

    def __init__(self, inputs, labels, size):
        self.inputs, self.labels, self.size, self.random = inputs, labels, size, np.random.default_rng(0)

    def __iter__(self):
        for batch in torch.tensor(self.random.permutation(len(self.labels))).split(self.size):
            yield self.inputs[batch], self.labels[batch]


FORMS = {
    "tensors": lambda inputs, labels, size: (inputs, labels),
    "shuffled": lambda inputs, labels, size: DataLoader(TensorDataset(inputs, labels), size, shuffle=True),
    "reshuffled": Reshuffled,
}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 99), size=st.integers(1, 40), form=st.sampled_from(list(FORMS)))
def test_flips_and_predictions_do_not_depend_on_the_order(seed, size, form):
    tasks, folder = [rows(seed), rows(seed + 100, 7)], Path(tempfile.mkdtemp(dir="."))
    summary, before, after = watch_one_change([FORMS[form](*task, size) for task in tasks], folder)
    expected = [
        (task, str(row), str(int(label)), str(int(before(inputs).argmax())), str(int(after(inputs).argmax())))
        for task, own in enumerate(tasks, start=1)
        for row, (inputs, label) in enumerate(zip(*own, strict=True))
    ]
    flips = sum(task == 1 and was == label != now for task, _, label, was, now in expected)
    assert summary["metrics"]["negative_flips"] == pytest.approx(100 * flips / 30)
    written = read_predictions(folder / "predictions.csv")
    if form == "reshuffled":  # its rows have no numbers
        written, expected = (sorted((task, *rest) for task, _, *rest in table) for table in (written, expected))
    assert written == expected


def test_rows_that_change_give_no_flips_and_say_so(capsys):
    class Noisy:
        def __iter__(self):
            yield rows(0)[0] + torch.rand(30, 4) + random.random(), rows(0)[1]

    random.seed(1)
    summary, _, _ = watch_one_change([Noisy(), rows(1)])
    assert (summary["metrics"]["negative_flips"], Path("run/predictions.csv").exists()) == (None, False)
    assert "Test set 1 gives different examples" in capsys.readouterr().err
    assert random.random() == random.Random(1).random()


def test_a_generator_shared_with_training_is_left_alone():
    generator = torch.Generator().manual_seed(3)
    loaders = [
        DataLoader(TensorDataset(*rows(0)), 8, shuffle=shuffle, generator=generator) for shuffle in (True, False)
    ]
    watch_one_change(loaders)
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(3).get_state())


def test_the_served_module_leads():
    served, (inputs, labels) = nn.Linear(4, 3), rows(0)
    summary, before, after = watch_one_change([(inputs, labels), rows(1)], served=served)
    was, now, kept = (100 * (m(inputs).argmax(1) == labels).double().mean().item() for m in (before, after, served))
    assert (list(summary["by_readout"]), summary["readout"]) == (["served", "head"], "served")
    assert (summary["metrics"]["worst_drop"], summary["metrics"]["task_end_acc"][0]) == (0, pytest.approx(kept))
    assert summary["by_readout"]["head"]["worst_drop"] == pytest.approx(was - now) != 0
    assert all(row.before == row.after for row in read_predictions(Path("run/predictions.csv")))
    assert len(RunFolder(Path("run")).history()) == 6


class Own(nn.Linear):
    def __init__(self, last):
        super().__init__(1, 1)
        self.last, self.weight.data, self.bias.data = last, torch.ones(1, 1), torch.zeros(1)

    def forward(self, inputs):
        return self.last(super().forward(inputs))


@pytest.mark.parametrize(
    "last",
    [lambda z: z, torch.squeeze, nn.Sigmoid(), lambda z: z.sigmoid().flatten(), lambda z: 1 / (1 + (-z).exp())],
)
@pytest.mark.parametrize("lowest", [-0.5, 0.1])
def test_a_single_output_is_a_logit_or_a_probability(last, lowest):
    inputs, labels = torch.tensor([[lowest]] * 6 + [[0.5]] * 14), torch.tensor([[0.0]] * 6 + [[1.0]] * 14)
    watcher = mindgap.Watcher(Own(last), [(inputs, labels)], "run")
    watcher.step()
    watcher.end_task()
    assert (watcher.summary["metrics"]["final_acc"], watcher.summary["classes"]) == (
        100 if lowest < 0 else 70,
        ["0", "1"],
    )
    loss = nn.functional.binary_cross_entropy_with_logits(inputs, labels).item()
    assert watcher.summary["measures"]["loss"]["final"] == pytest.approx([loss])


def test_several_tasks_may_be_known_and_the_last_may_arrive_later():
    model, test_sets = nn.Linear(4, 3), [rows(0), rows(1), []]
    watcher = mindgap.Watcher(model, test_sets, "run")
    watcher.end_task()
    watcher.end_task()
    with pytest.raises(mindgap.UserError, match="Task 3 had no step"):
        watcher.end_task()
    test_sets[2].append(rows(2))
    watcher.step()
    watcher.end_task()
    assert (watcher.summary["steps"], watcher.summary["metrics"]["flips_per_switch"]) == ([0, 0, 1], [None, 0])
    assert {(row.task, row.before == "") for row in read_predictions(Path("run/predictions.csv"))} == {
        (1, False),
        (2, False),
        (3, True),
    }


def test_the_level_before_a_switch_is_that_at_end_task():
    model, (inputs, _) = nn.Linear(4, 3), rows(0)
    best = copy.deepcopy(model)
    watcher = mindgap.Watcher(model, [(inputs, best(inputs).argmax(1))], "run", every=1)
    model.weight.data, model.bias.data = -model.weight.data, -model.bias.data
    watcher.step()
    model.load_state_dict(best.state_dict())
    watcher.end_task()
    assert watcher.summary["metrics"]["final_acc"] == 100


def test_labels_that_are_no_class():
    inputs, labels = rows(0)
    with pytest.raises(mindgap.UserError, match="Test set 1: A label is -1"):
        mindgap.Watcher(nn.Linear(4, 3), [(inputs, labels - 1)], "run").step()
    with pytest.raises(mindgap.UserError, match="Test set 1: A label is 3, but the model's last class is 2"):
        watch_one_change([(inputs, labels + 1), rows(1)])


def test_the_last_task_may_bring_classes_but_no_other_fault():
    model, (inputs, labels) = nn.Sequential(nn.Linear(4, 3)), rows(1)
    with pytest.raises(RuntimeError, match="shapes"):
        mindgap.Watcher(model, [rows(0), (inputs[:, :3], labels)], "run").end_task()
    watcher = mindgap.Watcher(model, [rows(0), (inputs, labels + 2)], "run")
    watcher.end_task()
    model[0] = nn.Linear(4, 5)
    watcher.step()
    watcher.end_task()
    assert (len(watcher.summary["classes"]), watcher.summary["measures"]["loss"]["before"][1]) == (5, None)
