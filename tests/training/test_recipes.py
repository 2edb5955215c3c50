"""A strategy's class and its config are one description."""

import pytest
import torch
from helpers import ROOT, Finished

from mindgap import UserError
from mindgap.config.composer import Composer
from mindgap.models.classifier import Classifier
from mindgap.models.networks import MLP
from mindgap.run.assemble import assemble
from mindgap.run.hardware import make_trainer
from mindgap.run.plan import Planner
from mindgap.training.strategies import AAR, Steady

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def network(head="linear"):
    return Classifier(MLP((4,), [3]), ["a", "b"], head)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "conf" / "strategy").glob("*.yaml")))
def test_the_class_trains_as_the_command_does(name, train):
    overrides = Finished.small("steps=3")
    plan = Planner().plan(Composer().resolve_config([f"strategy={name}", *overrides]))
    configured, data = assemble(plan)
    in_python = type(configured).from_overrides(configured.model, *overrides)
    make_trainer(plan.settings, []).fit(in_python, datamodule=data)
    weights = train(f"strategy={name}", "steps=3").weights
    assert all(torch.equal(value, weights[key]) for key, value in in_python.model.state_dict().items())


def test_the_plain_constructor_has_no_presets():
    steady = Steady(network())
    assert (steady.lr, steady.precondition.omega, steady.stream.func.__name__) == (0.1, 1, "replay")
    assert Steady.from_overrides(network()).lr == 1


def test_python_refuses_what_the_command_refuses():
    assert AAR(network("cosine")).loss.s_max == 10
    for build, cause in {
        lambda: AAR(network()): "cosine head",
        lambda: Steady(network(), lr=-1): "lr=-1",
        lambda: AAR.from_overrides(network("cosine"), "s_min=30"): "s_min=30",
    }.items():
        with pytest.raises(UserError, match=cause):
            build()


PRETRAINED = ["benchmark=folder", "model=timm/resnet18", "strategy=steady"]


@pytest.mark.parametrize("typed", ["omega=2", "lr=0.009", "lr=0.01", "lr=0.5", "precondition=lpr_online", "warmup=0"])
def test_no_setting_of_a_method_changes_the_recipe(typed):
    usual, settings = (Composer().resolve_config([*PRETRAINED, *more]).settings for more in ([], [typed]))
    assert settings.protect == usual.protect | ({"omega": 2} if typed == "omega=2" else {})
    assert (settings.choices["optimizer"], settings.protect["rank"], settings.average_decay) == ("adamw", 64, "auto")


@pytest.mark.parametrize(
    ("typed", "parts"),
    [("split_mnist", ["teacher"]), ("split_mnist parts=none", []), ("rotated_mnist", []), ("cifar100", [])],
)
def test_the_mlp_gets_a_teacher_where_tasks_add_classes(typed, parts):
    assert list(Composer().resolve_config(f"strategy=steady benchmark={typed}".split()).settings.parts) == parts


def test_a_recipe_can_be_named():
    scratch = Composer().resolve_config([*PRETRAINED, "recipe=scratch"]).settings
    assert (scratch.protect, scratch.choices["precondition"], scratch.lr) == ({}, "lpr_adaptive", 0.03)
    for typed, cause in {
        "recipe=fast": "auto, angular, scratch, single_pass, trained",
        "refresh=3": "lpr_adaptive",
    }.items():
        with pytest.raises(UserError, match=cause):
            Composer().resolve_config([*PRETRAINED, typed])


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("benchmark=split_mnist", (2, 4, 3, 0.01)),
        ("benchmark=split_mnist lr=0.1 s_max=8 class_weight_length=null", (2, 8, None, 0.1)),
        ("benchmark=rotated_mnist", (2, 4, 3, 0.1)),
    ],
)
def test_aar_fits_what_its_paper_leaves_open_to_the_mlp(typed, expected):
    settings = Composer().resolve_config(f"strategy=aar {typed}".split()).settings
    assert (settings.s_min, settings.s_max, settings.class_weight_length, settings.lr) == expected


def test_longer_class_weights_start_with_the_same_predictions():
    plans = (
        Planner().plan(Composer().resolve_config(["strategy=angular", f"class_weight_length={n}"])) for n in (3, "null")
    )
    longer, usual = (assemble(plan)[0].model for plan in plans)
    inputs = torch.rand(5, 1, 28, 28)
    torch.testing.assert_close(longer.head.weight.norm(dim=1), torch.full((10,), 3.0))
    torch.testing.assert_close(longer(inputs), usual(inputs))


@pytest.mark.parametrize(
    ("typed", "width"),
    [("cifar100", 64), ("mini_imagenet", 64), ("clrs", 64), ("cifar100_lite", 64), ("cifar100_small", 20)],
)
def test_the_papers_benchmarks_have_the_full_width(typed, width):
    assert Composer().resolve_config([f"benchmark={typed}"]).settings.model["width"] == width
