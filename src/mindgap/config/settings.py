"""Every setting, with its type and what it allows. They are checked once, before torch is imported."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from mindgap.data.resize_crop import CROP_MODES, INTERPOLATIONS
from mindgap.data.sources import SOURCES
from mindgap.data.tasks import CUTS
from mindgap.store.identity import flatten
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

MAX_IMAGE_SIZE = 1024


def must_be(words: str, holds: Callable[[Any], bool] = lambda _: True) -> WrapValidator:
    """One message for whatever is wrong with a value: its type, or what `holds` asks of it."""

    def check(value: Any, check_type: Callable[[Any], Any]) -> Any:
        try:
            if holds(typed := check_type(value)):
                return typed
        except ValidationError:
            pass
        raise PydanticCustomError("not_allowed", "must be {words}", {"words": words})

    return WrapValidator(check)


def one_of(*options: str) -> WrapValidator:
    return must_be(f"one of {', '.join(options)}", lambda value: value in options)


def _zeros_lead(steps: int | list[int] | str) -> bool:
    return not isinstance(steps, list) or (bool(steps) and not any(steps[: steps.count(0)]))


def in_seconds(duration: float | str) -> float:
    """NaN for text that is no duration."""
    if not isinstance(duration, str):
        return duration
    import pandas as pd

    return pd.to_timedelta(duration, errors="coerce").total_seconds()


Node = dict[str, Any]  # a part: its `_target_`, and that one's arguments
Flag = Annotated[bool, must_be("true or false")]
Positive = Annotated[float, must_be("a number above 0", lambda v: 0 < v < math.inf)]
NotNegative = Annotated[float, must_be("a number ≥ 0", lambda v: 0 <= v < math.inf)]
Share = Annotated[float, must_be("a number ≥ 0 and below 1", lambda v: 0 <= v < 1)]
Decay = Annotated[Share | Literal["auto"], must_be("a number ≥ 0 and below 1, or auto")]
Fraction = Annotated[float, must_be("a number from 0 to 1", lambda v: 0 <= v <= 1)]
Whole = Annotated[int, must_be("a whole number ≥ 0", lambda v: 0 <= v <= 2**62)]
Count = Annotated[int, must_be("a whole number ≥ 1", lambda v: 1 <= v <= 2**62)]
Several = Annotated[int, must_be("a whole number ≥ 2", lambda v: v >= 2)]
Side = Annotated[int, must_be(f"a whole number from 1 to {MAX_IMAGE_SIZE}", lambda v: 1 <= v <= MAX_IMAGE_SIZE)]
Steps = Annotated[
    Whole | list[Whole] | Literal["one_pass"],
    must_be("a whole number, a list of them with any 0 first, or one_pass", _zeros_lead),
]
Dense = Annotated[Whole | list[Count], must_be("a whole number ≥ 0, or a list of steps such as [3,6,9]")]
Halves = Annotated[list[NotNegative], must_be("two numbers ≥ 0, such as [0.3,0.7]", lambda v: len(v) == 2 and any(v))]
Duration = Annotated[float | str, must_be("seconds, or a time such as 90min or 2:30:00", lambda v: in_seconds(v) > 0)]
Text = Annotated[str | int, must_be("a name")]


class _Section(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="allow", protected_namespaces=(), defer_build=True)


class Benchmark(_Section):
    source: Annotated[str, one_of(*SOURCES)]
    cut: Annotated[str, one_of(*CUTS)]
    task_count: Count | None = None
    angles: Annotated[list[float], must_be("a list of degrees, such as [0,90]", bool)]
    shuffle_classes: Flag
    order: Annotated[list[str | int], must_be("a list of task names, such as [a,b]", bool)] | None = None
    cpu_hint: str | None = None


class Eval(_Section):
    every: Count
    dense: Dense
    search: Flag
    search_budget: Annotated[Positive | None, must_be("a number above 0, or null for no limit")]
    rows: Count | None = None
    final_test: Flag = False


class Data(_Section):
    root: str | None = None
    path: str | None = None
    columns: Annotated[dict[str, Text], must_be("a heading for each role, such as {path:id,label:breed}")] | None = None
    split: Annotated[str, one_of("stable", "shuffled")] | None = None
    validation: Share
    test_share: Annotated[float, must_be("a number between 0 and 1", lambda v: 0 < v < 1)]
    image_size: Side | None = None
    unseen: Flag = False
    allow_sample: Flag

    @property
    def headings(self) -> dict[str, str]:
        """`columns` as text, since those of a list without a header are numbers."""
        return {role: str(heading) for role, heading in (self.columns or {}).items()}


class Wandb(_Section):
    project: Text | None = None
    entity: Text | None = None
    group: Text | None = None


class Settings(_Section):
    """conf/config.yaml has the defaults."""

    choices: dict[str, Any]  # the name of the option chosen for each part
    strategy: Node = Field(default_factory=dict)
    model: Node
    optimizer: Node
    stream: Node
    memory: Node
    loss: Node
    precondition: Node
    protect: Node = Field(default_factory=dict)
    parts: dict[str, Node] = Field(default_factory=dict)
    schedule: Node
    readouts: Annotated[dict[str, Node], must_be("at least one, such as readouts=[head]", bool)]
    probes: dict[str, Node] = Field(default_factory=dict)
    benchmark: Benchmark
    eval: Eval
    data: Data

    lr: Positive
    seed: Whole
    steps: Steps
    tasks: Count | None = None
    batch_size: Count
    replay_size: Whole
    memory_size: Whole
    repeats: Count
    drop_last: Flag | None = None
    augment: Flag
    mask_unseen: Flag
    one_mean: Flag = False
    loss_weights: Halves | None = None
    reset_optimizer: Flag
    freeze: Flag
    init: str | None = None
    init_classes: list[Any] | str | None = None
    init_weights: str | None = None

    accelerator: Annotated[str, one_of("auto", "cpu", "gpu", "cuda", "mps")]
    device: Whole | None = None
    precision: Annotated[Literal["32-true", "bf16-mixed", "16-mixed"], must_be("one of 32-true, bf16-mixed, 16-mixed")]
    compile: Flag
    threads: Count | None = None
    checkpoint_seconds: NotNegative
    max_time: Duration | None = None
    logger: Annotated[Literal["wandb", "none"] | Node, must_be("wandb, none, or a Lightning logger")]
    wandb: Wandb

    # These come with a part, so most runs lack them.
    omega: NotNegative | None = None
    omega0: NotNegative | None = None
    refresh: Count | None = None
    max_step: Positive | None = None
    scale: Positive | None = None
    s_min: Positive | None = None
    s_max: Positive | None = None
    class_weight_length: Positive | None = None
    smoothing: Share | None = None
    warmup: Fraction | None = None
    cooldown: Fraction | None = None
    average_decay: Decay | None = None

    _config: Config

    @property
    def config(self) -> Config:
        """The same as plain data, as a run stores it."""
        return self._config

    @property
    def loads_a_model(self) -> bool:
        """From a checkpoint or a run; or by the user's own code, which a first task of 0 steps shows."""
        first_steps = self.steps[0] if isinstance(self.steps, list) else self.steps
        return self.init is not None or (self.choices["model"] == "custom" and first_steps == 0)

    def steps_per_task(self, rows: Sequence[int]) -> list[int]:
        """For tasks with these numbers of training rows."""
        if isinstance(self.steps, str):
            if self.drop_last and min(rows) < self.batch_size:
                raise UserError(f"drop_last=true: a task's {min(rows)} rows make no batch of {self.batch_size}.")
            batches = math.floor if self.drop_last else math.ceil
            return [batches(count / self.batch_size) * self.repeats for count in rows]
        if isinstance(self.steps, int):
            return [self.steps] * len(rows)
        _check_steps_for(len(rows), self.steps)
        return self.steps[: len(rows)]


# These arguments mean what the type says only in mindgap's and torch's own classes.
PART_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(("model.width", "model.downscale", "model.stem_stride", "precondition.rows"), Count),
    **dict.fromkeys(("probes.cka.rows", "probes.tsne.rows", "probes.norms.rows"), Several),
    **dict.fromkeys(("optimizer.weight_decay", "precondition.beta"), NotNegative),
    **{f"parts.{key}": NotNegative for key in ("derpp.alpha", "derpp.beta", "gem.margin")},
    **{f"parts.{key}": NotNegative for key in ("ewc.strength", "lwf.strength", "teacher.strength")},
    **{f"parts.{key}": Count for key in ("agem.rows", "mir.pool", "ewc.rows")},
    **{f"parts.{key}": Positive for key in ("lwf.temperature", "teacher.temperature")},
    "parts.teacher.decay": Share,
    "optimizer.momentum": Share,
    "optimizer.matrix_rate": Positive,
    "optimizer.spread": Count | None,
    "model.hidden": Annotated[list[Count], must_be("a list of widths, such as [400,400]", bool)],
    "model.input_size": Annotated[
        Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None,
        must_be(f"a whole number from 1 to {MAX_IMAGE_SIZE}, or [height,width]"),
    ],
    "model.crop_mode": Annotated[str, one_of(*CROP_MODES, "stretch")] | None,
    "model.interpolation": Annotated[str, one_of(*INTERPOLATIONS)] | None,
    "model.pretrained": Flag,
    **{f"protect.{name}": NotNegative for name in ("distillation", "omega", "max_move")},
    "protect.frozen_statistics": Flag,
    "protect.rank": Whole,
    "protect.gain": Positive,
    "protect.new_class_gain": Positive,
}


def read_settings(config: Config) -> Settings:
    try:
        settings = Settings.model_validate(config)
    except ValidationError as error:
        raise _refusal(error) from None
    settings._config = config
    flat = flatten(config)
    for key, value in flat.items():
        target = str(flat.get(f"{key.rpartition('.')[0]}._target_"))
        if key in PART_ARGUMENTS and (target.startswith(_OURS) or key.startswith("protect.")):
            check_value(key, value)
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{key}={value}: must be a finite number.")
        if value is None and key in _SET_IF_PRESENT:
            check_value(key, value)
    _check_together(settings)
    return settings


def check_value(key: str, value: Any) -> None:
    """Raise unless a top-level setting, or an argument of a built-in part, allows `value`."""
    try:
        _checker(key).validate_python(value, strict=True)
    except ValidationError as error:
        raise _refusal(error, key) from None


_OURS = ("mindgap.", "torch.")
_SET_IF_PRESENT = ("omega", "omega0", "refresh", "scale", "s_min", "s_max", "smoothing", "warmup", "cooldown")


@cache
def _checker(key: str) -> TypeAdapter:
    allowed = PART_ARGUMENTS.get(key) or Settings.__annotations__[key]
    return TypeAdapter(get_args(allowed)[0] if key in _SET_IF_PRESENT else allowed)


def _refusal(error: ValidationError, key: str | None = None) -> UserError:
    first = error.errors()[0]
    key = key or ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return UserError(f"~{key}: this setting cannot be removed. Give it a value.")
    return UserError(f"{key}={first['input']}: {first['msg']}.")


def _check_together(settings: Settings) -> None:
    if (settings.s_min or 0) > (settings.s_max or math.inf):
        raise UserError(f"s_min={settings.s_min:g}: must be at most s_max={settings.s_max:g}.")
    for key in ("init_classes", "init_weights"):
        if getattr(settings, key) is not None and settings.init is None:
            raise UserError(f"{key}: has no use without init.")
    if settings.loss_weights and settings.one_mean:
        raise UserError("loss_weights: one_mean=true leaves the loss no halves to weigh. Add one_mean=false.")
    if settings.drop_last is False and settings.steps != "one_pass":
        raise UserError("drop_last=false: only steps=one_pass can train on a task's last short batch.")
    benchmark = settings.benchmark
    count = len(benchmark.angles) if benchmark.cut == "rotation" else benchmark.task_count
    if count is not None and not benchmark.order:
        if (settings.tasks or 0) > count:
            raise UserError(f"tasks={settings.tasks}: this benchmark has {count} tasks, so 1 to {count} are allowed.")
        if isinstance(settings.steps, list):
            _check_steps_for(settings.tasks or count, settings.steps)


def _check_steps_for(tasks: int, steps: list[int]) -> None:
    if len(steps) < tasks:
        raise UserError(
            f"steps={steps}: there are {tasks} tasks. Give one number, one per task, or tasks={len(steps)}."
        )
