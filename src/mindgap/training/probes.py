"""Callbacks that look inside the network. Each saves its numbers and a figure; W&B gets them through the record."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from mindgap.methods.parts import Probe, numbers_by_name
from mindgap.methods.readouts import embed
from mindgap.models.classifier import unit_length
from mindgap.models.eval_mode import checksums, eval_mode, written_since
from mindgap.report.plots import probes as probe_figures
from mindgap.store.record import Record
from mindgap.support.errors import UserError
from mindgap.support.files import as_cell, write_csv
from mindgap.support.randomness import generator
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.callbacks.evaluation import Evaluation
from mindgap.training.random_state import leaving_randomness_alone


class Recorder(StepCallback):
    """Looks at no more than `rows` rows at a time. `state` is checkpointed."""

    clock = "probes"
    name: str

    def __init__(self, record: Record, evaluation: Evaluation, rows: int = 256) -> None:
        super().__init__(record)
        self.evaluation, self.rows = evaluation, rows
        self.state: dict[str, Any] = {"series": {}}

    def note(self, step: int, name: str, value: float) -> None:
        self.state["series"].setdefault(name, []).append((step, value))
        self.record.scalars[step][f"{self.name}/{name}"] = value

    def sample(self, rows: np.ndarray) -> np.ndarray:
        return generator(self.data.context.order.seed, "probe").permutation(rows)[: self.rows]

    def memory_at_switch(self, task: int) -> np.ndarray:
        """The same rows throughout `task`: some of what the memory held just before it."""
        return self.sample(self.data.context.memory.rows(self.timeline.starts[task - 1]))

    def features(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        backbone = self.strategy.model.backbone
        with eval_mode(self.strategy.model):
            features, labels = embed(backbone, backbone.width, self.data.train.chunks(rows))
        return features.cpu(), labels.cpu()

    def write(self, folder: Path, title: str) -> list[Path]:
        """Save the numbers and the figure, if there was a switch to look at, and return the figures' paths."""
        if not self.state["series"]:
            return []
        folder.mkdir(exist_ok=True)
        rows = sorted(
            (at, as_cell(name), value) for name, points in self.state["series"].items() for at, value in points
        )
        write_csv(folder / f"{self.name}.csv", ("step", "name", "value"), rows)
        probe_figures.finish(self.figure(folder), title, folder / f"{self.name}.png")
        return [folder / f"{self.name}.png"]

    def figure(self, folder: Path) -> Figure:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict


class PluginRecorder(Recorder):
    """Records what a user's `Probe` measures."""

    def __init__(self, name: str, probe: Probe, record: Record, evaluation: Evaluation) -> None:
        super().__init__(record, evaluation)
        self.name, self.probe = name, probe

    @property
    def state_key(self) -> str:
        return f"probe {self.name}"

    def prepare(self) -> None:
        self.probe.model, self.probe.context = self.strategy.model, self.data.context

    def observe(self, step: int) -> None:
        if step not in self.evaluation.looks:
            return
        model, source = self.strategy.model, f"{type(self.probe).__name__}.measure"
        before, gradients = checksums(model), [(weight, weight.grad) for weight in model.parameters()]
        model.zero_grad()  # or its `backward` would add to the latest update's
        with leaving_randomness_alone(), eval_mode(model):
            values = self.probe.measure(step)
        for weight, gradient in gradients:
            weight.grad = gradient
        if changed := written_since(before, model):
            raise UserError(f"{source} has changed {changed}, and with that the run. Work on a copy of the model.")
        for name, value in numbers_by_name(values, source).items():
            self.note(step, name, value)

    def figure(self, folder: Path) -> Figure:
        return probe_figures.over_steps(self.state["series"], self.timeline, self.name)


def recorder_for(name: str, made: object, record: Record, evaluation: Evaluation) -> Recorder:
    """From what a file in `probes/` makes."""
    if isinstance(made, Probe):
        return PluginRecorder(name, made, record, evaluation)
    if isinstance(made, partial) and isinstance(made.func, type) and issubclass(made.func, Recorder):
        return made(record, evaluation)
    raise UserError(f"probes.{name}: {type(made).__name__} has to be a subclass of mindgap.Probe.")


class CKAProbe(Recorder):
    """Each layer's similarity to itself just before the switch, on the memory's rows."""

    name = "cka"

    def observe(self, step: int) -> None:
        task = self.timeline.after(step).task
        if task > 1 and step in self.evaluation.looks:
            for layer, gram in self._grams(task).items():
                self.note(step, layer, linear_cka(gram, self.state["reference"][layer]))
        if step in self.timeline.switches:
            self.state["reference"] = self._grams(task + 1)

    def _grams(self, task: int) -> dict[str, Tensor]:
        outputs: dict[str, list[Tensor]] = defaultdict(list)
        hooks = [
            stage.register_forward_hook(
                lambda _, __, out, name=name: outputs[name].append(out.clone()) if isinstance(out, Tensor) else None
            )
            for name, stage in self.strategy.model.backbone.stages().items()
        ]
        try:
            count = len(self.features(self.memory_at_switch(task))[1])
        finally:
            for hook in hooks:
                hook.remove()
        once_per_row = {name: parts for name, parts in outputs.items() if sum(map(len, parts)) == count}
        return {name: centred_gram(torch.cat(parts)) for name, parts in once_per_row.items()}

    def figure(self, folder: Path) -> Figure:
        return probe_figures.over_steps(self.state["series"], self.timeline, "CKA with the layer before the switch")


class NormProbe(Recorder):
    """The mean feature norm of the earlier tasks' memory rows, against that of the current task's rows."""

    name = "norms"

    def observe(self, step: int) -> None:
        task = self.timeline.after(step).task
        if task > 1 and step in self.evaluation.looks:
            groups = {"memory": self.memory_at_switch(task), "incoming": self.sample(self.data.train.rows(task))}
            for name, rows in groups.items():
                if len(rows):
                    self.note(step, name, float(self.features(rows)[0].norm(dim=1).mean()))

    def figure(self, folder: Path) -> Figure:
        return probe_figures.over_steps(self.state["series"], self.timeline, "mean feature norm")


class TSNEProbe(Recorder):
    """The memory's features before a switch, after one update and at the task's end. Class separation is measured
    at every switch, in the features themselves; the first, middle and last switches are drawn."""

    name = "tsne"

    def observe(self, step: int) -> None:
        task, done, length = self.timeline.after(step)
        if task > 1 and done == 1:
            self._snapshot(step, task, "one_update")
        if task > 1 and done == length:
            self._snapshot(step, task, "end")
        if step in self.timeline.switches:
            self._snapshot(step, task + 1, "before")

    def _snapshot(self, step: int, task: int, moment: str) -> None:
        features, labels = self.features(self.memory_at_switch(task))
        if len(labels) < 4 or not features.isfinite().all():
            return
        separation = neighbour_accuracy(features, labels)
        self.note(step, f"separation_{moment}", separation)
        tasks = len(self.timeline.steps)
        if task in (2, tasks // 2 + 1, tasks):
            self.state.setdefault("panels", {})[task, moment] = features, labels, separation

    def figure(self, folder: Path) -> Figure:
        from sklearn.manifold import TSNE

        panels, rows = {}, []
        for key, (features, labels, separation) in self.state.get("panels", {}).items():
            points = np.zeros((len(labels), 2))
            if features.std(dim=0).any():  # t-SNE cannot start from identical rows
                tsne = TSNE(perplexity=min(30, (len(labels) - 1) / 3), metric="cosine", init="random", random_state=0)
                points = tsne.fit_transform(features.numpy())
            panels[key] = points, labels.numpy(), separation
            rows += [(*key, label, *point) for label, point in zip(labels.tolist(), points.tolist(), strict=True)]
        write_csv(folder / "tsne_points.csv", ("task", "moment", "label", "x", "y"), rows)
        return probe_figures.scatter_panels(panels)


def centred_gram(features: Tensor) -> Tensor:
    """(N, N) inner products of N examples' flattened, centred features."""
    flat = features.flatten(1)
    centred = flat - flat.mean(dim=0)
    return (centred @ centred.T).cpu().double()


def linear_cka(first: Tensor, second: Tensor) -> float:
    """Linear CKA of two centred Gram matrices (Kornblith et al. 2019). Features that do not vary resemble nothing."""
    norms = torch.linalg.norm(first) * torch.linalg.norm(second)
    return float((first * second).sum() / norms) if norms > 0 else 0.0


def neighbour_accuracy(features: Tensor, labels: Tensor) -> float:
    """Class separation in percent: how often a row's nearest other row, by angle, has the same label."""
    if len(labels) < 2:
        return np.nan
    directions = unit_length(features)
    nearest = (directions @ directions.T).fill_diagonal_(-torch.inf).argmax(dim=1)
    return 100 * float((labels[nearest] == labels).float().mean())
