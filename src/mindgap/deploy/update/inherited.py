"""The settings that an update inherits from the run before it.

Each key in the tuples below stands for itself and for every key under it, as `eval` does for `eval.every`.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from mindgap.config.composer import Composer
from mindgap.config.overrides import Overrides
from mindgap.store.identity import FlatConfig, flatten, is_under_any
from mindgap.store.migrations import outdated_evaluation_keys
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError

# The run and the new data decide these, so the user cannot set them.
_FIXED = (
    "benchmark",
    "tasks",
    "model",
    "init",
    "init_classes",
    "init_weights",
    "experiment",
    "hydra.run.dir",
    "hydra.mode",
)
_FIXED_DATA = ("data.path", "data.image_size", "data.validation", "eval.rows")
# Inherited whether the user chose them or they were defaults.
_ALWAYS_INHERITED = (
    "batch_size",
    "replay_size",
    "memory_size",
    "repeats",
    "augment",
    "freeze",
    "seed",
    "eval",
    "data.test_share",
    "data.columns",
)
# Inherited only if the user chose them.
_INHERITED_IF_CHOSEN = ("precision", "compile", "accelerator", "threads", "checkpoint_seconds", "logger", "wandb")
# Any other key that the user chose counts as a setting of the training method.
_NOT_METHOD_SETTINGS = (
    *_FIXED,
    "strategy",
    "steps",
    "epochs",
    "memory",
    "data",
    "device",
    "probes",
    "max_time",
    "sweep",
    "tune",
    "hydra",
)


def refuse_fixed_settings(composer: Composer, overrides: Sequence[str]) -> None:
    """Raise if one of the user's `key=value` arguments sets something that an update cannot change."""
    for override in map(composer.app.parse, overrides):
        if is_under_any(override.key, _FIXED + _FIXED_DATA):
            raise UserError(f"{override.key}: an update takes this from its run and its data, so it cannot be set.")


def inherited_settings(composer: Composer, parent: Summary, folder: Path, overrides: Overrides) -> FlatConfig:
    """Return the settings that carry over from a run to its update, by dotted key.

    Args:
        composer: Turns overrides into settings.
        parent: The summary of the run that is updated.
        folder: That run's folder, for messages.
        overrides: The settings of the update itself. They are never replaced by inherited ones.

    Raises:
        UserError: If an inherited setting could run code, or names a plugin that is not available.
    """
    user_keys = composer.explicit_keys(overrides)
    strategy = composer.compose_options(overrides).choices["strategy"]
    parent_values = flatten(parent["config"]) | parent["config"]["choices"]
    inherited = {}
    for key in sorted(_keys_to_inherit(parent, strategy, user_keys)):
        if key in parent_values and not is_under_any(key, tuple(user_keys)):
            _require_usable(composer, folder, key, parent_values[key])
            inherited[key] = parent_values[key]
    return inherited


def _keys_to_inherit(parent: Summary, strategy: str, user_keys: Collection[str]) -> set[str]:
    """Return the keys that an update with this `strategy` inherits, unless its user sets them (`user_keys`)."""
    parent_values = flatten(parent["config"])
    keys = {key for key in parent_values if is_under_any(key, _ALWAYS_INHERITED)}
    keys |= {key for key in parent.get("explicit", ()) if is_under_any(key, _INHERITED_IF_CHOSEN)}
    keys |= _method_keys_to_inherit(parent, strategy, user_keys)

    data_root = parent_values.get("data.root")
    if data_root and Path(data_root).expanduser().parent.is_dir():  # Otherwise the path is from another machine.
        keys.add("data.root")
    keys -= outdated_evaluation_keys(parent)  # For these, the update uses the current defaults.
    if "eval.dense" in user_keys:  # As in any run, that setting turns the search for minima off.
        keys.discard("eval.search")
    keys.discard("eval.rows")  # The run kept only the test examples that this setting selected.
    if "protect" in keys:  # Its options are merged into one node, so the config has their values but not their names.
        keys |= {key for key in parent_values if is_under_any(key, ("protect",))}
    return keys


def _method_keys_to_inherit(parent: Summary, strategy: str, user_keys: Collection[str]) -> set[str]:
    """Return the keys of the training method's settings, such as `lr`, that an update inherits.

    They carry over only if the user chose them, either for the same strategy or when adopting a model with `steps=0`.
    """
    parent_only_adopted = not any(parent["steps"])
    if strategy != parent["strategy"] and not parent_only_adopted:
        return set()
    keys = {key for key in parent.get("explicit", ()) if not is_under_any(key, _NOT_METHOD_SETTINGS)}
    # A learning rate suits only the optimizer that it was chosen for.
    if "optimizer" in user_keys:
        keys.discard("lr")
    elif "lr" in keys:
        keys.add("optimizer")
    return keys


def _require_usable(composer: Composer, folder: Path, key: str, value: Any) -> None:
    """Raise if an inherited setting could run code, or chooses an option of a config group that does not exist here."""
    if key.startswith("parts.") and key.endswith("_target_"):
        raise UserError(
            f"{folder} was trained with the part {key.split('.')[1]} ({value}), which an update runs only if you ask. "
            "Give it again, with its settings, or add parts=none. Any layers that it added stay in the model."
        )
    if "${" in str(value) or key.endswith("_target_"):
        raise UserError(f"{folder} sets {key}, which can run code. If you trust it, give that setting again.")
    if composer.is_group(key):
        chosen_options = value if isinstance(value, list) else [value]
        missing = set(chosen_options) - set(composer.app.options(key))
        if missing:
            raise UserError(f"{folder} has {key}={min(missing)}, which is not built in. Add its --config-dir.")
