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
    plan = Planner().plan(Composer().request([f"strategy={name}", *overrides]))
    configured, data = assemble(plan)
    in_python = type(configured).from_overrides(configured.model, *overrides)
    make_trainer(plan.settings, []).fit(in_python, datamodule=data)
    weights = train(f"strategy={name}", "steps=3").weights
    assert all(torch.equal(value, weights[key]) for key, value in in_python.model.state_dict().items())


def test_the_plain_constructor_keeps_the_releases_defaults():
    steady = Steady(network())
    assert (steady.lr, steady.precondition.omega, steady.stream.func.__name__) == (0.1, 1, "replay")
    assert Steady.from_overrides(network()).lr == 1


def test_python_refuses_what_the_command_refuses():
    assert AAR(network("cosine")).loss.s_max == 20
    for build, cause in {
        lambda: AAR(network()): "cosine head",
        lambda: Steady(network(), lr=-1): "lr=-1",
        lambda: AAR.from_overrides(network("cosine"), "s_min=30"): "s_min=30",
    }.items():
        with pytest.raises(UserError, match=cause):
            build()
