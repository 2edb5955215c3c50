"""Which of conf/recipes/ suits a run, and which of that file's cases hold."""

from collections.abc import Collection

from mindgap.store.summary import Config

_RESNETS = ("resnet18", "resnet18_cifar", "resnet18_lite", "resnet18_survey")
_SMALL = ("mlp", "auto", *_RESNETS)


def pick_recipe(config: Config) -> str:
    """By the model and the benchmark alone, so that no setting of a method changes the others."""
    model, steps = config["choices"]["model"], config.get("steps")
    first_steps = steps[0] if isinstance(steps, list) and steps else steps
    if config.get("init") or config.get("model", {}).get("pretrained") or (model == "custom" and first_steps == 0):
        return "trained"
    return "single_pass" if steps == "one_pass" and model in _RESNETS else "scratch"


def recipe_cases(config: Config, chosen: Collection[str], init_head: str | None, is_linear: bool) -> dict[str, bool]:
    """`chosen` has the keys that are not the recipe's to set, and `init_head` the head of the run in `init`."""
    cut, model, optimizer = config["benchmark"].get("cut"), config["choices"]["model"], config["choices"]["optimizer"]
    same_classes = cut in ("rotation", "permutation", "random")
    adam = optimizer in ("adam", "adamw") or not {"optimizer", "optimizer._target_", "optimizer.momentum"} & {*chosen}
    # A loaded model keeps the kind of head that it has.
    cosine_head = init_head == "cosine" if config.get("init") else cut in ("class", "auto")
    small_batches = isinstance(size := config.get("batch_size"), int) and size < 20
    return {
        "always": True,
        "same_classes": same_classes,
        "cosine_head": cosine_head,
        "small_batches": small_batches,
        "small_batches_cosine_head": small_batches and cosine_head,
        "mlp": model == "mlp",
        "mlp_new_classes": model == "mlp" and cut == "class",
        "mlp_same_classes_sgd": model == "mlp" and same_classes and optimizer == "sgd",
        "adam": adam,
        "adam_small_network": adam and model in _SMALL,
        "adam_head_only": adam and (is_linear or config.get("freeze") is True),
    }
