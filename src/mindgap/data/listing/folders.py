"""Taking images' classes, tasks and splits from the folders that they are in.

There is a folder for each class. Above it there may be a level for the split, a level for the task, or both, in
either order: `cat/1.jpg`, `train/cat/1.jpg`, `week1/train/cat/1.jpg` or `train/week1/cat/1.jpg`.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mindgap.data.labels import SPLITS, classes_file, normalise_name, parse_name, read_confirmed_classes
from mindgap.data.listing.errors import EmptyClass
from mindgap.data.listing.folder_names import CONTAINER_FOLDER, FolderNames, FolderPlacement, name_matches
from mindgap.data.listing.tree import AUXILIARY_FOLDER, Folder, ImageEntry
from mindgap.support.console import format_list
from mindgap.support.errors import UserError

ACCEPTED_LAYOUTS = "CLASS/image or TASK/CLASS/image, with or without train/ and test/ (or val/) above the classes"
# A numbered portion of the data, such as part0/ or week_3/.
_SHARD_FOLDER = (
    r"(part|shard|chunk|batch|fold|folder|dir|split|set|images|week|day|month|session|task|video|clip)[\W_]*\d+"
)
# The images of one person or recording, such as patient7/.
_SUBJECT_FOLDER = r"(patient|subject|participant|case|scan|study|series|slide|seq(uence)?)[\W_]*\d+"
# A name that sounds like a task: any with a digit, or one such as old/ or base_classes/.
_TASK_FOLDER = r".*\d.*|(\w+_)?(old|new|base|novel|before|after|first|second|third|tasks?)(_\w+)?"


@dataclass
class Layout:
    """What the folders' names say about the images.

    Attributes:
        entries: The images in class folders.
        unlabelled: The images in no class folder, such as test/1.jpg. Their label is "", but a list may give one.
        notes: Notices for the user, to show if this layout is used.
        doubt: Why the supposed classes may not be classes, or "". It becomes an error unless a list gives the labels.
        classes_look_like_shards: Whether the supposed classes are all named like part0 and part1.
    """

    entries: list[ImageEntry] = field(default_factory=list)
    unlabelled: list[ImageEntry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubt: str = ""
    classes_look_like_shards: bool = False


class _LevelRoles(NamedTuple):
    """Which of a path's levels name the task and the class. For ["archive", "week1", "cat"], they are 1 and 2."""

    task_level: int | None
    class_level: int
    is_confirmed: bool  # whether classes.txt names every folder on the class level


_PlacedFolders = list[tuple[Folder, FolderPlacement]]


def read_layout(root: Path, folders: list[Folder]) -> Layout:
    """Label the images by the names of their folders, given all the `folders` in and below `root`.

    Raises:
        EmptyClass: If a class folder has no images.
        UserError: If the folders form none of the accepted layouts.
    """
    confirmed_classes = read_confirmed_classes(root)
    names = FolderNames(folders, confirmed_classes)
    layout = Layout()
    class_folders = _find_class_folders(folders, names, layout)
    if not class_folders:
        raise UserError(f"{root} has no class folders with images.")
    _check_equal_depth(class_folders)

    paths = [placement.levels for _, placement in class_folders]
    roles = _choose_level_roles(root, paths, confirmed_classes)
    classes = sorted({path[roles.class_level] for path in paths})
    has_split = bool(class_folders[0][1].split)
    _check_class_names(root, classes, has_split)
    if not roles.is_confirmed:
        _record_doubts_about_class_level(layout, root, paths, roles)
    if not has_split:
        layout.doubt = _doubt_about_split_among_classes(root, classes, confirmed_classes) or layout.doubt
    _check_no_empty_class(folders, class_folders, names, roles.class_level)

    for folder, (split, levels) in class_folders:
        label = levels[roles.class_level]
        task = "" if roles.task_level is None else levels[roles.task_level]
        layout.entries += [ImageEntry(file, label, split, task) for file in folder.image_paths()]
    return layout


def _find_class_folders(folders: list[Folder], names: FolderNames, layout: Layout) -> _PlacedFolders:
    """Return the folders whose images have a class, each with what its path says.

    Images without a class are added to `layout.unlabelled`. The first folder that is skipped gets a note in `layout`.
    """
    class_folders = []
    skipped_folders = []
    for folder in folders:
        if not folder.images:
            continue
        placement = names.interpret_path(folder.parts)
        if placement is None:
            skipped_folders.append(folder.path)
            continue
        # Keras needs a class folder even for unlabelled images, so people put them in test/unknown/.
        is_placeholder_class = (
            placement.split in ("test", "val")
            and placement.levels == ["unknown"]
            and names.is_only_child_with_unique_name(folder.parts)
        )
        if not placement.levels or is_placeholder_class:
            layout.unlabelled += [ImageEntry(file, "", placement.split) for file in folder.image_paths()]
        else:
            class_folders.append((folder, placement))
    if skipped_folders:
        layout.notes.append(
            f"Skipping {skipped_folders[0]} and any folders like it, because their names say that they hold no "
            "labelled examples."
        )
    return class_folders


def _depth_signature(placement: FolderPlacement) -> tuple[bool, int]:
    """Return what all class folders must have in common: whether they are in a split, and their number of levels."""
    return bool(placement.split), len(placement.levels)


def _check_equal_depth(class_folders: _PlacedFolders) -> None:
    """Raise if some images are nested differently from most, as cat/more/1.jpg is beside cat/2.jpg and dog/3.jpg."""
    signatures = Counter(_depth_signature(placement) for _, placement in class_folders)
    usual_signature, _ = signatures.most_common(1)[0]
    for folder, placement in class_folders:
        if _depth_signature(placement) != usual_signature:
            raise UserError(
                f"{folder.image_paths()[0]} is not at the level of the other images, so its class is unclear. Move it "
                "into a class folder."
            )


def _choose_level_roles(root: Path, paths: list[list[str]], confirmed_classes: set[str]) -> _LevelRoles:
    """Decide which level of folders names the classes, and which the tasks, if any does.

    Normally the deepest level whose names vary has the classes, and a varying level above it has the tasks.

    Args:
        root: The data's folder, for errors.
        paths: The levels of each class folder, such as ["archive", "week1", "cat"]. All are equally long.
        confirmed_classes: The names in `classes.txt`.
    """
    last_level = len(paths[0]) - 1
    names_by_level = [{path[level] for path in paths} for level in range(last_level + 1)]
    # A level with one name, such as the folder that an archive unpacks to, says nothing.
    varying_levels = [level for level, names in enumerate(names_by_level) if len(names) > 1]
    confirmed_levels = [
        level for level, names in enumerate(names_by_level) if set(map(normalise_name, names)) <= confirmed_classes
    ]

    if confirmed_levels:  # With "sick" and "healthy" in classes.txt, sick/p01/ has the class "sick".
        class_level = confirmed_levels[-1]
    elif not varying_levels:  # There is only one class.
        class_level = last_level
    elif all(name_matches(_SHARD_FOLDER, name) for name in names_by_level[varying_levels[-1]]):
        class_level = last_level  # week1/cat/ and week2/cat/ have the one class "cat".
    else:
        class_level = varying_levels[-1]

    task_levels = [level for level in varying_levels if level < class_level]
    if len(task_levels) > 1:
        raise UserError(
            f"{root.joinpath(*paths[0])} is nested too deeply: its path has more levels than a task and a class."
        )
    return _LevelRoles(task_levels[0] if task_levels else None, class_level, bool(confirmed_levels))


def _check_class_names(root: Path, classes: list[str], has_split: bool) -> None:
    """Raise if the supposed classes include images/, or two splits such as train/ and test/ with no split above."""
    named_splits = {SPLITS[name.lower()] for name in classes if name.lower() in SPLITS}
    has_container = any(name_matches(CONTAINER_FOLDER, name) for name in classes)
    if has_container or (len(named_splits) > 1 and not has_split):
        raise UserError(
            f"The folders in {root} ({format_list(classes)}) are not all classes: "
            "some have a name like images, train or test."
        )


def _record_doubts_about_class_level(layout: Layout, root: Path, paths: list[list[str]], roles: _LevelRoles) -> None:
    """Set `layout.doubt` if the chosen level may not have the classes. A slight doubt only adds a note.

    `paths` has the levels of each class folder, such as ["week1", "cat"].
    """
    task_level, class_level, _ = roles
    classes = sorted({path[class_level] for path in paths})
    remedy = f"To say which folders are the classes, put the name of each class on a line of {classes_file(root)}."

    # part0/ and part1/, or patient1/ and patient2/.
    layout.classes_look_like_shards = all(name_matches(_SHARD_FOLDER, name) for name in classes)
    if layout.classes_look_like_shards or all(name_matches(_SUBJECT_FOLDER, name) for name in classes):
        layout.doubt = f"The folders {format_list(classes)} look like parts of the data, not like classes. {remedy}"
        return

    # cat/raw/ and dog/raw/ may be two classes, or two tasks with the one class "raw".
    if class_level != len(paths[0]) - 1:
        layout.doubt = (
            f"The folders {format_list(classes)} may be the classes, "
            f"or may be tasks with the one class {paths[0][-1]}. "
            f"{remedy}"
        )
        return

    # CLASS/SUBJECT/image, as in sick/p01/, looks just like tasks that each bring their own classes.
    if task_level is None:
        return
    tasks = sorted({path[task_level] for path in paths})
    each_class_is_in_one_task = len({(path[task_level], path[class_level]) for path in paths}) == len(classes)
    if each_class_is_in_one_task and not all(name_matches(_TASK_FOLDER, name) for name in tasks):
        if all(re.search(r"\d", name) for name in classes):
            layout.doubt = (
                f"The classes may be {format_list(tasks)}, or the folders in them ({format_list(classes)}). {remedy}"
            )
        else:  # animals/cat/ and vehicles/bus/
            layout.notes.append(
                f"Taking {format_list(tasks)} as the tasks, and {format_list(classes)} as their classes."
            )


def _doubt_about_split_among_classes(root: Path, classes: list[str], confirmed_classes: set[str]) -> str:
    """Return a message if a supposed class is named like a split, as test/ is beside cat/ and dog/. Otherwise ""."""
    split_names = [name for name in classes if name.lower() in SPLITS]
    if not split_names:
        return ""
    name = split_names[-1]
    # A train is a vehicle, and valid/ is a class beside invalid/.
    is_ordinary_word = name.lower() == "train" or sum("valid" in other.lower() for other in classes) > 1
    if is_ordinary_word or normalise_name(name) in confirmed_classes:
        return ""
    return (
        f"The folder {name} lies beside the classes, but is named like a split. If its images have no labels, move it "
        f"elsewhere. If it is a class, put its name on a line of {classes_file(root)}."
    )


def _check_no_empty_class(
    folders: list[Folder], class_folders: _PlacedFolders, names: FolderNames, class_level: int
) -> None:
    """Raise `EmptyClass` for a folder without images beside the class folders, such as owl/ beside cat/ and dog/.

    An empty test/owl/ is fine if train/owl/ has images.
    """
    trained_classes = {
        placement.levels[class_level] for _, placement in class_folders if placement.split in ("", "train")
    }
    if not trained_classes:
        return
    class_depths = {len(folder.parts) for folder, _ in class_folders}
    class_signature = _depth_signature(class_folders[0][1])
    for folder in folders:
        if len(folder.parts) not in class_depths or not _is_empty(folder):
            continue
        placement = names.interpret_path(folder.parts)
        if placement is None or _depth_signature(placement) != class_signature:
            continue
        name = placement.levels[class_level]
        has_siblings_with_images = names.has_images(folder.parts[:-1])
        if has_siblings_with_images and name not in trained_classes and not name_matches(AUXILIARY_FOLDER, name):
            raise EmptyClass(f"{folder.path} is an empty class: it has no images. Add some, or remove the folder.")


def _is_empty(folder: Folder) -> bool:
    """Return whether a folder has no subfolders, no images, and no file that is named for a split, as train.txt is."""
    if not folder.is_leaf or folder.images:
        return False
    return not any(parse_name(Path(name).stem).split for name in folder.other_files)
