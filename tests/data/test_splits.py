"""The user's split is used, or the data are refused. Images 1 to 4 train, and 5 and 6 are for testing."""

import pytest

from mindgap import UserError
from mindgap.data.listing.examples import list_examples

TRAIN, TEST, ALL = (1, 2, 3, 4), (5, 6), range(1, 7)


def lines(pattern, numbers=ALL, header=""):
    """{c} is an image's class, {k} the class's number, {s} its side, {t} 1 for training, and {w} its week."""
    fields = [
        {"n": n, "c": ("cat", "dog")[n % 2], "k": n % 2, "s": "train" if n < 5 else "test", "t": int(n < 5)}
        | {"w": "old" if n in (1, 2, 5) else "new"}
        for n in numbers
    ]
    return "\n".join([header] * bool(header) + [pattern.format(**row) for row in fields]) + "\n"


def both(name, pattern, header=""):
    return {name.format("train"): lines(pattern, TRAIN, header), name.format("test"): lines(pattern, TEST, header)}


def build(root, images, files):
    for name, text in (dict.fromkeys(lines(images).splitlines(), "") | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


CLASSES, FLAT = "{c}/{n}.jpg", "x/{n}.jpg"
TRAIN_CSV = {"train.csv": lines("{n},{c},{t}", TRAIN, "id,label,sex")}
USED = {
    "Food-101": ("images/" + CLASSES, both("meta/{}.txt", "{c}/{n}") | {"meta/train.json": "{}"}, "."),
    "Food-101's images": ("images/" + CLASSES, both("meta/{}.txt", "{c}/{n}"), "images"),
    "a folder of lists beside the classes": (CLASSES, both("splits/{}.txt", CLASSES), "."),
    "lst": (CLASSES, both("{}.lst", CLASSES), "."),
    "CUB's images": (
        "images/" + CLASSES,
        {"images.txt": lines("1{n} " + CLASSES), "train_test_split.txt": lines("1{n} {t}")},
        "images",
    ),
    "CUB": (
        "images/" + CLASSES,
        {"images.txt": lines("1{n} " + CLASSES), "train_test_split.txt": lines("1{n} {t}")},
        ".",
    ),
    "DomainNet": ("real/" + CLASSES, both("real_{}.txt", "real/{c}/{n}.jpg {k}"), "."),
    "one domain": ("real/" + CLASSES, both("real_{}.txt", "real/{c}/{n}.jpg {k}"), "real_train.txt"),
    "names with spaces": ("a {c}/{n}.jpg", both("{}.txt", "a {c}/{n}.jpg"), "."),
    "only the test side": (CLASSES, {"testing_list.txt": lines(CLASSES, TEST)}, "."),
    "trainval": (CLASSES, {"trainval.txt": lines("{n}", TRAIN), "test.txt": lines("{n}", TEST)}, "."),
    "a column beside classes": (CLASSES, {"l.csv": lines(CLASSES + ",{c},{s}", header="path,label,split")}, "."),
    "a column alone": (CLASSES, {"l.csv": lines(CLASSES + ",{s}", header="path,split")}, "."),
    "another heading": (FLAT, {"l.csv": lines("{n},{c},{s}", header="id,breed,phase")}, "l.csv"),
    "flags": (FLAT, {"l.csv": lines("{n},{c},{t}", header="id,label,is_train")}, "l.csv"),
    "test.csv": (FLAT, both("{}.csv", "{n},{c}", "id,breed"), "train.csv"),
    "test.csv with fewer columns": (FLAT, TRAIN_CSV | {"test.csv": lines("{n},{c}", TEST, "id,label")}, "train.csv"),
    "a list's folders": ("{s}/{n}.jpg", {"l.csv": lines("{s}/{n}.jpg,{c}", header="path,label")}, "l.csv"),
    "beside a list": (FLAT, {"l.csv": lines("{n},{c}", header="id,label")} | both("{}.txt", "{n}"), "l.csv"),
    "beside a folder's list": (FLAT, {"l.csv": lines("{n},{c}", header="id,label")} | both("{}.txt", "{n}"), "."),
}
NONE = {
    "test.csv without labels": (FLAT, TRAIN_CSV | {"test.csv": lines("{n},{k}", TEST, "id,sex")}, "train.csv"),
    "test.csv itself": (FLAT, both("{}.csv", "{n},{c}", "id,label"), "test.csv"),
    "logs": (CLASSES, {"train_log.csv": "epoch,loss\nfirst,0.5\n", "train_config.yaml": ""}, "."),
    "classes like sides": ("{s} {w} toy/{n}.jpg", {"l.csv": lines("{s} {w} toy/{n}.jpg,{c}", (1, 2, 6, 6))}, "l.csv"),
}
REFUSED = {
    "Stanford Dogs": (CLASSES, {"test_list.mat": ""}, ".", r"test_list\.mat"),
    "a holdout list": (CLASSES, {"holdout.txt": lines(CLASSES, TEST)}, ".", r"holdout\.txt"),
    "a column of folds": (CLASSES, {"folds.csv": lines(CLASSES + ",{n}", header="path,fold")}, ".", r"folds\.csv"),
    "JSON": (CLASSES, {"splits.json": "{}"}, ".", r"splits\.json"),
    "folds": (CLASSES, both("{}1.txt", CLASSES) | {"test2.txt": lines(CLASSES, [1])}, ".", r"test2\.txt has"),
    "numbered sides": (CLASSES, {"split.txt": lines(CLASSES + " {t}")}, ".", r"split\.txt .* which split"),
    "an unknown side": (CLASSES, {"l.csv": lines(CLASSES + ",{s}ish", header="path,split")}, ".", "line 2: the split"),
    "a missing image": (CLASSES, {"test.txt": lines(CLASSES, [4, 5, 6, 7])}, ".", "line 4: there is no file"),
    "only the training side": (CLASSES, {"train.txt": lines(CLASSES, TRAIN)}, ".", r"train\.txt lists some"),
    "a list of mistakes": (CLASSES, {"test_errors.txt": lines(CLASSES, TEST)}, ".", r"test_errors\.txt may"),
    "a new class": (CLASSES, both("{}.txt", CLASSES) | {"owl/7.jpg": ""}, ".", r"neither .*owl"),
    "placeholders": (FLAT, TRAIN_CSV | {"test.csv": lines("{n},cat", TEST, "id,label")}, "train.csv", "placeholder"),
    "another name": (FLAT, TRAIN_CSV | {"test_a.csv": lines("{n},{c}", TEST, "id,label")}, "train.csv", "test_a"),
    "a holdout": (FLAT, {"l.csv": lines("{n},{c},train", TRAIN, "id,label,part") + "5,dog,holdout"}, "l.csv", "line 6"),
    "two columns": (FLAT, {"l.csv": lines("{n},{c},{s},{s}", header="id,label,a,b")}, "l.csv", "a or b"),
    "a third folder": (
        "{s}/{n}.jpg",
        {"l.csv": lines("{s}/{n}.jpg,{c}") + "more/7.jpg,cat", "more/7.jpg": ""},
        "l.csv",
        "in no split",
    ),
    "a split as tasks": ("{s}_{w}_{n}/" + CLASSES, {}, ".", "a task or a split"),
}


def sides(items):
    return sorted((int(item.path[-5]), item.split) for item in items)


@pytest.mark.parametrize("name", USED)
def test_the_split_is_used(name, tmp_path):
    images, files, at = USED[name]
    build(tmp_path, images, files)
    items = list_examples(tmp_path / at, {})
    assert sides(items) == [(n, "train") for n in TRAIN] + [(n, "test") for n in TEST]
    assert len({(int(item.path[-5]) % 2, item.label) for item in items}) == 2
    assert not any(item.split for item in list_examples(tmp_path / at, {}, resplit=True))


@pytest.mark.parametrize("name", NONE)
def test_there_is_no_split(name, tmp_path):
    images, files, at = NONE[name]
    build(tmp_path, images, files)
    assert list_examples(tmp_path / at, {}) == list_examples(tmp_path / at, {}, resplit=True)


@pytest.mark.parametrize("name", REFUSED)
def test_the_data_are_refused_unless_split_anew(name, tmp_path):
    images, files, at, cause = REFUSED[name]
    build(tmp_path, images, files)
    with pytest.raises(UserError, match=cause):
        list_examples(tmp_path / at, {})
    assert not any(item.split for item in list_examples(tmp_path / at, {}, resplit=True))


def test_tasks_beside_class_folders_are_used_in_their_order(tmp_path):
    build(tmp_path, CLASSES, {"l.csv": lines(CLASSES + ",{w},{s}", header="path,task,split")})
    found = [f"{item.path[-5]},{item.label},{item.task},{item.split}" for item in list_examples(tmp_path, {})]
    assert found == lines("{n},{c},{w},{s}").split()


def test_images_on_neither_side_are_left_out(tmp_path, capsys):
    build(tmp_path, CLASSES, both("{}.txt", CLASSES) | {"dog/7.jpg": ""})
    assert [n for n, _ in sides(list_examples(tmp_path, {}))] == list(ALL)
    assert "Skipping 1 image that" in capsys.readouterr().err


def test_a_list_that_contradicts_the_folders_is_refused(tmp_path):
    build(tmp_path, "{s}/" + CLASSES, {"l.csv": lines("{s}/" + CLASSES + ",test", header="path,split")})
    with pytest.raises(UserError, match=r"l\.csv has .* in test"):
        list_examples(tmp_path, {})
