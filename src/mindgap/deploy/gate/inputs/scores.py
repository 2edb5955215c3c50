"""Reading probabilities or other scores, and deriving predictions from them."""

import numpy as np
import pandas as pd

from mindgap.deploy.gate.inputs.classes import ClassIndex
from mindgap.deploy.gate.inputs.column import Column, quote, quote_all
from mindgap.deploy.gate.inputs.joining import JoinedTables, ModelOutputs
from mindgap.deploy.gate.inputs.label_sets import has_lists, list_items
from mindgap.deploy.gate.table import Scores
from mindgap.metrics.guessing import count_ordered_pairs
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import slug

DEFAULT_THRESHOLD = 0.5
# The usual names of a positive and a negative class. The class index takes "true" for 1 and "false" for 0.
_BINARY_NAMES = (("1", "0"), ("1", "-1"), ("yes", "no"), ("positive", "negative"))
MIN_AGREEMENT = 0.9  # the AUROC of a model's scores for its own predictions. Its threshold may vary a little.
MAX_PROBABILITY_ERROR = 0.05  # Rounded probabilities do not add up to exactly 1.


def find_positive_class(classes: ClassIndex, named: str | None, score_heading: str = "") -> int:
    """Return which of two classes is the positive one: the named one, the one in the heading, or 1, true or yes."""
    names = quote_all(classes.names)
    # The longest name comes first, since p_not_fraud also ends in "fraud".
    in_heading = [
        classes.add(name)
        for name in sorted(classes.names, key=len, reverse=True)
        if f"_{slug(score_heading)}".endswith(f"_{slug(name)}") and not name.lstrip("-").isdigit()
    ]
    if named is not None:
        index = classes.find(named)
        if index is None:
            raise UserError(f"--positive {named}: there is no such class. The classes are {names}.")
        if in_heading and in_heading[0] != index:
            raise UserError(f"--positive {named}: {quote(score_heading)} is the other class's score. Give its own.")
        return index
    if in_heading:
        return in_heading[0]
    for positive, negative in _BINARY_NAMES:
        index = classes.find(positive)
        if index is not None and classes.find(negative) is not None:
            return index
    raise UserError(f"It is unclear which of the classes {names} is the positive one. Name it with --positive.")


def read_scores(tables: JoinedTables, classes: ClassIndex, positive: str | None, has_label_sets: bool) -> Scores:
    """Return both models' scores, with one column for two classes and otherwise one for each class."""
    before, after = (_scores_by_name(model, tables.ids) for model in (tables.old, tables.new))
    if before.keys() != after.keys():
        different = quote_all(sorted(before.keys() ^ after.keys()))
        raise UserError(f"--score: only one of the models has scores for {different}. Give both the same columns.")

    first_column = next(iter(tables.old.scores.values()))
    if list(before) == [""]:
        if len(classes.names) != 2 or has_label_sets:
            raise UserError(
                f"--score {first_column.heading}: one score fits two classes, but there are {len(classes.names)}. Give "
                "a column for each class, such as p_cat and p_dog, and add --score 'p_*'."
            )
        index = find_positive_class(classes, positive, first_column.heading)
        return Scores(before[""][:, None], after[""][:, None], [index])

    name_of_class = {classes.find(name): name for name in before}
    if unscored := [name for index, name in enumerate(classes.names) if index not in name_of_class]:
        raise UserError(
            f"--score: there are scores for {quote_all(list(before), 3)}, but none for {quote_all(unscored, 3)}. Each "
            "class needs a score under its own name, or under its number if the scores are lists."
        )
    old_matrix, new_matrix = (np.column_stack([model[name] for name in before]) for model in (before, after))
    # A column may be for a class without test examples. If the scores do not add up with it, it is something else.
    unknown = [name for name in before if classes.find(name) is None]
    if unknown and not has_label_sets and not add_up_to_one(old_matrix):
        raise UserError(
            f"--score also matches the columns for {quote_all(unknown, 3)}, which are not among the labels. Rename "
            "those columns, or add test examples of those classes."
        )
    return Scores(old_matrix, new_matrix, [classes.add(name) for name in before])


def require_agreement(scores: np.ndarray, is_predicted: np.ndarray, column: Column, class_name: str) -> None:
    """Raise unless a model's scores for a class are higher where it predicts that class."""
    higher = scores[is_predicted]
    lower = scores[~is_predicted]
    if count_ordered_pairs(higher, lower) < MIN_AGREEMENT * len(higher) * len(lower):
        raise UserError(
            f"In {column.source}, {quote(column.heading)} is not higher where the model predicts {quote(class_name)}. "
            "Give the score of the positive class, and not that of the other class or of the predicted one."
        )


def add_up_to_one(values: np.ndarray) -> bool:
    """Return whether each example's scores add up to 1, as the probabilities of all classes do."""
    return bool(np.abs(values.sum(axis=1) - 1).max() <= MAX_PROBABILITY_ERROR)


def choose_threshold(scores: Scores, threshold: float | None) -> float:
    """Return the score from which on a class is predicted. Only probabilities have a default."""
    if threshold is not None:
        if are_probabilities(scores) and not 0 <= threshold <= 1:
            raise UserError(f"--threshold {threshold:g}: the scores are between 0 and 1, so the threshold must be too.")
        return threshold
    if not are_probabilities(scores):
        raise UserError(
            "The scores are not between 0 and 1, so it is unclear which class they predict. Add --threshold, such as "
            "0 for logits."
        )
    return DEFAULT_THRESHOLD


def are_probabilities(scores: Scores) -> bool:
    """Return whether all of both models' scores are between 0 and 1."""
    return all(values.min() >= 0 and values.max() <= 1 for values in (scores.before, scores.after))


def _scores_by_name(model: ModelOutputs, ids: pd.Index) -> dict[str, np.ndarray]:
    """Return a model's scores by their class's name. The scores in a column of lists are named by their positions."""
    if "" in model.scores and has_lists(model.scores[""]):
        return {str(position): values for position, values in enumerate(_read_lists(model.scores[""], ids).T)}
    return {name: column.numbers(ids) for name, column in model.scores.items()}


def _read_lists(column: Column, ids: pd.Index) -> np.ndarray:
    """Return a column of equally long lists of numbers as a matrix."""
    try:
        distinct = np.array([list_items(cell) for cell in column.texts.distinct], float)
    except ValueError as error:
        raise UserError(
            f"{column.source}: the cells of {quote(column.heading)} have to be lists with one number for each class."
        ) from error
    matrix = distinct[column.texts.codes]
    column.require_values(np.isfinite(matrix).all(axis=1), ids, "finite scores")
    return matrix
