"""Matching the rows of several tables by their ids."""

from itertools import combinations, product

import numpy as np
import pandas as pd

from mindgap.deploy.gate.inputs.column import Column, describe_ids, quote
from mindgap.deploy.gate.inputs.headings import INDEX_HEADING
from mindgap.support.errors import UserError


def read_ids(column: Column) -> pd.Index:
    """Return a column's cells as ids, and raise if one is empty or repeated."""
    ids = pd.Index(column.texts.cells(), dtype=object)
    if "" in column.texts.distinct:
        raise UserError(
            f"{column.source}: the id in row {np.argmax(ids == '') + 1} is empty ({quote(column.heading)})."
        )
    if not ids.is_unique:
        advice = f"If {quote(column.heading)} is not the column of ids, name that with --id."
        if column.heading == INDEX_HEADING:
            advice += " If the tables have their rows in the same order, number those anew, as reset_index does."
        raise UserError(f"{column.source} repeats {describe_ids(ids[ids.duplicated()].unique())}. {advice}")
    return ids


def positions_of(wanted: pd.Index, wanted_source: Column, column: Column, spare_ids: pd.Index) -> np.ndarray:
    """Return the row of `column` that has each of the `wanted` ids.

    Raises:
        UserError: If it lacks a wanted id, or has one that is neither wanted nor among the `spare_ids`.
    """
    ids = read_ids(column)
    known_ids = wanted.append(spare_ids) if len(spare_ids) else wanted
    places = known_ids.get_indexer(ids)  # -1 for an id that is not known
    if places.min() < 0:
        normalised_ids = _normalise_ids(ids)
        normalised_known_ids = _normalise_ids(known_ids)
        if normalised_ids.is_unique and normalised_known_ids.is_unique:
            places = normalised_known_ids.get_indexer(normalised_ids)

    positions = np.full(len(known_ids), -1)
    positions[places[places >= 0]] = np.flatnonzero(places >= 0)
    positions = positions[: len(wanted)]
    advice = ""
    if places.max() < 0:
        advice = (
            f" The columns {quote(column.heading)} and {quote(wanted_source.heading)} share no id. Name the right one "
            "with --id, or use --id index to match by the rows' index."
        )
    if positions.min() < 0:
        missing = describe_ids(wanted[positions < 0])
        raise UserError(f"{column.source} lacks {missing}, which {wanted_source.source} has.{advice}")
    if places.min() < 0:
        raise UserError(f"{wanted_source.source} lacks {describe_ids(ids[places < 0])}, which {column.source} has.")
    return positions


def require_consistent_identifiers(identifiers_by_table: list[list[Column]], matched_by: str, is_weak: bool) -> None:
    """Raise if another column shows that matched rows are different examples.

    Args:
        identifiers_by_table: Each table's columns that differ for nearly every example, with their rows matched.
        matched_by: The words for what the rows were matched by.
        is_weak: Whether that was only the rows' numbers. Columns with the same heading then have to be equal.
    """
    for first_table, second_table in combinations(identifiers_by_table, 2):
        for first, second in product(first_table, second_table):
            first_cells = _normalise_ids(pd.Index(first.texts.cells(), dtype=object))
            second_cells = _normalise_ids(pd.Index(second.texts.cells(), dtype=object))
            if first_cells.equals(second_cells):
                continue
            has_same_values = set(first_cells) == set(second_cells)
            if has_same_values or (is_weak and first.heading == second.heading):
                raise UserError(
                    f"When the rows are matched by {matched_by}, {first} disagrees with {second}. Name the column "
                    "that identifies an example with --id."
                )


def _normalise_ids(ids: pd.Index) -> pd.Index:
    """Undo what tools do to ids: spreadsheets drop leading zeros, pandas adds ".0", and Windows uses backslashes."""
    return ids.str.replace(r"^0*(\d+?)([.,]0+)?$", r"\1", regex=True).str.replace("\\", "/")
