"""LPR's whole matrix P = (I + ω ZᵀZ)⁻¹ for each layer, and the optimizer hook that multiplies gradients by it."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.utils.hooks import RemovableHandle

from mindgap.methods.calls import ModelBatch, device_of, innermost, on_input, read_memory
from mindgap.methods.lpr.layers import find_layers, groups, input_rows, trained_by
from mindgap.models.kernels import product
from mindgap.support.errors import Diverged, UserError

SUPPORTED = (nn.Linear, nn.Conv2d, nn.BatchNorm2d)
MAX_INPUTS = 8192  # of one output. P grows with its square, and takes 0.8 GB at this size.
PLAIN = "leaves the plain gradient to"
TIED = "preconditions a tied weight by one layer's inputs alone"
# Rounding in ZᵀZ is amplified by the largest eigenvalue of ω·ZᵀZ. Up to this trace, a chunk's product in fp32 leaves P
# within about 1e-3 of the exact one, and is several times faster. Sums and the factorisation are always in float64.
FP32_TRACE = 1e4
FP32_TOLERANCE = 1e-4


def _with_float64(tensor: Tensor) -> Tensor:
    return tensor.cpu() if tensor.device.type == "mps" else tensor  # MPS has no float64


def _uses_tf32(tensor: Tensor) -> bool:
    matmul = torch.backends.cuda.matmul  # `fp32_precision` came with torch 2.9
    return tensor.is_cuda and (getattr(matmul, "fp32_precision", None) or matmul.allow_tf32) in ("tf32", True)


class Gram:
    """ZᵀZ, summed chunk by chunk so that memory does not grow with the buffer."""

    def __init__(self) -> None:
        self.total, self.rows = torch.zeros((), dtype=torch.float64), 0

    def add(self, rows: Tensor, strength: float) -> None:
        """`rows` is (groups, n, d). `strength` is the ω that gives this chunk the trace that the whole will have."""
        rows = _with_float64(rows)
        mild = strength * float(vector_norm(rows, dim=(1, 2)).max()) ** 2 <= FP32_TRACE
        rows = rows if mild and not _uses_tf32(rows) else rows.double()
        part = product(rows.mT, rows)
        self.total = self.total.add_(part) if self.rows else part.double()
        self.rows += rows.shape[1]

    def inverse(self, strength: float | Tensor, name: str) -> Tensor:
        matrix = strength * self.total
        matrix.diagonal(dim1=1, dim2=2).add_(1)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        # Finite inputs can still be so large that the identity is lost in rounding. That is divergence too.
        if failed.any() or not matrix.diagonal(dim1=1, dim2=2).isfinite().all():
            raise Diverged(f"LPR's matrix for layer {name}")
        return torch.cholesky_inverse(factor).contiguous()


class Preconditioner:
    """Multiplies by a (groups, d, d) P in fp32, unless so much cancels that rounding would show."""

    def __init__(self, exact: Tensor, device: torch.device) -> None:
        self.exact = exact
        self._move(device)

    def _move(self, device: torch.device) -> None:
        self.exact = self.exact.to("cpu" if device.type == "mps" else device)
        rounded = self.exact.float()
        self.rounding = torch.finfo(torch.float32).eps * vector_norm(rounded, dim=2)[:, None]
        self.rounded = rounded.to(device)
        # Checking each result would make the host wait for an accelerator. There, fp32 has to do for any gradient.
        self.always_safe = device.type != "cpu" and self.is_safe_for_any_gradient()

    def is_safe_for_any_gradient(self) -> bool:
        """‖GP‖ is at least ‖G‖ times P's smallest eigenvalue, and a Cholesky factor shows that to be large enough."""
        shifted = self.exact.clone()
        shifted.diagonal(dim1=1, dim2=2).sub_(self.rounding.max() / FP32_TOLERANCE)
        return not torch.linalg.cholesky_ex(shifted).info.any()

    def __call__(self, gradient: Tensor) -> Tensor:
        if gradient.device != self.rounded.device:
            self._move(gradient.device)
        if gradient.dtype == torch.float32 and (gradient.is_cpu or (self.always_safe and not _uses_tf32(gradient))):
            result = product(gradient, self.rounded.mT)  # P is symmetric, and this layout is the quicker one
            if self.always_safe or vector_norm(gradient * self.rounding) <= FP32_TOLERANCE * vector_norm(result):
                return result
        return _with_float64(gradient).double() @ self.exact


class LPRWarning(UserWarning):
    """Some trainable parameters get their plain gradient, or one that is preconditioned for another layer."""


class DenseLPR:
    """Before each `optimizer.step()`, multiplies each layer's gradient from the right by P, where the rows of Z are
    that layer's inputs on the memory. `mindgap.LPR` describes the arguments."""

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
