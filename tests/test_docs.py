"""The manual's commands and Python blocks run, its Python names exist, and its links lead somewhere.

The manual is followed from its first page to its last in one folder, on tiny stand-ins for the files that it names."""

import pickle
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import tiny
import torch
import torchmetrics
from helpers import ROOT, write_images
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from weeks import write_week

import mindgap
from mindgap.cli.main import COMMANDS, parser_of, run_command
from mindgap.deploy.gate.limits import KINDS, flag

# The gate's page goes on from the runs that the others make.
DOCS = sorted((ROOT / "docs").glob("*.md"), key=lambda page: (page.stem == "gate", page))
PAGES = [ROOT / "README.md", *DOCS, ROOT / "multirun" / "README.md"]
OWN_LOOP = ROOT / "docs" / "loops.md", ROOT / "docs" / "language.md"
STEP = re.compile(
    r"^```python\n(?P<python>(?s:.*?))^```"
    rf"|(?:^|`|- run: |runs: )mindgap (?P<command>(?:{'|'.join(COMMANDS)}) [^`#\n]+)",
    re.MULTILINE,
)
# These need a cluster, a W&B account or a shell.
ONLY_PARSED = {
    "train -m experiment=thesis hydra/launcher=slurm hydra.launcher.partition=main hydra.launcher.cpus_per_task=4",
    "dashboard --entity my-team --project mindgap",
    "train -sc install=bash",
}
# The papers' sweeps, the reports on them, and the two longest runs behind the results.
SLOW = re.compile(r"(experiment=|multirun/)(thesis|aar_|de_lange)|benchmark=cifar100_(online|survey)|-m .*probes=all")
TINY_TIMM = "test_resnet"


def text_of(page):
    text = page.read_text("utf-8").replace("\\\n", "").replace("python -m src.", "mindgap ")
    return re.sub(r'eval "\$\((.*)\)"', r"\1", text)


def steps_of(*pages):
    """(kind, text) of each command and Python block, in order. One that comes again counts once."""
    found = (match for page in pages for match in STEP.finditer(text_of(page)))
    return list(dict.fromkeys((match.lastgroup, match[match.lastgroup].strip()) for match in found))


def shrunk(command, arguments):
    """The same arguments, with settings that change only how much work they are."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    benchmark, model = given.get("benchmark", ""), given.get("model", "")
    sizes = {"steps": 2, "batch_size": 8, "replay_size": 8, "memory_size": 40, "accelerator": "cpu"}
    sizes["logger"] = given.get("logger", "none")
    if given.get("steps") == "0" or benchmark in ("cifar100_online", "cifar100_survey"):
        del sizes["steps"]
    if "-m" in arguments:
        sizes |= {"seed": 0, "hydra.launcher.n_jobs": 1}
    if command != "update" and benchmark != "folder":
        sizes["tasks"] = 2
        if not model:
            sizes |= {"model.width": 4} if "cifar" in benchmark else {"model.hidden": "[8,8]"}
    if model:
        sizes |= {"model.pretrained": "false", "model.input_size": 32}
    if model.startswith("timm/"):
        sizes["model"] = f"timm/{TINY_TIMM}"
    kept = [argument for argument in arguments if argument.partition("=")[0] not in sizes]
    return [*kept, *(f"{key}={value}" for key, value in sizes.items())]


def run(line):
    command, *arguments = shlex.split(line)
    if command in ("train", "inspect", "update"):
        arguments = shrunk(command, arguments)
    codes = (0, 1, 3) if command in ("check", "compare") else (0,)  # a verdict depends on the accuracies
    if command == "repair":  # two steps learn nothing
        shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
        arguments += [*(f"{flag(name)}=off" for name in KINDS if name != "max_dip"), "--allow-undecided"]
    if command == "export":
        arguments.append("--force")
    assert run_command([command, *arguments]) in codes, line


def write_cifar100(folder, rng):
    folder.mkdir()
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": [f"class{number}" for number in range(100)]}))
    for split, each in (("train", 10), ("test", 2)):
        images = rng.integers(0, 256, (100 * each, 3072), dtype=np.uint8)
        (folder / split).write_bytes(pickle.dumps({"data": images, "fine_labels": list(range(100)) * each}))


@pytest.fixture
def stand_ins(digits, monkeypatch, no_figures):
    """The files that the manual names, in the current folder."""
    timm, rng = pytest.importorskip("timm"), np.random.default_rng(0)
    root = shutil.copytree(digits, Path("data").absolute())
    write_cifar100(root / "cifar-100-python", rng)
    monkeypatch.setenv("MINDGAP_DATA", str(root))

    photos = sorted(write_images(Path("photos"), ["cat", "dog", "eel", "owl"], count=12).glob("*/*.png"))
    Path("train.csv").write_text("id,breed\n" + "".join(f"{photo},{photo.parent.name}\n" for photo in photos))
    shutil.copy(photos[0], "cat.jpg")
    np.savez("vectors.npz", x=rng.random((200, 784), np.float32), y=np.arange(200) % 10)

    for week in ("weeks/train", "weeks/test", *(f"arrivals/w{number}" for number in range(1, 5))):
        write_week(week, count=10)
    write_week("held-out", count=2)
    for name, heading in (("old", "prediction"), ("new", "prediction"), ("labels", "label")):
        Path(f"{name}.csv").write_text(f"id,{heading}\n1,cat\n2,dog\n")
    torch.save(timm.create_model(TINY_TIMM, num_classes=3).state_dict(), "deployed.pt")

    looks = ((step, task) for step in range(250, 1501, 250) for task in (1, 2, 3) if step > 500 * (task - 1))
    Path("log.csv").write_text("step,eval_task,accuracy\n" + "".join(f"{step},{task},0.9\n" for step, task in looks))
    shutil.copytree(ROOT / "examples" / "plugins", "examples/plugins")

    full_size = mindgap.train
    monkeypatch.setattr(mindgap, "train", lambda overrides, **more: full_size(shrunk("train", overrides), **more))


def own_loop():
    model = nn.Linear(4, 2)
    old, new, memory = ((torch.randn(8, 4), torch.arange(8) % 2) for _ in range(3))
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "my_loss": lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        "loader": DataLoader(TensorDataset(*new), batch_size=4),
        "memory": memory,
        "old_test": old,
        "new_test": new,
        "test_sets": [old, new],
    }


def hugging_face():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    rows = [{"input_ids": [1, 2 + number], "label": number % 2} for number in range(8)]
    return dict.fromkeys(("old_test", "new_test", "old_rows", "new_rows"), rows) | {
        "model": transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=12, **sizes)),
        "Trainer": transformers.Trainer,
        "arguments": transformers.TrainingArguments("out", use_cpu=True, report_to="none", save_strategy="no"),
    }


def language_model():
    model, texts = tiny.build("llama"), ["a b c", "d e f g"]
    return {
        "model": model,
        "tokenizer": tiny.tokenizer(),
        "optimizer": torch.optim.SGD(model.parameters()),
        "general": texts,
        "domain": texts,
        "rows": tiny.datasets.Dataset.from_dict({"text": texts}),
        "SFTTrainer": tiny.trl.SFTTrainer,
        "arguments": tiny.trl.SFTConfig("out", use_cpu=True, bf16=False, save_strategy="no"),
    }


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the manual exports to ONNX, which torch 2.6 cannot")
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["quick", "whole"])
def test_the_manual_runs(whole, stand_ins, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    for kind, text in steps_of(*(page for page in PAGES if page not in OWN_LOOP)):
        if kind == "python":
            vars(notebook).update(own_loop(), mindgap=mindgap)
            exec(text, vars(notebook))
        elif text not in ONLY_PARSED and (whole or not SLOW.search(text)):
            run(text)


@pytest.mark.parametrize("step", steps_of(*OWN_LOOP), ids=lambda step: step[1].split()[0])
def test_your_own_loop_runs(step, no_figures):
    kind, text = step
    assert kind == "python"
    names = language_model if "tokenizer" in text else hugging_face if "Trainer(" in text else own_loop
    exec(text, {"mindgap": mindgap, "torchmetrics": torchmetrics, "F": nn.functional} | names())


@pytest.mark.parametrize("line", sorted(ONLY_PARSED))
def test_what_cannot_run_here_is_parsed(line):
    assert ("command", line) in steps_of(*PAGES)
    command, *arguments = shlex.split(line)
    options = parser_of(command).parse_intermixed_args(arguments)
    if "-m" in arguments:
        assert run_command([command, "--cfg", "hydra", *options.overrides]) == 0


def test_python_names_are_public():
    text = "\n".join(map(text_of, PAGES))
    assert set(re.findall(r"\bmindgap\.([A-Za-z]\w+)", text)) <= {*mindgap.__all__, "training", "json", "pt"}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
