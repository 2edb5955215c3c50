"""Deciding which column of a table holds what. A role is given by the user's flag, or by the table's one reading."""

import re
from dataclasses import dataclass, field
from typing import Literal

from mindgap.deploy.gate.inputs import headings
from mindgap.deploy.gate.inputs.column import Column, quote, quote_all
from mindgap.deploy.gate.inputs.options import TableOptions
from mindgap.deploy.gate.inputs.sources import InputTable
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import find_matching_columns, slug

# A column with a few repeats still identifies the examples. Passing over it would hide those repeats.
MIN_DISTINCT_SHARE = 0.9
_ORDER = "The order is OLD NEW DATA."

Model = Literal["old", "new"]


@dataclass
class Roles:
    """The positions of a table's columns, by what they hold.

    Attributes:
        table: The table.
        id: The column that names the examples.
        has_named_id: Whether that is the column that `--id` names.
        row_number: A column that only counts the rows, such as pandas' index.
        identifiers: The columns besides `id` that differ for nearly every example, and so can confirm a matching.
        prediction: The model's predictions.
        scores: The model's scores, by the class that a `*` in `--score` matched. The key is empty if there is no `*`.
        label: The labels.
        task: The names of the examples' tasks.
        slices: The columns that `--slice` names, by those names.
    """

    table: InputTable
    id: int | None = None
    has_named_id: bool = False
    row_number: int | None = None
    identifiers: list[int] = field(default_factory=list)
    prediction: int | None = None
    scores: dict[str, int] = field(default_factory=dict)
    label: int | None = None
    task: int | None = None
    slices: dict[str, int] = field(default_factory=dict)

    @property
    def used(self) -> list[int]:
        """The columns that have a part in the verdict."""
        columns = (self.id, self.prediction, *self.scores.values(), self.label, self.task, *self.slices.values())
        return list(dict.fromkeys(column for column in columns if column is not None))

    @property
    def unused(self) -> list[int]:
        """The columns that have no role so far, without any that only count the rows."""
        used = self.used
        return [
            position
            for position, heading in enumerate(self.table.headings)
            if position not in used and not headings.matches(heading, headings.ROW_NUMBER)
        ]


def roles_in_labels(table: InputTable, options: TableOptions) -> Roles:
    """Return the roles of the columns in the table of labels."""
    roles = _roles_in_any_table(table, options)
    roles.label = _require_named(table, "--label", options.label) if options.label else _find_label(roles)
    _choose_id(roles, options)
    if roles.label is None:
        candidates = [position for position in roles.unused if not _is_called_prediction(table.preview[position])]
        if roles.unused and not candidates:
            raise UserError(f"{table.name} has the column {table.headings[roles.unused[0]]}, and no labels. {_ORDER}")
        roles.label = _require_one(table, candidates, "labels", "--label")
    return roles


def roles_in_predictions(table: InputTable, model: Model, options: TableOptions, label_heading: str | None) -> Roles:
    """Return the roles of the columns in one model's table.

    `label_heading` is the heading of the labels in their own table, or None if the models' tables hold the labels.
    """
    roles = _roles_in_any_table(table, options)
    if options.score:
        roles.scores = _find_scores(table, _name_for(model, options.score, table))
    if options.prediction:
        roles.prediction = _require_named(table, "--prediction", _name_for(model, options.prediction, table))
    elif options.threshold is None:
        roles.prediction = _find_prediction(roles, options)

    if label_heading is None:
        roles.label = _find_named(table, "--label", options.label) if options.label else _find_label(roles)
        if roles.label is not None and roles.label in (roles.prediction, *roles.scores.values()):
            raise UserError(f"{table.preview[roles.label]} cannot be both the labels and a model's output.")
    _choose_id(roles, options)
    if roles.prediction is None and not roles.scores:
        roles.prediction = _only_other_column(roles, options)

    repeated_labels = _find_named(table, "--label", label_heading) if label_heading else None
    if repeated_labels in roles.unused:  # They have to agree with the others, which confirms the matching.
        roles.label = repeated_labels
    roles.identifiers = [position for position in roles.identifiers if position not in roles.used]
    return roles


def _roles_in_any_table(table: InputTable, options: TableOptions) -> Roles:
    """Return the roles with only the task, the slices and a named id filled in."""
    roles = Roles(table, task=_find_named(table, "the task", "task"))
    for name in options.slices:
        if (position := _find_named(table, "--slice", name)) is not None:
            roles.slices[name] = position
    if options.id:
        roles.id = _find_named(table, "--id", options.id)
        roles.has_named_id = roles.id is not None
    return roles


def _choose_id(roles: Roles, options: TableOptions) -> None:
    """Fill in the columns that can identify an example. The id stays None if at most a row number does."""
    table = roles.table
    row_numbers = find_matching_columns(table.headings, [headings.ROW_NUMBER])
    roles.row_number = row_numbers[0] if row_numbers else None
    unused = roles.unused
    distinctive = [position for position in unused if _differs_for_each_example(table.preview[position])]
    is_output_known = roles.prediction is not None or roles.scores or roles.label is not None
    if roles.id is None:
        called_id = [position for position in unused if slug(table.headings[position]) == "id"]
        like_an_id = [position for position in distinctive if headings.matches(table.headings[position], headings.ID)]
        if not is_output_known and len(unused) == 1:
            distinctive = []  # The only column has to be the output, however much it varies.
        others = distinctive
        if roles.row_number is not None:  # A text with a few repeats then only has to confirm the rows' numbers.
            others = [position for position in distinctive if table.preview[position].is_unique]
        if candidates := called_id or like_an_id or others:
            roles.id = _require_one(table, candidates, "ids", "--id")
    if not options.id:
        roles.identifiers = [position for position in distinctive if position != roles.id]


def _differs_for_each_example(column: Column) -> bool:
    """Return whether the column could name the examples."""
    return len(column.texts.distinct) >= MIN_DISTINCT_SHARE * len(column.values) and not column.has_fractions


def _find_label(roles: Roles) -> int | None:
    """Return the column that is headed as the labels, if there is one."""
    table = roles.table
    taken = [slug(table.headings[position]) for position in roles.used if position not in roles.slices.values()]
    # With both "label" and "truth", the first may well be what the model predicts.
    candidates = find_matching_columns(table.headings, headings.LABELS, taken)
    candidates += find_matching_columns(table.headings, [headings.TRUTH], taken)
    return _require_one(table, sorted(set(candidates)), "labels", "--label") if candidates else None


def _find_prediction(roles: Roles, options: TableOptions) -> int | None:
    """Return the column that is headed as the predictions, if there is one."""
    table = roles.table
    candidates = [
        position
        for position in roles.unused
        if _is_called_prediction(table.preview[position]) and table.headings[position] != options.label
    ]
    if options.has_classes:  # Beside the classes, a column such as pred_proba is no rival.
        with_classes = [position for position in candidates if not table.preview[position].has_fractions]
        candidates = with_classes if with_classes or roles.scores else candidates
    return _require_one(table, candidates, "predictions", "--prediction") if candidates else None


def _only_other_column(roles: Roles, options: TableOptions) -> int:
    """Return the one column that is left for the predictions, in a table where none is headed as such."""
    table = roles.table
    candidates = roles.unused
    if options.has_classes:
        candidates = [position for position in candidates if not table.preview[position].has_fractions] or candidates
    if not candidates and roles.label is not None:
        raise UserError(
            f"{table.name} has no column of predictions beside {quote(table.headings[roles.label])}. If that column "
            f"holds the predictions, add a table of labels. {_ORDER}"
        )
    position = _require_one(table, candidates, "predictions", "--prediction")
    if headings.matches(table.headings[position], headings.TRUTH):
        raise UserError(f"{table.name} has the column {table.headings[position]}, and no predictions. {_ORDER}")
    return position


def _is_called_prediction(column: Column) -> bool:
    return headings.matches(column.heading, headings.PREDICTION)


def _find_scores(table: InputTable, pattern: str) -> dict[str, int]:
    """Return the columns that `--score` names, by the text that its `*` matches."""
    if "*" not in pattern:
        return {"": _require_named(table, "--score", pattern)}
    start, _, end = pattern.partition("*")
    scores: dict[str, int] = {}
    for position, heading in enumerate(table.headings):
        # The pattern pred_* also matches pred_label, and * matches the ids and the labels.
        has_other_role = headings.is_familiar(heading) and not table.preview[position].has_fractions
        match = re.fullmatch(f"{re.escape(start)}(.+){re.escape(end)}", heading)
        if match and not has_other_role:
            if match[1] in scores:
                raise UserError(f"{table.name} has two columns called {quote(heading)}. Remove one of them.")
            scores[match[1]] = position
    if not scores:
        raise UserError(f"--score {pattern} matches no column of {table.name}. It has {quote_all(table.headings)}.")
    return scores


def _name_for(model: Model, flag_value: str, table: InputTable) -> str:
    """Return one model's heading, from a flag that has either one for both models or two with a comma between them."""
    names = flag_value.split(",")
    if len(names) != 2 or flag_value in table.headings:
        return flag_value
    return names[0 if model == "old" else 1].strip()


def _find_named(table: InputTable, flag: str, name: str) -> int | None:
    """Return the column with this heading, or None. Case and punctuation matter only where they tell two apart."""
    positions = [position for position, heading in enumerate(table.headings) if heading == name]
    positions = positions or [
        position for position, heading in enumerate(table.headings) if slug(heading) == slug(name)
    ]
    if len(positions) > 1:
        raise UserError(f"{table.name} has several columns called {quote(name)}, for {flag}. Keep only one of them.")
    return positions[0] if positions else None


def _require_named(table: InputTable, flag: str, name: str) -> int:
    """Return the column with this heading."""
    position = _find_named(table, flag, name)
    if position is None:
        raise UserError(f"{flag} {name}: {table.name} has no such column. It has {quote_all(table.headings)}.")
    return position


def _require_one(table: InputTable, candidates: list[int], content: str, flag: str) -> int:
    """Return the only candidate for a role. Otherwise raise, and ask for the flag that names the column."""
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise UserError(
            f"{table.name} has no column for the {content}, only {quote_all(table.headings)}. Name it with {flag}."
        )
    names = quote_all([table.headings[position] for position in candidates])
    raise UserError(f"{table.name}: any of the columns {names} could hold the {content}. Name one with {flag}.")
