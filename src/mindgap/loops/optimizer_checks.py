"""Refusing optimizers under which a Stabilizer would silently protect nothing."""

from torch import nn
from torch.optim import Optimizer

from mindgap.methods.protect.protections import Protections
from mindgap.models.invariants import sample_weight_values
from mindgap.support.errors import UserError

MAX_STATES_BETWEEN_STEPS = 8  # a few changes between two steps are legitimate, as in sharpness-aware training


def is_schedule_free(optimizer: Optimizer) -> bool:
    """Return whether this is a schedule-free optimizer, whose `eval()` swaps its averaged weights into the model."""
    return callable(getattr(optimizer, "eval", None))


def require_usable_optimizer(optimizer: Optimizer, model: nn.Module, protections: Protections) -> None:
    """Raise if the optimizer does not train this model, or if it would undo the changes made to its updates."""
    trained_ids = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if not any(id(weight) in trained_ids for weight in model.parameters()):
        raise UserError("The optimizer trains none of this model's parameters. Give the one that does.")
    if is_schedule_free(optimizer) and (protections.rank or protections.max_move):
        raise UserError(
            "A schedule-free optimizer keeps weights of its own, and would undo the Stabilizer's changes to each "
            "update. Use another optimizer, or set rank=0 and max_move=0."
        )


class OtherOptimizerDetector:
    """Notices that a model keeps changing while the Stabilizer's optimizer takes no step, so another one trains it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._checksums: set[float] = set()  # one for each state of the weights that was seen since the last step

    def check(self) -> None:
        """Note the weights' present state, and raise if there have been too many states since the last `reset`."""
        if not self._checksums:
            # A normal loop makes one call a step. It stores only a placeholder, so as not to wait for the device.
            self._checksums.add(0.0)
            return
        trainable = (weight for weight in self._model.parameters() if weight.requires_grad)
        self._checksums.add(float(sample_weight_values(trainable).sum().nan_to_num()))
        if len(self._checksums) == MAX_STATES_BETWEEN_STEPS:
            raise UserError(
                "The weights keep changing, but the Stabilizer's optimizer takes no step, so nothing is protected. "
                "With a new optimizer, make a new Stabilizer."
            )

    def reset(self) -> None:
        """Forget the states seen so far, because the Stabilizer's optimizer has taken a step."""
        self._checksums.clear()
