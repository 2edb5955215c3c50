"""Reading Tiny ImageNet: 200 classes of 64 × 64 images. Its test images have no labels, so `val/` is tested on."""

from pathlib import Path

from mindgap.data.dataset import Dataset
from mindgap.data.images import ImageSizing, build_image_dataset
from mindgap.data.listing.tree import ImageEntry
from mindgap.support.errors import UserError
from mindgap.support.spreadsheet import read_text

FOLDER = "tiny-imagenet-200"
IMAGE_SIZE = 64
_ADVICE = (
    f"Get {FOLDER}.zip from http://cs231n.stanford.edu/{FOLDER}.zip, and unpack it in data.root, or point data.path "
    "at the unpacked folder."
)


def load_tiny_imagenet(root: Path, path: Path | None, image_size: int | None) -> Dataset:
    """Read Tiny ImageNet from `path`, or else from under `root`. Its classes are named by their WordNet ids."""
    base = path or root
    folder = base / FOLDER if (base / FOLDER).is_dir() else base
    if not (folder / "train").is_dir() or not (folder / "val").is_dir():
        raise UserError(f"There is no Tiny ImageNet in {base}, with the folders train/ and val/. {_ADVICE}")
    entries = [*_list_class_folders(folder / "train", "train"), *_list_validation_images(folder / "val")]
    for split, name in (("train", "train"), ("test", "val")):
        if not any(entry.split == split for entry in entries):
            raise UserError(f"{folder / name} holds no labelled JPEG images. {_ADVICE}")
    return build_image_dataset(entries, folder, root, ImageSizing(image_size or IMAGE_SIZE, IMAGE_SIZE))


def _list_class_folders(folder: Path, split: str) -> list[ImageEntry]:
    """Return the images under each class's folder. The folder `images`, which has all classes, is left out."""
    class_folders = [path for path in folder.glob("[!.]*") if path.name != "images"]
    return [
        ImageEntry(str(file), class_folder.name, split)
        for class_folder in class_folders
        for file in class_folder.rglob("[!.]*.JPEG")
    ]


def _list_validation_images(folder: Path) -> list[ImageEntry]:
    """Return the images in `val/`, whether they are as published or have been sorted into a folder for each class."""
    for sorted_folder in (folder, folder / "images"):
        if entries := _list_class_folders(sorted_folder, "test"):
            return entries

    annotations = folder / "val_annotations.txt"
    if not annotations.is_file():
        raise UserError(f"{annotations} is missing. {_ADVICE}")
    entries = []
    for number, line in enumerate(read_text(annotations).splitlines(), start=1):
        fields = line.split()  # the file's name, its class, and a bounding box
        if not fields:
            continue
        file = folder / "images" / fields[0]
        if len(fields) < 2 or not file.is_file():
            raise UserError(f"{annotations}, line {number}: expected the name of an image in images/, and its class.")
        entries.append(ImageEntry(str(file), fields[1], "test"))
    return entries
