"""Reading a list: a table with a row for each image, which gives its label and perhaps its split and its task."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mindgap.data.labels import SPLITS, normalise_name, parse_name
from mindgap.data.listing.columns import (
    HEADINGS_BY_ROLE,
    assign_roles,
    infer_labels,
    match_headings,
    read_column_as_split,
    require_single_split_column,
)
from mindgap.data.listing.errors import BrokenSplit, NotAnImageList
from mindgap.data.listing.finder import ImageFinder
from mindgap.data.listing.tree import IMAGE_SUFFIXES, Folder, ImageEntry
from mindgap.support.errors import ADVICE_FOR_TEXT_DATA, UserError
from mindgap.support.spreadsheet import Sheet, read_json_lines, read_sheet

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".jsonl")
# Formats that labels and splits often come in, but that mindgap does not read.
_UNSUPPORTED_SUFFIXES = (".json", ".mat", ".parquet", ".xlsx", ".xls", ".npy", ".pkl", ".yaml")
# A list of only such files is a data set of text or sound.
_NON_IMAGE_SUFFIXES = (".txt", ".md", ".json", ".html", ".pdf", ".wav", ".mp3", ".flac")


@dataclass(frozen=True)
class ImageList:
    """A list that has been read. Either all its entries have a split or none has, and the same goes for tasks.

    Attributes:
        path: The list's file.
        entries: Its images, of which there is at least one.
        notes: Notices for the user, to show if this list is used.
        headings: The headings of all its columns.
        label_headings: The heading of the label column, or several if the labels are one-hot.
        labels_are_inferred: Whether the labels were guessed from the cells, because no heading said where they are.
    """

    path: Path
    entries: list[ImageEntry]
    notes: list[str]
    headings: list[str]
    label_headings: list[str]
    labels_are_inferred: bool = False

    @property
    def has_splits(self) -> bool:
        """Whether it has a column that gives each image's split."""
        return bool(self.entries[0].split)

    @property
    def has_tasks(self) -> bool:
        """Whether it has a column that gives each image's task."""
        return bool(self.entries[0].task)

    def is_unlabelled_version_of(self, other: "ImageList") -> bool:
        """Return whether it has a single column, or only columns that `other` has besides its labels.

        On Kaggle, train.csv may have `id,label,sex` and test.csv `id,sex`. The sex is then not the test images' label.
        """
        return len(self.headings) == 1 or set(self.headings) <= set(other.headings) - set(other.label_headings)


def find_candidate_files(folders: list[Folder], name_hint: str) -> list[Path]:
    """Return the files that may describe the images, and are worth reading or mentioning.

    Those are all tables such as CSV files, and any text file or unsupported file whose name matches `name_hint`.
    """
    files = []
    for folder in folders:
        for name in folder.other_files:
            stem, suffix = os.path.splitext(name.lower())
            if "submission" in stem:  # Kaggle's sample_submission.csv has a made-up label for each test image.
                continue
            if suffix == ".txt" or suffix in _UNSUPPORTED_SUFFIXES:
                is_candidate = bool(re.search(name_hint, stem))
            else:
                is_candidate = suffix in TABLE_SUFFIXES
            if is_candidate:
                files.append(Path(folder.path, name))
    if not files:
        return []
    # A file such as train_7.txt beside train_7.jpg describes only that image.
    image_stems = {name.rpartition(".")[0] for folder in folders for name in folder.images}
    return [file for file in files if file.stem not in image_stems]


def read_list(
    path: Path,
    user_headings: Mapping[str, str],
    finder: ImageFinder,
    base: Path,
    *,
    with_labels: bool = True,
    resplit: bool = False,
) -> ImageList:
    """Read a list of images, and find the file that each of its rows refers to.

    Args:
        path: The list's file.
        user_headings: The heading that the user has given for "path", "label", "split" or "task" (`data.columns`).
        finder: Finds the image files.
        base: The folder from which relative paths start.
        with_labels: If False, the list need not have labels, and every entry's label is "".
        resplit: Whether the user wants a new split. If so, only a column that is headed as the split gives one.

    Raises:
        NotAnImageList: If the file names no images.
        UnclearLabels: If it is unclear which column has the labels.
        BrokenSplit: If the list gives splits or tasks, and has a fault.
        UserError: For any other fault.
    """
    is_image = partial(finder.exists, str(base))
    sheet = _read_table(path, user_headings, is_image)
    column_by_role = assign_roles(sheet, user_headings, is_image)
    blank_cells = [""] * len(sheet.cells)
    cells_by_role = {
        role: sheet.cells[column_by_role[role]].tolist() if role in column_by_role else blank_cells
        for role in ImageEntry._fields
    }
    spare_columns = [
        column for column in sheet.cells if column not in column_by_role.values() and sheet.headings[column]
    ]

    # The split may also be under an unusual heading, such as "phase" or "is_valid".
    splits_by_column = {column: read_column_as_split(sheet, column) for column in spare_columns}
    split_like_columns = [column for column in spare_columns if splits_by_column[column]]
    if "split" in column_by_role:
        cells_by_role["split"] = read_column_as_split(sheet, column_by_role["split"]) or cells_by_role["split"]
    elif split_like_columns and not resplit:
        cells_by_role["split"] = splits_by_column[require_single_split_column(sheet, split_like_columns)]

    label_headings = [sheet.headings[column_by_role["label"]]] if "label" in column_by_role else []
    labels_are_inferred = with_labels and not label_headings
    if not with_labels:
        cells_by_role["label"] = blank_cells
    elif labels_are_inferred:
        label_candidates = [column for column in spare_columns if column not in split_like_columns]
        cells_by_role["label"], label_headings = infer_labels(sheet, label_candidates)

    try:
        _check_cells(sheet, cells_by_role, required_roles=("path", "label") if with_labels else ("path",))
        entries, notes = _build_entries(sheet, cells_by_role, finder, base)
    except UserError as error:
        gives_splits_or_tasks = any(cells_by_role["split"]) or any(cells_by_role["task"])
        if gives_splits_or_tasks and not isinstance(error, NotAnImageList):
            raise BrokenSplit(str(error)) from error
        raise
    if labels_are_inferred:
        notes.insert(0, _describe_inferred_labels(path, label_headings))
    return ImageList(path, entries, notes, sheet.headings, label_headings, labels_are_inferred)


def _describe_inferred_labels(path: Path, label_headings: list[str]) -> str:
    """Return a notice that says which columns were taken for the labels."""
    if len(label_headings) > 1:
        return f"{path}: taking the labels from one-hot columns such as {', '.join(label_headings[:3])}."
    return f"{path}: taking the labels from the column {label_headings[0]}."


def _read_table(path: Path, user_headings: Mapping[str, str], is_image: Callable[[str], bool]) -> Sheet:
    """Read a list's cells, from a header with a path and a label, or else from the first row that names an image."""

    def is_header(cells: list[str]) -> bool:
        return all(match_headings(cells, role, user_headings, most_reliable_only=True) for role in ("path", "label"))

    def names_image(cell: str) -> bool:
        # The suffix is enough, so that a first row whose file is missing is not mistaken for a header.
        return cell.lower().endswith(IMAGE_SUFFIXES) or is_image(cell)

    unknown_roles = set(user_headings) - set(HEADINGS_BY_ROLE)
    if unknown_roles:
        raise UserError(
            f"data.columns: {min(unknown_roles)!r} is not a known key. The keys are: {', '.join(HEADINGS_BY_ROLE)}."
        )
    sheet = read_json_lines(path) if path.suffix.lower() == ".jsonl" else read_sheet(path, is_header, names_image)
    if sheet is None:
        raise NotAnImageList(
            f"{path} is not a list of images: it has no header with the columns path and label, and names no image in "
            f"or below its folder. {ADVICE_FOR_TEXT_DATA}"
        )
    return sheet


def _check_cells(sheet: Sheet, cells_by_role: dict[str, list[str]], required_roles: tuple[str, ...]) -> None:
    """Raise for an unknown split, or for an empty cell in a column that is required or is filled in elsewhere."""
    line_numbers = sheet.cells.index
    for role, cells in cells_by_role.items():
        if "" in cells and (role in required_roles or any(cells)):
            raise sheet.error(line_numbers[cells.index("")], f"the {role} is empty. Fill it in, or remove the row")
    for split in dict.fromkeys(cells_by_role["split"]):
        if split and split.lower() not in SPLITS:
            line = line_numbers[cells_by_role["split"].index(split)]
            raise sheet.error(line, f"the split {split!r} is not one that mindgap knows. Use train, test or val")


def _build_entries(
    sheet: Sheet, cells_by_role: dict[str, list[str]], finder: ImageFinder, base: Path
) -> tuple[list[ImageEntry], list[str]]:
    """Return an entry for each distinct row, and notices that say where the images were found."""
    references = cells_by_role["path"]
    splits = [SPLITS.get(cell.lower(), "") for cell in cells_by_role["split"]]
    files, notes = _find_files(sheet.path, references, splits, finder, base)
    _check_files_found(sheet, references, files, base)
    entries = list(map(ImageEntry, files, cells_by_role["label"], splits, cells_by_role["task"]))
    if len(set(files)) < len(files):
        entries = _drop_repeated_rows(sheet, entries, references)
    return entries, notes


def _find_files(
    list_path: Path, references: list[str], splits: list[str], finder: ImageFinder, base: Path
) -> tuple[list[str], list[str]]:
    """Return the file that each row's path or id refers to ("" if none), and notices that say where they were found."""
    files = [""] * len(references)
    notes = []
    for split in dict.fromkeys(splits):  # Each split may have its own folder, as with train/1.jpg and test/1.jpg.
        rows = [row for row, row_split in enumerate(splits) if row_split == split]
        split_hint = split or parse_name(list_path.stem).split
        located = finder.locate_all(str(base), [references[row] for row in rows], split_hint, list_path)
        if located.note and located.note not in notes:
            notes.append(located.note)
        for row, file in zip(rows, located.paths, strict=True):
            files[row] = file or ""
    return files, notes


def _check_files_found(sheet: Sheet, references: list[str], files: list[str], base: Path) -> None:
    """Raise `NotAnImageList` if no row is about an image, and a UserError if any row's file is missing ("")."""

    def is_about_image(reference: str, file: str) -> bool:
        if file:
            return not file.lower().endswith(_NON_IMAGE_SUFFIXES)
        return reference.lower().endswith(IMAGE_SUFFIXES)

    if not any(map(is_about_image, references, files)):
        raise NotAnImageList(
            f"{sheet.path} names no image in or below its folder. Its first entry is {references[0][:60]!r}. "
            f"{ADVICE_FOR_TEXT_DATA}"
        )
    if "" in files:
        row = files.index("")
        raise sheet.error(
            sheet.cells.index[row],
            f"there is no file {references[row]} (paths start from {base}). Correct the path, or remove the row",
        )


def _drop_repeated_rows(sheet: Sheet, entries: list[ImageEntry], references: list[str]) -> list[ImageEntry]:
    """Keep the first row for each image and task. Raise if a later one gives another label or split."""
    first_entries: dict[tuple[str, str], ImageEntry] = {}
    for line, entry, reference in zip(sheet.cells.index, entries, references, strict=True):
        first = first_entries.setdefault((entry.path, entry.task), entry)
        if normalise_name(first.label) != normalise_name(entry.label) or first.split != entry.split:
            raise sheet.error(
                line, f"{reference} was already listed with another label or split. Keep only one of its rows"
            )
    return list(first_entries.values())
