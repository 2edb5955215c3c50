"""A user's own loop around an MLP, with each of mindgap's tools and without. The functions return its seconds."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mindgap
from benchmarks.speed import sizes
from benchmarks.speed.clock import seconds_of
from benchmarks.speed.plain import accuracies, draw, load_split, make_mlp, memory_of, take_step


class Loop:
    """A model, its optimizer and the data of two tasks."""

    def __init__(self, scale: int, head: type[nn.Module] = nn.Linear) -> None:
        self.steps = sizes.sizes_at(scale)["loop_steps"]
        self.model = make_mlp(head)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.examples = load_split("new", "train")
        self.memory = memory_of(load_split("old", "train"))
        self.test_sets = [load_split(task, "test") for task in ("old", "new")]

    def loss_on(self, examples: tuple[Tensor, Tensor]) -> Tensor:
        """Return the cross-entropy on a random batch of the examples."""
        inputs, labels = draw(examples)
        return F.cross_entropy(self.model(inputs), labels)

    def replay_loss(self) -> Tensor:
        """Return the cross-entropy on a random batch of the memory."""
        return self.loss_on(self.memory)

    def train(self, replay_loss: Callable[[], Tensor], after_step: Callable[[int], object] = lambda step: None) -> None:
        """Learn the new task with replay."""
        for step in range(1, self.steps + 1):
            take_step(self.optimizer, self.loss_on(self.examples) + replay_loss())
            after_step(step)


def replay(scale: int) -> float:
    loop = Loop(scale)
    return seconds_of(lambda: loop.train(loop.replay_loss))


def stabilizer(scale: int) -> float:
    loop = Loop(scale)
    stabilizer = mindgap.Stabilizer(loop.model, loop.optimizer, replay_size=sizes.BATCH_SIZE)

    def learn_task() -> None:
        stabilizer.start_task(loop.memory, steps=loop.steps)
        loop.train(stabilizer.replay_loss)

    return seconds_of(learn_task)


def lpr(scale: int) -> float:
    loop = Loop(scale)
    lpr = mindgap.LPR(loop.model, loop.optimizer, omega=0.01)

    def learn_task() -> None:
        lpr.refresh(loop.memory[0])
        loop.train(loop.replay_loss)

    return seconds_of(learn_task)


def evaluated_replay(scale: int) -> float:
    loop = Loop(scale)

    def evaluate_if_due(step: int) -> None:
        if step % sizes.EVALUATION_INTERVAL == 0:
            accuracies(loop.model, loop.test_sets)

    return seconds_of(lambda: loop.train(loop.replay_loss, evaluate_if_due))


def watcher(scale: int) -> float:
    loop = Loop(scale)
    watcher = mindgap.Watcher(loop.model, loop.test_sets, "out", every=sizes.EVALUATION_INTERVAL, dense=0)

    def learn_task() -> None:
        watcher.end_task()  # the model is taken to know the old task
        loop.train(loop.replay_loss, lambda step: watcher.step())
        watcher.end_task()

    return seconds_of(learn_task)


def time_loss(loop: Loop, criterion: Callable[[Tensor, Tensor, Tensor], Tensor]) -> float:
    """Return the seconds of training on joined batches of new and replayed examples, with this loss."""

    def step() -> None:
        inputs, labels = map(torch.cat, zip(draw(loop.examples), draw(loop.memory), strict=True))
        replayed = torch.arange(len(labels), device=labels.device) >= sizes.BATCH_SIZE
        take_step(loop.optimizer, criterion(loop.model(inputs), labels, replayed))

    return seconds_of(step, loop.steps)


def cross_entropy(scale: int) -> float:
    return time_loss(Loop(scale), lambda outputs, labels, replayed: F.cross_entropy(outputs, labels))


def aar_loss(scale: int) -> float:
    return time_loss(Loop(scale, mindgap.CosineHead), mindgap.AARLoss())
