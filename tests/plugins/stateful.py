"""Plugins that keep state in the ways that users do."""

import copy
import logging
import random
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

import mindgap


@dataclass
class Tally:
    calls: int = 0


class Hoarder(mindgap.Part):
    def setup(self):
        self.tally, self.recent, self.by_task = Tally(), deque(maxlen=3), defaultdict(list)
        self.squash, self.head, self.own = lambda value: value.tanh(), self.model.head, np.random.RandomState(1)
        self.share, self.log = Fraction(1, 3), logging.getLogger("mine")  # of other libraries, and constant
        self.offset = torch.nn.Parameter(torch.zeros((), device=self.head.weight.device))
        self.optimizer.add_param_group({"params": [self.offset]})

    def end_task(self, task):
        self.teacher = copy.deepcopy(self.model).eval()
        self.anchors = {weight: weight.detach().clone() for weight in self.model.parameters()}

    def loss(self, outputs, batch):
        self.tally.calls += 1
        self.recent.append(self.rng.random() + self.own.rand() + np.random.rand() + random.random())
        self.by_task[batch.position.task].append(np.array(batch.rows))
        weight = (
            0.03 * float(self.share) * sum(self.recent)
            + 1e-3 * self.tally.calls
            + 1e-3 * sum(map(len, self.by_task.values()))
        )
        loss = weight * self.head.weight.square().sum() + (self.offset - self.squash(outputs).mean()).square()
        if batch.position.task > 1:
            loss = loss + 0.1 * (outputs - self.teacher(batch.inputs).detach()).square().mean()
            loss = loss + sum((now - then).square().sum() for now, then in self.anchors.items())
        return loss


class Momentum(mindgap.GradientTransform):
    """A buffer and a module that appear late, and a plain attribute."""

    calls = 0

    def forward(self, model, batch):
        if not self.calls:
            self.register_buffer("velocity", torch.zeros_like(model.head.weight))
            self.first = copy.deepcopy(model.head)
        self.calls += 1
        model.head.weight.grad += (
            self.velocity.lerp_(model.head.weight.grad, 1 / self.calls) + self.first.weight.detach()
        )


class Locked(mindgap.Part):
    def __init__(self, late=False):
        self.lock = Fraction(1) if late else threading.Lock()

    def start_task(self, task):
        self.lock += 1


class Meddler(mindgap.Probe):
    looks = 0

    def measure(self, step):
        self.looks += 1
        self.model.train()(self.context.train.fetch(np.arange(8))[0])
        return {"looks": self.looks, "=draw": float(torch.rand(()) + np.random.rand() < 2)}


class Surgeon(mindgap.Part):
    """Changes the model and the optimizer in the ways that a checkpoint can follow."""

    def setup(self):
        self.masks = False
        self.handles = [self.model.backbone.register_forward_hook(self.keep)]
        self.model.head.weight.register_hook(lambda gradient: gradient * (0.5 if self.masks else 1))
        self.extra = torch.nn.Linear(self.model.backbone.width, 1).to(self.model.head.weight.device)
        self.optimizer.add_param_group({"params": self.extra.parameters(), "lr": 0.003})

    def keep(self, module, inputs, features):
        self.features = features

    def end_task(self, task):
        self.masks = True
        next(self.model.parameters()).requires_grad_(False)
        self.optimizer.param_groups[0]["lr"] /= 2
        for layer in self.model.backbone.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 0.5

    def loss(self, outputs, batch):
        return self.extra(self.features).square().mean()

    def logged(self):
        return {"extra_lr": self.optimizer.param_groups[1]["lr"]}


class Late(mindgap.Part):
    def __init__(self, change):
        self.change = change

    def start_task(self, task):
        head = self.model.head
        if task == 2 and self.change == "gradient":
            head.weight.register_hook(torch.zeros_like)
        if task == 2 and self.change == "output":
            head.register_forward_hook(lambda module, inputs, outputs: outputs / 2)
        if task == 2 and self.change == "layer":
            self.model.head = copy.deepcopy(head)
        if task == 2 and self.change == "optimizer":
            self.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.zeros(1))]})


class Slope(mindgap.Probe):
    def __init__(self, writes=False):
        self.writes = writes

    def measure(self, step):
        weight = self.model.head.weight
        weight.data += self.writes
        with torch.enable_grad():
            weight.sum().backward()
        return {"slope": weight.grad.mean()}
