"""Probes: callbacks that measure something inside the live network during training.

Each probe saves its numbers and a figure in the run's `probes/` folder. The numbers also go into the run's record, from
where they reach the logger. A *switch* is the step at which one task ends and the next begins.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from mindgap.methods.parts import Probe, numbers_by_name
from mindgap.methods.readouts import compute_features
from mindgap.models.eval_mode import eval_mode
from mindgap.models.invariants import first_changed_weight, weight_checksums
from mindgap.report.plots import probes as probe_figures
from mindgap.store.record import Record
from mindgap.support.errors import UserError
from mindgap.support.files import escape_formula, write_csv
from mindgap.support.randomness import generator
from mindgap.training.callbacks.base import StepCallback
from mindgap.training.callbacks.evaluation import Evaluation
from mindgap.training.random_state import preserve_random_state
from mindgap.training.similarity import centred_gram, linear_cka, neighbour_accuracy

MIN_TSNE_EXAMPLES = 4
MAX_PERPLEXITY = 30


class ProbeCallback(StepCallback):
    """The base class of the probes, which collects named series of numbers and writes them out.

    Args:
        record: The run's record, which also gets the numbers.
        evaluation: The callback that decides at which steps the run is evaluated.
        rows: The most examples to use for one measurement. This is the setting `probes.NAME.rows`.

    Attributes:
        name: The probe's name, which its files and its logged values are named after.
        state: What is checkpointed. Its "series" maps the name of each series to a list of (step, value).
    """

    timer_name = "probes"
    name: str

    def __init__(self, record: Record, evaluation: Evaluation, rows: int = 256) -> None:
        super().__init__(record)
        self.evaluation = evaluation
        self.max_examples = rows
        self.state: dict[str, Any] = {"series": {}}

    def add_value(self, step: int, series: str, value: float) -> None:
        """Append a value to one of the probe's series, and put it in the run's record."""
        self.state["series"].setdefault(series, []).append((step, value))
        self.record.scalars[step][f"{self.name}/{series}"] = value

    def subsample(self, indices: np.ndarray) -> np.ndarray:
        """Return at most `max_examples` of these indices, drawn at random but in the same way at every call."""
        return generator(self.data.context.order.seed, "probe").permutation(indices)[: self.max_examples]

    def memory_sample_before(self, task: int) -> np.ndarray:
        """Return the indices of a fixed sample of the training examples that the memory held when `task` began."""
        first_step = self.timeline.starts[task - 1]
        return self.subsample(self.data.context.memory.rows(first_step))

    def compute_features(self, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the live network's (N, width) features and the (N,) labels of these training examples, on the CPU."""
        backbone = self.strategy.model.backbone
        with eval_mode(self.strategy.model):
            features, labels = compute_features(backbone, backbone.width, self.data.train.chunks(indices))
        return features.cpu(), labels.cpu()

    def write(self, folder: Path, title: str) -> list[Path]:
        """Save the series as NAME.csv and the figure as NAME.png, and return a list with the figure's path.

        If nothing was measured, as in a run with a single task, nothing is saved and the list is empty.
        """
        if not self.state["series"]:
            return []
        folder.mkdir(exist_ok=True)
        table = [
            (step, escape_formula(series), value)
            for series, points in self.state["series"].items()
            for step, value in points
        ]
        write_csv(folder / f"{self.name}.csv", ("step", "name", "value"), sorted(table))
        figure_path = folder / f"{self.name}.png"
        probe_figures.save_with_title(self.draw_figure(folder), title, figure_path)
        return [figure_path]

    def draw_figure(self, folder: Path) -> Figure:
        """Return the probe's figure. A probe may also save the data behind it in `folder`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return what the probe has measured so far, for a checkpoint."""
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.state = state_dict


class UserProbeCallback(ProbeCallback):
    """Calls a user's `mindgap.Probe` at every evaluation, and records what it measures."""

    def __init__(self, name: str, probe: Probe, record: Record, evaluation: Evaluation) -> None:
        super().__init__(record, evaluation)
        self.name = name
        self.probe = probe

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint, which differs for each of a run's probes."""
        return f"probe {self.name}"

    def prepare(self) -> None:
        """Give the user's probe the live network and the data."""
        self.probe.model = self.strategy.model
        self.probe.context = self.data.context

    def observe(self, step: int) -> None:
        """Record the probe's measurements if the run is evaluated at this step. Raise if the probe changes a weight."""
        if step not in self.evaluation.evaluation_steps:
            return
        model = self.strategy.model
        method_name = f"{type(self.probe).__name__}.measure"
        checksums_before = weight_checksums(model)
        saved_gradients = [(weight, weight.grad) for weight in model.parameters()]

        model.zero_grad()  # A `backward` in the probe would otherwise add to the gradients of the latest update.
        with preserve_random_state(), eval_mode(model):
            measurements = self.probe.measure(step)
        for weight, gradient in saved_gradients:
            weight.grad = gradient

        if changed_weight := first_changed_weight(checksums_before, model):
            raise UserError(
                f"{method_name} has changed {changed_weight}, which would change the run. Work on a copy of the model."
            )
        for series, value in numbers_by_name(measurements, method_name).items():
            self.add_value(step, series, value)

    def draw_figure(self, folder: Path) -> Figure:
        """Plot each measurement against the step."""
        return probe_figures.probe_series_figure(self.state["series"], self.timeline, self.name)


def make_probe_callback(name: str, configured_probe: object, record: Record, evaluation: Evaluation) -> ProbeCallback:
    """Return the callback for the probe that is configured under `probes.NAME`.

    Args:
        name: The probe's name in the config.
        configured_probe: What the config builds: a user's `mindgap.Probe`, or a `partial` of one of the built-in
            probes' classes.
        record: The run's record.
        evaluation: The callback that decides at which steps the run is evaluated.
    """
    if isinstance(configured_probe, Probe):
        return UserProbeCallback(name, configured_probe, record, evaluation)
    if (
        isinstance(configured_probe, partial)
        and isinstance(configured_probe.func, type)
        and issubclass(configured_probe.func, ProbeCallback)
    ):
        return configured_probe(record, evaluation)
    raise UserError(f"probes.{name}: {type(configured_probe).__name__} has to be a subclass of mindgap.Probe.")


# The names of the next three classes are in configs, and are the keys of their state in stored checkpoints.


class CKAProbe(ProbeCallback):
    """Measures how similar each stage of the backbone is to itself just before the latest switch.

    The similarity is linear centred kernel alignment (CKA), on a sample of the memory.
    """

    name = "cka"

    def observe(self, step: int) -> None:
        """At an evaluation, compare each stage with the reference. At a switch, take a new reference."""
        task = self.timeline.after(step).task
        if task > 1 and step in self.evaluation.evaluation_steps:
            for stage, gram in self._gram_matrices(task).items():
                self.add_value(step, stage, linear_cka(gram, self.state["reference"][stage]))
        if step in self.timeline.switches:
            self.state["reference"] = self._gram_matrices(task + 1)

    def _gram_matrices(self, task: int) -> dict[str, Tensor]:
        """Return the centred Gram matrix of each stage's outputs, on the sample of the memory from before `task`."""
        outputs_by_stage: dict[str, list[Tensor]] = defaultdict(list)

        def keep_output(stage_name: str, stage: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, Tensor):
                outputs_by_stage[stage_name].append(output.clone())

        stages = self.strategy.model.backbone.stages()
        hooks = [stage.register_forward_hook(partial(keep_output, name)) for name, stage in stages.items()]
        try:
            _, labels = self.compute_features(self.memory_sample_before(task))
        finally:
            for hook in hooks:
                hook.remove()

        grams = {}
        for name, chunks in outputs_by_stage.items():
            has_one_output_per_example = sum(len(chunk) for chunk in chunks) == len(labels)
            if has_one_output_per_example:  # That is not so for a stage that is called twice.
                grams[name] = centred_gram(torch.cat(chunks))
        return grams

    def draw_figure(self, folder: Path) -> Figure:
        """Plot each stage's similarity against the step."""
        return probe_figures.probe_series_figure(
            self.state["series"], self.timeline, "CKA with the layer before the switch"
        )


class NormProbe(ProbeCallback):
    """Measures the mean norm of the features, for earlier tasks' examples in the memory and for the current task's."""

    name = "norms"

    def observe(self, step: int) -> None:
        """Record the norms of the "memory" and the "incoming" examples at each evaluation after the first task."""
        task = self.timeline.after(step).task
        if task == 1 or step not in self.evaluation.evaluation_steps:
            return
        indices_by_series = {
            "memory": self.memory_sample_before(task),
            "incoming": self.subsample(self.data.train.rows(task)),
        }
        for series, indices in indices_by_series.items():
            if len(indices) > 0:
                features, _ = self.compute_features(indices)
                self.add_value(step, series, float(features.norm(dim=1).mean()))

    def draw_figure(self, folder: Path) -> Figure:
        """Plot the mean feature norms against the step."""
        return probe_figures.probe_series_figure(self.state["series"], self.timeline, "mean feature norm")


class TSNEProbe(ProbeCallback):
    """Examines the memory's features just before each switch, after one update, and at the end of the new task.

    How well they separate the classes is measured at every switch, on the features themselves. The first, the middle
    and the last switch are also drawn with t-SNE.
    """

    name = "tsne"

    def observe(self, step: int) -> None:
        """Examine the features if this step is one of the three moments of a switch."""
        task, steps_done, task_length = self.timeline.after(step)
        if task > 1 and steps_done == 1:
            self._examine_features(step, task, "one_update")
        if task > 1 and steps_done == task_length:
            self._examine_features(step, task, "end")
        if step in self.timeline.switches:
            self._examine_features(step, task + 1, "before")

    def _examine_features(self, step: int, task: int, moment: str) -> None:
        """Record the class separation at one moment of the switch to `task`, and keep the features if it is drawn."""
        features, labels = self.compute_features(self.memory_sample_before(task))
        if len(labels) < MIN_TSNE_EXAMPLES or not features.isfinite().all():
            return
        separation = neighbour_accuracy(features, labels)
        self.add_value(step, f"separation_{moment}", separation)
        task_count = len(self.timeline.steps)
        drawn_tasks = (2, task_count // 2 + 1, task_count)
        if task in drawn_tasks:
            self.state.setdefault("panels", {})[task, moment] = (features, labels, separation)

    def draw_figure(self, folder: Path) -> Figure:
        """Draw a t-SNE panel for each moment whose features were kept, and save the points as tsne_points.csv."""
        panels = {}
        table = []
        for (task, moment), (features, labels, separation) in self.state.get("panels", {}).items():
            points = _tsne_points(features)
            panels[task, moment] = (points, labels.numpy(), separation)
            for label, (x, y) in zip(labels.tolist(), points.tolist(), strict=True):
                table.append((task, moment, label, x, y))
        write_csv(folder / "tsne_points.csv", ("task", "moment", "label", "x", "y"), table)
        return probe_figures.feature_scatter_figure(panels)


def _tsne_points(features: Tensor) -> np.ndarray:
    """Return an (N, 2) t-SNE embedding of (N, width) features, by cosine distance."""
    from sklearn.manifold import TSNE

    if not features.std(dim=0).any():  # t-SNE cannot start from identical features.
        return np.zeros((len(features), 2))
    perplexity = min(MAX_PERPLEXITY, (len(features) - 1) / 3)
    return TSNE(perplexity=perplexity, metric="cosine", init="random", random_state=0).fit_transform(features.numpy())
