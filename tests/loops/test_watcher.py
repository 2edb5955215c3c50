import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mindgap
from mindgap.store.folder import read_history

INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
TASKS = [(INPUTS, (INPUTS[:, column] > 0).long()) for column in (0, 1)]


def loop(folder, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 2))
    tests = [TASKS[0], DataLoader(TensorDataset(*TASKS[1]), 10, shuffle=True)]
    watcher = folder and mindgap.Watcher(model, tests, folder, seed=seed, every=8, dense=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for inputs, labels in TASKS:
        for _ in range(12):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if watcher:
                watcher.step()
        if watcher:
            watcher.end_task()
    return model, watcher


def test_plain_loop(tmp_path, no_figures):
    (model, watcher), (unwatched, _) = loop(tmp_path / "runs" / "0"), loop(None)
    assert all(map(torch.equal, model.state_dict().values(), unwatched.state_dict().values()))
    final = [100 * (model.eval()(inputs).argmax(1) == labels).float().mean().item() for inputs, labels in TASKS]
    assert watcher.summary["metrics"]["final_acc_per_task"] == final
    loop(tmp_path / "runs" / "1", seed=1)
    (row,) = mindgap.report_tables(tmp_path / "runs")["summary"].to_dict("records")
    assert (row["n"], row["stability_gap"] > 10) == (2, True)
    with pytest.raises(mindgap.UserError, match="have ended"):
        watcher.step()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2, bias=False)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        mindgap.LPR(self, optimizer, omega=0.1).refresh(INPUTS)
        return optimizer


def fit(module, batches, *callbacks):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=2, accelerator="cpu", callbacks=list(callbacks), **quiet
    )
    trainer.fit(module, DataLoader(batches, batch_size=None))


@pytest.mark.filterwarnings("ignore")
def test_lpr_under_automatic_optimisation():
    module = Module()
    before = module.layer.weight.detach().clone()
    (gradient,) = torch.autograd.grad(module.training_step(TASKS[0]), module.layer.weight)
    fit(module, [TASKS[0]] * 2)
    assert torch.allclose(
        before - module.layer.weight, gradient @ torch.linalg.inv(torch.eye(4) + 0.1 * INPUTS.T @ INPUTS), atol=1e-6
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("one_fit", [True, False])
def test_callback_counts_updates(one_fit, tmp_path, no_figures):
    module, phases = Module(), [[task] * 6 for task in TASKS]
    callback = mindgap.WatcherCallback(TASKS, tmp_path / "run", switches=[3] * one_fit, dense=1)
    for batches in [phases[0] + phases[1]] if one_fit else phases:
        fit(module, batches, callback)
    assert [row[:3] for row in read_history(tmp_path / "run" / "history.csv")] == [
        (3, 1, 1),
        (4, 2, 1),
        (4, 2, 2),
        (6, 2, 1),
        (6, 2, 2),
    ]
    assert callback.watcher.summary["steps"] == [3, 3]


@pytest.mark.filterwarnings("ignore")
def test_callback_follows_the_module_of_each_fit(no_figures):
    callback, modules = mindgap.WatcherCallback(TASKS, "run"), [Module(), Module()]
    for module, task in zip(modules, TASKS, strict=True):
        fit(module, [task] * 6, callback)
    final = [100 * (modules[1](inputs).argmax(1) == labels).float().mean().item() for inputs, labels in TASKS]
    assert callback.watcher.summary["metrics"]["final_acc_per_task"] == final


def test_every_public_name_resolves():
    assert all(getattr(mindgap, name).__name__ == name for name in mindgap.__all__)
