"""The callbacks and the Stabilizer spell out arguments that are defined elsewhere, and have to keep up with them."""

import dataclasses
import inspect

import pytest
import torch

import mindgap
from mindgap.methods.protect.protections import Protections

TEST_SET = torch.eye(4), torch.arange(4)


def keyword_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


@pytest.mark.parametrize("name", ["WatcherCallback", "TrainerWatcher"])
def test_a_callback_takes_every_argument_of_the_watcher_with_its_default(name):
    callback_only = {"switches": None, "memory": None, "stabilizer": None, "name": None}
    assert keyword_defaults(getattr(mindgap, name)) == keyword_defaults(mindgap.Watcher) | callback_only


def test_a_callback_keeps_every_argument_for_its_watcher():
    callback = mindgap.WatcherCallback([TEST_SET], "run")
    assert {*callback._watcher_arguments, "served", "tokenizer"} == set(keyword_defaults(mindgap.Watcher))


def test_a_stabilizer_takes_every_protection():
    chosen = Protections(False, distillation=2.0, rank=3, omega=4.0, gain=5.0, new_class_gain=6.0, max_move=7.0)
    model = torch.nn.Linear(4, 4)
    stabilizer = mindgap.Stabilizer(model, torch.optim.SGD(model.parameters()), **dataclasses.asdict(chosen))
    stabilizer.start_task(TEST_SET, steps=5)
    assert stabilizer._protector.protections == chosen


def test_a_misspelt_setting_of_a_callbacks_stabilizer_is_named():
    with pytest.raises(mindgap.UserError, match=r"rnak.*rank"):
        mindgap.WatcherCallback([TEST_SET, TEST_SET], "run", memory=[TEST_SET], stabilizer={"rnak": 3})
