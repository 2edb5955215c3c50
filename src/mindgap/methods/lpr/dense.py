"""LPR with a full preconditioner for each layer, as hooks on an optimizer.

Z holds a layer's inputs on the memory, and ω is the strength of the damping. The preconditioner is P = (I + ω ZᵀZ)⁻¹,
and the hooks turn the layer's update Δ into ΔP.
"""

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

from mindgap.methods.calls import ModelBatch, device_of, unwrap_optimizer
from mindgap.methods.layer_inputs import collect_layer_inputs, register_input_hook
from mindgap.methods.lpr.layers import find_layers, group_count, input_matrix, trainable_parameters
from mindgap.methods.lpr.matrix import Gram, Preconditioner
from mindgap.methods.steps import StepHooks
from mindgap.support.errors import UserError

SUPPORTED_LAYERS = (nn.Linear, nn.Conv2d, nn.BatchNorm2d)
MAX_INPUTS = 8192  # for each output of a layer. P grows with the square of this number, and takes 0.8 GB at the limit.
LIBRARY_PACKAGES = ("mindgap", "torch", "accelerate", "lightning")  # a warning points to the nearest line outside these

# A function that returns a parameter's gradient or update, to be changed in place, or None if it has none.
GetDirection = Callable[[Tensor], Tensor | None]


class LPRWarning(UserWarning):
    """A warning that LPR does not precondition some trainable layers in the usual way. It names each layer once.

    These layers take the optimizer's ordinary step:

    - layers of other types than `Linear`, `Conv2d` and `BatchNorm2d`;
    - layers with more than 8,192 inputs for each output;
    - layers that the model never calls on the memory;
    - layers that were added or unfrozen since the latest refresh, until the next one.

    A weight that several layers share is preconditioned by the inputs of only one of them. To accept a layer's ordinary
    step without a warning, pass the layer in `LPR(exclude=...)`.

    Example:
        ```python
        import warnings

        import torch
        from torch import nn

        import mindgap

        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", mindgap.LPRWarning)  # LPR cannot handle the LayerNorm
            lpr = mindgap.LPR(model, optimizer, omega=0.1)
        ```
    """


class DenseLPR:
    """Multiplies each layer's update from the right by P = (I + ω ZᵀZ)⁻¹, where Z holds its inputs on the memory.

    It acts inside `optimizer.step()`, once `fit` has computed P. `mindgap.LPR` is its public subclass.

    Args:
        model: The model whose layers are preconditioned.
        optimizer: The optimizer that trains it.
        omega: The strength ω of the damping.
        exclude: Modules to leave alone, with all their children.
        biases: Precondition the biases too, through a column of ones in Z.
        beta: If given, `omega` is the ω₀ of Yoo et al. (2024), and ω = ω₀ / (n·m^β) for n examples that each give m
            rows of Z.
        on_gradient: Multiply the gradient by P, instead of the update, whatever the optimizer. With `torch.optim.SGD`
            itself, that is always done.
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
        on_gradient: bool = False,
    ) -> None:
        if not (math.isfinite(omega) and omega >= 0):
            raise UserError(f"omega={omega}: must be a finite number ≥ 0.")
        self.model = model
        self.omega = omega
        self.biases = biases
        self.beta = beta
        self.optimizer = unwrap_optimizer(optimizer)
        optimized_ids = {id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]}
        if optimized_ids.isdisjoint(map(id, model.parameters())):
            raise UserError("The optimizer trains none of this model's parameters. Pass the optimizer that does.")

        # Exclusions go by name, so that a head that replaces an excluded one is excluded too.
        excluded_modules = {module for root in exclude for module in root.modules()}
        self._excluded_names = {name for name, module in model.named_modules() if module in excluded_modules}
        self._preconditioners: dict[str, Preconditioner] = {}  # by layer name
        self._warned: set[tuple[str, str]] = set()  # pairs of a problem and a layer
        self._find_layers()

        self._weights_before_step: dict[Tensor, Tensor] = {}
        # Only SGD's step is linear in the gradient. Any other optimizer, even a subclass of SGD, may rescale the
        # preconditioned gradient, and so undo the damping.
        self.on_gradient = on_gradient or type(self.optimizer) is torch.optim.SGD
        if self.on_gradient:
            self._hooks = StepHooks(self.optimizer, on_gradients=self._precondition_gradients)
        else:
            self._hooks = StepHooks(
                self.optimizer,
                before=self._start_step,
                on_gradients=self._copy_weights,
                after=self._precondition_update,
                first=True,  # so that a Stabilizer limits and averages the update after it has been damped
            )

    def fit(self, memory: Iterable[ModelBatch]) -> None:
        """Compute the preconditioners of the currently trainable layers from batches in mindgap's internal form.

        In your own loop, call `refresh` instead. It takes ordinary tensors and data loaders.

        Args:
            memory: The batches of old examples. If there are none, no layer is preconditioned.

        Raises:
            UserError: If the model calls no layer that LPR can precondition.
            Diverged: If a layer's inputs are not finite, or are too large for P to be computed.
        """
        if not self.omega:
            return
        self._find_layers()
        grams = {name: Gram() for name in self.layers}
        device = device_of(self.model)

        def run_model(batch: ModelBatch) -> None:
            batch.to(device).run_model(self.model)

        def add_to_gram(name: str, inputs: Tensor, batch: ModelBatch) -> None:
            has_bias = len(self._layer_parameters(name)) == 2
            matrix = input_matrix(self.layers[name], inputs, bias_column=has_bias)
            grams[name].add(matrix, self._omega_for_chunk(len(batch), matrix.shape[1]))

        example_count = collect_layer_inputs(
            self.model, memory, self.layers, run_model=run_model, collect=add_to_gram, register_hook=self._register_hook
        )
        called_grams = {name: gram for name, gram in grams.items() if gram.row_count}
        if example_count and not called_grams:
            raise UserError(
                "LPR would change nothing, since the model calls no trainable Linear, Conv2d or BatchNorm2d layer that "
                f"has at most {MAX_INPUTS} inputs and is not excluded. To train without LPR, set omega to 0."
            )
        self.load_state_dict(
            {name: self._compute_preconditioner(name, gram, example_count) for name, gram in called_grams.items()}
        )
        if example_count:
            uncalled = sorted(grams.keys() - called_grams.keys())
            self._warn("does not precondition layers that the model never calls", uncalled)

    def remove(self) -> None:
        """Detach from the optimizer, which takes its ordinary steps from then on."""
        self._hooks.remove()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state to save in a checkpoint.

        Returns:
            Each layer's preconditioner by the layer's name, in float64, of shape (groups, inputs, inputs).
        """
        return {name: preconditioner.exact for name, preconditioner in self._preconditioners.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Replace all preconditioners with saved ones.

        Args:
            state: What `state_dict` returned.
        """
        device = device_of(self.model)
        self._preconditioners = {name: Preconditioner(matrix, device) for name, matrix in state.items()}

    # Which layers are preconditioned

    def _find_layers(self) -> None:
        """Set `layers` to the trainable layers that can be preconditioned, and warn about the other trainable ones."""
        self._known_trainable_ids = self._trainable_parameter_ids()
        self.layers = find_layers(self.model, self._can_precondition, include_tied=True)
        for problem, modules in self._find_unhandled_modules().items():
            self._warn(problem, modules)

    def _can_precondition(self, name: str, layer: Any) -> bool:
        """Return whether the layer is not excluded, is of a supported type, and is narrow enough."""
        if name in self._excluded_names or not isinstance(layer, SUPPORTED_LAYERS):
            return False
        return layer.weight[0].numel() <= MAX_INPUTS

    def _find_unhandled_modules(self) -> dict[str, list[str]]:
        """Return labels of the trainable modules that get no preconditioner, grouped by the text of their warning."""
        layer_by_weight_id = {id(layer.weight): name for name, layer in self.layers.items()}
        modules_by_problem = defaultdict(list)
        for name, module in self.model.named_modules():
            parameters = trainable_parameters(module)
            if name in self.layers or not parameters:
                continue
            label = f"{name or 'the model itself'} ({type(module).__name__})"
            tied_layer = layer_by_weight_id.get(id(parameters.get("weight")))
            if tied_layer is not None:
                problem = "preconditions a tied weight by the inputs of only one layer"
                label += f" by those of {tied_layer}"
            elif name in self._excluded_names:
                continue
            elif isinstance(module, SUPPORTED_LAYERS) and "weight" in parameters:
                problem = f"does not precondition layers with more than {MAX_INPUTS} inputs"
            else:
                problem = "does not precondition layers that it cannot handle"
            modules_by_problem[problem].append(label)
        return modules_by_problem

    def _trainable_parameter_ids(self) -> list[int]:
        return [id(parameter) for parameter in self.model.parameters() if parameter.requires_grad]

    def _follow_model_changes(self) -> None:
        """If layers have been replaced, frozen or unfrozen, drop the preconditioners that no longer fit.

        P depends only on a layer's inputs, so a layer that replaces one with the same inputs, such as a wider head,
        takes over its P.
        """
        if not self._preconditioners or self._known_trainable_ids == self._trainable_parameter_ids():
            return
        previous_layers = self.layers
        self._find_layers()
        self._preconditioners = {
            name: preconditioner
            for name, preconditioner in self._preconditioners.items()
            if name in self.layers and preconditioner.exact.shape == self._preconditioner_shape(name)
        }
        new_layers = [
            name
            for name, layer in self.layers.items()
            if name not in self._preconditioners and previous_layers.get(name) is not layer
        ]
        self._warn("does not precondition layers that are new or unfrozen, until the next refresh", new_layers)

    def _warn(self, problem: str, layer_names: list[str]) -> None:
        """Warn that LPR has this problem with the layers, leaving out those that an earlier warning has named."""
        unreported = [name for name in layer_names if (problem, name) not in self._warned]
        if self.omega and unreported:
            self._warned |= {(problem, name) for name in unreported}
            warnings.warn(f"LPR {problem}: {', '.join(unreported)}", LPRWarning, stacklevel=_user_code_stacklevel())

    def _layer_parameters(self, name: str) -> list[Tensor]:
        """Return the named layer's weight, followed by its bias if that is preconditioned too."""
        layer: Any = self.layers[name]
        with_bias = self.biases and layer.bias is not None and layer.bias.requires_grad
        return [layer.weight, layer.bias] if with_bias else [layer.weight]

    # Computing the preconditioners

    def _preconditioner_shape(self, name: str) -> tuple[int, int, int]:
        """Return the shape (groups, inputs, inputs) that the named layer's P must have. A bias counts as one input."""
        input_count = sum(parameter[0].numel() for parameter in self._layer_parameters(name))
        return group_count(self.layers[name]), input_count, input_count

    def _register_hook(self, layer: nn.Module, collect: Callable[[Tensor], None]) -> RemovableHandle:
        """Have `collect` receive the activations from which the layer's P is computed, which are its inputs."""
        return register_input_hook(layer, collect)

    def _effective_omega(self, example_count: int, row_count: int) -> float:
        """Return ω for a layer whose Z has `row_count` rows. With `beta`, it is ω₀ / (n·m^β) for n examples."""
        if self.beta is None:
            return self.omega
        rows_per_example = row_count / example_count  # m
        return self.omega / (example_count * rows_per_example**self.beta)

    def _omega_for_chunk(self, example_count: int, row_count: int) -> float:
        """Return an ω that makes ω·ZᵀZ of one chunk as large as that of the whole memory, to choose its precision.

        Only with `beta` is that known from a chunk, since ω then falls as the number of examples grows. Otherwise this
        returns infinity, which asks for float64.
        """
        return math.inf if self.beta is None else self._effective_omega(example_count, row_count)

    def _compute_preconditioner(self, name: str, gram: Gram, example_count: int) -> Tensor:
        """Return the named layer's P = (I + ω ZᵀZ)⁻¹, from its Gram matrix ZᵀZ over `example_count` examples."""
        return gram.regularized_inverse(self._effective_omega(example_count, gram.row_count), name)

    # Applying them in the optimizer's step

    def _affected_parameters(self) -> Iterable[Tensor]:
        """Return the parameters whose step `_precondition` changes."""
        return (parameter for name in self._preconditioners for parameter in self._layer_parameters(name))

    @torch.no_grad()
    def _precondition_gradients(self) -> None:
        """Multiply each layer's gradient by its P, before the optimizer uses it."""
        self._follow_model_changes()
        self._precondition(attrgetter("grad"))

    def _start_step(self) -> None:
        """Discard any copies of the weights that a failed step has left, and make new ones."""
        self._weights_before_step = {}
        self._copy_weights()

    @torch.no_grad()
    def _copy_weights(self) -> None:
        """Copy the affected weights that have no copy yet, so that their update can be found after the step.

        This runs again after a closure, which may have refreshed P. The copies have at least 32 bits, and so the
        updates do too.
        """
        self._follow_model_changes()
        for parameter in self._affected_parameters():
            if parameter not in self._weights_before_step:
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                self._weights_before_step[parameter] = parameter.to(dtype, copy=True)

    @torch.no_grad()
    def _precondition_update(self) -> None:
        """Replace the update Δ that the optimizer has just made to each layer by ΔP."""
        old_weights = self._weights_before_step
        self._weights_before_step = {}  # frees the copies before the next forward pass needs the room
        updates = {parameter: parameter - old_weight for parameter, old_weight in old_weights.items()}
        self._precondition(updates.get)
        for parameter, damped_update in updates.items():
            # Adding the difference ΔP − Δ means that an unchanged update is not rounded a second time.
            parameter.add_(damped_update.sub_(parameter - old_weights[parameter]))

    def _precondition(self, get_direction: GetDirection) -> None:
        """Multiply each layer's gradient or update, whichever `get_direction` returns, by its P in place."""
        for name, preconditioner in self._preconditioners.items():
            parameters = self._layer_parameters(name)
            directions = [direction for direction in map(get_direction, parameters) if direction is not None]
            if len(directions) < len(parameters):  # the layer was not used in this batch
                continue
            # The weight and the bias become one matrix of shape (groups, outputs in a group, inputs).
            groups = group_count(self.layers[name])
            matrices = [direction.reshape(groups, len(direction) // groups, -1) for direction in directions]
            joined = torch.cat(matrices, dim=2) if len(matrices) > 1 else matrices[0]
            with torch.autocast(joined.device.type, enabled=False):
                preconditioned = preconditioner(joined)
            results = preconditioned.split([matrix.shape[2] for matrix in matrices], dim=2)
            for direction, result in zip(directions, results, strict=True):
                direction.copy_(result.reshape(direction.shape).to(direction.dtype))


def _user_code_stacklevel() -> int:
    """Return the `stacklevel` that points the caller's warning to the nearest line outside the training libraries."""
    for level, (frame, _) in enumerate(walk_stack(inspect.currentframe())):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in LIBRARY_PACKAGES:
            return level
    return 1
