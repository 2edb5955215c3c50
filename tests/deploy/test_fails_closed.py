"""What must never end as PASSED: stale verdicts, unchecked updates, and evidence that shows nothing."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image
from torchmetrics import MeanSquaredError
from vectors import adopt, checked, write
from weeks import QUIET, update

import mindgap
from mindgap.cli.main import run_command
from mindgap.store.verdict import read_verdict

pytestmark = pytest.mark.usefixtures("no_figures")
FORGETFUL = ["strategy=finetune", "lr=0.1", "steps=60"]


@pytest.fixture(scope="module")
def _updates():
    return {}


@pytest.fixture
def weeks(_updates, tmp_path_factory, no_figures):
    """A model w0, a harmless update `good` and a harmful update `bad`. None has been checked."""
    if not _updates:
        adopt()
        write("same.npz")
        write("shifted.npz", shift=0.65)
        mindgap.update("w0", "same.npz", "good", [*QUIET, "steps=5"])
        update("w0", "shifted.npz", "bad", *FORGETFUL)
        _updates["folder"] = shutil.copytree(".", tmp_path_factory.mktemp("weeks"), dirs_exist_ok=True)
    else:
        shutil.copytree(_updates["folder"], ".", dirs_exist_ok=True)


def disk_is_full(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_export_checks_an_update_that_has_no_verdict(weeks, refusal):
    assert "does not pass the default check" in refusal("export", "bad", "--out", "model.safetensors")
    assert not Path("model.safetensors").exists()
    assert mindgap.export("good", "model.safetensors").startswith("Wrote")
    assert read_verdict(Path("good")).passed


def test_a_verdict_belongs_to_its_weights(weeks, refusal):
    assert mindgap.check("good")
    shutil.copy("good/verdict.json", "bad")
    assert "judged other weights" in refusal("export", "bad", "--out", "model.safetensors")


def test_a_check_that_cannot_finish_withdraws_the_pass(weeks, refusal, monkeypatch):
    assert mindgap.check("good").folder == Path("good").absolute()
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", disk_is_full)
        assert "No space left" in refusal("check", "good", "--min-new", "100", "--out", "elsewhere")
    assert not [*Path("good").glob("check.*"), *Path("elsewhere").glob("check.*")]
    assert "did not finish" in refusal("export", "good", "--out", "model.safetensors")


@pytest.mark.parametrize("error", [MemoryError(), SystemExit(0), PermissionError(13, "Permission denied", "x")])
def test_a_crash_is_no_verdict_and_leaves_none(error, weeks, monkeypatch):
    def crash(*_):
        raise error

    assert run_command(["compare", "w0", "good", "old.npz"]) == 0
    monkeypatch.setattr("mindgap.deploy.gate.compare.judge", crash)
    assert run_command(["compare", "w0", "good", "old.npz"]) == 2
    assert not list(Path("comparison").glob("check.*"))


def test_checks_at_the_same_time_leave_one_verdict():
    Path("labels.csv").write_text("id,label\n" + "".join(f"{row},{row % 2}\n" for row in range(400)))
    for name, mistakes in (("old", 5), ("new", 50)):
        Path(f"{name}.csv").write_text(
            "id,prediction\n" + "".join(f"{row},{(row + (row < mistakes)) % 2}\n" for row in range(400))
        )
    for _ in range(5):
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(
                    lambda new: mindgap.compare("old.csv", new, "labels.csv", out="out"), ["old.csv", "new.csv"] * 2
                )
            )
        verdict = json.loads(Path("out/check.json").read_text())["verdict"]
        assert all(f"{verdict}:" in Path("out", name).read_text() for name in ("check.md", "check.html"))


def test_a_repair_can_be_repeated_and_leaves_nothing_behind(weeks, refusal, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", disk_is_full)
        assert "No space left" in refusal("repair", "bad", "--out", "fixed")
    assert not [*Path().glob("fixed"), *Path().glob(".partial*")]
    for _ in range(2):
        shutil.copytree("bad", ".partial-fixed/next")  # as a kill leaves it
        assert mindgap.repair("bad", "fixed").passed
        assert not list(Path().glob(".partial*"))
    assert read_verdict(Path("fixed")).passed


def test_data_with_a_split_are_scored_on_their_test_examples(weeks):
    fresh, shifted = np.load("same.npz"), np.load("shifted.npz")
    np.savez("split.npz", x_train=shifted["x"], y_train=shifted["y"], x_test=fresh["x"][:300], y_test=fresh["y"][:300])
    (drop,) = mindgap.compare("w0", "bad", "split.npz").details["figures"]["drops"]
    right = [
        int((np.array(mindgap.load(run).predict(fresh["x"][:300]), int) == fresh["y"][:300]).sum())
        for run in ("w0", "bad")
    ]
    assert [drop["rows"], drop["right_before"], drop["right_after"]] == [300, *right]


def test_training_images_are_not_scored_in_another_form(refusal):
    images = np.random.default_rng(0).integers(0, 255, (40, 8, 8, 3), np.uint8)
    for number, image in enumerate(images):
        folder = Path("photos", "test" if number < 10 else "train", str(number % 2))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    np.savez("photos.npz", x=images, y=np.arange(40) % 2)
    mindgap.train(
        [*QUIET, "benchmark=folder", "data.path=photos", "benchmark.task_count=1", "model=mlp", "steps=1"], "run"
    )
    assert "data.unseen=true" in refusal("compare", "run", "run", "photos.npz")
    assert (
        mindgap.compare("run", "run", "photos.npz", ["data.unseen=true"]).details["figures"]["drops"][0]["rows"] == 40
    )
    assert "only their 10 test examples" in mindgap.compare("run", "run", "photos").markdown


def test_a_class_stays_failed_in_the_next_update(weeks):
    write("more.npz", shift=0.65, seed=1)
    first = mindgap.check("bad", explain=False).details["limits"]["max_class_drop"]
    update("bad", "more.npz", "next", "strategy=finetune", "lr=1e-9", "steps=1")
    code, result = checked("next", "--no-explain", "--max-total-drop", "off", "--min-new", "0")
    second = result["limits"]["max_class_drop"]
    assert (code, result["limits"]["max_drop"]["passed"]) == (1, True)
    assert (second["subject"], second["value"]) == (first["subject"], pytest.approx(first["value"]))


def test_adopting_a_model_with_none_of_the_classes_is_an_error(refusal):
    write("old.npz", range(2), 100, labels=np.array(["zero", "one"]).take)
    torch.save(torch.nn.Linear(8, 2).state_dict(), "deployed.pt")
    model = ["model._target_=torch.nn.Linear", "+model.in_features=8", "+model.out_features=2", "init=deployed.pt"]
    data = ["benchmark=folder", "data.path=old.npz", "data.unseen=true", "init_classes=[0,1]", "logger=none"]
    assert "has the classes 0, 1, but the data have one, zero" in refusal("train", *model, *data, "steps=0")


def test_a_head_that_was_reset_is_refused_at_the_switch():
    tiny.build("bert").save_pretrained("deployed")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "deployed", num_labels=4, ignore_mismatched_sizes=True
    )
    watcher = mindgap.Watcher(model, [tiny.rows("bert", task, 200) for task in (0, 1)], "run")
    with pytest.raises(mindgap.UserError, match="copy the old ones"):
        watcher.end_task()


def watch_regression(slopes, last_test_set=True, nan_target=False):
    """Watch a model of y = slope · x whose slope is set, task by task. The true one is 1, and finally 1.05."""
    inputs = torch.linspace(-1, 1, 100)[:, None]
    targets = inputs.clone()
    targets[0] = torch.nan if nan_target else targets[0]
    test_sets = [(inputs, targets), *[(inputs, inputs)] * (len(slopes) - 2), (inputs, 1.05 * inputs)]
    given = test_sets if last_test_set else [*test_sets[:-1], None]
    model = torch.nn.Linear(1, 1, bias=False)
    watcher = mindgap.Watcher(model, given, "run", metrics={"mse": MeanSquaredError()})
    for task, slope in enumerate(slopes):
        given[task] = test_sets[task]
        model.weight.data.fill_(slope)
        watcher.step()
        watcher.end_task()
    return mindgap.check("run", max_measure_drop={"mse": 0.01})


def test_measures_pass_only_on_finite_values_that_show_learning():
    assert watch_regression([1, 1.05]).verdict == "PASSED"
    assert "no finite value of mse" in watch_regression([1, 1.05], nan_target=True).reasons[0]
    assert "worse than its best" in watch_regression([1, 2, 1.9]).reasons[0]
    assert "Nothing shows that the update learned" in watch_regression([1, 1], last_test_set=False).reasons[0]


def test_a_language_model_s_intervals_count_texts():
    model = tiny.build("llama")
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(6, 23, (30, 40), generator=generator)
    old = {"input_ids": tokens, "labels": tokens}

    def right_by_text():
        return (model(tokens).logits[:, :-1].argmax(-1) == tokens[:, 1:]).float().mean(1)

    watcher = mindgap.Watcher(model, [old, tiny.rows("llama", 1)], "run", search=False)
    watcher.end_task()
    before = right_by_text()
    model.lm_head.weight.data += 0.2 * torch.randn(model.lm_head.weight.shape, generator=generator)
    watcher.step()
    watcher.end_task()
    drops = 100 * (before - right_by_text()).double()
    verdict = mindgap.check("run")
    half_width = 2.0452 * drops.std().item() / 30**0.5  # Student's t with 29 degrees of freedom
    expected = [drops.mean().item() - half_width, drops.mean().item() + half_width]
    assert verdict.details["figures"]["drops"][0]["interval"] == pytest.approx(expected, abs=1e-3)
    assert "1,170 test tokens in 30 texts" in verdict.markdown
