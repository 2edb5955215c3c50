"""Joining the old model's table, the new model's and the labels into columns that have one row for each example."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mindgap.deploy.gate.inputs.column import Column, quote, quote_all
from mindgap.deploy.gate.inputs.headings import INDEX_HEADING
from mindgap.deploy.gate.inputs.matching import positions_of, read_ids, require_consistent_identifiers
from mindgap.deploy.gate.inputs.options import TableOptions
from mindgap.deploy.gate.inputs.roles import Roles, roles_in_labels, roles_in_predictions
from mindgap.deploy.gate.inputs.sources import InputTable
from mindgap.support.errors import UserError

MAX_IDENTIFIERS = 3  # Of each table, this many further columns are read to confirm the matching.


@dataclass(frozen=True)
class ModelOutputs:
    """What one model's table says about each example.

    Attributes:
        prediction: The predictions, or None if they have to be derived from the scores.
        scores: The scores, as in `Roles`.
        ignored: The first rows of the columns that are not used.
        is_from_mindgap: Whether mindgap ran the model itself.
    """

    prediction: Column | None
    scores: dict[str, Column]
    ignored: list[Column]
    is_from_mindgap: bool


@dataclass(frozen=True)
class JoinedTables:
    """Columns whose rows are the same examples in the same order.

    Attributes:
        ids: The id of each example.
        labels: The labels, from every table that has them. The first column is the one to use.
        old: The old model's outputs.
        new: The new model's outputs.
        task: The name of each example's task, if a table has that.
        slices: The columns that `--slice` names.
        notes: A sentence on each table, which says which columns were used and which were ignored.
    """

    ids: pd.Index
    labels: list[Column]
    old: ModelOutputs
    new: ModelOutputs
    task: Column | None
    slices: list[Column]
    notes: list[str]


def join_tables(
    old: InputTable, new: InputTable, labels: InputTable | None, options: TableOptions, spare_ids: pd.Index
) -> JoinedTables:
    """Choose the columns of each table, read them, and put their rows in the same order.

    Args:
        old: The old model's table.
        new: The new model's table.
        labels: The table of labels, or None if the models' tables hold them.
        options: What the user has said about the tables.
        spare_ids: The ids of examples that the models' tables may have, but that are not to be scored.
    """

    def options_for(table: InputTable) -> TableOptions:
        return TableOptions() if table.is_from_mindgap else options

    tables = [roles_in_labels(labels, options_for(labels))] if labels else []
    label_heading = labels.headings[tables[0].label] if labels and tables[0].label is not None else None
    tables.append(roles_in_predictions(old, "old", options_for(old), label_heading))
    tables.append(roles_in_predictions(new, "new", options_for(new), label_heading))
    _require_named_columns(tables, options)
    uses_row_numbers = _fall_back_on_row_numbers(tables)

    ids, columns_by_table = _read_matched_rows(tables, spare_ids)
    pairs = list(zip(tables, columns_by_table, strict=True))
    require_consistent_identifiers(
        [[columns[position] for position in roles.identifiers[:MAX_IDENTIFIERS]] for roles, columns in pairs],
        matched_by="their numbers" if uses_row_numbers else quote(tables[0].table.headings[tables[0].id or 0]),
        is_weak=uses_row_numbers,
    )
    return JoinedTables(
        ids=ids,
        labels=[columns[roles.label] for roles, columns in pairs if roles.label is not None],
        old=_model_outputs(*pairs[-2]),
        new=_model_outputs(*pairs[-1]),
        task=next((columns[roles.task] for roles, columns in pairs if roles.task is not None), None),
        slices=[
            next(columns[roles.slices[name]] for roles, columns in pairs if name in roles.slices)
            for name in dict.fromkeys(options.slices)
        ],
        notes=_describe_columns([roles for roles in tables if not roles.table.is_from_mindgap]),
    )


def _require_named_columns(tables: list[Roles], options: TableOptions) -> None:
    """Raise if no table has the labels, or a column that a flag names."""
    headings = quote_all(list(dict.fromkeys(heading for roles in tables for heading in roles.table.headings)), 12)
    if all(roles.label is None for roles in tables):
        if options.label:
            raise UserError(
                f"--label {options.label}: no table has such a column. They have {headings}. Several labels of an "
                "example go in one column, as a list."
            )
        raise UserError(
            f"Neither table has a column of labels. They have {headings}. Name it with --label, or add a table of "
            "labels: OLD NEW DATA."
        )
    for name in options.slices:
        if not any(name in roles.slices for roles in tables):
            raise UserError(f"--slice {name}: no table has such a column. They have {headings}.")
    if options.id and not any(roles.has_named_id for roles in tables):
        raise UserError(f"--id {options.id}: no table has such a column. They have {headings}.")


def _fall_back_on_row_numbers(tables: list[Roles]) -> bool:
    """If some table has no ids, use the rows' numbers in all tables. Return whether that was necessary."""
    without_id = [roles for roles in tables if roles.id is None]
    if not without_id:
        return False
    all_have_row_numbers = all(roles.row_number is not None for roles in tables)
    # Without any such column, only labels in every table can show that the rows are in the same order.
    can_confirm_order = all(roles.label is not None for roles in tables)
    if not all_have_row_numbers and not can_confirm_order:
        for roles in without_id:  # An index may hold the same ids as another table's named column.
            if roles.row_number is None:
                raise UserError(
                    f"{roles.table.name} has no column of ids, only {quote_all(roles.table.headings)}. Add a column "
                    "that names each example, and name it with --id."
                )
            roles.id = roles.row_number
        return False
    for roles in tables:
        if roles.id is not None:
            roles.identifiers.insert(0, roles.id)
        roles.id = roles.row_number if all_have_row_numbers else None
    return True


def _read_matched_rows(tables: list[Roles], spare_ids: pd.Index) -> tuple[pd.Index, list[dict[int, Column]]]:
    """Return the first table's ids, and each table's columns by their positions, with the rows in that order."""
    columns_by_table: list[dict[int, Column]] = []
    for roles in tables:
        positions = list(dict.fromkeys([*roles.used, *roles.identifiers[:MAX_IDENTIFIERS]]))
        columns = dict(zip(positions, roles.table.read(positions), strict=True))
        if roles.id is None:
            row_count = len(columns[positions[0]].values)
            id_column = Column(roles.table.name, "row", pd.Series(np.arange(1, row_count + 1)))
        else:
            id_column = columns[roles.id]

        if not columns_by_table:
            ids = read_ids(id_column)
            first_id_column = id_column
        else:
            order = positions_of(ids, first_id_column, id_column, spare_ids)
            columns = {position: column.take(order) for position, column in columns.items()}
        columns_by_table.append(columns)
    return ids, columns_by_table


def _model_outputs(roles: Roles, columns: dict[int, Column]) -> ModelOutputs:
    return ModelOutputs(
        prediction=None if roles.prediction is None else columns[roles.prediction],
        scores={name: columns[position] for name, position in roles.scores.items()},
        ignored=[roles.table.preview[position] for position in roles.unused],
        is_from_mindgap=roles.table.is_from_mindgap,
    )


def _describe_columns(tables: list[Roles]) -> list[str]:
    """Return a sentence on the columns that were used and ignored. Tables with the same columns share one."""
    names_by_description: dict[str, list[str]] = {}
    for roles in tables:
        headings = roles.table.headings
        positions_by_role: dict[str, list[int | None]] = {
            "ids": [roles.id],
            "predictions": [roles.prediction],
            "scores": list(roles.scores.values()),
            "labels": [roles.label],
            "tasks": [roles.task],
            "slices": list(roles.slices.values()),
        }
        uses = []
        if roles.id is None or headings[roles.id] == INDEX_HEADING:
            uses.append(f"rows matched by their {'order' if roles.id is None else 'index'}")
            del positions_by_role["ids"]
        for role, positions in positions_by_role.items():
            if names := [headings[position] for position in positions if position is not None]:
                uses.append(f"{role} from {quote_all(names, 3)}")
        description = "; ".join(uses) + "."
        if roles.unused:
            description += f" Ignored: {quote_all([headings[position] for position in roles.unused], 12)}."
        names_by_description.setdefault(description, []).append(roles.table.short_name)
    return [f"In {' and '.join(names)}: {description}" for description, names in names_by_description.items()]
