"""Plugins and models that own layers, in the right way and in wrong ones."""

from types import SimpleNamespace

import torch
from torch import nn

import mindgap


class Shift(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(shape))

    def forward(self, values):
        return values + self.offset


class Layers(mindgap.Part):
    """One layer of each kind, on the MLP."""

    def add_layers(self, model):
        first = model.backbone.layers[0][0]
        low_rank = nn.Sequential(nn.Linear(first.in_features, 2), nn.Linear(2, first.out_features))
        self.prompt = model.add_layer("prompt", Shift(first.in_features), before=first)
        adapter = nn.Linear(model.backbone.width, model.backbone.width)
        for weight in (*low_rank[1].parameters(), adapter.bias):
            nn.init.zeros_(weight)
        nn.init.eye_(adapter.weight)
        model.add_layer("lora", low_rank, beside=first)
        model.add_layer("adapter", adapter, after=model.backbone)

    def loss(self, outputs, batch):
        return 1e-3 * self.prompt.offset.square().sum()


class Wraps(mindgap.Part):
    def add_layers(self, model):
        model.backbone.layers[0] = nn.Sequential(model.backbone.layers[0], Shift(model.backbone.width))


class HookInSetup(mindgap.Part):
    def setup(self):
        self.layer = nn.Linear(self.model.backbone.width, self.model.backbone.width)
        self.model.backbone.register_forward_hook(lambda module, inputs, features: features + self.layer(features))
        self.optimizer.add_param_group({"params": self.layer.parameters()})


class OwnHook(mindgap.Part):
    """The average runs the live layer, because the hook is a closure."""

    def add_layers(self, model):
        layer = model.own = nn.Linear(model.backbone.width, model.backbone.width)
        model.backbone.register_forward_hook(lambda module, inputs, features: layer(features))


class ChangesLater(mindgap.Part):
    def start_task(self, task):
        if task == 2:
            self.model.backbone.layers[0][1] = nn.Tanh()


class Drifts(mindgap.Part):
    """Its hook keeps a running mean, which evaluations move too."""

    mean = 0.0

    def setup(self):
        self.model.backbone.register_forward_hook(self.centre)

    def centre(self, module, inputs, features):
        self.mean = 0.5 * self.mean + 0.5 * features.mean().item()
        return features - self.mean


class Scaled(nn.Module):
    def __init__(self, width, scale):
        super().__init__()
        self.scale, self.norm = scale, nn.BatchNorm1d(width)
        nn.init.zeros_(self.norm.weight)

    def forward(self, features):
        return features + self.scale * self.norm(features)


class Normalises(mindgap.Part):
    def __init__(self, scale=1.0, unused=0):
        self.scale = scale

    def add_layers(self, model):
        model.add_layer("norm", Scaled(model.backbone.width, self.scale), after=model.backbone)


class Random(mindgap.Part):
    def __init__(self, extra=0):
        self.extra = extra

    def add_layers(self, model):
        model.add_layer("random", nn.LazyLinear(model.backbone.width + self.extra), after=model.backbone)


class NeverRun(mindgap.Part):
    def add_layers(self, model):
        model.backbone.spare = nn.ReLU()
        model.add_layer("unused", nn.Identity(), after=model.backbone.spare)


class TooLate(mindgap.Part):
    def start_task(self, task):
        self.model.add_layer(f"task{task}", nn.Identity(), after=self.model.backbone)


class Misplaced(mindgap.Part):
    def add_layers(self, model):
        model.add_layer("late", nn.Identity(), after=model.head)


class Net(nn.Module):
    def __init__(self, flaw=None):
        super().__init__()
        self.flaw, self.helper = flaw, SimpleNamespace(scale=1.0)
        self.hidden, self.out = nn.Linear(784, 8), nn.Linear(8, 10)
        if flaw == "parametrized":
            nn.utils.parametrizations.weight_norm(self.hidden)
        self.register_buffer("noise", torch.randn(8) * (flaw == "unsaved"), persistent=False)

    def forward(self, images):
        features = self.hidden(images.flatten(1)) + self.noise
        if self.flaw == "random":
            features = nn.functional.dropout(features, 0.5)
        if self.flaw == "remembers" and not self.training:
            self.helper.scale *= 2
        return self.out(self.helper.scale * features)
