"""A row keeps its side, and the user hears of whatever would make the scores mislead."""

import hashlib
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mindgap import UserError
from mindgap.data.dataset import Dataset
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import cut_into_tasks

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 6, 6, 3), dtype=np.uint8)
SOME_ROWS = st.lists(st.integers(0, len(PIXELS) - 1), min_size=2, max_size=25)


def draw(content, half=0):
    """The rule, worked out apart from the code. Stored runs depend on it."""
    return int.from_bytes(hashlib.sha256(content).digest()[4 * half : 4 * half + 4], "little") / 2**32


@given(SOME_ROWS, st.randoms(), st.sampled_from(["folder", "list"]), st.sampled_from([None, (3, 4, 4), (3, 9, 7)]))
def test_an_image_keeps_its_side(rows, random, form, shape):
    with tempfile.TemporaryDirectory() as scratch:
        root, row_of, lines = Path(scratch), {}, []
        for number, row in enumerate(rows):
            task, label = f"week{random.randint(1, 2)}", "ab"[number % 2]
            name = f"{task}/{label}/{random.randint(0, 99)}_{number}.{random.choice(['png', 'bmp', 'tif'])}"
            (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(PIXELS[row]).save(root / "data" / name)
            row_of[name] = row
            lines.append(f"{name},{label},{task}\n")
        path = root / "data"
        if form == "list":
            (path := path / "list.csv").write_text("path,label,task\n" + "".join(lines))
        dataset = load_dataset("folder", root, path, shape=shape)
    opaque = np.concatenate([PIXELS, np.full((60, 6, 6, 1), 255, np.uint8)], axis=3)
    assert dataset.held_out
    assert dataset.is_test.tolist() == [draw(opaque[row_of[name]].tobytes()) < 0.2 for name in dataset.names]


@given(SOME_ROWS, st.sampled_from([np.uint8, np.uint16, np.int32, np.float64]), st.booleans())
def test_an_arrays_row_keeps_its_side(rows, dtype, channels_last):
    first = PIXELS.transpose(0, 3, 1, 2)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "rows.npz"
        np.savez(path, x=(PIXELS if channels_last else first)[rows].astype(dtype), y=np.arange(len(rows)) % 2)
        dataset = load_dataset("folder", Path(scratch), path)
    assert dataset.is_test.tolist() == [draw(first[row].astype("<f4").tobytes()) < 0.2 for row in rows]
    assert list(dataset.names) == [str(number) for number in range(len(rows))]


@given(st.integers(0, 999), st.integers(100, 300), st.sampled_from(["class", "random", "permutation"]))
def test_a_validation_row_keeps_its_side(seed, count, cut):
    everything = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    inputs = everything[np.random.default_rng(seed).permutation(300)[:count]]
    dataset = Dataset(inputs, np.arange(count) % 4, list("abcd")).with_split(0.2, "stable")
    tasks = cut_into_tasks(dataset, cut, seed=seed, task_count=2, validation=0.4, split="stable").tasks
    used = [row for row in range(count) if draw(inputs[row].tobytes()) >= 0.2]
    scored = {row for row in used if draw(inputs[row].tobytes(), half=1) < 0.4}
    assert {row for task in tasks for row in task.test} == scored
    assert {row for task in tasks for row in task.train} == set(used) - scored


@given(st.integers(0, 9999), st.integers(2, 5), st.sampled_from(["class", "random", "given", "permutation"]))
def test_tiny_data_train_and_a_departure_is_announced(seed, per_class, cut):
    inputs = np.random.default_rng(seed).normal(size=(8 * per_class, 2)).astype(np.float32)
    rows = np.arange(len(inputs))
    dataset = Dataset(inputs, rows % 4, list("abcd"), None, rows // 4 % 2, ["x", "y"]).with_split(0.2, "stable")
    sequence = cut_into_tasks(dataset, cut, task_count=2)
    train, test = ({row for task in sequence.tasks for row in getattr(task, side)} for side in ("train", "test"))
    moved = test ^ set(np.flatnonzero(dataset.is_test))
    assert (train | test, train & test) == (set(rows), set())
    assert len(moved) <= 2
    assert any(re.search(f"so {len(moved)} examples? moved", note) for note in sequence.notes) == bool(moved)


def test_tags_do_not_move_a_jpeg(tmp_path, load):
    exif = Image.Exif()
    exif[0x010E] = "a description"
    for name, options in {"a": {}, "b": {"exif": exif, "comment": "seen"}}.items():
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(3):
            Image.fromarray(PIXELS[number]).save(tmp_path / "data" / name / f"{number}.jpg", **options)
    keys = load("data").keys.tolist()
    assert (keys[:3], len(set(keys))) == (keys[3:], 3)


NOTHING = np.empty(0, np.uint64)


def test_a_class_of_copies_trains_and_is_not_scored():
    labels = np.arange(200) % 2
    inputs = np.random.default_rng(0).normal(size=(200, 2)).astype(np.float32) * labels[:, None]
    dataset = Dataset(inputs, labels, ["copies", "other"]).with_split(0.2, "stable")
    (task,) = cut_into_tasks(dataset, "class", trained_keys=NOTHING).tasks
    assert ((labels[task.train] == 0).sum(), set(labels[task.test])) == (80, {1})
    only_copies = Dataset(np.eye(2, dtype=np.float32)[labels], labels, ["a", "b"]).with_split(0.2, "stable")
    with pytest.raises(UserError, match="trains on all 40 test examples"):
        cut_into_tasks(only_copies, "class", trained_keys=NOTHING)


def test_test_rows_that_are_training_rows_are_not_scored(tmp_path, load):
    write_images(tmp_path / "data", ["train/a", "train/b"])
    write_images(tmp_path / "data", ["test/a"], count=3)
    write_images(tmp_path / "data", ["test/b"], count=1)
    dataset = load("data")
    sequence = cut_into_tasks(dataset, "class", trained_keys=NOTHING)
    assert not dataset.held_out
    assert [dataset.names[row] for row in sequence.tasks[0].test] == ["test/b/0.png"]
    assert "Leaving 3 test examples out of the scores, because the model is also trained on them." in sequence.notes


def test_a_class_on_one_side_is_named(tmp_path, load):
    write_images(tmp_path / "data", ["train/cat", "train/dog", "test/cats", "test/dog"])
    untrained, untested = cut_into_tasks(load("data"), "class").notes
    assert (
        "before the model has trained on any example of them: 'cats'. If 'cats' is 'cat', spell them the same"
        in untrained
    )
    assert "no test examples, so no score covers them: 'cat'" in untested
    with pytest.raises(UserError, match=r"Task 'cats?' has .* spelling"):
        cut_into_tasks(load("data"), "class", task_count=3)


def test_labels_have_64_bits():
    assert Dataset(np.zeros((2, 1)), np.arange(2, dtype=np.int32), ["a", "b"]).labels.dtype == np.int64
