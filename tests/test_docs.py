"""The manual's commands and Python blocks run, its Python names exist, and its links lead somewhere.

Each group of pages is followed from top to bottom in one folder, on tiny stand-ins for the files that it names.
"""

import os
import pickle
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import ModuleType

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import tiny
import tiny_texts
import torch
from helpers import ROOT, write_images
from weeks import write_week

import mindgap
from mindgap.cli.main import COMMANDS, build_command_parser, run_command
from mindgap.deploy.gate.limits import LIMIT_DEFINITIONS, limit_flag

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "multirun" / "README.md", *sorted(DOCS.rglob("*.md"))]
# A later page of a group uses the runs that the earlier ones made.
GROUPS = {
    "research": ["start/tutorial", "guides/compare-methods", "guides/look-inside", "guides/logging"],
    "scenarios": ["guides/scenarios"],
    "tuning": ["guides/tune-and-publish"],
    "plugins": ["guides/add-a-method"],
    "own_data": ["guides/your-data", "guides/your-model"],
    "deployment": ["guides/update-a-model", "guides/export", "guides/gate-a-release", "../README"],
    "tables": ["guides/compare-predictions"],
    "results": ["results/lpr", "results/aar", "results/steady", "results/baselines", "../multirun/README"],
}
STEP = re.compile(
    r"^```python\n(?P<python>(?s:.*?))^```"
    r"|^python (?P<script>examples/\S+)"
    rf"|(?:^|- run: |runs: )mindgap (?P<command>(?:{'|'.join(COMMANDS)}) [^`#\n]+)",
    re.MULTILINE,
)
# These need a cluster, a W&B account, a shell or two language models.
ONLY_PARSED = {
    "compare eval/base eval/tuned",
    "train -m experiment=thesis hydra/launcher=slurm hydra.launcher.partition=main hydra.launcher.cpus_per_task=4",
    "dashboard --entity my-team --project mindgap",
    "train -sc install=bash",
}
SLOW = re.compile(r"experiment=thesis")
TINY_TIMM = "test_resnet"


def text_of(page):
    text = page.read_text("utf-8").replace("\\\n", "").replace("python -m src.", "mindgap ")
    return re.sub(r'`eval "\$\((.*)\)"`', r"\n\1\n", text)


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
    if "--config-name" in arguments:  # It names a small run that an earlier command has tuned.
        return arguments
    if given.get("steps") == "0" or given.get("experiment") in ("cifar100_online", "cifar100_survey"):
        del sizes["steps"]
    if "epochs" in given:
        del sizes["steps"]
    if "benchmark.fade" in given:
        sizes["benchmark.fade"] = 2
    if "eval.dense" in given:
        sizes["eval.dense"] = 2
    if command == "tune":
        sizes |= {"tune.trials": 1, "steps": 12, "eval.dense": 0}  # With fewer steps, every trial would collapse.
    if "-m" in arguments or command == "tune":
        sizes |= {"seed": 0, "hydra.launcher.n_jobs": 1}
    if command != "update" and benchmark != "folder":
        sizes["tasks"] = 2
        experiment = given.get("experiment", "")
        if not model and ("cifar" in benchmark + experiment or experiment == "aar_lite"):
            sizes["model.width"] = 4
        elif not model:
            sizes["model.hidden"] = "[64]" if command == "tune" else "[8,8]"
    if "/" in model:
        sizes |= {"model.pretrained": "false", "model.input_size": 32}
    if model.startswith("timm/"):
        sizes["model"] = f"timm/{TINY_TIMM}"
    kept = [argument for argument in arguments if argument.partition("=")[0] not in sizes]
    return [*kept, *(f"{key}={value}" for key, value in sizes.items())]


def run(line):
    command, *arguments = shlex.split(line)
    if command in ("train", "tune", "inspect", "update"):
        arguments = shrunk(command, arguments)
    codes = (0, 1, 3) if command in ("check", "compare") else (0,)  # a verdict depends on the accuracies
    if command == "repair":  # two steps learn nothing
        shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
        arguments += [
            *(f"{limit_flag(name)}=off" for name in LIMIT_DEFINITIONS if name not in ("max_dip", "max_slice_drop")),
            "--allow-undecided",
        ]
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
    shutil.copytree(root / "MNIST", root / "FashionMNIST")
    monkeypatch.setenv("MINDGAP_DATA", str(root))

    photos = sorted(write_images(Path("photos"), ["cat", "dog", "eel", "owl"], count=12).glob("*/*.png"))
    Path("train.csv").write_text("id,breed\n" + "".join(f"{photo},{photo.parent.name}\n" for photo in photos))
    shutil.copy(photos[0], "cat.jpg")
    np.savez("vectors.npz", x=rng.random((200, 784), np.float32), y=np.arange(200) % 10)

    for week in ("weeks/train", "weeks/test", *(f"arrivals/w{number}" for number in range(1, 5))):
        write_week(week, count=10)
    write_week("held-out", count=2)
    torch.save(timm.create_model(TINY_TIMM, num_classes=3).state_dict(), "deployed.pt")

    looks = ((step, task) for step in range(250, 1501, 250) for task in (1, 2, 3) if step > 500 * (task - 1))
    Path("log.csv").write_text("step,eval_task,accuracy\n" + "".join(f"{step},{task},0.9\n" for step, task in looks))
    shutil.copytree(ROOT / "examples" / "plugins", "examples/plugins")

    full_size = mindgap.train
    monkeypatch.setattr(mindgap, "train", lambda overrides, **more: full_size(shrunk("train", overrides), **more))


@pytest.fixture
def script(monkeypatch):
    """The variables of an empty `__main__`, in which a page's Python blocks run."""
    module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    return vars(module)


def write_plugin_folder(page):
    """Write `my_plugins/` from the blocks of the guide, as its reader does."""
    text = text_of(page)
    files = {"my_plugins/anchor.py": re.search(r"```python\n(.*?)\nsettings = ", text, re.DOTALL)[1]}
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        files[re.search(r"my_plugins/\S+\.yaml", block)[0]] = block
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="the manual exports to ONNX, which torch 2.6 cannot")
@pytest.mark.parametrize(
    "group", [pytest.param(name, marks=pytest.mark.slow) if name in ("tuning", "results") else name for name in GROUPS]
)
def test_the_manual_runs(group, stand_ins, script):
    pages = [DOCS / f"{name}.md" for name in GROUPS[group]]
    if group == "plugins":
        write_plugin_folder(pages[0])
    for kind, text in steps_of(*pages):
        if kind == "python":
            exec(text, script)
        elif kind == "script":
            runpy.run_path(str(ROOT / text))
        elif text not in ONLY_PARSED and (group == "results" or not SLOW.search(text)):
            run(text)


def test_every_page_with_code_is_run():
    covered = {(DOCS / f"{name}.md").resolve() for names in GROUPS.values() for name in names}
    own_tests = ("own-loop", "language-models", "repair-a-fine-tune", "add-intents")
    covered |= {DOCS / "guides" / f"{name}.md" for name in own_tests}
    # test_reference_pages.py checks the examples of the generated pages.
    generated = {DOCS / "reference" / "commands.md", DOCS / "reference" / "settings.md"}
    assert {page for page in PAGES if steps_of(page)} - generated <= covered


def hugging_face_names():
    """What the guide's two lines about the Trainer take for granted."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    examples = [{"input_ids": [1, 2 + number], "label": number % 2} for number in range(8)]
    return dict.fromkeys(("old_test", "new_test", "old_examples", "new_examples"), examples) | {
        "model": transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=12, **sizes)),
        "Trainer": transformers.Trainer,
        "arguments": transformers.TrainingArguments("out", use_cpu=True, report_to="none", save_strategy="no"),
    }


def test_the_guide_to_your_own_loop_runs(script, no_figures):
    for _, text in steps_of(DOCS / "guides" / "own-loop.md"):
        exec(text, script | hugging_face_names() if "TrainerWatcher" in text else script)
    assert script["metrics"]["worst_drop"] < 5
    assert min(script["metrics"]["final_acc_per_task"]) > 75


def test_the_guide_to_language_models_runs(script, no_figures):
    # `from_pretrained` takes a folder of that name before it asks the Hub.
    tiny.build("llama").save_pretrained("distilgpt2")
    tiny.tokenizer().save_pretrained("distilgpt2")
    for _, text in steps_of(DOCS / "guides" / "language-models.md"):
        exec(text, script)
    assert run_command(["check", "outputs/language"]) in (0, 1, 3)


@pytest.mark.parametrize("page", ["repair-a-fine-tune", "add-intents"])
def test_the_guides_to_repairs_run(page):
    """The wheel's check runs these pages' scripts."""
    if page == "add-intents":
        tiny_texts.write_classifiers(Path())
        Path("widened").rename("tuned")
        for name in ("old", "new"):
            pd.read_json(f"{name}_topics.jsonl", lines=True).to_csv(f"{name}.csv", index=False)
    else:
        tiny_texts.write_language_models(Path())
        Path("trainer").rename("trainer-output")
        shutil.copytree("base", "distilbert/distilgpt2")
    commands = [text for kind, text in steps_of(DOCS / "guides" / f"{page}.md") if kind == "command"]
    assert [run_command(shlex.split(line)) for line in commands] == [int(page == "add-intents"), 0]


@pytest.mark.slow  # The same steps run quickly from tutorial.md.
def test_the_tutorial_notebook_runs(tmp_path):
    notebook = nbformat.read(DOCS / "start" / "tutorial.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('"steps=300"', '"steps=3", "model.hidden=[8,8]", "accelerator=cpu"')
        cell.source = cell.source.replace("*grid", '*grid, "hydra.launcher.n_jobs=1"')
    environment = os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")}
    nbclient.NotebookClient(notebook, timeout=240).execute(cwd=tmp_path, env=environment)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert len(list(tmp_path.glob("multirun/tutorial/*/*/summary.json"))) == 8


@pytest.mark.slow
def test_the_update_guides_first_example_passes_at_its_full_size():
    (_, script), *commands = steps_of(DOCS / "guides" / "update-a-model.md")[:4]
    runpy.run_path(str(ROOT / script))
    assert [line.split()[0] for _, line in commands] == ["train", "update", "check"]
    assert [run_command(shlex.split(line)) for _, line in commands] == [0, 0, 0]


def test_the_api_reference_has_every_public_name():
    assert sorted(re.findall(r"^::: mindgap\.(\w+)$", text_of(DOCS / "reference" / "api.md"), re.MULTILINE)) == sorted(
        mindgap.__all__
    )


@pytest.mark.parametrize("line", sorted(ONLY_PARSED))
def test_what_cannot_run_here_is_parsed(line):
    assert ("command", line) in steps_of(*PAGES)
    command, *arguments = shlex.split(line)
    options = build_command_parser(command).parse_intermixed_args(arguments)
    if "-m" in arguments:
        assert run_command([command, "--cfg", "hydra", *options.overrides]) == 0


def test_python_names_are_public():
    text = "\n".join(map(text_of, PAGES))
    names = set(re.findall(r"(?<!::: )\bmindgap\.([A-Za-z]\w+)", text))
    assert names <= {*mindgap.__all__, "training", "json", "pt"}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
