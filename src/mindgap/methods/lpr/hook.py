"""Layerwise Proximal Replay as a hook on any torch optimizer."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.methods.batches import Source, batches_of
from mindgap.methods.hooks import device_of, innermost, inspecting, on_input
from mindgap.methods.lpr.layer_inputs import groups, input_rows
from mindgap.methods.lpr.layers import PLAIN, find_layers
from mindgap.methods.lpr.proximal import Gram, Preconditioner
from mindgap.support.errors import UserError


class LPRWarning(UserWarning):
    """Some trainable parameters get their plain gradient, or one that is preconditioned for another layer."""


class LPR:
    """Before each `optimizer.step()`, multiplies each layer's gradient from the right by P = (I + ω ZᵀZ)⁻¹, where
    the rows of Z are that layer's inputs on the memory. Until `refresh` is called, P is the identity.

    Args:
        omega: ω. 0 leaves the optimizer as it is.
        exclude: modules to leave alone, such as the head.
        biases: precondition biases too, through a column of ones in Z.
        beta: if given, `omega` is Yoo's ω₀ and ω = ω₀ / (n·m^β), for n examples with m positions each.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        omega: float,
        *,
        exclude: Iterable[nn.Module] = (),
        biases: bool = False,
        beta: float | None = None,
    ) -> None:
        if not (math.isfinite(omega) and omega >= 0):
            raise UserError(f"omega={omega}: a finite number ≥ 0 is required.")
        self.model, self.omega, self.biases, self.beta = model, omega, biases, beta
        left_out = {module for root in exclude for module in root.modules()}
        # By name, so that a head that replaces an excluded one is excluded too.
        self._excluded = {name for name, module in model.named_modules() if module in left_out}
        self.inverses: dict[str, Preconditioner] = {}
        self._reported: set[tuple[str, str]] = set()
        self._find_layers()
        self._hook = innermost(optimizer).register_step_pre_hook(self._before_step)

    def refresh(self, memory: Source) -> None:
        """Compute P for the layers that are trainable now, from inputs or batches, with or without labels."""
        if not self.omega:
            return
        self._find_layers()
        grams, examples = {name: Gram() for name in self.layers}, 0

        def collect(name: str, inputs: Tensor) -> None:
            rows = input_rows(self.layers[name], inputs, ones=len(self._parameters(name)) == 2)
            grams[name].add(rows, self._chunk_strength(len(batch), rows.shape[1]))

        with inspecting(self.model, [self._watch(name, partial(collect, name)) for name in self.layers]):
            for stored in batches_of(memory, self.model, labelled=False):
                batch = stored.to(device_of(self.model))
                self.model(*batch.args, **batch.kwargs)
                examples += len(batch)
        called = {name: gram for name, gram in grams.items() if gram.rows}
        self.load_state_dict({name: self._inverse(name, gram, examples) for name, gram in called.items()})
        if examples:
            self._warn(f"{PLAIN} layers that the model never calls", sorted(set(grams) - set(called)))

    def remove(self) -> None:
        """Detach from the optimizer."""
        self._hook.remove()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: inverse.exact for name, inverse in self.inverses.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.inverses = {name: Preconditioner(inverse, device_of(self.model)) for name, inverse in state.items()}

    def _find_layers(self) -> None:
        self._trainable = self._trainable_now()
        self.layers, problems = find_layers(self.model, self._excluded)
        for problem, names in problems.items():
            self._warn(problem, names)

    def _trainable_now(self) -> list[int]:
        return [id(parameter) for parameter in self.model.parameters() if parameter.requires_grad]

    def _follow_changes(self) -> None:
        """P depends on a layer's inputs alone, so a new layer in an old one's place can go on with it."""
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
        if names := [name for name in names if (problem, name) not in self._reported]:
            self._reported |= {(problem, name) for name in names}
            warnings.warn(f"LPR {problem}: {', '.join(names)}", LPRWarning, stacklevel=4)

    def _watch(self, name: str, collect: Callable[[Tensor], None]) -> torch.utils.hooks.RemovableHandle:
        return on_input(self.layers[name], collect)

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

    def _before_step(self, optimizer: object, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._precondition()
            return None

        # A closure may compute the gradients inside `step`, as Lightning's does. Until it has run, they are stale.
        def then_precondition() -> Any:
            loss = closure()
            self._precondition()
            return loss

        return (args[:1], {**kwargs, "closure": then_precondition})

    @torch.no_grad()
    def _precondition(self) -> None:
        if self.inverses and self._trainable != self._trainable_now():
            self._follow_changes()
        for name, inverse in self.inverses.items():
            gradients = [p.grad for p in self._parameters(name) if p.grad is not None]
            if len(gradients) < len(self._parameters(name)):  # the layer took no part in this batch
                continue
            count = groups(self.layers[name])
            blocks = [gradient.reshape(count, len(gradient) // count, -1) for gradient in gradients]
            joined = torch.cat(blocks, dim=2) if len(blocks) > 1 else blocks[0]
            with torch.autocast(joined.device.type, enabled=False):
                result = inverse(joined)
            for gradient, block in zip(gradients, result.split([b.shape[2] for b in blocks], dim=2), strict=True):
                gradient.copy_(block.reshape(gradient.shape).to(gradient.dtype))
