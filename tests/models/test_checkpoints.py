import argparse
import collections
import copy
import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from deployed import CLASSES, SAVERS, adopted, as_if_trained, library_model, other_weights, prefixed, save_plain
from helpers import RunsCode, load_initial
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from mindgap import UserError
from mindgap.models.adopted import AdoptedBackbone
from mindgap.models.classifier import Classifier

INPUTS = torch.randn(200, 6, generator=torch.Generator().manual_seed(0)) * 3
FILE = Path("deployed.pt")


def net(rows=3, *after):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, rows), *after).eval()


def loaded(content, names=CLASSES, classes=CLASSES, module=None, **options):
    if content is not None:
        torch.save(content, FILE)
    network = Classifier(AdoptedBackbone(module or net(len(classes)), (6,), classes=len(classes)), list(classes))
    load_initial(network, FILE, names, **options)
    return network.eval()


def answers(module, names):
    return [names[row] for row in module(INPUTS).argmax(dim=1)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("save", SAVERS)
def test_each_scripts_layout(save, tmp_path, capsys):
    save(module := net(), tmp_path / FILE)
    assert torch.equal(loaded(None)(INPUTS), module(INPUTS))
    assert ("(EMA)" in capsys.readouterr().err) == (save in SAVERS[:2])


def test_real_wrappers():
    module = net()
    state = torch.compile(nn.DataParallel(nn.Sequential(torch.compile(module)))).state_dict()
    assert torch.equal(loaded(state)(INPUTS), module(INPUTS))


names = st.lists(st.sampled_from(["a", "b", "c", "10", "2", "é"]), min_size=2, unique=True)


@given(stored=names, in_data=names, form=st.integers(0, 5))
def test_answers_are_the_deployed_ones_whatever_classes_the_data_have(stored, in_data, form):
    rows = list(enumerate(stored))[::-1]
    naming = [
        {"classes": stored},
        {"classes": np.array(stored)},
        {"class_names": dict(rows)},
        {"id2label": {str(row): np.str_(name) for row, name in rows}},
        {"class_to_idx": {name: np.int64(row) for row, name in rows}},
        {"hyper_parameters": {"class_names": tuple(stored)}},
    ][form]
    module, in_data = net(len(stored)), list(dict.fromkeys([*in_data, stored[0]]))
    network = loaded({"state_dict": module.state_dict()} | naming, None, in_data)
    assert network.classes[: len(in_data)] == in_data
    assert answers(network, network.classes) == answers(module, stored)


@pytest.mark.parametrize("order", [range(12), sorted(range(12), key=str), range(1, 13), sorted(range(1, 13), key=str)])
def test_the_data_show_the_order_of_numbered_rows(order, capsys):
    module, stored, classes = net(12), list(map(str, order)), list(map(str, sorted(order)))
    labels = torch.tensor([classes.index(name) for name in answers(module, stored)])
    network = loaded(module.state_dict(), None, classes, examples=[(INPUTS, labels)])
    assert answers(network, network.classes) == answers(module, stored)
    assert f"They are [{','.join(stored)}]: that order gets 200 of 200" in capsys.readouterr().err


@pytest.mark.parametrize("evidence", ["both orders agree", "three rows differ", "the labels are noise", "none"])
def test_numbered_rows_in_no_clear_order_are_refused(evidence):
    module, classes = net(12), list(map(str, range(12)))
    module[2].bias.data[:2] += 0.5
    labels = module(INPUTS).argmax(dim=1)
    alike, differing = (labels < 2).nonzero()[:, 0], (labels >= 2).nonzero()[:, 0]  # 0 and 1 lead in either order
    assert min(len(alike), len(differing)) > 20
    rows = {"both orders agree": alike, "three rows differ": torch.cat([alike, differing[:3]])}.get(evidence)
    examples = [(INPUTS, torch.randint(12, (200,))) if rows is None else (INPUTS[rows], labels[rows])]
    with pytest.raises(UserError, match=r"do not show the order.*init_classes="):
        loaded(module.state_dict(), None, classes, examples=examples * (evidence != "none"))
    assert answers(loaded(None, classes, classes), classes) == answers(module, classes)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}])
def test_other_objects_are_neither_imported_nor_in_the_way(options, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("class Settings(list):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    import theirs

    objects = [
        Path("a"),
        argparse.Namespace(a=1),
        OmegaConf.create({"a": [1]}),
        functools.partial(torch.optim.SGD, lr=1),
    ]
    objects += [
        np.float32(1),
        np.ones(2),
        collections.defaultdict(list, a=[1]),
        {Path("key"): {1}},
        theirs.Settings("ab"),
    ]
    module = net()
    torch.save({"model_state": module.state_dict(), "hyper_parameters": {"all": objects}}, FILE, **options)
    del sys.modules["theirs"]
    assert torch.equal(loaded(None)(INPUTS), module(INPUTS))
    assert "theirs" not in sys.modules


def test_several_sets_of_weights():
    old = other_weights(new := net())
    both = prefixed(old, "old.") | prefixed(new, "model.")
    with pytest.raises(UserError, match="init_weights=old or init_weights=model"):
        loaded(both)
    assert torch.equal(loaded(both, weights="model")(INPUTS), new(INPUTS))
    assert torch.equal(loaded(prefixed(new, "a.") | prefixed(new, "b."))(INPUTS), new(INPUTS))
    averaged = {"state_dict": old.state_dict(), "state_dict_ema": new.state_dict()}
    assert torch.equal(loaded(averaged, weights="state_dict")(INPUTS), old(INPUTS))
    with pytest.raises(UserError, match="init_weights=best does not name"):
        loaded(averaged, weights="best")


@pytest.mark.parametrize("other", ["ema_state_dict", "ema", "model_ema", "swa", "teacher"])
def test_a_name_does_not_show_which_weights_were_deployed(other):
    live = other_weights(deployed := net())
    with pytest.raises(UserError, match=f"init_weights=state_dict or init_weights={other}"):
        loaded({"state_dict": deployed.state_dict(), other: prefixed(live, "module.")})
    assert torch.equal(loaded(None, weights="state_dict")(INPUTS), deployed(INPUTS))


def test_lightning_keeps_its_average_in_the_state_dict():
    live = other_weights(averaged := net())
    content = {"current_model_state": live.state_dict(), "state_dict": averaged.state_dict()}
    assert torch.equal(loaded(content)(INPUTS), averaged(INPUTS))


def deep_net():
    """BatchNorm's buffers and the two hidden layers repeat shapes, so shapes alone do not identify a tensor."""
    layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3)
    return as_if_trained(nn.Sequential(*layers))


def parameters_of(module):
    return {name: parameter.detach() for name, parameter in module.named_parameters()}


# Each takes the averaged parameters by name, and gives the entries that a script adds to its checkpoint.
AVERAGES = {
    "torch_ema": lambda named: {"ema": {"decay": 0.9, "shadow_params": list(named.values()), "collected_params": None}},
    "tuple": lambda named: {"ema": tuple(named.values())},
    "arrays": lambda named: {"ema": [tensor.numpy() for tensor in named.values()]},
    "numbered": lambda named: {"ema": dict(enumerate(named.values()))},
    "groups": lambda named: {"ema": [[t for t in named.values() if t.ndim == ndim] for ndim in (2, 1)]},
    "no buffers": lambda named: {"ema": named | {"steps": torch.tensor(9.0)}},
    "no dots": lambda named: {"ema": {name.replace(".", ""): tensor for name, tensor in sorted(named.items())[::-1]}},
    "other names": lambda named: {"ema": {f"p{index}": tensor for index, tensor in enumerate(named.values())}},
    "deep": lambda named: {"callbacks": [{"a": {"b": {"ema": {"c": named}}}}]},
    "object": lambda named: {"ema": argparse.Namespace(shadow=list(named.values()))},
}


@pytest.mark.parametrize("trained_layers", ["01245", "45", "2"])
@pytest.mark.parametrize("layout", AVERAGES)
def test_an_average_that_is_no_state_dict_is_offered(layout, trained_layers):
    averaged = copy.deepcopy(live := deep_net())
    named = {name: tensor for name, tensor in parameters_of(averaged).items() if name[0] in trained_layers}
    for tensor in named.values():
        tensor += 0.005 * torch.randn_like(tensor)
    with pytest.raises(UserError, match=r"init_weights=model or init_weights=\S*ema"):
        loaded({"model": live.state_dict()} | AVERAGES[layout](named), module=deep_net())
    assert torch.equal(loaded(None, module=deep_net(), weights="model")(INPUTS), live(INPUTS))
    assert torch.equal(loaded(None, module=deep_net(), weights="ema")(INPUTS), averaged(INPUTS))


@pytest.mark.parametrize("prefix", ["", "net."])
@pytest.mark.parametrize("spell", ["ema.{name}", "ema_{joined}", "ema.{index}"])
def test_an_average_inside_the_state_dict_can_be_chosen(spell, prefix):
    averaged = other_weights(live := net())
    content = prefixed(live, prefix)
    for index, (name, tensor) in enumerate(parameters_of(averaged).items()):
        content[spell.format(name=name, joined=name.replace(".", ""), index=index)] = tensor
    with pytest.raises(UserError, match="init_weights=ema"):
        loaded(content)
    assert torch.equal(loaded(None, weights=prefix or ".")(INPUTS), live(INPUTS))
    assert torch.equal(loaded(None, weights="ema")(INPUTS), averaged(INPUTS))


def test_a_pickled_average_can_be_chosen():
    averaged = other_weights(live := net())
    with pytest.raises(UserError, match="init_weights=model or init_weights=ema"):
        loaded({"model": live.state_dict(), "ema": averaged})
    assert torch.equal(loaded(None, weights="ema")(INPUTS), averaged(INPUTS))


def test_a_list_that_fits_several_layers_is_not_guessed():
    with pytest.raises(UserError, match="fit the model's layers in several ways"):
        loaded({"model": deep_net().state_dict(), "ema": [torch.randn(8, 8)]}, module=deep_net(), weights="ema")


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, functools.partial(torch.optim.SGD, momentum=0.9)])
def test_tensors_that_are_not_other_weights_cause_no_question(optimizer):
    module = deep_net()
    optimizer = optimizer(module.parameters())
    module(INPUTS).square().mean().backward()
    optimizer.step()
    state = optimizer.state_dict()["state"]
    content = {"model": module.state_dict(), "optimizers": [optimizer.state_dict()], "state": state}
    content |= {key: [entry[key] for entry in state.values()] for key in state[0] if key != "momentum_buffer"}
    content |= {"same": list(module.parameters()), "centres": [torch.randn(8)] * 3, "prototypes": torch.randn(3, 8)}
    assert torch.equal(loaded(content, module=deep_net())(INPUTS), module(INPUTS))


def with_nan():
    module = net()
    module[0].weight.data[0, 0] = torch.nan
    return module.state_dict()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (with_nan, "0.weight is not finite"),
        (lambda: net(3, nn.Tanh(), nn.Linear(3, 3)).state_dict(), "no use for 4.weight, 4.bias"),
        (net, "Save a state_dict"),
        (lambda: {"model": net(), "epoch": 1}, "Save a state_dict"),
        (lambda: {"state_dict": net().state_dict(), "extra": RunsCode()}, "would run code"),
        (lambda: {"epoch": 3}, "no tensors"),
        (
            lambda: {"state_dict": net().state_dict(), "class_names": {1: "a", 2: "b", 3: "c"}},
            "do not name the head's outputs",
        ),
        (lambda: {"state_dict": net().state_dict(), "classes": ["a", "b"]}, "3 outputs, but 2"),
        (lambda: net().state_dict() | {"2.weight": torch.ones(3, 9)}, r"its head 2.weight has the shape \(3, 9\)"),
        (lambda: net().state_dict(), "does not say which class"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(content, words):
    with pytest.raises(UserError, match=f"deployed.pt.*{words}"):
        loaded(content(), None)
    assert not Path("it ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot write TorchScript")
def test_torchscript_is_named():
    torch.jit.trace(net(), INPUTS).save(FILE)
    with pytest.raises(UserError, match="is a TorchScript archive"):
        loaded(None)


@given(kept=st.floats(0, 0.99), zipped=st.booleans())
def test_a_truncated_file_is_named(kept, zipped):
    torch.save({"model": net().state_dict(), "out": Path("a")}, FILE, _use_new_zipfile_serialization=zipped)
    FILE.write_bytes(FILE.read_bytes()[: int(kept * FILE.stat().st_size)])
    with pytest.raises(UserError, match=r"deployed\.pt is damaged or cut short"):
        loaded(None)


def test_a_deeper_model_of_the_family_is_refused():
    save_plain(library_model("timm/test_resnet", layers=(1, 2, 1, 1), num_classes=3)[0], FILE)
    with pytest.raises(UserError, match=r"no use for layer2\.1\.conv1\.weight"):
        load_initial(adopted("timm/test_resnet", 16), FILE, CLASSES)


def test_preprocessing_is_announced(capsys):
    save_plain(library_model("timm/test_resnet", num_classes=3)[0], FILE)
    load_initial(adopted("timm/test_resnet", 16), FILE, CLASSES)
    said = " ".join(capsys.readouterr().err.split())
    assert "model.input_size=16 model.crop=0.95 model.crop_mode=center model.interpolation=bilinear model.mean=" in said


@pytest.mark.parametrize(("body", "head"), [("", "2.1."), ("backbone.", "classifier.")])
def test_a_head_that_fine_tuning_added(body, head):
    module, name = net(), body.strip(".") or "."
    with pytest.raises(UserError, match=f"has {head}weight, {head}bias beside .* its head, .* init_weights={name}"):
        loaded(prefixed(module[:2], body) | prefixed(module[2], head))
    assert torch.equal(loaded(None, weights=name)(INPUTS), module(INPUTS))


def test_weights_beside_the_model_are_left_out_only_on_request():
    module = net()
    with pytest.raises(UserError, match=r"has scale\.mean beside .* no part .* init_weights=net\."):
        loaded(prefixed(module, "net.") | {"scale.mean": torch.ones(6), "criterion.weight": torch.ones(3)})
    assert torch.equal(loaded(None, weights="net")(INPUTS), module(INPUTS))


def test_a_single_logit(capsys):
    module = net(1)
    module[2].bias.data -= module(INPUTS).median().detach() - 1e-3
    network = loaded(module.state_dict(), ["no", "yes"], ["yes", "no"], net(1))
    assert answers(network, network.classes) == ["yes" if logit > 0 else "no" for logit in module(INPUTS)]
    assert "single logit" in capsys.readouterr().err


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(8, 3), nn.Linear(8, 2, bias=False), nn.Linear(2, 3, bias=False)

    def forward(self, features):
        return self.base(features) + 2 * self.up(self.down(features))


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = nn.Parameter(torch.randn(3, 3))

    def forward(self, features):
        return F.normalize(features) @ F.normalize(self.means).T


def with_peft(**options):
    import peft

    return peft.get_peft_model(net(), peft.LoraConfig(r=2, init_lora_weights=False, **options))


@pytest.mark.parametrize(
    ("build", "width"),
    [
        (lambda: net(3, nn.Softmax(dim=1)), 8),
        (lambda: net(3, nn.Sigmoid()), 8),
        (lambda: nn.Sequential(*net()[:2], Lora()), 8),
        (lambda: with_peft(target_modules=["0", "2"]), 8),
        (lambda: with_peft(target_modules=["0"], modules_to_save=["2"]), 8),
        (lambda: nn.Sequential(*net()[:2], nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))), 8),
        (lambda: nn.Sequential(*net()[:2], nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.Flatten()), 3),
        (lambda: nn.Linear(6, 3), 6),
    ],
)
def test_heads_of_users_modules(build, width):
    module = as_if_trained(build())
    network = loaded(module.state_dict(), module=build())
    assert (network.backbone.width, answers(network, CLASSES)) == (width, answers(module, CLASSES))
    assert answers(copy.deepcopy(network), CLASSES) == answers(module, CLASSES)


@pytest.mark.parametrize("after", [lambda: nn.BatchNorm1d(3), Prototypes])
def test_what_changes_the_heads_answers_is_refused(after):
    with pytest.raises(UserError, match="predicts other classes than its head 2"):
        loaded(as_if_trained(net(3, after())).state_dict(), module=net(3, after()))


def test_a_head_that_stays_breaks_ties_as_the_deployed_one():
    def rectified():
        head = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*net()[:2], *head)

    module = rectified()
    module[3].bias.data.fill_(-0.4)
    assert 10 < (module(INPUTS).amax(dim=1) == 0).sum() < 190
    network = loaded(module.state_dict(), classes=["dog", "cow", "bee"], module=rectified())
    assert answers(network, network.classes) == answers(module, CLASSES)
    again = loaded(network.state_dict(), network.classes, ["bee", "emu", "dog"], rectified())
    assert answers(again, again.classes) == answers(module, CLASSES)
