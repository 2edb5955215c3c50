"""The checks that go beyond the type of one declared setting: components' arguments, and combinations of settings."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ValidationError

from mindgap.config.value_types import (
    AtLeastTwo,
    Flag,
    FractionBelowOne,
    InputSize,
    LayerWidths,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    one_of,
)
from mindgap.data.resize_crop import CROP_MODES, INTERPOLATIONS
from mindgap.store.identity import FlatConfig
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

if TYPE_CHECKING:
    from mindgap.config.settings import Settings

# What the arguments of the built-in components allow. Their files in conf/ describe them.
COMPONENT_ARGUMENT_TYPES: dict[str, Any] = {
    "model.crop_mode": Annotated[str, one_of(*CROP_MODES, "stretch")] | None,
    "model.downscale": PositiveInt,
    "model.hidden": LayerWidths,
    "model.input_size": InputSize,
    "model.interpolation": Annotated[str, one_of(*INTERPOLATIONS)] | None,
    "model.pretrained": Flag,
    "model.stem_stride": PositiveInt,
    "model.width": PositiveInt,
    "optimizer.matrix_rate": PositiveFloat,
    "optimizer.momentum": FractionBelowOne,
    "optimizer.spread": PositiveInt | None,
    "optimizer.weight_decay": NonNegativeFloat,
    "parts.agem.rows": PositiveInt,
    "parts.derpp.alpha": NonNegativeFloat,
    "parts.derpp.beta": NonNegativeFloat,
    "parts.ewc.rows": PositiveInt,
    "parts.ewc.strength": NonNegativeFloat,
    "parts.gem.margin": NonNegativeFloat,
    "parts.lwf.strength": NonNegativeFloat,
    "parts.lwf.temperature": PositiveFloat,
    "parts.mir.pool": PositiveInt,
    "parts.teacher.decay": FractionBelowOne,
    "parts.teacher.strength": NonNegativeFloat,
    "parts.teacher.temperature": PositiveFloat,
    "precondition.beta": NonNegativeFloat,
    "precondition.rows": PositiveInt,
    "probes.cka.rows": AtLeastTwo,
    "probes.norms.rows": AtLeastTwo,
    "probes.tsne.rows": AtLeastTwo,
    "protect.distillation": NonNegativeFloat,
    "protect.frozen_statistics": Flag,
    "protect.gain": PositiveFloat,
    "protect.max_move": NonNegativeFloat,
    "protect.new_class_gain": PositiveFloat,
    "protect.omega": NonNegativeFloat,
    "protect.rank": NonNegativeInt,
}


def is_built_in_argument(key: str, flat_config: FlatConfig) -> bool:
    """Return whether a dotted key is a known argument of one of mindgap's or torch's classes.

    A user's own class may mean something else by the same name, so its arguments are not checked.
    """
    if key not in COMPONENT_ARGUMENT_TYPES:
        return False
    component = key.rpartition(".")[0]
    target = str(flat_config.get(f"{component}._target_"))
    # The `protect.*` settings have no `_target_`, and always go to mindgap's own class.
    return component == "protect" or target.startswith(("mindgap.", "torch."))


def to_user_error(error: ValidationError, key: str | None = None) -> UserError:
    """Return the first of pydantic's validation errors as a `UserError` of one line.

    `key` is the setting's name. By default, it is the location that pydantic gives for the error.
    """
    first_error = error.errors()[0]
    key = key or ".".join(map(str, first_error["loc"]))
    if first_error["type"] == "missing":  # The user deleted the setting, with Hydra's `~key`.
        return UserError(f"~{key}: this setting cannot be removed. Give it a value.")
    return UserError(f"{key}={first_error['input']}: {first_error['msg']}.")


def check_combinations(settings: "Settings") -> None:
    """Raise if settings that are each valid contradict one another, or if one has no effect beside another."""
    if settings.s_min is not None and settings.s_max is not None and settings.s_min > settings.s_max:
        raise UserError(f"s_min={settings.s_min:g}: must be at most s_max={settings.s_max:g}.")
    for key in ("init_classes", "init_weights"):
        if getattr(settings, key) is not None and settings.init is None:
            raise UserError(f"{key}: this setting describes a checkpoint, but none is given. Add init=FILE.")
    if settings.loss_weights and settings.one_mean:
        raise UserError(
            "loss_weights: one_mean=true takes a single mean over the batch, so there are no two terms to weight. "
            "Add one_mean=false."
        )
    if settings.drop_last is False and settings.steps != "one_pass":
        raise UserError("drop_last=false: only steps=one_pass can train on a task's last short batch.")
    if settings.steps is None and settings.epochs is None:
        raise UserError("steps=null: give the length of a task, as steps=N or epochs=N.")
    if settings.benchmark.fade and settings.steps == "one_pass":
        raise UserError(
            "benchmark.fade shows the previous task's examples again, which steps=one_pass forbids. Use epochs=1, or "
            "benchmark.blur."
        )
    _check_task_count(settings)


def skips_first_task(config: Config) -> bool:
    """Return whether the first task has 0 steps or 0 epochs, so that it stands for what the model already knows."""
    lengths = config.get("steps") if config.get("epochs") is None else config["epochs"]
    first_length = lengths[0] if isinstance(lengths, list) and lengths else lengths
    return first_length == 0


def _check_task_count(settings: "Settings") -> None:
    """Raise if `tasks` or `steps` does not fit the number of tasks, where that is known before the data are read."""
    benchmark = settings.benchmark
    task_count = len(benchmark.angles) if benchmark.cut == "rotation" else benchmark.task_count
    if benchmark.task_sizes:
        task_count = len(benchmark.task_sizes)
    if task_count is None or benchmark.order:
        return
    if settings.tasks is not None and settings.tasks > task_count:
        raise UserError(
            f"tasks={settings.tasks}: this benchmark has {task_count} tasks, so 1 to {task_count} are allowed."
        )
    for key, lengths in (("steps", settings.steps), ("epochs", settings.epochs)):
        if isinstance(lengths, list):
            check_list_covers_tasks(key, lengths, settings.tasks or task_count)


def check_list_covers_tasks(key: str, lengths: list[int], task_count: int) -> None:
    """Raise if a list of `steps` or `epochs` has fewer entries than there are tasks."""
    if len(lengths) < task_count:
        raise UserError(
            f"{key}={lengths}: there are {task_count} tasks. "
            f"Give one number for all tasks or one for each, or add tasks={len(lengths)}."
        )
