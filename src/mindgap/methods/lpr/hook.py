"""Layerwise Proximal Replay as a hook on any torch optimizer."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mindgap.methods.lpr.layer_inputs import SUPPORTED, groups, input_rows
from mindgap.methods.lpr.proximal import Gram, Preconditioner
from mindgap.models.classifier import observing
from mindgap.support.errors import UserError

CHUNK_ROWS = 64
MAX_INPUTS = 8192  # of one output. P grows with its square, and takes 0.8 GB at this size.


class LPRWarning(UserWarning):
    """Some trainable parameters get their plain gradient."""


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
        self.layers = _supported_layers(model, {module for root in exclude for module in root.modules()})
        self.inverses: dict[str, Preconditioner] = {}
        self._reported: set[str] = set()
        self._hook = optimizer.register_step_pre_hook(self._before_step)

    def refresh(self, memory: Tensor | Iterable[Tensor | Sequence[Tensor]]) -> None:
        """Compute P from the model's inputs: one tensor, or batches such as a DataLoader's (inputs first)."""
        if not self.omega:
            return
        batches = memory.split(CHUNK_ROWS) if isinstance(memory, Tensor) else memory
        grams = {name: Gram() for name in self.layers}
        examples, device = 0, next(self.model.parameters()).device

        def collect(name: str, inputs: Tensor) -> None:
            rows = input_rows(self.layers[name], inputs, ones=len(self._parameters(name)) == 2)
            grams[name].add(rows, self._chunk_strength(len(batch), rows.shape[1]))

        hooks = [self._watch(name, partial(collect, name)) for name in self.layers]
        try:
            with observing(self.model):
                for item in batches:
                    batch = item if isinstance(item, Tensor) else item[0]
                    if len(batch):
                        self.model(batch.to(device))
                        examples += len(batch)
        finally:
            for hook in hooks:
                hook.remove()
        called = {name: gram for name, gram in grams.items() if gram.rows}
        self.load_state_dict({name: self._inverse(name, gram, examples) for name, gram in called.items()})
        if examples and (unused := set(grams) - set(called) - self._reported):
            self._reported |= unused
            _warn(f"layers that the model never calls: {', '.join(sorted(unused))}")

    def remove(self) -> None:
        """Detach from the optimizer."""
        self._hook.remove()

    def state_dict(self) -> dict[str, Tensor]:
        return {name: inverse.exact for name, inverse in self.inverses.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        device = next(self.model.parameters()).device
        self.inverses = {name: Preconditioner(inverse, device) for name, inverse in state.items()}

    def _watch(self, name: str, collect: Callable[[Tensor], None]) -> torch.utils.hooks.RemovableHandle:
        return self.layers[name].register_forward_pre_hook(
            lambda _, args, kwargs: collect([*args, *kwargs.values()][0]), with_kwargs=True
        )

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


def _supported_layers(model: nn.Module, excluded: set[nn.Module]) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    unsupported, taken = [], set()
    for name, module in model.named_modules():
        trainable = {key: p for key, p in module.named_parameters(recurse=False) if p.requires_grad}
        if module in excluded or not trainable:
            continue
        # A weight that two layers share would be preconditioned twice.
        weight = trainable.get("weight") if isinstance(module, SUPPORTED) else None
        if weight is not None and id(weight) not in taken and weight[0].numel() <= MAX_INPUTS:
            layers[name] = module
            taken.add(id(weight))
        else:
            unsupported.append(f"{name or 'the model itself'} ({type(module).__name__})")
    if unsupported:
        _warn(f"layers that it cannot handle: {', '.join(unsupported)}")
    return layers


def _warn(what: str) -> None:
    warnings.warn(f"LPR leaves the plain gradient to {what}", LPRWarning, stacklevel=4)
