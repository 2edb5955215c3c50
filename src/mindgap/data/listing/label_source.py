"""Labelling the images in a folder, either by the names of their folders or by the lists that lie among them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from mindgap.data.labels import classes_file, normalise_name, parse_name, read_confirmed_classes
from mindgap.data.listing.errors import EmptyClass, NotAnImageList, UnclearLabels
from mindgap.data.listing.finder import ImageFinder
from mindgap.data.listing.folder_names import FolderNames, name_matches
from mindgap.data.listing.folders import ACCEPTED_LAYOUTS, Layout, read_layout
from mindgap.data.listing.lists import TABLE_SUFFIXES, ImageList, find_candidate_files, read_list
from mindgap.data.listing.split_files import has_split_hint
from mindgap.data.listing.tree import Folder, ImageEntry
from mindgap.support.console import count_of, format_list, notice
from mindgap.support.errors import ADVICE_FOR_TEXT_DATA, UserError

# Found in the name of a file that may hold labels, as in imagelabels.mat or val_annotations.txt.
_LABEL_HINT = r"label|annot|metadata|class|truth|solution|list"
# A file that is named for a split, such as train.txt, may hold labels too.
_LABEL_OR_SPLIT_HINT = rf"{_LABEL_HINT}|(?<![a-z])(train|test|val|split|setid)"
# Limits on the notices about a folder with many lists.
_MAX_NOTES = 6
_MAX_ERRORS_SHOWN = 3


class _LabelFiles(NamedTuple):
    """The files in a folder of images that may hold labels, and what came of reading them."""

    candidates: list[Path]  # all of them
    lists: list[ImageList]  # those that were read as labelled lists
    errors: dict[Path, UserError]  # the tables that could not be read, other than those that name no images
    unsupported: list[Path]  # those named for labels in a format that is not read, such as labels.json


def label_folder(
    root: Path, folders: list[Folder], user_headings: Mapping[str, str], finder: ImageFinder, resplit: bool
) -> tuple[list[ImageEntry], list[Path]]:
    """Label the images in a folder, by the names of their folders or by the lists that lie among them.

    The folders' names are preferred. The lists are used if the names say little, if the user has set `data.columns`,
    or if a metadata file disagrees with the names. Any other disagreement is an error.

    Returns:
        The images, and the lists that their labels came from. There are none if the folders' names were used.
    """
    label_files = _read_label_files(folders, user_headings, finder, resplit)
    list_paths = [image_list.path for image_list in label_files.lists]
    try:
        layout = read_layout(root, folders)
    except UserError as error:
        if label_files.lists:  # There are no usable class folders, as with train/1.jpg and train.csv.
            return _label_from_lists(label_files, folders, finder), list_paths
        if isinstance(error, EmptyClass):
            raise
        message = _explain_accepted_layouts(str(error), label_files)
        if not label_files.errors and not any(folder.images for folder in folders):
            message += f" {ADVICE_FOR_TEXT_DATA}"
        raise UserError(message) from error

    # metadata.csv or metadata.jsonl is where Hugging Face's imagefolder format has its labels, so it is trusted.
    for file, problem in label_files.errors.items():
        if file.stem == "metadata" and not isinstance(problem, UnclearLabels):
            raise problem
    folder_by_label, conflict = _match_labels_to_folders(layout, label_files.lists)
    metadata_disagrees = conflict and conflict.path.stem == "metadata" and not conflict.labels_are_inferred
    if label_files.lists and (user_headings or metadata_disagrees or _folder_names_say_little(layout)):
        return _label_from_lists(label_files, folders, finder), list_paths

    if conflict:
        raise UserError(
            f"{conflict.path} gives other classes than the folders' names do. To use its labels, pass it as "
            "data.path. To use the folders' names, move it elsewhere."
        )
    if layout.doubt or (user_headings and label_files.errors):
        raise UserError(_explain_accepted_layouts(layout.doubt, label_files))
    _check_no_unread_labels(root, layout, label_files)
    extra_entries, extra_notes = _label_images_outside_class_folders(layout, label_files.lists, folder_by_label)
    for note in layout.notes + extra_notes:
        notice(note)
    _announce_unused_files(root, folders, label_files)
    if resplit and not layout.entries[0].task:
        _announce_unused_tasks(label_files.lists)
    return layout.entries + extra_entries, []


def _read_label_files(
    folders: list[Folder], user_headings: Mapping[str, str], finder: ImageFinder, resplit: bool
) -> _LabelFiles:
    """Find the files in these folders that may hold labels, and try to read each table among them as a list."""
    candidates = find_candidate_files(folders, _LABEL_OR_SPLIT_HINT)
    image_lists = []
    errors = {}
    unsupported = []
    for file in candidates:
        if file.suffix.lower() not in TABLE_SUFFIXES:
            if re.search(_LABEL_HINT, file.stem.lower()):
                unsupported.append(file)
            continue
        try:
            image_lists.append(read_list(file, user_headings, finder, file.parent, resplit=resplit))
        except NotAnImageList:
            continue
        except UserError as error:
            errors[file] = error
    labelled_lists = [image_list for image_list in image_lists if _has_real_labels(image_list, image_lists)]
    return _LabelFiles(candidates, labelled_lists, errors, unsupported)


def _has_real_labels(image_list: ImageList, all_lists: list[ImageList]) -> bool:
    """Return False if a list's labels were guessed from a column that must be something else.

    The second column of split.txt is not a label. Nor is that of a test.csv with `id,sex`, beside a train.csv with
    `id,label,sex`.
    """
    if not image_list.labels_are_inferred:
        return True
    if re.search("split|partition", image_list.path.stem.lower()):
        return False
    return not any(image_list.is_unlabelled_version_of(other) for other in all_lists)


def _explain_accepted_layouts(cause: str, label_files: _LabelFiles) -> str:
    """Return the message for a folder that cannot be labelled: the cause, any unreadable list, and what is accepted."""
    sentences = [cause] if cause else []
    if label_files.errors:
        first_error = next(iter(label_files.errors.values()))
        sentences.append(str(first_error))
    elif label_files.unsupported:
        sentences.append(f"{label_files.unsupported[0]} may hold the labels, but mindgap does not read its format.")
    sentences.append(
        f"mindgap accepts folders arranged as {ACCEPTED_LAYOUTS}, or a CSV file with the columns path and label. "
        "Labels are never taken from the names of image files."
    )
    return " ".join(sentences)


def _folder_names_say_little(layout: Layout) -> bool:
    """Return whether a list is the likelier source of labels than the folders' names.

    It is if there is only one class folder, if the folders are named like part0/ and part1/, or if more images lie
    outside any class or split than in class folders.
    """
    has_one_class = len({entry.label for entry in layout.entries}) == 1
    loose_image_count = sum(not entry.split for entry in layout.unlabelled)
    return has_one_class or layout.classes_look_like_shards or loose_image_count > len(layout.entries)


def _match_labels_to_folders(layout: Layout, image_lists: list[ImageList]) -> tuple[dict[str, str], ImageList | None]:
    """Compare the lists' labels with the class folders. A list that calls all of cat/ 0 and all of dog/ 1 agrees.

    Returns:
        The name of the class folder that each label stands for, and the first list that disagrees with the folders,
        or None if all agree.
    """
    if not image_lists:
        return {}, None
    folder_by_path = {entry.path: entry.label for entry in layout.entries}
    folder_names = {normalise_name(name) for name in set(folder_by_path.values())}
    folder_by_label: dict[str, str] = {}
    for image_list in image_lists:
        raw_pairs = {
            (entry.label, folder_by_path[entry.path]) for entry in image_list.entries if entry.path in folder_by_path
        }
        pairs = {(normalise_name(label), normalise_name(folder)) for label, folder in raw_pairs}
        is_one_to_one = len(pairs) == len({label for label, _ in pairs}) == len({folder for _, folder in pairs})
        # Numbers may stand for the folders in any order. But the label "dog" for the images in cat/ is a conflict if
        # there is a dog/ folder, and a metadata file's names for the classes take precedence over the folders'.
        is_metadata = image_list.path.stem == "metadata"
        renames_a_class = any(
            label != folder and not label.isdigit() and (label in folder_names or is_metadata)
            for label, folder in pairs
        )
        if not is_one_to_one or renames_a_class:
            return folder_by_label, image_list
        folder_by_label.update(pairs)
    return folder_by_label, None


def _check_no_unread_labels(root: Path, layout: Layout, label_files: _LabelFiles) -> None:
    """Raise if a file that could not be read, such as labels.parquet, may give other labels than the folders' names.

    It is not an error if `classes.txt` confirms that the folders are the classes.
    """
    classes = {normalise_name(label) for label in {entry.label for entry in layout.entries}}
    causes = [
        str(error)
        for file, error in label_files.errors.items()
        if not isinstance(error, UnclearLabels) and not has_split_hint(file)
    ]
    for file in label_files.unsupported:
        if not name_matches("metadata|labels?|annotations?", file.stem):
            continue
        # A JSON file that mentions every class, such as {"0": "cat", "1": "dog"}, only numbers the folders.
        json_text = file.read_text("utf-8", "replace") if file.suffix.lower() == ".json" else ""
        if not all(f'"{name}"' in json_text for name in classes):
            causes.append(f"{file} may hold the labels, but mindgap does not read its format.")
    if causes and not classes <= read_confirmed_classes(root):
        raise UserError(
            f"{causes[0]} If the folders' names are the classes, move that file elsewhere, or put the name of each "
            f"class on a line of {classes_file(root)}."
        )


def _label_images_outside_class_folders(
    layout: Layout, image_lists: list[ImageList], folder_by_label: dict[str, str]
) -> tuple[list[ImageEntry], list[str]]:
    """Label test images that are in no class folder from a list, as Tiny ImageNet's val_annotations.txt requires.

    An image is skipped unless a list names it, it is in a split's folder, and the class folders are in one too.
    `folder_by_label` gives the class folder that each of the lists' labels stands for, where that is known.

    Returns:
        The images that got a label, and notices for the user.
    """
    if not layout.unlabelled:
        return [], []
    # A list may spell a class as its folder does, or may write 7 for the folder 00007/.
    label_by_folder = {normalise_name(label): label for label in {entry.label for entry in layout.entries}}
    folder_by_number = {str(int(name)): name for name in label_by_folder if name.isdecimal()}
    folder_by_spelling = folder_by_number | {name: name for name in label_by_folder}
    listed_labels = {
        entry.path: (normalise_name(entry.label), image_list.path)
        for image_list in image_lists
        for entry in image_list.entries
    }

    labelled = []
    skipped_paths = []
    for entry in layout.unlabelled:
        if entry.path not in listed_labels or not entry.split or not layout.entries[0].split:
            skipped_paths.append(entry.path)
            continue
        label, list_path = listed_labels[entry.path]
        folder = folder_by_label.get(label) or folder_by_spelling.get(label)
        if folder is None:
            raise UserError(
                f"{list_path} gives {entry.path} the label {label!r}, but no class folder has that name. Use the "
                "names of the class folders as labels."
            )
        if layout.entries[0].task:
            raise UserError(
                f"{entry.path} is not in any task's folder, so its task is unknown. Move it into one, or list all the "
                "images in a file with a task column."
            )
        labelled.append(entry._replace(label=label_by_folder[folder]))

    notes = []
    if labelled:
        _, list_path = listed_labels[labelled[0].path]
        notes.append(f"Labelling {count_of(len(labelled), 'image')} outside the class folders from {list_path}.")
    if skipped_paths:
        notes.append(
            f"Skipping {count_of(len(skipped_paths), 'image')} outside the class folders, such as {skipped_paths[0]}."
        )
    return labelled, notes


def _announce_unused_files(root: Path, folders: list[Folder], label_files: _LabelFiles) -> None:
    """Tell the user about a list that was not used for the labels, and about other files that lie among the images."""
    for file, error in label_files.errors.items():
        if not has_split_hint(file):
            notice(f"The classes come from the folders' names, not from {file}. {error}")
            break
    expected_files = {str(file) for file in [*label_files.candidates, classes_file(root)]}
    files_among_images = [file for folder in folders if folder.images for file in folder.other_file_paths()]
    skipped = [file for file in files_among_images if file not in expected_files]
    if skipped:
        notice(f"Skipping {count_of(len(skipped), 'file')} without a known image extension, such as {skipped[0]}.")


def _announce_unused_tasks(image_lists: list[ImageList]) -> None:
    """Tell the user if a list has a task column, which is not read because they asked for a new split."""
    for image_list in image_lists:
        if image_list.has_tasks:
            notice(
                f"Because data.split is set, the tasks in {image_list.path} are not used. To use them, pass that file "
                "as data.path."
            )
            return


def _label_from_lists(label_files: _LabelFiles, folders: list[Folder], finder: ImageFinder) -> list[ImageEntry]:
    """Return the images that a folder's lists name, with the lists' labels, and tell the user what was used."""
    # A table without clear labels may be about something else. But if it has the same columns as a labelled list, it
    # was meant to have labels too.
    labelled_headings = [image_list.headings for image_list in label_files.lists]
    for file, error in label_files.errors.items():
        if not isinstance(error, UnclearLabels) or _read_headings(file, finder) in labelled_headings:
            raise error
    entries = _merge_lists(label_files.lists, folders)

    notice(f"The labels come from {format_list([str(image_list.path) for image_list in label_files.lists])}.")
    notes = [note for image_list in label_files.lists for note in image_list.notes]
    errors = [str(error) for error in label_files.errors.values()]
    for message in notes[:_MAX_NOTES] + errors[:_MAX_ERRORS_SHOWN]:
        notice(message)
    listed_paths = {entry.path for entry in entries}
    skipped = [file for folder in folders for file in folder.image_paths() if file not in listed_paths]
    if skipped:
        notice(f"Skipping {count_of(len(skipped), 'image')} that no list gives a label, such as {skipped[0]}.")
    return entries


def _read_headings(file: Path, finder: ImageFinder) -> list[str]:
    """Return the headings of a list whose labels are unclear, or [] if it cannot be read even without labels."""
    try:
        return read_list(file, {}, finder, file.parent, with_labels=False).headings
    except UserError:
        return []


def _merge_lists(image_lists: list[ImageList], folders: list[Folder]) -> list[ImageEntry]:
    """Combine several lists into one, and raise if they disagree, or if only some of them give splits or tasks.

    An image's split comes from its row, or else from its list's name (train.csv), or else from its folder (train/).
    """
    names = FolderNames(folders)
    split_by_folder = {}
    for folder in folders:
        placement = names.interpret_path(folder.parts)
        if placement:
            split_by_folder[folder.path] = placement.split

    merged: dict[tuple[str, str], tuple[ImageEntry, Path]] = {}  # each image and its list, by its path and task
    for image_list in image_lists:
        named_split = parse_name(image_list.path.stem).split
        for entry in image_list.entries:
            split = entry.split or named_split or split_by_folder.get(os.path.dirname(entry.path), "")
            entry = entry._replace(split=split)
            first_entry, first_list = merged.setdefault((entry.path, entry.task), (entry, image_list.path))
            if first_entry != entry:
                raise UserError(
                    f"{first_list} and {image_list.path} give {entry.path} different labels or splits. Pass the one "
                    "that is right as data.path."
                )

    for role in ("split", "task"):
        list_by_presence = {bool(getattr(entry, role)): list_path for entry, list_path in merged.values()}
        if len(list_by_presence) > 1:
            raise UserError(
                f"Some images in {list_by_presence[False]} have no {role}, but some in {list_by_presence[True]} have "
                f"one. Add a {role} column, so that every image has one."
            )
    return [entry for entry, _ in merged.values()]
