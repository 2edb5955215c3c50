"""A class comes from a label: public image sets, laid out as they are distributed, with two classes each."""

import re
import tempfile
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mindgap import UserError
from mindgap.data.sources import load_dataset

ROWS = [("cat", 0, 1), ("dog", 1, 2), ("cat", 0, 3), ("dog", 1, 4), ("cat", 0, 5), ("dog", 1, 6)]


def fill(pattern):
    """The pattern for each row: {c} is its class, {k} the class's number, and {n} the row's."""
    return [pattern.format(c=c, k=k, n=n) for c, k, n in ROWS]


def table(header, pattern):
    return "\n".join([header] * bool(header) + fill(pattern)) + "\n"


def build(root, images, files):
    """Red tells an image's class, so that the labels can be checked without any path."""
    for pattern in images:
        for name, (_, k, _) in zip(fill(pattern), ROWS, strict=True):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), (200 * k, *zlib.crc32(name.encode()).to_bytes(4, "big")[:2])).save(root / name)
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def case(images, files=None, *, at=".", classes="cat dog", rows=6, test=None, tasks="", says="", **options):
    """`test` counts the data's own test rows."""
    return images.split(), files or {}, at, options, (classes.split(), rows, test, tasks.split()), says


GTSRB = "Filename;Width;Height;Roi.X1;ClassId"
DOMAINNET = {
    f"{d}_{s}.txt": table("", f"{d}/{{c}}/{s}{{n}}.jpg {{k}}") for d in ("real", "sketch") for s in ("train", "test")
}
KAGGLE = {"train.csv": table("id,breed", "{n},{c}"), "sample_submission.csv": table("id,label", "{n},cat")}
READ = {
    "Tiny ImageNet": case(
        "train/n0{k}/images/n0{k}_{n}.JPEG val/images/val_{n}.JPEG test/images/test_{n}.JPEG",
        {
            "val/val_annotations.txt": table("", "val_{n}.JPEG\tn0{k}\t{k}\t3\t4{n}\t62"),
            "train/n00/n00_boxes.txt": "n00_1.JPEG\t0\t10\t63\t58\n",
            "words.txt": "n00\tcat\n",
        },
        classes="n00 n01",
        rows=12,
        test=6,
        says="Skipping 6 images",
    ),
    "ImageNet": case("train/n0{k}/{n}.JPEG val/v{n}.JPEG test/t{n}.JPEG", classes="n00 n01", says="Skipping 12 images"),
    "CUB's masks": case("images/00{k}.{c}/{n}.jpg segmentations/00{k}.{c}/{n}.png", classes="000.cat 001.dog"),
    "Stanford Dogs, split anew": case(
        "Images/{c}/{n}.jpg", {"Annotation/cat/1": "<xml/>", "test_list.mat": ""}, resplit=True
    ),
    "Caltech": case("101_Objects/{c}/{n}.jpg", {"Annotations/Airplanes_Side_2/a.mat": ""}),
    "Flowers on Kaggle": case("train/{k}/{n}.jpg valid/{k}/{n}.jpg test/{n}.jpg", classes="0 1", rows=12, test=6),
    "GTSRB": case(
        "Final_Training/Images/0000{k}/{n}.ppm Final_Test/Images/{n}.ppm",
        {
            "Final_Training/Images/00001/GT-00001.csv": f"{GTSRB}\n2.ppm;4;4;0;1\n4.ppm;4;4;0;1\n6.ppm;4;4;0;1\n",
            "Final_Test/Images/GT-final_test.csv": table(GTSRB, "{n}.ppm;{n};4;0;{k}"),
        },
        classes="00000 00001",
        rows=12,
        test=6,
    ),
    "GTSRB on Kaggle": case(
        "Train/{k}/{n}.png Test/{n}.png Meta/{k}.png",
        {
            "Train.csv": table("Width,ClassId,Path", "{n},{k},Train/{k}/{n}.png"),
            "Test.csv": table("Width,ClassId,Path", "{n},{k},Test/{n}.png"),
            "Meta.csv": "Path,ClassId,ShapeId\nMeta/0.png,0,1\nMeta/1.png,1,1\n",
        },
        classes="0 1",
        rows=12,
        test=6,
    ),
    "Office-31": case("amazon/images/{c}/{n}.jpg dslr/images/{c}/{n}.jpg", rows=12, tasks="amazon dslr"),
    "DomainNet": case(
        " ".join(f"{d}/{{c}}/{s}{{n}}.jpg" for d, s in product(("real", "sketch"), ("train", "test"))),
        DOMAINNET,
        rows=24,
        test=12,
        tasks="real sketch",
        says="The split comes from",
    ),
    "a list of PACS": case(
        "photo/{c}/{n}.jpg", {"photo.txt": table("", "photo/{c}/{n}.jpg {k}")}, at="photo.txt", classes="0 1"
    ),
    "Intel scenes": case(
        "seg_train/seg_train/{c}/{n}.jpg seg_test/seg_test/{c}/{n}.jpg seg_pred/seg_pred/{n}.jpg", rows=12, test=6
    ),
    "training_set": case("training_set/{c}/{n}.png test_set/{c}/{n}.png", rows=12, test=6),
    "splits of weeks": case(
        "w1_train/{c}/{n}.png w1_test/{c}/{n}.png w2_train/{c}/{n}.png w2_test/{c}/{n}.png",
        rows=24,
        test=12,
        tasks="w1 w2",
    ),
    "splits in classes": case("{c}/train/{n}.png {c}/test/{n}.png", rows=12, test=6),
    "Keras's unknown": case("train/{c}/{n}.png test/unknown/{n}.png", says="Skipping 6 images"),
    "unlabelled beside classes": case("{c}/{n}.png unlabeled/{n}.png", says="Skipping"),
    **{
        name: case("{c}/{n}.png " + name + "/{n}.png", says=f"Skipping .*{name}")
        for name in ("no_label", "_unlabeled", "NotLabelled", "untagged", "to-label", "uncategorized_images")
    },
    "a map of the classes": case("{c}/{n}.png", {"labels.json": '{"0": "cat", "1": "dog"}'}),
    "classes above subjects": case("{c}/p{n}/1.png", {"classes.txt": "cat\ndog\n"}),
    "classes above one folder": case("{c}/raw/{n}.png", {"classes.txt": "cat\ndog\n"}),
    "tasks with their own classes": case("task{k}/{c}/{n}.png", tasks="task0 task1"),
    "Kaggle's test list with another column": case(
        "train/{n}.jpg test/t{n}.jpg",
        {"train.csv": table("id,label,sex", "{n},{c},{k}"), "test.csv": table("id,sex", "t{n},{k}")},
    ),
    "Kaggle": case("train/{n}.jpg test/{n}.jpg", KAGGLE, says="column breed"),
    "Kaggle's list": case("train/{n}.jpg test/{n}.jpg", KAGGLE, at="train.csv", says="images are taken from"),
    "HAM10000": case(
        "part_{k}/I{n}.jpg",
        {"meta.csv": table("lesion_id,image_id,dx,sex", "L{n},I{n},{c},{k}")},
        columns={"label": "dx"},
    ),
    "imagefolder": case(
        "train/{n}.png test/{n}.png",
        {f"{split}/metadata.csv": table("file_name,label", "{n}.png,{c}") for split in ("train", "test")},
        rows=12,
        test=6,
    ),
    "imagefolder in shards": case(
        "a/{n}.png b/{n}.png",
        {"metadata.jsonl": "".join(table("", '{{"file_name": "' + s + '/{n}.png", "label": {k}}}') for s in "ab")},
        classes="0 1",
        rows=12,
        says="metadata.jsonl",
    ),
    "captions": case(
        "{c}/{n}.png",
        {"metadata.csv": table("file_name,text", "{c}/{n}.png,photo {n}")},
        says="not from .*metadata.csv",
    ),
    "Roboflow": case(
        "train/{n}.jpg valid/{n}.jpg",
        {
            f"{split}/_classes.csv": "filename, cat, dog\n" + "".join(f"{n}.jpg, {1 - k}, {k}\n" for _, k, n in ROWS)
            for split in ("train", "valid")
        },
        rows=12,
        test=6,
        says="one-hot",
    ),
    "bare names": case("images/{n}.png masks/{n}.png", {"l.csv": table(",file,class", "{n},{n}.png,{c}")}, at="l.csv"),
    "ids as floats": case("x/{n}.png", {"l.csv": table("id,label", "{n}.0,{c}")}, at="l.csv"),
    "named columns": case(
        "x/{n}.png",
        {"l.csv": table("Bild;Tier;label", "{n};{c};all")},
        at="l.csv",
        columns={"path": "Bild", "label": "Tier"},
    ),
    "Pets by column": case(
        "images/{c}_{n}.jpg",
        {"list.txt": table("#Image CLASS-ID", "{c}_{n} {k} 1 {n}")},
        at="list.txt",
        columns={"path": "1", "label": "2"},
        classes="0 1",
    ),
}
REFUSED = {
    "Pets": case(
        "images/{c}_{n}.jpg annotations/trimaps/{c}_{n}.png",
        {"annotations/list.txt": table("", "{c}_{n} {k} 1 {k}")},
        says=r"list\.txt .*data\.columns",
    ),
    "Flowers": case("jpg/{n}.jpg segmim/{n}.jpg", {"imagelabels.mat": ""}, says=r"imagelabels\.mat"),
    "Dogs vs. Cats": case(
        "train/{c}.{n}.jpg test1/{n}.jpg", says="no class folders.*never taken from the names of image files"
    ),
    "YOLO": case(
        "train/images/{n}.jpg valid/images/{n}.jpg", {"train/labels/1.txt": "0 .5 .5 1 1"}, says="no class folders"
    ),
    "COCO": case("train2017/{n}.jpg val2017/{n}.jpg", {"annotations/_annotations.coco.json": "{}"}, says=r"coco\.json"),
    "shards and Parquet": case("part0/{n}.png part1/{n}.png", {"metadata.parquet": ""}, says=r"metadata\.parquet"),
    "shards": case("part{k}/{n}.png", says=r"parts of the data.*classes\.txt"),
    "subjects": case("{c}/p{n}/1.png", says=r"may be cat, dog, or the folders in them.*classes\.txt"),
    "one folder in each": case(
        "{c}/raw/{n}.png", says=r"cat, dog may be the classes, or .* one class raw.*classes\.txt"
    ),
    "labels in Parquet": case("a/{n}.png b/{n}.png", {"metadata.parquet": ""}, says=r"parquet may hold the labels"),
    "a broken list of labels": case(
        "a/{n}.png b/{n}.png", {"labels.csv": table("path,label", "a/{n}.png,{c}") + "a/7.png,cat"}, says="line 8"
    ),
    "metadata of another kind": case(
        "{c}/{n}.png", {"metadata.csv": table("file_name,camera", "{c}/{n}.png,c{k}")}, says="gives other classes"
    ),
    "a batch of one class": case(
        "{n}.png", {"l.csv": table("id,breed,sex", "{n},pug,{k}")}, at="l.csv", says="is the label"
    ),
    **{
        f"texts in {name}, {columns}": case("", files, at=at, columns=columns, says="takes images and arrays.*own-loop")
        for name, files, at in (
            ("CSV", {"l.csv": table("text,label", "I need help {n},{c}")}, "l.csv"),
            ("JSON lines", {"l.jsonl": table("", '{{"text": "I need help {n}", "label": {k}}}')}, "l.jsonl"),
            ("a folder's CSV", {"train.csv": table("text,label", "I need help {n},{c}")}, "."),
            ("class folders", {"train/pos/1.txt": "Good.", "train/neg/2.txt": "Bad."}, "."),
            ("listed files", {"1.txt": "Good.", "l.csv": "text,label\n1.txt,pos"}, "l.csv"),
        )
        for columns in ({}, {"path": "text"})
    },
    "two opinions": case(
        "a/{n}.png b/{n}.png",
        {"labels.csv": table("path,label", "a/{n}.png,{c}")},
        says=r"labels\.csv gives other classes",
    ),
    "two folders fit": case(
        "a/{n}.png b/{n}.png", {"l.csv": table("id,label", "{n},{c}")}, at="l.csv", says="may be in .*a or .*b"
    ),
    "two columns fit": case(
        "{n}.png", {"l.csv": table("id,kind,sex", "{n},{c},{k}")}, at="l.csv", says="kind, sex.*data.columns"
    ),
    "only a width": case("{n}.png", {"l.csv": table("id,width", "{n},{k}")}, at="l.csv", says="is the label"),
    "boxes": case("{n}.png", {"l.txt": table("", "{n}.png\t{k}\t{k}\t9\t9")}, at="l.txt", says="is the label"),
    "several labels": case(
        "{n}.png", {"l.csv": table("id,cat,dog", "{n},{k},{k}")}, at="l.csv", says="line 2: 0 of the class"
    ),
    "no such column": case(
        "{n}.png",
        {"l.csv": table("path,label", "{n}.png,{c}")},
        at="l.csv",
        columns={"task": "week"},
        says="no column 'week'",
    ),
    "a missing first image": case(
        "{n}.png", {"l.csv": "0.png,cat\n" + table("", "{n}.png,{c}")}, at="l.csv", says="line 1: there is no file"
    ),
    "unlabelled rows": case(
        "{n}.png",
        {"l.csv": table("path,label", "{n}.png,{k}").replace("6.png,1", "6.png,-100")},
        at="l.csv",
        says="'-100' marks",
    ),
    "1 and 1.0": case(
        "{n}.png",
        {"l.csv": table("path,label", "{n}.png,{k}").replace("6.png,1", "6.png,1.0")},
        at="l.csv",
        says="one class or two",
    ),
}


@pytest.mark.parametrize("name", READ)
def test_is_read(name, tmp_path, load, capsys):
    images, files, at, options, expected, says = READ[name]
    build(tmp_path / "data", images, files)
    dataset = load(f"data/{at}", **options)
    own_test = None if dataset.held_out else int(dataset.is_test.sum())
    assert (dataset.classes, len(dataset.labels), own_test, dataset.domain_names) == expected
    assert np.array_equal(dataset.labels, dataset.inputs[:, 0, 0, 0] > 100)
    assert all((tmp_path / "data" / name).is_file() for name in dataset.names)
    assert re.search(says, capsys.readouterr().err)


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("shape", [None, (3, 4, 4)])
def test_is_refused(name, shape, tmp_path, load):
    images, files, at, options, _, says = REFUSED[name]
    build(tmp_path / "data", images, files)
    with pytest.raises(UserError, match=says):
        load(f"data/{at}", shape=shape, **options)
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize("name", ["BACKGROUND_Google", "test", "unknown", "None", "ca_t", "cat dog"])
def test_a_doubtful_class_has_to_be_stated(name, tmp_path, load):
    build(tmp_path / "data", ["{c}/{n}.png", name + "/{n}.png"], {})
    with pytest.raises(UserError, match=rf"{name}.*data/classes\.txt"):
        load("data")
    (tmp_path / "data/classes.txt").write_text(f"cat\ndog\n{name}\n")
    assert set(load("data").classes) == {"cat", "dog", name}


@pytest.mark.parametrize("names", [("257.clutter", "cat"), ("A", "A+", "A-"), ("1.5mm", "15mm"), ("C", "C++")])
def test_odd_names_are_classes(names, tmp_path, load):
    build(tmp_path / "data", [name + "/{n}.png" for name in names], {})
    assert set(load("data").classes) == set(names)


def test_no_label_beside_a_torn_label_may_be_a_class(tmp_path, load):
    build(tmp_path / "data", [name + "/{n}.png" for name in ("fine", "torn_label", "no_label")], {})
    with pytest.raises(UserError, match=r"'no_label' .*classes\.txt"):
        load("data")
    (tmp_path / "data/classes.txt").write_text("no_label")
    assert load("data").classes == ["fine", "no_label", "torn_label"]


@given(
    st.sampled_from(["", "archive/", "archive/images/"]),
    st.permutations(["{task}", "{split}"]),
    st.sampled_from([[""], ["week1", "week2"], ["clipart", "photo"]]),
    st.sampled_from([[""], ["train", "test"], ["Training", "valid"], ["train_set", "test_set"]]),
    st.sampled_from(
        [("bus", "train"), ("invalid", "valid"), ("mask", "no_mask"), ("0", "1"), ("test tube", "toy train")]
    ),
    st.sampled_from(["", "images/"]),
)
def test_any_nesting_gives_the_classes(top, levels, tasks, splits, classes, inner):
    inner = "" if {"train", "valid"} & set(classes) else inner  # train/images/ is how a split looks
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch) / "data"
        for task, split, (k, name) in product(tasks, splits, enumerate(classes)):
            folder = root / f"./{top}{'/'.join(levels).format(task=task, split=split)}/{name}/{inner}"
            folder.mkdir(parents=True)
            Image.new("RGB", (2, 2), (k, tasks.index(task), splits.index(split))).save(folder / "1.png")
        dataset = load_dataset("folder", Path(scratch), root)
    label, task, split = np.array(dataset.inputs[:, :, 0, 0]).T
    assert (dataset.classes, dataset.labels.tolist()) == (list(classes), label.tolist())
    assert dataset.domains is None if tasks == [""] else dataset.domains.tolist() == task.tolist()
    assert dataset.held_out if splits == [""] else dataset.is_test.tolist() == split.tolist()


def test_a_damaged_list_of_any_name_is_not_passed_over(tmp_path, load):
    build(tmp_path / "data", ["{c}/{n}.png"], {"reviewed.csv": "path,label\ncat/0.png,dog\ncat/gone.png,dog\n"})
    with pytest.raises(UserError, match=r"reviewed\.csv, line 2.*move that file elsewhere"):
        load("data")
