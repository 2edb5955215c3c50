"""Users' folders, lists and arrays."""

import csv
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import write_images
from PIL import Image

from mindgap import UserError
from mindgap.data.decoding import image_to_array, read_image
from mindgap.data.labels import printable_name
from mindgap.data.tasks import cut_into_tasks


def test_class_folders_with_clutter(tmp_path, load):
    root = write_images(tmp_path / "data", ["cat", "dog"], count=10)
    clean = load("data", split="shuffled")
    write_images(root, [".ipynb_checkpoints", "__MACOSX/cat", "cat/.ipynb_checkpoints"])
    for name in (".DS_Store", "cat/._0.png", "dog/Thumbs.db", "README.txt"):
        (root / name).write_text("clutter")
    (root / "cat" / "9.png").rename(root / "cat" / "9.PNG")
    assert load("data", split="shuffled").fingerprint() == clean.fingerprint()
    assert (clean.classes, clean.labels[clean.is_test].tolist()) == (["cat", "dog"], [0, 0, 1, 1])


def test_labels_are_matched_by_name(tmp_path, load):
    write_images(tmp_path / "data", ["Train/ant", "Train/bee", "Train/cow", "val/ant", "val/cow"], count=2)
    dataset = load("data")
    assert [dataset.classes[label] for label in dataset.labels[dataset.is_test]] == ["ant", "ant", "cow", "cow"]


@pytest.mark.parametrize("layout", ["{task}/{name}", "{task}/{split}/{name}", "{split}/{task}/{name}"])
def test_a_folder_per_task(layout, tmp_path, load):
    places = [(task, split, name) for task in ("week10", "week2") for split in ("train", "test") for name in "ab"]
    write_images(tmp_path / "data", {layout.format(task=t, split=s, name=n) for t, s, n in places})
    sequence = cut_into_tasks(load("data"), "auto")
    assert ([task.name for task in sequence.tasks], sequence.class_incremental) == (["week2", "week10"], False)
    assert cut_into_tasks(load("data"), "auto", order=["week10", "week2"]).tasks[0].name == "week10"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda root: (root / "a/1.png").write_bytes((root / "a/1.png").read_bytes()[:90]), r"a/1\.png cannot be read"),
        (lambda root: (root / "a/1.png").write_text("<html>"), r"a/1\.png is not an image"),
        (lambda root: (root / "c").mkdir(), "c is an empty class"),
        (lambda root: write_images(root, ["a/more"], count=1), r"more/0\.png is not at the level"),
        (lambda root: shutil.rmtree(root / "b"), "only the class 'a'"),
    ],
)
def test_faults_are_named(spoil, cause, tmp_path, load):
    spoil(write_images(tmp_path / "data", "ab"))
    with pytest.raises(UserError, match=cause):
        load("data")


def test_limits(tmp_path, load, monkeypatch):
    write_images(tmp_path / "data", "ab")
    for limit, cause in (
        ("cache.MAX_BYTES", "needs a cache"),
        ("decoding.MAX_PIXELS", "pixels"),
        ("listing.tree.MAX_IMAGES", "limit"),
    ):
        monkeypatch.setattr(f"mindgap.data.{limit}", 5)
        with pytest.raises(UserError, match=cause):
            load("data")


@pytest.mark.parametrize(
    ("image", "suffix", "shown"),
    [
        (Image.new("L", (9, 5), 70), "png", (70, 70, 70)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "gif", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "tif", (0, 255, 255)),
        (Image.fromarray(np.full((4, 4), 25700, np.uint16)), "png", (100, 100, 100)),
    ],
)
def test_images_are_read_as_shown(image, suffix, shown, tmp_path):
    image.save(tmp_path / f"image.{suffix}")
    assert tuple(image_to_array(read_image(tmp_path / f"image.{suffix}"), (3, 4, 4))[:, 2, 2]) == shown


def test_exif_rotation_and_mixed_sizes(tmp_path, load):
    root = write_images(tmp_path / "data", "ab", size=16)
    pixels, exif = np.zeros((32, 32, 3), np.uint8), Image.Exif()
    pixels[:, :16], exif[0x0112] = 255, 6  # white on the left, which a viewer turns to the top
    Image.fromarray(pixels).save(root / "a" / "0.JPG", exif=exif)
    first = load("data").inputs[0]
    assert first.shape == (3, 16, 16)
    assert first[:, :6].min() > 230 > 25 > first[:, 10:].max()


def test_cache_is_built_once_mapped_and_renewed(tmp_path, load, capsys):
    root = write_images(tmp_path / "data", "ab")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(load, ["data"] * 2)
    assert capsys.readouterr().err.count("Decoding") == 1
    assert isinstance(second.inputs, np.memmap)
    Image.new("RGB", (8, 8)).save(root / "a" / "0.png")
    assert load("data").fingerprint() != first.fingerprint()
    (array,) = (tmp_path / "root" / "cache").glob("*.npy")
    array.write_bytes(array.read_bytes()[:200])
    assert not load("data").inputs[0].any()


def test_training_from_the_mapped_cache_gives_the_same(tmp_path, train, monkeypatch):
    write_images(tmp_path / "data", "abcd", count=10)
    monkeypatch.setattr("mindgap.data.images.IMAGES_DECODED_AT_ONCE", 7)
    options = "benchmark=folder", "data.path=data", "strategy=er", "augment=true", "benchmark.cut=permutation"
    resident = train(*options)
    monkeypatch.setattr("mindgap.data.examples.RESIDENT_BYTES", 0)
    assert train(*options).same_weights(resident)


CLEAN = "path,label,task,split\n" + "".join(
    f"img/{name}/{n}.png,{name},{task},{'test' if n % 2 else 'train'}\n"
    for task, numbers in (("old", (0, 1)), ("new", (2, 3)))
    for name in ("café", "thé")
    for n in numbers
)
AS_SAVED = {
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": CLEAN.replace("/", "\\").encode("cp1252"),
    "another drive": CLEAN.replace("img/", "D:\\data\\img\\").encode(),
    "letter case": CLEAN.replace("path,label", "Path,LABEL").replace("train", "Train").replace(".png", ".PNG").encode(),
    "title and blanks": ("sep=,\nWeek 3,,,\n\n" + CLEAN.replace("\n", "\n,,,\n")).encode(),
    "quotes and spaces": CLEAN.replace(",old,", ', "old" ,').encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_list_as_really_saved(form, tmp_path, load):
    write_images(tmp_path / "img", ["café", "thé"])
    (tmp_path / "clean.csv").write_text(CLEAN, "utf-8")
    (tmp_path / "saved.csv").write_bytes(AS_SAVED[form])
    saved = load("saved.csv")
    assert (saved.classes, saved.domain_names, int(saved.is_test.sum())) == (["café", "thé"], ["old", "new"], 4)
    assert saved.fingerprint() == load("clean.csv").fingerprint()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("img/thé/4.png,Thé,new,train", "may be one class or two"),
        ("img/thé/9.png,thé,new,train", "line 10: there is no file"),
        ("img/thé/4.png,,new,train", "line 10: the label is empty"),
        ("img/thé/4.png,thé,new,later", "line 10: the split"),
        ("img/thé/4.png,thé, vert,new,train", "line 10: 5 cells"),
        ("img/thé/3.png,thé,new,train", "line 10: .* already listed"),
    ],
)
def test_ambiguous_list(line, cause, tmp_path, load):
    write_images(tmp_path / "img", ["café", "thé"])
    (tmp_path / "list.csv").write_text(CLEAN + line, "utf-8")
    with pytest.raises(UserError, match=cause):
        load("list.csv")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
@pytest.mark.parametrize("split", ["stable", "shuffled"])
@pytest.mark.parametrize("at", [".", "l.csv", "l.jsonl"])
def test_names_in_latin_1_or_with_a_carriage_return(at, split, tmp_path, load):
    places = [(task, name) for task in ("1 été", "2\rb") for name in ("café", "a\rb")]
    root = write_images(tmp_path / "data", [f"{task}/{name}" for task, name in places], count=2)
    for file in sorted(root.rglob("*"), reverse=True):
        file.rename(file.with_name(os.fsdecode(file.name.replace("0.", "é\r.").encode("latin-1"))))
    rows = [(f"{task}/{name}/{file}", name, task) for task, name in places for file in ("é\r.png", "1.png")]
    if at == "l.csv":
        with (root / at).open("w", encoding="latin-1", newline="") as file:
            csv.writer(file).writerows([("path", "label", "task"), *rows])
    elif at == "l.jsonl":  # as json.dumps writes what os.listdir gives
        raw = [[os.fsdecode(cell.encode("latin-1")) for cell in row] for row in rows]
        (root / at).write_text("\n".join(json.dumps({"path": p, "label": c, "task": t}) for p, c, t in raw))
    dataset = load(f"data/{at}", split=split)
    assert [name.split() for name in dataset.classes] == [["a", "b"], ["café"]]
    assert [name.split() for name in dataset.domain_names] == [["1", "été"], ["2", "b"]]
    assert sorted(map(printable_name, dataset.names)) == sorted(path for path, _, _ in rows)


def test_arrays(tmp_path, load):
    images, labels = np.random.default_rng(0).integers(0, 256, (8, 6, 5, 3), dtype=np.uint8), np.arange(8) % 2
    np.savez(
        tmp_path / "a.npz", x_train=images[:6], y_train=labels[:6, None], x_test=images[6:], y_test=labels[6:, None]
    )
    np.savez(
        tmp_path / "b.npz",
        X=images.transpose(0, 3, 1, 2) * 1.0,
        y=np.eye(2)[labels],
        split=["train"] * 6 + ["test"] * 2,
    )
    assert load("a.npz").fingerprint() == load("b.npz").fingerprint()
    assert load("a.npz").inputs[3, 2, 1, 4] == images[3, 1, 4, 2]


def test_feature_vectors_train(tmp_path, train):
    labels = np.arange(200) % 4
    features = np.eye(4)[labels] * 5 + np.random.default_rng(0).normal(size=(200, 4))
    np.savez(tmp_path / "f.npz", features=features, labels=labels, classes=list("wxyz"), task=np.arange(200) // 100)
    run = train("benchmark=folder", "data.path=f.npz", "model=auto", "strategy=er", "steps=30")
    assert (run.summary["classes"], run.metrics["final_acc"] > 90) == (list("wxyz"), True)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.zeros((4, 2)), "y": [0, 1, 0]}, "4 inputs but 3 labels"),
        ({"x": [[0.0], [np.nan]], "y": [0, 1]}, "example 1 .* not finite"),
        ({"x": np.zeros((2, 2)), "y": np.array(["a", None])}, "could run code"),
        ({"x": np.zeros((2, 2)), "y": [0.5, 1]}, "exactly one label"),
        ({"x": np.eye(4), "y": [0, 1, 2, -1]}, "marks examples without a class"),
        ({"x": np.eye(12), "y": np.arange(12)}, "12 different labels for 12 examples"),
        ({"pictures": np.zeros((2, 2))}, "has the arrays pictures"),
    ],
)
def test_bad_arrays(arrays, cause, tmp_path, load):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(UserError, match=rf"bad\.npz.*{cause}"):
        load("bad.npz")


def test_a_batch_for_an_existing_model(tmp_path, load):
    write_images(tmp_path / "data", ["cat"])
    batch = load("data", shape=(3, 6, 4))
    assert batch.classes == ["cat"]
    assert np.array_equal(batch.inputs[2], image_to_array(read_image(tmp_path / "data/cat/2.png"), (3, 6, 4)))


def test_names_that_look_alike_are_one_class(tmp_path, load):
    write_images(tmp_path / "data", ["train/tabby cat", "train/dog", "test/tabby\xa0cat", "test/dog\u200b"])
    np.savez(tmp_path / "a.npz", x=np.eye(3), y=["tabby cat", "tabby\xa0cat", "dog"])
    for name, split in (("data", "stable"), ("data", "shuffled"), ("a.npz", "stable")):
        assert load(name, split=split).classes == ["dog", "tabby cat"]


def test_rows_of_arrays_are_named_by_their_number_in_the_file(tmp_path, load):
    np.savez(tmp_path / "a.npz", x=np.eye(4), y=[-1, 1, -1, 1], split=["train", "val", "test", "train"])
    np.savez(tmp_path / "b.npz", x_train=np.eye(2), y_train=[0, 1], x_test=np.eye(2)[:1], y_test=[0])
    assert (list(load("a.npz").names), list(load("b.npz").names)) == (["0", "2", "3"], ["train/0", "train/1", "test/0"])


def test_a_class_without_rows_is_named(tmp_path, load, capsys):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[0, 2], classes=["ant", "bee", "cow"])
    assert load("a.npz").classes == ["ant", "cow"]
    assert "left out: bee" in capsys.readouterr().err


def test_without_a_split_nothing_is_held_out_but_an_array_file_keeps_its_own(tmp_path, load):
    inputs, labels = np.arange(8.0).reshape(4, 2), [0, 1, 0, 1]
    np.savez(tmp_path / "pool.npz", x=inputs, y=labels)
    np.savez(tmp_path / "split.npz", x_train=inputs, y_train=labels, x_test=-inputs, y_test=labels)
    assert load("pool.npz", split="none").is_test is None
    assert load("split.npz", split="none").is_test.tolist() == [False] * 4 + [True] * 4
