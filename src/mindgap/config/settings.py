"""Every setting, with its type and its description. Settings are validated once, before torch is imported.

The defaults that users get are in conf/config.yaml. A default here only says what a config that lacks the key means.
scripts/generate_reference.py turns the descriptions, which are Markdown, into docs/reference/settings.md.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from mindgap.config.validation import (
    COMPONENT_ARGUMENT_TYPES,
    check_combinations,
    check_list_covers_tasks,
    is_built_in_argument,
    skips_first_task,
    to_user_error,
)
from mindgap.config.value_types import (
    MAX_IMAGE_SIZE,
    Angles,
    ClassOrder,
    ColumnHeadings,
    Decay,
    DenseSteps,
    Duration,
    Epochs,
    Flag,
    Fraction,
    FractionBelowOne,
    ImageSize,
    LossWeights,
    Name,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Precision,
    SearchBudget,
    Steps,
    StrictFraction,
    TaskNames,
    TaskSizes,
    is_not_empty,
    must_be,
    one_of,
)
from mindgap.data.sources import SOURCES
from mindgap.data.tasks import CUTS
from mindgap.metrics.glossary import HIGHER_IS_BETTER
from mindgap.store.identity import flatten
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

ComponentConfig = dict[str, Any]  # the config of one component: its `_target_`, and the arguments to call that with

# Most runs lack these settings, but a run that has one needs a value for it.
_NEVER_NULL = ("omega", "omega0", "refresh", "scale", "s_min", "s_max", "smoothing", "warmup", "cooldown")


class _Section(BaseModel):
    """A read-only group of settings. Values are never converted, and undeclared keys are kept for plugins."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow", protected_namespaces=(), defer_build=True)


class Benchmark(_Section):
    """Which data set a run uses, and how it is cut into tasks."""

    source: Annotated[str, one_of(*SOURCES)] = Field(
        description="The data set: `mnist`, `fashion_mnist`, `cifar10`, `cifar100`, `mini_imagenet`, `tiny_imagenet`, "
        "`clrs`, or `folder` for your own data."
    )
    cut: Annotated[str, one_of(*CUTS)] = Field(
        description="How the data set is cut into tasks. `class` gives each task a group of classes. `rotation` gives "
        "each task all images at one angle. `permutation` gives each task all examples with the pixels in another "
        "order, and leaves the first task as it is. `random` gives each task a stratified share of the examples, so "
        "that nothing shifts between tasks. `given` uses the data's own task labels. `auto` is `given` if there are "
        "such labels, and otherwise `class`."
    )
    task_count: PositiveInt | None = Field(
        default=None,
        description="The number of tasks of a cut by class, by permutation or at random. With `null` there are 5. A "
        "cut by class makes fewer if a task would otherwise have only one class.",
    )
    angles: Angles = Field(description="The angle of each task of a cut by rotation, in degrees counter-clockwise.")
    shuffle_classes: Flag = Field(
        description="Whether the seed shuffles the classes before a cut by class deals them into tasks."
    )
    class_order: ClassOrder | None = Field(
        default=None,
        description="For a cut by class: every class in the order of training, by name or by its number from 0, as in "
        "`[3,1,0,2]`. All seeds then have this order, whatever `shuffle_classes` says.",
    )
    task_sizes: TaskSizes | None = Field(
        default=None,
        description="For a cut by class: the number of classes in each task, such as `[50,10,10,10,10,10]`. It takes "
        "the place of `task_count`.",
    )
    blur: FractionBelowOne | None = Field(
        default=None,
        description="The fraction of each task's training examples that is dealt evenly to the other tasks. Test "
        "examples stay in their own task.",
    )
    fade: NonNegativeInt | None = Field(
        default=None,
        description="Over this many steps after a switch, the new task's share of the incoming batch rises from 0 to "
        "1. The previous task fills the rest.",
    )
    order: TaskNames | None = Field(
        default=None,
        description="For data with their own task labels: which tasks to use, and in which order, such as `[old,new]`.",
    )
    cpu_hint: str | None = Field(
        default=None, description="Advice that a benchmark adds to the notice that a run will take long on a CPU."
    )
    resnet_width: Any = Field(
        default=None, description="The default of `model.width` for `model=resnet18`, which some benchmarks set."
    )


class Eval(_Section):
    """When a run is evaluated, and on how many examples."""

    every: PositiveInt = Field(
        description="The number of steps between scheduled evaluations of all tasks seen so far. The end of each task "
        "is always evaluated."
    )
    dense: DenseSteps = Field(
        description="Also evaluate at each of this many steps after a switch, or at the steps of a list such as "
        "`[3,6,9]`. `null` means 10 with `eval.search`, and 20 without it. A value that you set must fit into the "
        "longest task after a switch."
    )
    search: Flag = Field(
        description="Whether to also evaluate wherever an earlier task reaches a new low. A search finds those steps "
        "by scoring small samples, and does not change training. `null` means on, unless you set `eval.dense`."
    )
    search_budget: SearchBudget = Field(
        description="The most work that the search may add, as a multiple of the work of training. Work is counted in "
        "examples, not by a clock. If the budget is too small, the search tests most densely just after a switch, and "
        "the run says that it skipped steps. `null` sets no limit, so that every step is tested."
    )
    rows: PositiveInt | None = Field(
        default=None,
        description="Score only this many test examples of each task. They are the same at every evaluation and with "
        "every seed. `null` scores all of them.",
    )
    final_test: Flag = Field(
        default=False,
        description="With `data.validation`, whether to also score the test split once at the end, as "
        "`final_test_acc`. Turn it off while you tune.",
    )


class Data(_Section):
    """Where the data are, how they are read, and which examples are held out."""

    root: str | None = Field(
        default=None,
        description="The folder for downloaded data sets and decoded images. `null` means `$MINDGAP_DATA`, or else "
        "your cache folder.",
    )
    path: str | None = Field(
        default=None,
        description="Your own data, for `benchmark=folder`: a folder of images, a list (`.csv`, `.tsv`, `.txt` or "
        "`.jsonl`) or an `.npz` file. For another benchmark, it is where that data set lies if not under `data.root`.",
    )
    columns: ColumnHeadings | None = Field(
        default=None,
        description="The headings of a list's columns if they are unusual, such as `{path:id,label:breed}`. The "
        "columns of a list without a header are called 1, 2, and so on.",
    )
    split: Annotated[str, one_of("stable", "shuffled")] | None = Field(
        default=None,
        description="How test examples are held out of data that have no split. With `stable`, an example's content "
        "alone decides, so adding or renaming examples never moves one. `shuffled` holds out an exact share of each "
        "class, and draws it again whenever the data change. For your own data, `null` means `stable`, or the split "
        "of an earlier run on them. Setting a value also ignores split files that lie beside the data.",
    )
    validation: FractionBelowOne = Field(
        description="The fraction of the training examples to hold out and score in place of the test examples. Use "
        "it for tuning."
    )
    test_share: StrictFraction = Field(
        description="The fraction of the examples to hold out for testing, in data that have no split of their own."
    )
    image_size: ImageSize | None = Field(
        default=None,
        description=f"Decode image files to squares of this many pixels a side, at most {MAX_IMAGE_SIZE}. With `null`, "
        "the size follows from the model and the images.",
    )
    unseen: Flag = Field(
        default=False,
        description="Set this to confirm that the loaded model was trained on none of these examples. Without it, "
        "mindgap refuses to hold out test or validation examples that such a model may have seen.",
    )
    allow_sample: Flag = Field(
        description="Whether to use a bundled sample of 5,000 digits if MNIST can be neither found nor downloaded. "
        "The run's benchmark is then recorded with the suffix `_sample`."
    )

    @property
    def headings(self) -> dict[str, str]:
        """`columns` with every heading as text. Those of a list without a header are given as numbers."""
        return {role: str(heading) for role, heading in (self.columns or {}).items()}


class Wandb(_Section):
    """Where a run appears in Weights & Biases."""

    project: Name | None = Field(
        default=None,
        description="The W&B project. `null` means W&B's own setting, such as `WANDB_PROJECT`, or else `mindgap`.",
    )
    entity: Name | None = Field(default=None, description="The W&B user or team. `null` means W&B's own setting.")
    group: Name | None = Field(
        default=None,
        description="The W&B group. With `null`, the jobs of a sweep form a group named after the sweep's folder.",
    )


class Sweep(_Section):
    """The settings of a sweep as a whole. A single run ignores them, so their values are not validated."""

    name: Any = Field(default=None, description="The name of the sweep's folder under `multirun/`.")
    baseline: Any = Field(
        default=None,
        description="The strategy that the sweep's report compares the others with, as in `mindgap report --baseline`.",
    )
    variants: Any = Field(
        default=None,
        description="Cases of a named sweep that form no grid. Each is a line of overrides, and runs at every point "
        "of the grid. On the command line, a key that every variant sets, such as `strategy`, selects among them. Any "
        "other value that contradicts a variant is an error. `sweep.variants=[]` runs without them.",
    )


class Tune(_Section):
    """The settings of `mindgap tune`. Other commands ignore them."""

    trials: PositiveInt = Field(description="The number of trials that each method gets on each benchmark.")
    metric: Annotated[str, one_of(*HIGHER_IS_BETTER)] = Field(
        description="The [metric](metrics.md) that chooses the winner. A drop can be small because nothing was "
        "learned, so prefer an accuracy."
    )
    seed: NonNegativeInt = Field(description="The seed of all trials. It must not be among those of `seed`.")
    space: dict[str, Any] = Field(
        description="The values to try, by the key of each setting. A strategy's file adds its own."
    )


class Settings(_Section):
    """The validated settings of one run. Create them with `read_settings`."""

    choices: dict[str, Any] = Field(description="The name of the option that was chosen from each group.")

    # The components, each of which comes from a group in conf/.
    strategy: ComponentConfig = Field(
        default_factory=dict,
        description="The continual learning method. A strategy is a choice of options from the other groups, and you "
        "can replace any of them, as in `strategy=aar precondition=lpr_online`.",
    )
    model: ComponentConfig = Field(description="The network.")
    optimizer: ComponentConfig = Field(description="The optimizer. Its learning rate is the setting `lr`.")
    stream: ComponentConfig = Field(description="Which examples make up a training batch.")
    memory: ComponentConfig = Field(
        description="Which examples the replay memory keeps. Its size is the setting `memory_size`."
    )
    loss: ComponentConfig = Field(
        description="The loss function, which also decides whether the head is linear or a cosine head."
    )
    precondition: ComponentConfig = Field(
        description="The variant of Layerwise Proximal Replay (LPR), if any. LPR multiplies a layer's update by "
        "P = (I + ω ZᵀZ)⁻¹, where Z holds the layer's inputs on earlier examples, so that its outputs on those "
        "examples change little."
    )
    protect: ComponentConfig = Field(
        default_factory=dict,
        description="Protections that keep a trained model's predictions on the memory while it learns. Any strategy "
        "takes `protect=all`, or a list such as `protect=[statistics,lpr]`. They act from the first task that starts "
        "with a memory.",
    )
    parts: dict[str, ComponentConfig] = Field(
        default_factory=dict,
        description="Plugins that take part in each update, as a list such as `parts=[ewc,agem]`. The baseline methods "
        "are parts, and so is a method that you write as a `mindgap.Part`.",
    )
    schedule: ComponentConfig = Field(description="How the learning rate changes within each task.")
    readouts: Annotated[dict[str, ComponentConfig], must_be("at least one, such as readouts=[head]", is_not_empty)] = (
        Field(
            description="The ways of predicting with the network, as a list such as `readouts=[ema,ncm]`. The first is "
            "*served*: it makes the run's predictions. The `head` of the *live* network, which is the one being "
            "trained, is always recorded too."
        )
    )
    probes: dict[str, ComponentConfig] = Field(
        default_factory=dict,
        description="Measurements inside the network around each switch, as `probes=all` or a list such as "
        "`probes=[cka,norms]`. They write to the run's `probes/` folder, and do not change training.",
    )

    benchmark: Benchmark = Field(description="The data set, its tasks, and the sizes and the model that suit it.")
    eval: Eval = Field(description="When the run is evaluated.")
    data: Data = Field(description="Where the data are, and which examples are held out.")

    # Training.
    lr: PositiveFloat = Field(
        description="The learning rate. `benchmark=folder` and the recipes of some strategies choose another default."
    )
    seed: NonNegativeInt = Field(
        description="Decides the order of the classes, the initial weights and the batches, alike for every strategy."
    )
    steps: Steps | None = Field(
        description="The number of updates in each task, as one number or a list. Leading tasks may have 0 steps: "
        "they stand for what a loaded model already knows. With `one_pass`, every training example arrives once."
    )
    epochs: Epochs | None = Field(
        default=None,
        description="The number of passes over each task's training examples, as one number or a list. It takes the "
        "place of `steps`. An epoch has as many steps as the task has full batches of `batch_size`, times `repeats`.",
    )
    tasks: PositiveInt | None = Field(
        default=None, description="Use only this many of the benchmark's tasks, from the first. `null` uses all."
    )
    batch_size: PositiveInt = Field(
        description="The number of incoming examples in a batch, which are those of the current task."
    )
    replay_size: NonNegativeInt = Field(description="The number of examples from the memory in a batch.")
    memory_size: NonNegativeInt = Field(description="The number of examples that the replay memory holds.")
    repeats: PositiveInt = Field(description="The number of updates on each batch of incoming examples.")
    drop_last: Flag | None = Field(
        default=None,
        description="With `steps=one_pass`, `true` leaves out a task's last batch if it is short. Training in epochs "
        "always leaves it out.",
    )
    augment: Flag = Field(description="Whether to crop and flip training images at random.")
    mask_unseen: Flag = Field(
        description="Whether to leave the classes of later tasks out of the loss and the predictions."
    )
    one_mean: Flag = Field(
        default=False,
        description="Whether the loss is one mean over the whole batch. Otherwise it is the mean over the incoming "
        "examples plus the mean over the replayed ones.",
    )
    loss_weights: LossWeights | None = Field(
        default=None,
        description="The weights of the incoming and the replayed examples' mean losses, such as `[0.3,0.7]`. They "
        "apply to batches that have replayed examples, as with `stream=replay` and `strategy=mir`.",
    )
    reset_optimizer: Flag = Field(
        description="Whether to clear the optimizer's state, such as momentum, at each switch between tasks."
    )

    # The model that training starts from.
    freeze: Flag = Field(description="Whether to train only the head. BatchNorm statistics then stay as they are.")
    init: str | None = Field(
        default=None,
        description="A checkpoint file or a run's folder to start from. A run brings its own model, so it needs no "
        "`model=`. A file may be a `state_dict`, a `.safetensors` file, or what Lightning and the training scripts of "
        "timm and torchvision save. Nothing in the file is imported or run.",
    )
    init_classes: list[Any] | str | None = Field(
        default=None,
        description="The classes of the checkpoint's head, in its order: a list such as `[cat,dog]`, a text file with "
        "one name a line, or `sorted` for the data's classes in the order of torchvision's `ImageFolder`. `[]` starts "
        "a new head. With `null`, the names come from the checkpoint.",
    )
    init_weights: str | None = Field(
        default=None,
        description="Which set of weights to load from a checkpoint that has several, such as `state_dict`. `null` "
        "takes the averaged (EMA) weights of timm, torchvision and Lightning, and asks for any other file. A set may "
        "be a list of parameters, such as torch_ema's `shadow_params`. The `state_dict` supplies what it lacks.",
    )

    # Hardware, time limits and logging.
    accelerator: Annotated[str, one_of("auto", "cpu", "gpu", "cuda", "mps")] = Field(
        description="The kind of device to train on: `auto`, `cpu`, `gpu`, `cuda` or `mps`. A run uses one device."
    )
    device: NonNegativeInt | None = Field(
        default=None,
        description="The number of the CUDA device. With `null`, the jobs of a sweep share out the GPUs themselves.",
    )
    precision: Precision = Field(
        description="The precision of training: `32-true`, `bf16-mixed` or `16-mixed`. Evaluation is always in float32."
    )
    compile: Flag = Field(description="Whether to use `torch.compile` for the training step.")
    threads: PositiveInt | None = Field(
        default=None, description="The number of CPU threads. `null` leaves it to torch, or to a sweep's launcher."
    )
    checkpoint_seconds: NonNegativeFloat = Field(
        description="The seconds between checkpoints. A run also saves one at the end of each task and when it is "
        "stopped. The same command resumes from the latest one."
    )
    max_time: Duration | None = Field(
        default=None,
        description="Stop a run or a sweep with a checkpoint after this long: seconds, or a time such as `90min` or "
        "`2:30:00`. The same command resumes it.",
    )
    logger: Annotated[Literal["wandb", "none"] | ComponentConfig, must_be("wandb, none, or a Lightning logger")] = (
        Field(
            description="Where the curves, the metrics and the settings are copied as the run trains: `wandb`, "
            "`tensorboard`, `csv`, `none`, or a config of your own that names any Lightning logger. The run's folder "
            "always holds everything, so a logger that fails does not stop the run."
        )
    )
    wandb: Wandb = Field(description="Where the run appears in Weights & Biases.")
    sweep: Sweep | None = Field(default=None, description="The settings of a sweep as a whole.")
    tune: Tune | None = Field(default=None, description="The settings of `mindgap tune`.")

    # Each of these comes with certain options, so most runs lack them.
    recipe: Any = Field(
        default=None,
        description="The recipe that adapts the strategy to the model and the benchmark. `auto` picks `trained` for a "
        "model with `init`, with `model.pretrained=true`, or with `model=custom` and a first task of 0 steps. "
        "Otherwise it picks `single_pass` for a built-in ResNet with `steps=one_pass`, and `scratch` for the rest.",
    )
    omega: NonNegativeFloat | None = Field(
        default=None,
        description="LPR's strength ω. A larger value protects earlier tasks more, and 0 gives the plain optimizer. If "
        "the run's only LPR is among its protections, this sets `protect.omega`.",
    )
    omega0: NonNegativeFloat | None = Field(
        default=None,
        description="The strength ω₀ of online LPR. A layer that sees n examples at m positions gets "
        "ω = ω₀ / (n · m^β).",
    )
    refresh: PositiveInt | None = Field(
        default=None, description="The number of updates after which LPR computes its preconditioner P again."
    )
    max_step: PositiveFloat | None = Field(
        default=None,
        description="A limit on how far one update moves the layers' outputs: the update Δ is scaled down until "
        "√⟨Δ, ΔP⟩ is at most this, times the schedule's factor. `null` sets no limit.",
    )
    scale: PositiveFloat | None = Field(
        default=None, description="The factor s that turns a cosine head's cosines into logits."
    )
    s_min: PositiveFloat | None = Field(
        default=None,
        description="AAR's lowest scale. Incoming examples have it at the start and the end of a task, and replayed "
        "examples in the middle.",
    )
    s_max: PositiveFloat | None = Field(
        default=None,
        description="AAR's highest scale. Replayed examples have it at the start and the end of a task, and incoming "
        "examples in the middle.",
    )
    class_weight_length: PositiveFloat | None = Field(
        default=None,
        description="The initial length of each class's weight vector in a cosine head. It changes no prediction, but "
        "an update turns a longer vector less. `null` keeps torch's initialisation, which gives about 0.6.",
    )
    smoothing: FractionBelowOne | None = Field(
        default=None, description="The fraction of each target that label smoothing spreads over all classes."
    )
    warmup: Fraction | None = Field(
        default=None, description="The fraction of each task, at its start, over which the learning rate rises."
    )
    cooldown: Fraction | None = Field(
        default=None, description="The fraction of each task, at its end, over which the learning rate decreases."
    )
    average_decay: Decay | None = Field(
        default=None,
        description="The decay of the exponential moving average of the weights. `auto` is 1 − 12/T for a task of T "
        "steps.",
    )

    _config: Config

    @property
    def config(self) -> Config:
        """The same settings as plain data, in the form that a run stores."""
        return self._config

    @property
    def loads_a_model(self) -> bool:
        """Whether training starts from a model that already knows something.

        That is a model from `init`, or one that the user's own code loads, which a first task of 0 steps shows.
        """
        return self.init is not None or (self.choices["model"] == "custom" and skips_first_task(self.config))

    def steps_per_task(self, task_sizes: Sequence[int]) -> list[int]:
        """Return the number of updates in each task, given each task's number of training examples.

        Raises:
            UserError: If a list has too few tasks, or if `drop_last` leaves a task without any batch.
        """
        if self.epochs is not None:
            epochs = _one_for_each_task("epochs", self.epochs, len(task_sizes))
            epoch_lengths = [max(1, size // self.batch_size) * self.repeats for size in task_sizes]
            return [count * length for count, length in zip(epochs, epoch_lengths, strict=True)]
        if isinstance(self.steps, int | list):
            return _one_for_each_task("steps", self.steps, len(task_sizes))

        # What remains is `steps=one_pass`.
        if self.drop_last and min(task_sizes) < self.batch_size:
            raise UserError(
                f"drop_last=true: a task's {min(task_sizes)} examples do not fill one batch of {self.batch_size}. "
                "Lower batch_size, or set drop_last=false."
            )
        round_batches = math.floor if self.drop_last else math.ceil
        return [round_batches(size / self.batch_size) * self.repeats for size in task_sizes]


def _one_for_each_task(key: str, lengths: int | list[int], task_count: int) -> list[int]:
    """Return the value of `steps` or `epochs` as a list with one number for each task."""
    if isinstance(lengths, int):
        return [lengths] * task_count
    check_list_covers_tasks(key, lengths, task_count)
    return lengths[:task_count]


def read_settings(config: Config) -> Settings:
    """Validate a plain config, and return it as `Settings`.

    Raises:
        UserError: For the first value that is not allowed, or for settings that contradict each other.
    """
    try:
        settings = Settings.model_validate(config)
    except ValidationError as error:
        raise to_user_error(error) from None
    settings._config = config

    flat_config = flatten(config)
    for key, value in flat_config.items():
        if is_built_in_argument(key, flat_config) or (value is None and key in _NEVER_NULL):
            check_value(key, value)
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{key}={value}: must be a finite number.")
    check_combinations(settings)
    return settings


def check_value(key: str, value: Any) -> None:
    """Raise a `UserError` unless `value` is allowed for a top-level setting or a built-in component's argument."""
    try:
        _validator_for(key).validate_python(value, strict=True)
    except ValidationError as error:
        raise to_user_error(error, key) from None


@cache
def _validator_for(key: str) -> TypeAdapter:
    """Return a validator for the value of one top-level setting, or of a built-in component's argument."""
    allowed_type = COMPONENT_ARGUMENT_TYPES.get(key) or Settings.__annotations__[key]
    if key in _NEVER_NULL:
        allowed_type = get_args(allowed_type)[0]  # the X of `X | None`
    return TypeAdapter(allowed_type)
