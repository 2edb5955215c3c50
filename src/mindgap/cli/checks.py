"""What each setting allows, checked before torch is imported."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mindgap.core.errors import UserError
from mindgap.core.identity import flatten
from mindgap.data.sources import SOURCES
from mindgap.data.tasks import CUTS

MAX_IMAGE_SIZE = 1024


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    allowed: str


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def number(holds: Callable[[float], bool], words: str) -> Rule:
    return Rule(lambda value: _is_number(value) and holds(value), f"a number {words}")


def whole(least: int, most: int | None = None) -> Rule:
    words = f"≥ {least}" if most is None else f"from {least} to {most}"
    return Rule(lambda v: type(v) is int and least <= v <= (2**62 if most is None else most), f"a whole number {words}")


def one_of(*options: Any) -> Rule:
    return Rule(lambda value: value in options, f"one of {', '.join(map(str, options))}")


def optional(rule: Rule) -> Rule:
    return Rule(lambda value: value is None or rule.holds(value), f"{rule.allowed}, or null")


def list_of(holds: Callable[[Any], bool], words: str) -> Rule:
    return Rule(lambda v: isinstance(v, list) and bool(v) and all(map(holds, v)), f"a list of {words}, such as [a,b]")


def _valid_steps(steps: Any) -> bool:
    if not isinstance(steps, list):
        return whole(1).holds(steps)
    return bool(steps) and whole(0).holds(steps[0]) and all(map(whole(1).holds, steps[1:])) and any(steps)


POSITIVE, NOT_NEGATIVE = number(lambda v: v > 0, "above 0"), number(lambda v: v >= 0, "≥ 0")
SHARE = number(lambda v: 0 <= v < 1, "≥ 0 and below 1")
FLAG = Rule(lambda value: isinstance(value, bool), "true or false")
_FLAGS = "augment compile mask_unseen reset_optimizer freeze eval.exact data.allow_sample benchmark.shuffle_classes"
RULES: dict[str, Rule] = {
    **dict.fromkeys(("lr", "scale", "s_min", "s_max"), POSITIVE),
    **dict.fromkeys(("omega", "omega0", "checkpoint_seconds"), NOT_NEGATIVE),
    **dict.fromkeys(("batch_size", "repeats", "refresh", "eval.every"), whole(1)),
    **dict.fromkeys(("seed", "replay_size", "memory_size", "eval.dense"), whole(0)),
    **dict.fromkeys(("tasks", "threads", "benchmark.task_count"), optional(whole(1))),
    **dict.fromkeys(("average_decay", "smoothing", "data.validation"), SHARE),
    **dict.fromkeys(_FLAGS.split(), FLAG),
    "steps": Rule(_valid_steps, "a whole number ≥ 1, or a list of them whose first may be 0"),
    **dict.fromkeys(("warmup", "cooldown"), number(lambda v: 0 <= v <= 1, "from 0 to 1")),
    "max_step": optional(POSITIVE),
    "data.test_share": number(lambda v: 0 < v < 1, "between 0 and 1"),
    "data.image_size": optional(whole(1, MAX_IMAGE_SIZE)),
    "benchmark.source": one_of(*SOURCES),
    "benchmark.cut": one_of(*CUTS),
    "benchmark.angles": list_of(_is_number, "degrees"),
    "benchmark.order": optional(list_of(lambda name: isinstance(name, str | int), "task names")),
    "accelerator": one_of("auto", "cpu", "gpu", "cuda", "mps"),
    "precision": one_of("32-true", "bf16-mixed", "16-mixed"),
    "logger": one_of("wandb", "none"),
}
# These keys mean what the rule says only in mindgap's and torch's own classes.
PART_RULES: dict[str, Rule] = {
    **dict.fromkeys(("model.width", "precondition.rows"), whole(1)),
    **dict.fromkeys(("probes.cka.rows", "probes.tsne.rows", "probes.norms.rows"), whole(2)),
    **dict.fromkeys(("optimizer.weight_decay", "precondition.beta"), NOT_NEGATIVE),
    "optimizer.momentum": SHARE,
    "model.hidden": list_of(whole(1).holds, "widths"),
    "model.input_size": optional(whole(1, MAX_IMAGE_SIZE)),
    "model.pretrained": FLAG,
}


def check(config: dict[str, Any]) -> None:
    flat = flatten(config)
    for key, value in flat.items():
        ours = str(flat.get(f"{key.rpartition('.')[0]}._target_")).startswith(("mindgap.", "torch."))
        rule = RULES.get(key) or (PART_RULES.get(key) if ours else None)
        if rule and not rule.holds(value):
            raise UserError(f"{key}={value}: must be {rule.allowed}.")
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{key}={value}: must be a finite number.")
    if config.get("s_min", 0) > config.get("s_max", math.inf):
        raise UserError(f"s_min={config['s_min']}: must be at most s_max={config['s_max']}.")
    if not config["readouts"]:
        raise UserError("readouts=[]: name at least one, such as readouts=[head].")
    if config["init_classes"] is not None and config["init"] is None:
        raise UserError("init_classes: has no use without init.")
    benchmark = config["benchmark"]
    count = len(benchmark["angles"]) if benchmark["cut"] == "rotation" else benchmark["task_count"]
    if count is not None:
        if (config["tasks"] or 0) > count:
            raise UserError(f"tasks={config['tasks']}: this benchmark has {count} tasks, so 1 to {count} are allowed.")
        steps_per_task(config["steps"], config["tasks"] or count)


def steps_per_task(steps: int | list[int], tasks: int) -> list[int]:
    if isinstance(steps, int):
        return [steps] * tasks
    if len(steps) < tasks:
        raise UserError(
            f"steps={steps}: there are {tasks} tasks. Give one number, one per task, or tasks={len(steps)}."
        )
    if not any(steps[:tasks]):
        raise UserError(f"steps={steps}: with tasks={tasks} there is nothing to train.")
    return steps[:tasks]
