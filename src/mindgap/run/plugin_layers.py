"""Letting a run's parts add their layers to its initial network, and refusing layers that would mislead."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from mindgap.config.parts import build_component
from mindgap.config.settings import ComponentConfig
from mindgap.data.examples import Examples
from mindgap.methods.parts import Part, adds_layers, let_part_add_layers
from mindgap.models.classifier import Classifier
from mindgap.models.eval_mode import eval_mode
from mindgap.models.invariants import equal_up_to_rounding
from mindgap.run.plan import Plan
from mindgap.run.trust import require_safe_targets
from mindgap.support.errors import UserError

_TRIAL_EXAMPLES = 4


def add_new_layers(plan: Plan, network: Classifier, parts: Mapping[str, Part]) -> None:
    """Let each part add its layers, unless the network has them from `init`, and try them on a few examples.

    Raises:
        UserError: If the layers do not fit, are never run, or change what a loaded model predicts on the tasks that it
            is said to know. The run would measure its drops from that damaged model.
    """
    for name, part in parts.items():
        if not adds_layers(part) or name in network.facts.get("layer_parts", {}):
            continue
        features_before = trial_features(plan, network)
        modules_before = set(network.modules())
        let_part_add_layers(network, name, part, plan.settings.parts[name])
        features = _try_new_layers(plan, network, part, modules_before)
        if plan.steps[0] == 0 and not equal_up_to_rounding(features, features_before, network):
            raise UserError(
                f"The layers of {type(part).__name__} change the loaded model's outputs before any training, so its "
                "drop would go unmeasured. Make them start by changing nothing: for example, let a layer add a "
                "correction whose last weights start at 0."
            )


def _try_new_layers(plan: Plan, network: Classifier, part: Part, modules_before: set[nn.Module]) -> Tensor:
    """Return the network's features on a few examples. Raise if that fails, or does not run every new layer."""
    connections = getattr(network, "added_layers", {})
    not_run = {connection: name for name, connection in connections.items() if connection not in modules_before}

    def note_call(connection: nn.Module, *_: object) -> None:
        not_run.pop(connection, None)

    hooks = [connection.register_forward_pre_hook(note_call) for connection in not_run]
    try:
        features = trial_features(plan, network)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise UserError(f"The layers of {type(part).__name__} do not fit the model: {error}") from error
    finally:
        for hook in hooks:
            hook.remove()

    if features.shape[1:] != (network.backbone.width,):
        raise UserError(
            f"With the layers of {type(part).__name__}, the backbone gives features of shape {tuple(features.shape)}, "
            f"but the head needs {network.backbone.width} for each example."
        )
    if not_run:
        raise UserError(
            f"The layer {next(iter(not_run.values()))!r} of {type(part).__name__} would never run, because the model "
            "does not call the module that it is connected to. nn.MultiheadAttention, for one, only reads the weights "
            "of its out_proj. Connect the layer to another module."
        )
    return features


def add_parent_layers(
    plan: Plan,
    network: Classifier,
    parent_configs: Mapping[str, ComponentConfig],
    parts: Mapping[str, Part],
    path: Path,
) -> None:
    """Add the layers that parts added to the model in `path`. They stay in it even if this run lacks those parts."""
    for name, parent_config in parent_configs.items():
        if name in parts:
            let_part_add_layers(network, name, parts[name], plan.settings.parts[name])
        else:
            remedy = f"If you trust it, give this run the part {name} too, with the same settings."
            require_safe_targets({f"parts.{name}": parent_config}, path.parent, remedy)
            let_part_add_layers(network, name, build_component(parent_config), parent_config)


def require_same_features_as_parent(plan: Plan, network: Classifier, parent: Classifier, path: Path) -> None:
    """Raise if this run's settings for the parent's parts make the loaded layers compute something else."""
    if equal_up_to_rounding(trial_features(plan, network), trial_features(plan, parent), network):
        return
    own_configs = network.facts["layer_parts"]
    overrides = [
        f"parts.{name}.{key}={value}"
        for name, config in parent.facts["layer_parts"].items()
        for key, value in config.items()
        if own_configs.get(name, {}).get(key) != value
    ]
    raise UserError(
        f"The added layers in {path} were trained with {' '.join(overrides) or 'other settings'}, and compute "
        "something else with this run's. Give it the same settings."
    )


def trial_features(plan: Plan, network: Classifier) -> Tensor:
    """Return the backbone's features for the run's first few test examples."""
    examples = Examples(plan.sequence, "test")
    inputs, _ = examples.fetch(np.arange(min(_TRIAL_EXAMPLES, examples.bounds[-1])))
    with eval_mode(network):
        return network.backbone(inputs)
