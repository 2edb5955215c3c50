"""Makes `format1.tar.xz` with the first release: `PYTHONPATH=CHECKOUT_OF_24ec42f/src python make_format1.py`."""

import hashlib
import inspect
import json
import os
import signal
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from mindgap.cli.composer import GROUPS, Composer
from mindgap.core.identity import flatten, run_name
from mindgap.training.checkpoint import Checkpoints
from release_cases import CURVES, FINISHED, STOPPED, SWEEP, queries, write_inputs

import mindgap
from mindgap.cli.main import COMMANDS, _parser, run_command
from mindgap.training import strategies

ARCHIVE = Path(__file__).resolve().with_name("format1.tar.xz")
CHECKOUT = Path(mindgap.__file__).parents[2]


def train(line, folder):
    return run_command(["train", *line.split(), f"hydra.run.dir={folder}"])


def stop_in_task_two(line, folder):
    observe = Checkpoints.observe

    def stopping(self, step):
        self.signalled = signal.SIGTERM if step == self.timeline.ends[0] + 3 else None
        observe(self, step)

    with patch.object(Checkpoints, "observe", stopping):
        assert train(line, folder) == 128 + signal.SIGTERM


def outcome(line):
    with tempfile.TemporaryDirectory() as folder:
        assert train(line, folder) == 0
        saved = torch.load(Path(folder, "model.pt"))
        heads = {key: saved[key]["head.weight"].tolist() for key in ("state_dict", "live_state_dict")}
        return {name: Path(folder, f"{name}.csv").read_text() for name in ("history", "scalars")} | heads


def watch():
    torch.manual_seed(0)
    model, sets = torch.nn.Linear(4, 2), [(x, (x[:, k] > 0).long()) for k, x in enumerate(torch.randn(2, 50, 4))]
    optimizer, watcher = torch.optim.SGD(model.parameters(), 0.5), mindgap.Watcher(model, sets, "watched", name="mine")
    for inputs, labels in sets:
        for _ in range(12):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            watcher.step()
        watcher.end_task()


def signatures():
    found = {}
    for name in mindgap.__all__:
        item = getattr(mindgap, name)
        if inspect.isclass(item) and issubclass(item, BaseException):
            continue
        owners = [c for c in getattr(item, "__mro__", ()) if c.__module__.startswith("mindgap")]
        methods = {k for c in owners for k, v in vars(c).items() if inspect.isfunction(v) and k[0] != "_"}
        for path, function in [(name, item), *((f"{name}.{key}", getattr(item, key)) for key in sorted(methods))]:
            parameters = inspect.signature(function).parameters.values()
            found[path] = [(p.name, p.kind.name, None if p.default is p.empty else repr(p.default)) for p in parameters]
    return found


def offered():
    composer, configs = Composer(), {}
    needs = {"timm": ["model.name=x"], "torchvision": ["model.name=x"], "custom": ["model._target_=x.Y"]}
    for group in GROUPS:
        for option in composer.hydra.config_loader.get_group_options(group):
            line = [f"{group}={option}", *needs.get(option, [])]
            config = composer.checked(composer.complete(line))[1]
            configs[" ".join(line)] = {"name": run_name(config), "values": flatten(config)}
    examples = [path for path in (CHECKOUT / "examples").rglob("*") if path.suffix in (".py", ".yaml")]
    return {
        "names": mindgap.__all__,
        "signatures": signatures(),
        "strategies": [name for name, item in vars(strategies).items() if hasattr(item, "recipe") and name[0] != "_"],
        "flags": {command: sorted(_parser(command)._option_string_actions) for command in COMMANDS},
        "configs": configs,
        "examples": {str(p.relative_to(CHECKOUT)): hashlib.sha256(p.read_bytes()).hexdigest() for p in examples},
    }


def anonymous(info):
    info.uid, info.gid, info.uname, info.gname, info.mtime = 0, 0, "", "", 0
    return None if info.name.endswith((".png", ".lock", "/report", "multirun.yaml")) else info


with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    write_inputs(Path())
    for name, line in FINISHED.items():
        assert train(line, f"runs/{name}") == 0
    for name, line in STOPPED.items():
        stop_in_task_two(line, f"runs/{name}")
    assert run_command(["train", *SWEEP.split()]) == 0
    watch()
    models = {name: mindgap.load(f"runs/{name}") for name in FINISHED}
    expected = {
        "scores": {name: model(torch.from_numpy(queries(model.shape))).tolist() for name, model in models.items()},
        "outcomes": {name: outcome(line) for name, line in (CURVES | STOPPED).items()},
        "offered": offered(),
    }
    Path("expected.json").write_text(json.dumps(expected))
    for path in Path().rglob("*.json"):  # the tests run elsewhere, so the data have always moved
        path.write_text(path.read_text().replace(os.path.realpath(scratch), "/moved"))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("runs", "sweep", "watched", "expected.json"):
            archive.add(name, filter=anonymous)
