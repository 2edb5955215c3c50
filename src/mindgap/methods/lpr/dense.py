"""LPR with a whole matrix P for each layer, as hooks that turn an optimizer's update Δ into ΔP."""

import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mindgap.methods.calls import ModelBatch, device_of, innermost, on_input, read_memory
from mindgap.methods.lpr.layers import find_layers, groups, input_rows, trained_by
from mindgap.methods.lpr.matrix import Gram, Preconditioner
from mindgap.methods.steps import StepHooks
from mindgap.support.errors import UserError

SUPPORTED = (nn.Linear, nn.Conv2d, nn.BatchNorm2d)
MAX_INPUTS = 8192  # of one output. P grows with its square, and takes 0.8 GB at this size.
PLAIN = "leaves the plain step to"
TIED = "preconditions a tied weight by one layer's inputs alone"

# Gives a parameter's gradient, or its update, to be changed in place. None if it has none.
DirectionOf = Callable[[Tensor], Tensor | None]


class LPRWarning(UserWarning):
    """Some trainable parameters take the optimizer's own step, or one that is preconditioned for another layer."""


class DenseLPR:
    """Multiplies each layer's update from the right by P, where the rows of Z are that layer's inputs on the memory.
    `mindgap.LPR` describes the arguments."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        omega: float,
        *,
        exclude: Iterable[nn.Module] = (),
        biases: bool = False,
        beta: float | None = None,
        on_gradient: bool = False,
    ) -> None:
        if not (math.isfinite(omega) and omega >= 0):
            raise UserError(f"omega={omega}: a finite number ≥ 0 is required.")
        self.model, self.omega, self.biases, self.beta = model, omega, biases, beta
        self.optimizer = innermost(optimizer)
        trained = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        if trained.isdisjoint(map(id, model.parameters())):
            raise UserError("The optimizer trains none of this model's parameters. Give the one that does.")
        left_out = {module for root in exclude for module in root.modules()}
        # By name, so that a head that replaces an excluded one is excluded too.
        self._excluded = {name for name, module in model.named_modules() if module in left_out}
        self.inverses: dict[str, Preconditioner] = {}
        self._reported: set[tuple[str, str]] = set()
        self._find_layers()
        self._before: dict[Tensor, Tensor] = {}
        # Only SGD's step is linear in the gradient. Any other, even a subclass's, may rescale GP and undo the damping.
        self.on_gradient = on_gradient or type(self.optimizer) is torch.optim.SGD
        if self.on_gradient:
            self._hooks = StepHooks(self.optimizer, on_gradients=self._damp_gradients)
        else:  # first, so that a Stabilizer limits and averages the damped update
            self._hooks = StepHooks(
                self.optimizer,
                before=self._start_step,
                on_gradients=self._note_weights,
                after=self._damp_update,
                first=True,
            )

    def fit(self, memory: Iterable[ModelBatch]) -> None:
        """Compute P for the layers that are trainable now."""
        if not self.omega:
            return
        self._find_layers()
        grams, device = {name: Gram() for name in self.layers}, device_of(self.model)

        def run(batch: ModelBatch) -> None:
            batch.to(device).output_of(self.model)

        def collect(name: str, inputs: Tensor, batch: ModelBatch) -> None:
            rows = input_rows(self.layers[name], inputs, ones=len(self._parameters(name)) == 2)
            grams[name].add(rows, self._chunk_strength(len(batch), rows.shape[1]))

        examples = read_memory(self.model, memory, self.layers, run=run, collect=collect, watch=self._watch)
        called = {name: gram for name, gram in grams.items() if gram.rows}
        if examples and not called:
            raise UserError(
                "LPR would change nothing, since the model calls no trainable Linear, Conv2d or BatchNorm2d layer that "
                f"has at most {MAX_INPUTS} inputs and is not excluded. For the plain optimizer, set ω to 0."
            )
        self.load_state_dict({name: self._inverse(name, gram, examples) for name, gram in called.items()})
        if examples:
            self._warn(f"{PLAIN} layers that the model never calls", sorted(set(grams) - set(called)))

    def remove(self) -> None:
        """Detach from the optimizer."""
        self._hooks.remove()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: inverse.exact for name, inverse in self.inverses.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.inverses = {name: Preconditioner(inverse, device_of(self.model)) for name, inverse in state.items()}

    def _find_layers(self) -> None:
        self._trainable = self._trainable_now()
        self.layers = find_layers(self.model, self._accepts, tied=True)
        for problem, names in self._problems().items():
            self._warn(problem, names)

    def _accepts(self, name: str, layer: Any) -> bool:
        return name not in self._excluded and isinstance(layer, SUPPORTED) and layer.weight[0].numel() <= MAX_INPUTS

    def _problems(self) -> dict[str, list[str]]:
        """For each thing that the user should know, the other trainable modules that it is true of."""
        owners, problems = {id(layer.weight): name for name, layer in self.layers.items()}, defaultdict(list)
        for name, module in self.model.named_modules():
            if name in self.layers or not (own := trained_by(module)):
                continue
            label = f"{name or 'the model itself'} ({type(module).__name__})"
            if (owner := owners.get(id(own.get("weight")))) is not None:
                problems[TIED].append(f"{label} by those of {owner}")
            elif name not in self._excluded:
                too_wide = isinstance(module, SUPPORTED) and "weight" in own
                why = f"with more than {MAX_INPUTS} inputs" if too_wide else "that it cannot handle"
                problems[f"{PLAIN} layers {why}"].append(label)
        return problems

    def _trainable_now(self) -> list[int]:
        return [id(parameter) for parameter in self.model.parameters() if parameter.requires_grad]

    def _follow_changes(self) -> None:
        """P depends on a layer's inputs alone, so a new layer in an old one's place can go on with it."""
        if not self.inverses or self._trainable == self._trainable_now():
            return
        known = self.layers
        self._find_layers()
        self.inverses = {name: own for name, own in self.inverses.items() if name in self.layers}
        for name, inverse in list(self.inverses.items()):
            inputs = sum(parameter[0].numel() for parameter in self._parameters(name))
            if inverse.exact.shape != (groups(self.layers[name]), inputs, inputs):
                del self.inverses[name]
        new = [
            name for name, layer in self.layers.items() if name not in self.inverses and known.get(name) is not layer
        ]
        self._warn(f"{PLAIN} layers that are new or unfrozen, until the next refresh", new)

    def _warn(self, problem: str, names: list[str]) -> None:
        if self.omega and (names := [name for name in names if (problem, name) not in self._reported]):
            self._reported |= {(problem, name) for name in names}
            warnings.warn(f"LPR {problem}: {', '.join(names)}", LPRWarning, stacklevel=_users_level())

    def _watch(self, layer: nn.Module, collect: Callable[[Tensor], None]) -> RemovableHandle:
        return on_input(layer, collect)

    def _strength(self, examples: int, rows: int) -> float:
        return self.omega if self.beta is None else self.omega / (examples * (rows / examples) ** self.beta)

    def _chunk_strength(self, examples: int, rows: int) -> float:
        """Only with `beta` does a chunk show how large ω·ZᵀZ will be, since ω then falls as n grows."""
        return math.inf if self.beta is None else self._strength(examples, rows)

    def _inverse(self, name: str, gram: Gram, examples: int) -> Tensor:
        return gram.inverse(self._strength(examples, gram.rows), name)

    def _parameters(self, name: str) -> list[Tensor]:
        layer: Any = self.layers[name]
        with_bias = self.biases and layer.bias is not None and layer.bias.requires_grad
        return [layer.weight, layer.bias] if with_bias else [layer.weight]

    def _damped(self) -> Iterable[Tensor]:
        """The parameters whose step `_precondition` changes."""
        return (parameter for name in self.inverses for parameter in self._parameters(name))

    @torch.no_grad()
    def _damp_gradients(self) -> None:
        self._follow_changes()
        self._precondition(attrgetter("grad"))

    def _start_step(self) -> None:
        self._before = {}
        self._note_weights()

    @torch.no_grad()
    def _note_weights(self) -> None:
        """Also after a closure, which may have refreshed P. Copies have at least 32 bits, and so then has Δ."""
        self._follow_changes()
        for parameter in self._damped():
            if parameter not in self._before:
                self._before[parameter] = parameter.to(torch.promote_types(parameter.dtype, torch.float32), copy=True)

    @torch.no_grad()
    def _damp_update(self) -> None:
        before, self._before = self._before, {}  # freed while the activations need the room
        updates = {parameter: parameter - old for parameter, old in before.items()}
        self._precondition(updates.get)
        for parameter, update in updates.items():  # as a correction, so that an unchanged update is not rounded again
            parameter.add_(update.sub_(parameter - before[parameter]))

    def _precondition(self, direction_of: DirectionOf) -> None:
        for name, inverse in self.inverses.items():
            parameters = self._parameters(name)
            directions = [own for own in map(direction_of, parameters) if own is not None]
            if len(directions) < len(parameters):  # the layer took no part in this batch
                continue
            count = groups(self.layers[name])
            blocks = [direction.reshape(count, len(direction) // count, -1) for direction in directions]
            joined = torch.cat(blocks, dim=2) if len(blocks) > 1 else blocks[0]
            with torch.autocast(joined.device.type, enabled=False):
                result = inverse(joined)
            for direction, block in zip(directions, result.split([b.shape[2] for b in blocks], dim=2), strict=True):
                direction.copy_(block.reshape(direction.shape).to(direction.dtype))


def _users_level() -> int:
    """The `stacklevel`, for the caller's warning, of the nearest line outside mindgap and the training libraries."""
    for level, (frame, _) in enumerate(walk_stack(inspect.currentframe())):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("mindgap", "torch", "accelerate", "lightning"):
            return level
    return 1
