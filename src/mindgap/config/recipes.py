"""Chooses a run's recipe, and decides which of the recipe's cases hold.

A recipe is a file in conf/recipes/ that adapts a strategy to the model and the benchmark. It maps the names of cases,
such as `mlp`, to overrides that apply if the case holds.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from mindgap.config.hydra_app import HydraApp
from mindgap.config.validation import skips_first_task
from mindgap.data.readers.arrays import holds_feature_vectors
from mindgap.store.summary import Config
from mindgap.support.errors import UserError

_BUILT_IN_RESNETS = ("resnet18", "resnet18_cifar", "resnet18_lite", "resnet18_survey")
_BUILT_IN_MODELS = ("mlp", "auto", *_BUILT_IN_RESNETS)
_SMALL_BATCH_LIMIT = 20  # A batch with fewer examples than this is small.
_KEYS_THAT_CHOOSE_AN_OPTIMIZER = ("optimizer", "optimizer._target_", "optimizer.momentum")

# The conditions of `which_cases_hold` in words, for docs/reference/settings.md.
CASE_DESCRIPTIONS = {
    "always": "Always.",
    "same_classes": "All tasks have the same classes: `benchmark.cut` is `rotation`, `permutation` or `random`.",
    "cosine_head": "`init` names a run with a cosine head. Without `init`, `benchmark.cut` is `class` or `auto`.",
    "small_batches": f"`batch_size` is below {_SMALL_BATCH_LIMIT}.",
    "small_batches_cosine_head": "Both `small_batches` and `cosine_head` hold.",
    "mlp": "The model is `mlp`, or `auto` on feature vectors.",
    "mlp_new_classes": "`mlp` holds, and `benchmark.cut` is `class`.",
    "mlp_same_classes_sgd": "Both `mlp` and `same_classes` hold, and the optimizer is `sgd`.",
    "adam": "You chose `adam` or `adamw`, or you set neither `optimizer` nor `optimizer.momentum`.",
    "adam_small_network": "`adam` holds, and the model is the built-in MLP or a built-in ResNet.",
    "adam_head_only": "`adam` holds, and only the head is trained: `freeze=true`, or `init` is a single linear layer.",
}


def read_recipe(app: HydraApp, config: Config, cases: Mapping[str, bool]) -> list[str]:
    """Return the overrides of the run's recipe, from those of its cases that hold, in the order of its file.

    Raises:
        UserError: If `config` names a recipe that does not exist, or the recipe has a case that is not in `cases`.
    """
    name = config.get("recipe")
    available = app.options("recipes")
    if name not in ("auto", *available):
        raise UserError(f"recipe={name}: must be one of auto, {', '.join(available)}.")
    if name == "auto":
        name = pick_recipe(config)

    overrides_by_case = app.read_file(f"recipes/{name}")
    unknown_cases = overrides_by_case.keys() - cases.keys()
    if unknown_cases:
        raise UserError(
            f"recipe={name}: the file has the unknown case {min(unknown_cases)}. The cases are {', '.join(cases)}."
        )
    return [line for case, lines in overrides_by_case.items() if cases[case] for line in lines]


def pick_recipe(config: Config) -> str:
    """Return the recipe that `recipe=auto` stands for.

    Only the model and the benchmark decide, so that changing one setting of a method never changes its others.
    """
    model = config["choices"]["model"]
    is_loaded_by_user_code = model == "custom" and skips_first_task(config)
    if config.get("init") or config.get("model", {}).get("pretrained") or is_loaded_by_user_code:
        return "trained"
    if config.get("steps") == "one_pass" and model in _BUILT_IN_RESNETS:
        return "single_pass"
    return "scratch"


def which_cases_hold(
    config: Config, fixed_keys: Collection[str], init_head: str | None, init_is_linear: bool
) -> dict[str, bool]:
    """Return, for every case that a recipe can name, whether it holds for this run.

    Args:
        config: The run's settings before the recipe is applied.
        fixed_keys: The keys that the recipe may not set, because the user has set them.
        init_head: The kind of head of the run that `init` names, if there is one.
        init_is_linear: Whether the model that `init` names is a single linear layer.
    """
    cut = config["benchmark"].get("cut")
    model = config["choices"]["model"]
    optimizer = config["choices"]["optimizer"]
    batch_size = config.get("batch_size")

    data_path = config.get("data", {}).get("path")
    mlp = model == "mlp" or (model == "auto" and bool(data_path) and holds_feature_vectors(Path(data_path)))
    same_classes = cut in ("rotation", "permutation", "random")
    user_chose_optimizer = any(key in fixed_keys for key in _KEYS_THAT_CHOOSE_AN_OPTIMIZER)
    adam = optimizer in ("adam", "adamw") or not user_chose_optimizer
    # A loaded model keeps the kind of head that it has.
    cosine_head = init_head == "cosine" if config.get("init") else cut in ("class", "auto")
    small_batches = isinstance(batch_size, int) and batch_size < _SMALL_BATCH_LIMIT
    return {
        "always": True,
        "same_classes": same_classes,
        "cosine_head": cosine_head,
        "small_batches": small_batches,
        "small_batches_cosine_head": small_batches and cosine_head,
        "mlp": mlp,
        "mlp_new_classes": mlp and cut == "class",
        "mlp_same_classes_sgd": mlp and same_classes and optimizer == "sgd",
        "adam": adam,
        "adam_small_network": adam and model in _BUILT_IN_MODELS,
        "adam_head_only": adam and (init_is_linear or config.get("freeze") is True),
    }
