"""The settings that an update takes over from the run before it."""

from collections.abc import Sequence
from pathlib import Path

from mindgap.config.composer import Composer, Overrides
from mindgap.store.identity import Flat, flatten, under
from mindgap.store.summary import Summary
from mindgap.support.errors import UserError

# The run and the new data decide these.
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
_ALWAYS = (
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
_IF_EXPLICIT = ("precision", "compile", "accelerator", "threads", "checkpoint_seconds", "logger", "wandb")
_NEVER = ("strategy", "steps", "memory", "data", "device", "probes", "max_time", "sweep", "hydra")


def refuse_fixed_settings(composer: Composer, typed: Sequence[str]) -> None:
    for override in map(composer.app.parse, typed):
        if under(override.key, _FIXED + _FIXED_DATA):
            raise UserError(f"{override.key}: an update takes this from its run and its data, so it cannot be set.")


def inherited_settings(composer: Composer, run: Summary, folder: Path, wishes: Overrides) -> Flat:
    """Whatever the run sets and the user now leaves alone.

    A method's settings, such as `lr`, carry over only if the user chose them, for this strategy or when adopting."""
    config, given = run["config"], composer.explicit_keys(wishes)
    flat, explicit = flatten(config), set(run.get("explicit", ()))
    keys = {key for key in flat if under(key, _ALWAYS)} | {key for key in explicit if under(key, _IF_EXPLICIT)}
    if (root := flat.get("data.root")) and Path(root).expanduser().parent.is_dir():  # or else it is another machine's
        keys.add("data.root")
    strategy = composer.composition(wishes).choices["strategy"]
    if strategy == run["strategy"] or not any(run["steps"]):
        method = {key for key in explicit if not under(key, _FIXED + _NEVER)}
        # A rate means something only to its own optimizer.
        keys |= method - {"lr"} if "optimizer" in given else method | ({"optimizer"} if "lr" in method else set())
    keys -= {key for key in run.get("defaults", ()) if under(key, ("eval",))}  # a new run has today's
    if "eval.dense" in given:  # which turns the search off, here as in any run
        keys.discard("eval.search")
    keys.discard("eval.rows")  # the run has kept only those rows
    if "protect" in keys:  # its options merge into one node, so the config does not name them
        keys |= {key for key in flat if under(key, ("protect",))}
    values = flat | config["choices"]
    inherited = {key: values[key] for key in sorted(keys) if key in values and not under(key, tuple(given))}
    for key, value in inherited.items():
        if "${" in str(value) or key.endswith("_target_"):
            raise UserError(f"{folder} sets {key}, which can run code. If you trust it, give that setting again.")
        options = value if isinstance(value, list) else [value]
        if composer.is_group(key) and (missing := set(options) - set(composer.app.options(key))):
            raise UserError(f"{folder} has {key}={min(missing)}, which is not built in. Add its --config-dir.")
    return inherited
