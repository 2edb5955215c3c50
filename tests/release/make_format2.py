"""Makes `format2*.tar.xz` with the second release: `PYTHONPATH=CHECKOUT_OF_956f5bc/src python make_format2.py`."""

import json
import os
import tarfile
import tempfile
from pathlib import Path

import format2_cases as cases
import torch
from making import anonymous, outcome, run, stop_in_task_two
from release_cases import queries

import mindgap
from mindgap.cli.main import run_command

ARCHIVE = Path(__file__).resolve().with_name("format2.tar.xz")


def own_loop():
    loop = cases.OwnLoop()
    loop.watch("watched")
    torch.save({"model": loop.model.state_dict(), "stabilizer": loop.stabilizer.state_dict()}, "stabilizer.pt")
    loop.train(1, 20)
    return loop.served_scores()


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    cases.write_more_inputs(Path())
    for name, line in cases.FINISHED.items():
        run(f"train {line} hydra.run.dir=runs/{name}")
    for name, line in cases.UPDATES.items():
        run(f"update {line} --out runs/{name}")
        run_command(["check", f"runs/{name}"])
    stopped = {name: f"train {line} hydra.run.dir={{}}" for name, line in cases.STOPPED.items()}
    stopped["stopped_update"] = f"update {cases.STOPPED_UPDATE} --out {{}}"
    for name, line in stopped.items():
        stop_in_task_two(line.format(f"runs/{name}"))
    run(f"train {cases.UNNAMED['finished']}")
    stop_in_task_two(f"train {cases.UNNAMED['stopped']}")
    stopped["unnamed"] = f"train {cases.UNNAMED['stopped']} hydra.run.dir={{}}"
    run(f"train {cases.SWEEP}")
    for file, name in cases.EXPORTS.items():
        run(f"export runs/{name} --out exports/{file}")
    models = {name: mindgap.load(f"runs/{name}") for name in cases.FINISHED | cases.UPDATES}
    pictures = sorted(Path("oblong2").glob("*/*.png"))
    expected = {
        "scores": {name: model(torch.from_numpy(queries(model.shape))).tolist() for name, model in models.items()},
        "answers": {name: models[name].predict(pictures) for name in ("vit", "vit1", "w2")},
        "outcomes": {name: outcome(line) for name, line in stopped.items()},
        "served": own_loop(),
    }
    Path("expected.json").write_text(json.dumps(expected))
    for path in Path().rglob("*.json"):  # the tests run elsewhere, so the data have always moved
        path.write_text(path.read_text().replace(os.path.realpath(scratch), "/moved"))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("runs", "outputs", "sweep", "watched", "exports", "stabilizer.pt", "expected.json"):
            archive.add(name, filter=anonymous)
    stop_in_task_two(f"train {cases.SINGLE_PASS} hydra.run.dir=single_pass")
    (path := Path("single_pass/run.json")).write_text(path.read_text().replace(os.path.realpath(scratch), "/moved"))
    with tarfile.open(ARCHIVE.with_name("format2_single_pass.tar.xz"), "w:xz") as archive:
        archive.add("single_pass", filter=anonymous)
