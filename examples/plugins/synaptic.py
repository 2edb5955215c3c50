"""A part with state that is shaped like the weights: Synaptic Intelligence (Zenke et al. 2017)."""

import torch
from torch import Tensor

import mindgap


class SynapticIntelligence(mindgap.Part):
    """Holds each weight where the last task left it, as firmly as its moves have lowered the loss."""

    def __init__(self, strength: float, damping: float) -> None:
        self.strength, self.damping = strength, damping

    def setup(self) -> None:
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.importance = torch.zeros_like(self.now())

    def now(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.weights])

    def start_task(self, task: int) -> None:
        self.anchor = self.last = self.now()
        self.gradient, self.work = torch.zeros_like(self.anchor), torch.zeros_like(self.anchor)

    def gradients(self, batch: mindgap.Batch) -> None:
        self.count_last_move()
        self.gradient = torch.cat([weight.grad.flatten() for weight in self.weights])
        pull = 2 * self.strength * self.importance * (self.last - self.anchor)
        for weight, own in zip(self.weights, pull.split([weight.numel() for weight in self.weights]), strict=True):
            weight.grad += own.view(weight.shape)

    def count_last_move(self) -> None:
        self.work -= self.gradient * ((now := self.now()) - self.last)
        self.last = now

    def end_task(self, task: int) -> None:
        if self.context.order.timeline.steps[task - 1]:  # else a loaded model knew it
            self.count_last_move()
            self.importance += self.work.clamp(min=0) / ((self.last - self.anchor).square() + self.damping)
