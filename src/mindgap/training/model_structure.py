"""What plugins do to the model itself, beside changing the values of its weights."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer


class ModelStructure:
    """Flags and numbers are checkpointed. Layers and hooks cannot be: they have to stay as `setup` made them.

    `is_plugins` tells a plugin's hook from one that the model's own code installs."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, is_plugins: Callable[[Any], bool]) -> None:
        self.model, self.optimizer, self.is_plugins = model, optimizer, is_plugins
        self._first_settings, self._first_pieces = self._settings(), self._pieces()

    @property
    def problem(self) -> str | None:
        for kind, now in self._pieces().items():
            if list(map(id, now)) != list(map(id, self._first_pieces[kind])):
                return f"A plugin has changed {kind} since its setup, and a checkpoint cannot hold that."
        return None

    def state_dict(self) -> dict[str, Any]:
        first = self._first_settings
        return {
            "settings": {key: own for key, own in self._settings().items() if key not in first or first[key] != own},
            "trains": [weight.requires_grad for weight in self.model.parameters()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for path, value in state["settings"].items():
            module, _, name = path.rpartition(".")
            setattr(self.model.get_submodule(module), name, value)
        for weight, trains in zip(self.model.parameters(), state["trains"], strict=False):
            weight.requires_grad_(trains)

    def _settings(self) -> dict[str, Any]:
        """Such as a layer's mode, or its rate of dropout."""
        return {
            f"{path}.{name}": value
            for path, module in self.model.named_modules()
            for name, value in vars(module).items()
            if type(value) in (bool, int, float, str) and not name.startswith("_")
        }

    def _pieces(self) -> dict[str, list[object]]:
        weights = list(self.model.parameters())
        on_weights = [
            hook for weight in weights for hook in _hooks(weight, "_backward_hooks", "_post_accumulate_grad_hooks")
        ]
        owners = self.optimizer, *self.model.modules()
        others = (hook for owner in owners for hook in _hooks(owner, *(n for n in vars(owner) if n.endswith("_hooks"))))
        replaced = (vars(module).get("forward") for module in self.model.modules())
        return {
            "the model's layers": [*self.model.modules(), *weights],
            "the optimizer's weights": [own for group in self.optimizer.param_groups for own in group["params"]],
            "the model's hooks": [*on_weights, *filter(self.is_plugins, (*others, *replaced))],
        }


def _hooks(owner: object, *names: str) -> Iterator[object]:
    for name in names:
        if isinstance(hooks := getattr(owner, name, None), dict):
            yield from hooks.values()
