"""What the usual headings of tables mean. Each pattern matches a whole heading, as `slug` writes it."""

import re

from mindgap.support.spreadsheet import slug

INDEX_HEADING = "index"  # the name for a column without a heading, and for a DataFrame's unnamed index

# A row's number says where it stands in its own file, which need not be the same in another file.
ROW_NUMBER = r"|index|idx|row(_?(no|num|number))?|unnamed_\d+(_\d+)?|level_\d+|index_level_\d+"
ID = r"(\w+_)?(id|uu?id|key|path|file(_?name)?)|(row|sample|example|item|image|doc)_?id|im(g|age)(_?name)?"
PREDICTION = r"(\w+_)?(preds?|predict(s|ed|ions?)?|y_?(pred|hat)|pred(icted|iction)?(label|class))(_\w+)?"
# These can only be the labels.
TRUTH = r"y_?true|(ground_?)?truth|true_?(label|class)s?|gold(_?label)?|actual"
# From the most certain to the least. All but TRUTH are also used for predictions, as in a competition's submission.
LABELS = ("label", rf"labels|target|{TRUTH}", r"class|category|y")


def matches(heading: str, pattern: str) -> bool:
    """Return whether a heading matches a pattern, whatever its letter case and punctuation."""
    return bool(re.fullmatch(pattern, slug(heading)))


def is_familiar(heading: str) -> bool:
    """Return whether a heading is a usual one for ids, predictions or labels."""
    return any(matches(heading, pattern) for pattern in (ROW_NUMBER, ID, PREDICTION, *LABELS))
