"""Makes `format3.tar.xz` with the third release: `PYTHONPATH=CHECKOUT_OF_93bb7c0/src python make_format3.py`."""

import json
import os
import tarfile
import tempfile
from pathlib import Path

import format3_cases as cases
import torch
from format2_cases import OwnLoop, write_more_inputs
from making import anonymous, outcome, run, stop_in_task_two
from release_cases import queries

import mindgap
from mindgap.cli.main import run_command

ARCHIVE = Path(__file__).resolve().with_name("format3.tar.xz")


def own_loop():
    """Stores a loop in the middle of a task, and returns the history with which it ends."""
    loop = OwnLoop()
    watcher = cases.watcher_in_mid_task(loop, "watched")
    owners = {"model": loop.model, "stabilizer": loop.stabilizer, "watcher": watcher}
    torch.save({name: owner.state_dict() for name, owner in owners.items()}, "loop.pt")
    loop.train(1, 35, watcher.step)
    watcher.end_task()
    return Path("watched/history.csv").read_text()


with tempfile.TemporaryDirectory() as scratch:
    assert mindgap.__version__ == "0.3.0"
    os.chdir(scratch)
    write_more_inputs(Path())
    cases.write_format3_inputs(Path())
    for name, line in cases.FINISHED.items():
        run(f"train {line} hydra.run.dir=runs/{name}")
    for name, line in cases.UPDATES.items():
        run(f"update {line} --out runs/{name}")
        run_command(["check", f"runs/{name}"])
    stopped = {name: f"train {line} hydra.run.dir={{}}" for name, line in cases.STOPPED.items()}
    for name, line in stopped.items():
        stop_in_task_two(line.format(f"runs/{name}"))
    stop_in_task_two(f"train {cases.CIFAR} hydra.run.dir=cifar_run")
    Path("cifar_run/checkpoint.pt").unlink()  # a ResNet of width 20 would take 4 MB
    run(f"train {cases.UNNAMED['finished']}")
    stop_in_task_two(f"train {cases.UNNAMED['stopped']}")
    run(f"train {cases.SWEEP}")
    for file, name in cases.EXPORTS.items():
        run(f"export runs/{name} --out exports/{file} --force")
    models = {name: mindgap.load(f"runs/{name}") for name in cases.FINISHED | cases.UPDATES}
    expected = {
        "scores": {name: model(torch.from_numpy(queries(model.shape))).tolist() for name, model in models.items()},
        "outcomes": {name: outcome(line) for name, line in stopped.items()},
        "watched": own_loop(),
    }
    Path("expected.json").write_text(json.dumps(expected))
    for path in Path().rglob("*.json"):  # the tests run elsewhere, so the data have always moved
        path.write_text(path.read_text().replace(os.path.realpath(scratch), "/moved"))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("runs", "cifar_run", "outputs", "sweep", "watched", "exports", "loop.pt", "expected.json"):
            archive.add(name, filter=anonymous)
