import json
import sys
from pathlib import Path

import pytest
import torch
from deployed import CLASSES, adopted, images, library_model, write_rows
from helpers import EXAMPLE_PLUGINS, PLUGINS, ROOT, Finished, RunsCode, load_initial, write_images
from torchvision.transforms.functional import normalize

import mindgap
from mindgap.data.readers.mnist import load_mnist
from mindgap.models.adopted import AdoptedBackbone, from_timm, from_torchvision
from mindgap.models.classifier import Classifier
from mindgap.models.preparation import Prepare
from mindgap.store.tensors import read_model

sys.path.append(str(ROOT / "tests" / "plugins"))
from faults import Net

OWN = [*PLUGINS, "model._target_=faults.Net"]


@pytest.mark.parametrize("options", [["strategy=ncm"], ["strategy=steady"], ["strategy=aar", *OWN]])
def test_loaded_model_predicts_as_the_run_did(options, train, digits):
    run, dataset = train("benchmark=split_mnist", *options), load_mnist(digits, None)
    rows = dataset.is_test & (dataset.labels < 4)
    predicted = mindgap.load(run.folder).predict(dataset.inputs[rows])
    last = [row.correct for row in run.history if row.step == 24 and row.readout == run.summary["readout"]]
    assert sum(name == str(label) for name, label in zip(predicted, dataset.labels[rows], strict=True)) == sum(last)


def test_load_calls_no_unknown_function(train):
    run = train()
    run.summary["config"]["model"] = {"_target_": "os.mkdir", "path": "it ran"}
    (run.folder / "summary.json").write_text(json.dumps(run.summary))
    with pytest.raises(mindgap.UserError, match="trust=True"):
        mindgap.load(run.folder)


def test_first_task_of_no_steps_scores_the_loaded_run(train):
    deployed = train("tasks=1", "steps=40")
    update = train(f"init={deployed.folder}", "steps=[0,15]", "strategy=er", "readouts=[head,ema]")
    assert [(row.step, row.correct) for row in update.history[:2]] == [(0, deployed.history[-1].correct)] * 2
    assert update.metrics["stability_gap"] is not None


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: {"state_dict": {f"model.module.{k}": v for k, v in s.items()}}]
)
def test_head_rows_are_matched_by_name(wrap, tmp_path, train, refusal):
    write_images(tmp_path / "data", ["ant", "bee", "cow", "dog"])
    net = Net(2, inputs=192)
    torch.save(wrap(net.state_dict()), "deployed.pt")
    options = [*OWN, "+model.inputs=192", "benchmark=folder", "data.path=data", "init=deployed.pt", "lr=1e-30"]
    options.append("data.unseen=true")
    assert "init_classes=" in refusal("train", *Finished.small(*options))
    run = train(*options, "init_classes=[dog,bee]")
    assert torch.equal(run.weights["head.weight"][[3, 1]], net.out.weight)
    assert torch.equal(run.weights["backbone.module.body.1.weight"], net.body[1].weight)
    assert mindgap.load(run.folder).predict(tmp_path / "data" / "ant" / "0.png")[0] in ("dog", "bee")


def test_bad_checkpoints(tmp_path, refusal):
    torch.save({"state_dict": RunsCode()}, "code.pt")
    torch.save(Net(10).state_dict(), "other.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "other.pt").read_bytes()[:500])
    for name, cause in {
        "code": "would run code",
        "other": "not a checkpoint of the chosen model",
        "cut": "damaged",
    }.items():
        assert cause in refusal("train", *Finished.small(f"init={name}.pt"))
    assert not (tmp_path / "it ran").exists()


@pytest.mark.parametrize(
    ("make", "name", "width"), [(from_timm, "resnet10t", 512), (from_torchvision, "shufflenet_v2_x0_5", 1024)]
)
def test_library_models_get_the_input_they_expect(make, name, width):
    backbone = make((1, 28, 28), name, pretrained=False)
    prepared = backbone.prepare(torch.ones(1, 1, 28, 28))
    assert (prepared.shape[1], prepared.shape[2] >= 176, backbone.width) == (3, True, width)
    assert prepared[0, :, 0, 0].tolist() == pytest.approx([0.515 / 0.229, 0.544 / 0.224, 0.594 / 0.225])


def test_library_model_from_the_command_line(train, refusal):
    options = "model=torchvision/shufflenet_v2_x0_5", "model.input_size=32", "benchmark=split_mnist", "steps=2"
    run = train(*options, "model.pretrained=false", "freeze=true", "optimizer=adamw")
    assert mindgap.load(run.folder).classes == list("0123456789")
    assert "no such classifier" in refusal("train", "model=torchvision/resnet19", "logger=none")


def test_plugins_change_training_as_their_papers_say(train):
    options = *EXAMPLE_PLUGINS, "benchmark.angles=[0,90]", "steps=150", "lr=0.2", "eval.dense=0"
    forgets, held = (train(*options, "strategy=finetune", f"parts={name}") for name in ("none", "synaptic"))
    assert held.metrics["final_acc_per_task"][0] > forgets.metrics["final_acc_per_task"][0]
    er, plain, focal = (
        train(*options, "strategy=er", *loss) for loss in ([], ["loss=focal", "gamma=0"], ["loss=focal"])
    )
    assert torch.allclose(plain.weights["head.weight"], er.weights["head.weight"], atol=1e-5)
    assert not torch.allclose(focal.weights["head.weight"], er.weights["head.weight"], atol=1e-3)
    assert train(*options, "strategy=er", "readouts=[neighbour]").metrics["final_acc"] > 35


def test_chunks_are_sized_after_scaling_up(train, monkeypatch):
    """For the evaluation, the memory's features, the probes and LPR's refresh alike."""
    lengths, forward = set(), Prepare.forward
    monkeypatch.setattr(Prepare, "forward", lambda self, images: lengths.add(len(images)) or forward(self, images))
    monkeypatch.setattr("mindgap.data.examples.examples_per_chunk", lambda values, _: 5 * 3 * 32 * 32 // values)
    options = "model=timm/test_resnet", "model.pretrained=false", "model.input_size=32", "benchmark.cut=class"
    small = "steps=1", "batch_size=2", "replay_size=2", "strategy=lpr", "readouts=[ncm]", "probes=norms"
    train(*write_rows("data", list("abcd"), (3, 4, 4))[0][:2], *options, *small)
    assert max(lengths) == 5


@pytest.mark.parametrize("name", ["torchvision/squeezenet1_1", "timm/dla46_c"])
def test_a_model_that_the_release_cut_elsewhere_keeps_that_layout(name):
    """It found no Linear layer in these, so it put its head on their 1,000 outputs."""
    module, mean, std = library_model(name)
    head, inputs = torch.nn.Linear(1000, 3), images(2, 32)
    state = module.state_dict(prefix="backbone.module.") | head.state_dict(prefix="head.")
    saved = {"state_dict": state | {"allowed": torch.ones(3, dtype=torch.bool)}, "live_state_dict": {}, "format": 1}
    saved |= {"classes": CLASSES, "shape": [3, 32, 32], "memory": [torch.empty(0, 1000), torch.empty(0)]}
    expected = head(module(normalize(inputs, mean, std)))
    torch.save(saved, "model.pt")
    trained = mindgap.TrainedModel(adopted(name, 32), mindgap.Readout(), read_model(Path("model.pt")))
    torch.testing.assert_close(trained(inputs), expected)
    torch.save({key: saved[key] for key in ("state_dict", "classes")}, "weights.pt")
    load_initial(network := adopted(name, 32), Path("weights.pt"))
    torch.testing.assert_close(network.eval()(inputs), expected)


class Small(torch.nn.Sequential):
    def __init__(self, prepare=None):
        super().__init__(
            torch.nn.Conv2d(3, 4, 1), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(4, 3)
        )
        self.prepare = prepare or (lambda images: images)

    def forward(self, images):
        return super().forward(self.prepare(images))


@pytest.mark.parametrize(
    ("stated", "cause", "prepare"),
    [
        ({"mean": [0.5] * 3, "std": [0.25] * 3}, "passes them on in 0..1", lambda images: (images - 0.5) / 0.25),
        ({"img_size": 16}, "data.image_size=16", lambda images: torch.nn.functional.interpolate(images, 16)),
    ],
)
def test_an_own_module_has_to_prepare_images_as_its_checkpoint_states(stated, cause, prepare):
    right = Small(prepare)
    torch.save({"state_dict": right.state_dict(), "classes": CLASSES, "config": stated}, "deployed.pt")
    with pytest.raises(mindgap.UserError, match=cause):
        load_initial(Classifier(AdoptedBackbone(Small(), (3, 8, 8)), CLASSES), Path("deployed.pt"))
    load_initial(network := Classifier(AdoptedBackbone(Small(prepare), (3, 8, 8)), CLASSES), Path("deployed.pt"))
    torch.testing.assert_close(network.eval()(images(2, 8)), right(images(2, 8)))
