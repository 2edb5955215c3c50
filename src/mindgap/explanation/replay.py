"""Repeating a run's updates up to the end of one task, and seeing more of that task than the run did."""

import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from rich.progress import Progress
from torch import Tensor

from mindgap.explanation.switch import Switch
from mindgap.methods.context import Batch
from mindgap.methods.losses import logit_scale
from mindgap.methods.parts import Part
from mindgap.methods.readouts import embed
from mindgap.metrics.history import Curves
from mindgap.models.classifier import MASKED
from mindgap.models.eval_mode import eval_mode
from mindgap.run.assemble import assemble
from mindgap.run.fit import quiet_libraries
from mindgap.run.hardware import make_trainer
from mindgap.run.interpolation import MAX_ROWS, Weights
from mindgap.run.plan import Plan
from mindgap.store.record import Record
from mindgap.support.console import err
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.training.callbacks.base import StepCallback

TOLERANCE = 2.0  # points, between the replay's accuracy and the run's


class PathPoint(NamedTuple):
    """On sampled test rows: of the task that is hit hardest, and of the new one."""

    old_loss: float
    old_accuracy: float
    new_loss: float
    new_accuracy: float


class Gradients(NamedTuple):
    incoming: float
    rest: float
    cosine: float


class GradientSplit(Part):
    """Splits an update's gradient in two: that of the run's loss on the new task's incoming rows, and all the rest."""

    def __init__(self, steps: list[int]) -> None:
        self.steps = steps
        self.found: dict[int, Gradients] = {}

    def loss(self, outputs: Tensor, batch: Batch) -> None:
        if batch.step + 1 in self.steps:
            self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
            own = outputs.detach().requires_grad_()
            (slopes,) = torch.autograd.grad(self.criterion.on_batch(own, batch), own)
            slopes = slopes * (~batch.replayed & (batch.tasks == batch.position.task))[:, None]
            self.incoming = torch.autograd.grad(
                outputs, self.weights, slopes, retain_graph=True, materialize_grads=True
            )

    def gradients(self, batch: Batch) -> None:
        if batch.step + 1 in self.steps:
            whole = (torch.zeros_like(own) if own.grad is None else own.grad for own in self.weights)
            incoming, total = (torch.cat([own.reshape(-1) for own in side]) for side in (self.incoming, whole))
            norms = float(incoming.norm()), float((rest := total - incoming).norm())
            cosine = float(F.cosine_similarity(incoming, rest, dim=0, eps=1e-30))
            self.found[batch.step + 1] = Gradients(*norms, cosine)


class Replay(StepCallback):
    """`recorded` are the run's own curves for the read-out, which the replay has to meet."""

    def __init__(self, plan: Plan, switch: Switch, readout: str, recorded: Curves) -> None:
        super().__init__(Record())
        self.plan, self.switch, self.readout, self.recorded = plan, switch, readout, recorded
        self.steps = switch.steps
        self.split = GradientSplit(self.steps[1:])
        self.path: dict[int, PathPoint] = {}
        self.weights: dict[int, Weights] = {}  # this and the next at the start, the lowest point and the end
        self.answers: dict[int, np.ndarray] = {}  # for all test rows of the earlier tasks
        self.deviation = 0.0
        self._deepest: tuple[int, Weights] = switch.start, {}  # of the path

    def run(self) -> None:
        strategy, data = assemble(self.plan)
        strategy.parts["gradient split"] = self.split  # last, so that it sees what the others have done
        with quiet_libraries(), Progress(console=err, transient=True, disable=not err.is_terminal) as bar:
            self.bar, self.job = bar, bar.add_task("Repeating the updates", total=self.switch.end)
            self.trainer = make_trainer(self.plan.settings, [self])
            self.trainer.fit(strategy, datamodule=data)
        self._take_any_deeper_point()

    def _take_any_deeper_point(self) -> None:
        """The path has steps at which the run did not look."""
        (step, weights), test = self._deepest, self.data.test
        if not weights or step in self.weights:
            return
        answers, rows = self._answers(step, weights, self.switch.number), test.rows(self.switch.task)
        right, recorded = (
            np.sum(own[rows] == test.labels.cpu().numpy()[rows]) for own in (answers, self.answers[self.switch.lowest])
        )
        if right < recorded:
            self.switch, self.weights[step], self.answers[step] = replace(self.switch, lowest=step), weights, answers

    def _answers(self, step: int, weights: Weights, tasks: int) -> np.ndarray:
        return self.logits(weights, step, np.arange(self.data.test.bounds[tasks])).argmax(dim=1).cpu().numpy()

    def prepare(self) -> None:
        averaged: Any = self.strategy.readouts[self.readout].averaged and self.strategy.averaged
        self.source = averaged or self.strategy.model
        self.network = copy.deepcopy(self.source).to(self.strategy.device)
        self.network.untaught = None  # settled weights have one mask
        rows = (self.data.test.rows(task) for task in (self.switch.task, self.switch.number + 1))
        self.old_rows, self.new_rows = (
            np.sort(generator(0, "explanation").permutation(own)[:MAX_ROWS]) for own in rows
        )

    def observe(self, step: int) -> None:
        self.bar.update(self.job, completed=step)
        is_early_end = 0 < step < self.switch.start and step in self.timeline.ends
        if step not in self.steps and not is_early_end:
            return
        weights = {name: value.clone() for name, value in self.source.settled_state().items()}
        if is_early_end or step in (self.switch.start, self.switch.lowest, self.switch.end):
            self._verify(step, weights, min(self.switch.number, self.timeline.after(step).task))
        if not is_early_end:
            self.path[step] = self.standing(weights, step)
            if self.path[step].old_accuracy < self.path[self._deepest[0]].old_accuracy:
                self._deepest = step, weights
        if step == self.switch.end:
            self.trainer.should_stop = True

    def on_before_backward(self, *_: Any) -> None:
        """An average turns the rows of new classes as they enter, and never answers with the earlier ones."""
        if self.strategy.step == self.switch.start:
            rows = {key: own.detach().clone() for key, own in self.source.class_rows().items()}
            self.weights[self.switch.start] |= rows

    def _verify(self, step: int, weights: Weights, tasks: int) -> None:
        test, answers = self.data.test, self._answers(step, weights, tasks)
        right = np.add.reduceat(answers == test.labels[: len(answers)].cpu().numpy(), test.bounds[:tasks], dtype=int)
        ours, theirs = 100 * right / np.diff(test.bounds)[:tasks], self.recorded.at(np.array([step]))[0, :tasks]
        task = int(np.abs(ours - theirs).argmax())
        self.deviation = max(self.deviation, abs(ours[task] - theirs[task]))
        if self.deviation > TOLERANCE:
            raise UserError(
                f"Repeating the updates does not give this run: at step {step}, task {task + 1} has {ours[task]:.2f}% "
                f"where the run had {theirs[task]:.2f}%. Another machine, library or version of your code computes "
                "otherwise. Explain it where it was made, or make it again here."
            )
        if step >= self.switch.start:
            self.weights[step], self.answers[step] = weights, answers

    def logits(self, weights: Weights, step: int, rows: np.ndarray) -> Tensor:
        """For these test rows, by a read-out that has the memory as it was at `step`."""
        network, readout = self.network, self.strategy.readouts[self.readout]
        network.load_state_dict(weights)
        stored = self.data.context.memory.rows(step)[: None if readout.uses_memory else 0]
        with eval_mode(network):
            scorer = readout.fit(
                network, *embed(network.backbone, network.backbone.width, self.data.train.chunks(stored))
            )
            scores = torch.cat([scorer(network.backbone(inputs)) for inputs, _ in self.data.test.chunks(rows)])
        return scores.float() * (logit_scale(self.strategy.loss) if scorer == network.scores else 1)

    def standing(self, weights: Weights, step: int) -> PathPoint:
        logits = self.logits(weights, step, np.concatenate([self.old_rows, self.new_rows]))
        figures = []
        for own, rows in zip(
            logits.split([len(self.old_rows), len(self.new_rows)]), (self.old_rows, self.new_rows), strict=True
        ):
            labels = self.data.test.labels[rows].to(own.device)
            possible = (own.gather(1, labels[:, None]) > MASKED / 2).all()  # a class that is masked has no loss
            figures += [float(F.cross_entropy(own, labels)) if possible else np.nan]
            figures += [100 * float((own.argmax(dim=1) == labels).float().mean())]
        return PathPoint(*figures)
