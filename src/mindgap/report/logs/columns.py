"""What the columns of a log from elsewhere mean, under the names that common loggers give them."""

import re
from dataclasses import dataclass
from pathlib import Path

from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import Sheet, matching, read_sheet, slug

# For each role, its names from the surest to the least sure.
_NAMES = {
    "step": ("steps?|iteration|iter|global_step|update", "trainer_global_step|train_global_step|iterations|updates"),
    "train_task": ("(train|training|current)_task", "(train|training|current)_(task_id|task_idx|exp|experience)"),
    "eval_task": ("(eval|test)_task", "(eval|test|val)_(task|task_id|task_idx|exp|experience)"),
    "task": ("task", "task_id|task_idx"),
    "accuracy": ("(test_)?acc(uracy)?", "eval_acc(uracy)?", "val(id|idation)?_acc(uracy)?"),
    **{name: (name,) for name in ("correct", "total", "readout")},
}
_TASK = r"(?:task|dataloader_idx|experience|exp|t)_?"
_PLAIN = r"(?:(?:test_)?acc(?:uracy)?_?)?task_?(\d+)(?:_acc(?:uracy)?)?|acc(?:uracy)?_(\d+)"
_SIDES = ("test", "eval", "val", "valid", "validation")
_BARE_NUMBERS = len(_SIDES) + 2  # the last in the order of preference
_FILLERS = {"acc", "accuracy", "top1", "epoch", "metrics", "on", "percent", "pct", "phase", "stream", "exp", "task000"}
LAYOUTS = "step, eval_task and accuracy, or step, task_1, task_2, ..."


@dataclass(frozen=True)
class Log:
    sheet: Sheet
    roles: dict[str, int]  # the place of each role's column
    tasks: dict[int, int]  # with a column for each task: its place, by the task's number


def open_log(path: Path, task: int | None = None) -> Log:
    """With `task`, the file is TensorBoard's export of that task's accuracy."""
    sheet = read_sheet(path, lambda headings: len(headings) > 1 and bool(_places(headings, "step")))
    if sheet is None:
        raise UserError(f"{path} has no header with a step column. It needs the columns {LAYOUTS}")
    places = {role: found for role in _NAMES if (found := _places(sheet.headings, role))}
    roles = {role: sheet.only(found, role) for role, found in places.items()}
    if "accuracy" in roles and (rivals := matching(sheet.headings, _NAMES["accuracy"][1:])):
        _require_side(sheet, roles["accuracy"], rivals[0])
    long = "accuracy" in roles or {"correct", "total"} <= set(roles)
    if not (tasks := {} if "eval_task" in roles else _task_columns(sheet)):
        if "eval_task" not in roles and "task" in roles:
            roles["eval_task"] = roles.pop("task")
        values = matching(sheet.headings, ["value"])
        if task is not None and "eval_task" not in roles and (values or "accuracy" in roles):
            tasks = {task: values[0] if values else roles["accuracy"]}
        elif values and "eval_task" not in roles:
            raise UserError(f"{path} holds one curve. Pass a list of such files, one for each task, or their folder.")
        elif not (long and "eval_task" in roles):
            raise UserError(f"{path} needs the columns {LAYOUTS}")
    if "task" in roles:
        roles.setdefault("train_task", roles["task"])
    return Log(sheet, roles, tasks)


def task_in_name(name: str) -> int | None:
    numbers = re.findall(rf"(?:^|_|(?<=acc)){_TASK}(\d+)(?=_|$)", slug(name))
    return int(numbers[-1]) if numbers else None


def _places(headings: list[str], role: str) -> list[int]:
    if role == "step":  # W&B's _step counts calls, so it is the last resort
        calls = [place for place, heading in enumerate(headings) if heading == "_step"]
        return matching(["" if heading == "_step" else heading for heading in headings], _NAMES[role]) or calls
    without_run = [heading.rpartition(" - ")[2] for heading in headings]  # W&B's charts put the run's name first
    return matching(headings, _NAMES[role]) or matching(without_run, _NAMES[role])


def _task_columns(sheet: Sheet) -> dict[int, int]:
    families: dict[int, dict[int, list[int]]] = {}
    for place, heading in enumerate(sheet.headings):
        if found := _task_column(heading):
            families.setdefault(found[0], {}).setdefault(found[1], []).append(place)
    if not families:
        return {}
    remedy = "Keep one, and give each run its own file"
    chosen = families[min(families)]
    tasks = {task: sheet.only(places, f"accuracy of task {task}", remedy) for task, places in chosen.items()}
    if rivals := [
        places
        for rank, family in families.items()
        if family is not chosen and rank != _BARE_NUMBERS
        for places in family.values()
    ]:
        _require_side(sheet, min(tasks.values()), rivals[0][0])
        used = ", ".join(sheet.headings[place] for place in tasks.values())
        notice(f"{sheet.path} has several kinds of accuracy. These are used: {used}.")
    return tasks


def _require_side(sheet: Sheet, chosen: int, rival: int) -> None:
    """Beside val_acc, a plain acc is often that of the training rows."""
    if not set(slug(sheet.headings[chosen]).split("_")) & set(_SIDES):
        sheet.only([chosen, rival], "accuracy on held-out rows", "Keep one kind, or start its heading with test_")


def _task_column(heading: str) -> tuple[int, int] | None:
    """How far down the order of preference a column of one task's accuracy is, and the task's number."""
    name = slug(heading.rpartition(" - ")[2] if re.search(r" - .*[a-z].*\d", heading.lower()) else heading)
    for spelling in (slug(heading), name):
        if plain := re.fullmatch(_PLAIN, spelling):
            return 0, int(plain[1] or plain[2])
    if re.fullmatch(r"\d+", heading):
        return _BARE_NUMBERS, int(heading)
    match = re.fullmatch(rf"(.*_|){_TASK}(\d+)(_.*|)", name) or re.fullmatch(r"(.*acc(?:uracy)?_)(\d+)()", name)
    words = set(f"{match[1]}{match[3]}".split("_")) - {""} if match else set()
    if not match or not words <= {*_FILLERS, *_SIDES} or not (words & {"acc", "accuracy"} or "task" in name):
        return None
    return 1 + max((_SIDES.index(word) for word in words if word in _SIDES), default=0), int(match[2])
