"""Reading a table of texts, chats or labelled texts, and splitting it for a repair."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.dataset

from mindgap.deploy.gate.inputs.column import Column, quote, quote_all
from mindgap.deploy.gate.inputs.sources import PARQUET_SUFFIXES, TableSource, is_table, open_table
from mindgap.support.errors import UserError
from mindgap.support.randomness import generator
from mindgap.support.spreadsheet import slug

Chat = list[dict[str, object]]

_HEADINGS = ("text", "text_pair", "messages", "prompt", "completion", "label", "task", "split")
_IS_TRAINING_SPLIT = {"train": True, "training": True} | dict.fromkeys(
    ("test", "testing", "validation", "valid", "val", "dev", "eval"), False
)


@dataclass(frozen=True)
class TextExample:
    """One row of the user's data.

    Attributes:
        text: What is classified or scored: a text, a completion, or the assistant's reply as a list of one message.
        prompt: What comes before `text` without being scored, in the same form.
        text_pair: A classifier's second text.
        label: The name of the class.
        task: The name of the example's task.
        is_for_training: Whether a `split` column says "train". None if there is no such column.
    """

    text: str | Chat
    prompt: str | Chat | None = None
    text_pair: str | None = None
    label: str = ""
    task: str = ""
    is_for_training: bool | None = None

    @property
    def shown_text(self) -> str:
        """The example as one text, for pages."""
        parts = [part for part in (self.prompt, self.text, self.text_pair) if part]
        return " → ".join(part if isinstance(part, str) else str(part[-1].get("content")) for part in parts)

    @property
    def key(self) -> str:
        """A text that is the same for two examples with the same input, whatever their case and spacing."""
        parts = [part for part in (self.prompt, self.text, self.text_pair) if part]
        return "\n".join(" ".join(str(part).lower().split()) for part in parts)


class Splits(NamedTuple):
    """The positions of the examples that fit a repair, that choose among repairs, and that confirm the choice."""

    fit: list[int]
    choose: list[int]
    confirm: list[int]


def read_examples(source: TableSource, role: str, has_labels: bool, label: str | None) -> list[TextExample]:
    """Read a table in any format.

    Args:
        source: The table.
        role: What the table is, such as "old data". It names the only task of a table without a `task` column.
        has_labels: Whether the examples are for a classifier.
        label: The heading of the labels, if it is not `label`.
    """
    if isinstance(source, Path) and not source.exists():
        raise UserError(f"{source} does not exist.")
    if not is_table(source):
        raise UserError(f"{source} is not a table. Give the {role} as CSV, TSV, JSON Lines or Parquet.")
    name = str(source) if isinstance(source, Path) else f"the {role}"
    headings = dict(zip(_HEADINGS, _HEADINGS, strict=True)) | {"label": slug(label or "label")}
    table = open_table(source, name, list(headings.values()))
    slugs = list(map(slug, table.headings))
    for heading in headings.values():
        if slugs.count(heading) > 1:
            raise UserError(f"{name} has two columns named {quote(heading)}. Rename one of them.")
    positions = {key: slugs.index(heading) for key, heading in headings.items() if heading in slugs}
    wanted = _choose_columns(name, table.headings, set(positions), has_labels)
    columns = dict(zip(wanted, table.read([positions[key] for key in wanted]), strict=True))

    cells = {key: _read_cells(column, key) for key, column in columns.items()}
    if has_labels and (names := _stored_class_names(source, columns["label"].heading)):
        cells["label"] = [names.get(str(label), label) for label in cells["label"]]
    examples = []
    for line, *values in zip(columns[wanted[0]].values.index, *cells.values(), strict=True):
        row = dict(zip(cells, values, strict=True))
        if has_labels or row.get("text") != "":  # A corpus often has empty lines.
            examples.append(_to_example(row, role, f"{name}, row {line}"))
    return examples


def _stored_class_names(source: TableSource, heading: str) -> dict[str, str]:
    """Return the name for each number in a column of labels, if the library datasets has put them in a Parquet file."""
    if not isinstance(source, Path) or source.suffix.lower() not in PARQUET_SUFFIXES:
        return {}
    metadata = pyarrow.dataset.dataset(source, format="parquet").schema.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {str(number): name for number, name in enumerate(features.get(heading, {}).get("names", ()))}


def _choose_columns(name: str, headings: list[str], present: set[str], has_labels: bool) -> list[str]:
    """Return the names of the columns to read, or raise if the table does not have those that are needed."""
    optional = [key for key in ("task", "split") if key in present]
    if has_labels:
        if {"text", "label"} <= present:
            return ["text", "label", *optional, *(["text_pair"] if "text_pair" in present else [])]
        needed = "the columns text and label (or name that one with --label)"
    else:
        # A data set for chats often has a `prompt` or a formatted `text` beside its `messages`.
        for layout in (["messages"], ["prompt", "completion"], ["text"]):
            if set(layout) <= present:
                return layout + optional
        needed = "a column text or messages, or the columns prompt and completion"
    raise UserError(f"{name} needs {needed}. Its columns are {quote_all(headings)}.")


def _read_cells(column: Column, key: str) -> list[object]:
    """Return a column's cells as texts, or as lists where they hold chats."""
    if key not in ("text", "messages", "prompt", "completion"):
        return column.texts.cells().tolist()
    cells: list[object] = []
    for value, text in zip(column.values, column.texts.cells(), strict=True):
        if isinstance(value, list | np.ndarray):
            cells.append(list(value))
        else:
            cells.append(value if isinstance(value, str) and text else text)  # Spaces at the ends matter to a model.
    return cells


def _to_example(cells: dict, default_task: str, place: str) -> TextExample:
    """Return the example in one row's cells. `place` names that row in errors."""
    for key, value in cells.items():
        if not value and key not in ("prompt", "text_pair"):
            raise UserError(f"{place}: the {key} is empty.")
    prompt = cells.get("prompt") or None
    text = cells.get("completion") or cells.get("text")
    if "messages" in cells:
        messages = _as_chat(cells["messages"], place)
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index > 0]
        if not replies:
            raise UserError(f"{place}: the chat has no reply with the role 'assistant'.")
        prompt, text = messages[: replies[-1]], [messages[replies[-1]]]
    elif "completion" in cells and (isinstance(prompt, list) or isinstance(text, list)):
        prompt, text = _as_chat(prompt, place), _as_chat(text, place)
    elif not isinstance(text, str):
        raise UserError(f"{place}: the text is a list. Give one text in each row, or chats in a column messages.")

    split = cells.get("split")
    if split is not None and split.lower() not in _IS_TRAINING_SPLIT:
        raise UserError(f"{place}: the split is {quote(split)}. It has to be train, validation or test.")
    return TextExample(
        text,
        prompt,
        text_pair=cells.get("text_pair") or None,
        label=cells.get("label", ""),
        task=cells.get("task", default_task),
        is_for_training=None if split is None else _IS_TRAINING_SPLIT[split.lower()],
    )


def _as_chat(value: object, place: str) -> Chat:
    """Return a cell as a list of messages, or raise if it is not one."""
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        # Parquet gives every message the keys that any message has.
        return [{key: item for key, item in message.items() if item is not None} for message in value]
    raise UserError(
        f"{place}: a chat has to be a list of messages, each with a role and its content. Use JSON Lines or Parquet."
    )


def split_examples(examples: Sequence[TextExample], max_fit: int, max_tested: int) -> Splits:
    """Split examples at random into three sets that share no input, each with its share of every task and class.

    If the data have a `split` column, the training examples fit, and half of the others choose. Otherwise, a third of
    the examples goes to each set. At most `max_fit` examples fit, and at most `max_tested` choose or confirm.
    """
    table = pd.DataFrame(
        {
            "key": [example.key for example in examples],
            "group": [(example.task, example.label) for example in examples],
            "is_for_training": [bool(example.is_for_training) for example in examples],
        }
    )
    table = table.sample(frac=1, random_state=generator(0, "repair"))
    table = table.sort_values("is_for_training", ascending=False, kind="stable").drop_duplicates("key")
    has_own_split = table["is_for_training"].nunique() == 2
    table["rank"] = table.groupby(["is_for_training", "group"]).cumcount()
    # The rarest classes must reach the set that confirms, since a verdict needs examples of every class.
    table["set"] = 2 - table["rank"] % (2 if has_own_split else 3)
    if has_own_split:
        table.loc[table["is_for_training"], "set"] = 0

    def take(number: int, limit: int) -> list[int]:
        """Return a set's examples. If there are too many, the largest groups give up theirs."""
        kept = table[table["set"] == number].sort_values("rank", kind="stable").index[:limit]
        return table.index[table.index.isin(kept)].tolist()

    return Splits(take(0, max_fit), take(1, max_tested), take(2, max_tested))
