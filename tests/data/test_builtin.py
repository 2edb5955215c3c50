"""The papers' data sets, on files written in their real formats."""

import hashlib
import http.server
import io
import pickle
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import RunsCode, write_idx, write_images
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100, MNIST, FashionMNIST

from mindgap import UserError
from mindgap.data.download import ATTEMPTS
from mindgap.data.sources import load_dataset
from mindgap.data.tasks import cut_into_tasks

RNG = np.random.default_rng(0)
IDX = [(RNG.integers(0, 256, (count, 28, 28)), np.arange(count) % 10) for count in (30, 10)]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server in place of MNIST's mirrors. Gives its folder and the requests it has had."""
    folder, requests = tmp_path / "served", []
    write_idx(folder, *IDX, zipped=True)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append((self.command, self.path))

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(
        MNIST, "resources", [(f.name, hashlib.md5(f.read_bytes()).hexdigest()) for f in folder.iterdir()]
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MINDGAP_OFFLINE", "0")
    yield folder, requests
    server.shutdown()
    server.server_close()


def test_two_jobs_download_once(mirror, tmp_path, capsys):
    with ThreadPoolExecutor(2) as pool:
        for dataset in pool.map(lambda _: load_dataset("mnist", tmp_path / "root"), range(2)):
            assert np.array_equal(dataset.inputs[:30, 0], IDX[0][0])
    assert capsys.readouterr().err.count("Downloading") == 4


@pytest.mark.parametrize("damage", [lambda content: content[:-20], lambda _: b"<html>Log in</html>"])
def test_bad_download_is_not_kept(damage, mirror, tmp_path):
    served = mirror[0] / "train-images-idx3-ubyte.gz"
    served.write_bytes(damage(served.read_bytes()))
    with pytest.raises(UserError, match="cut short or is another file"):
        load_dataset("mnist", tmp_path / "root")
    assert not list((tmp_path / "root").rglob("*train-images*gz"))


def test_offline_asks_no_server(mirror, tmp_path, monkeypatch):
    monkeypatch.setenv("MINDGAP_OFFLINE", "1")
    sample = load_dataset("mnist", tmp_path / "root")
    assert (mirror[1], np.bincount(sample.labels[sample.is_test]).tolist()) == ([], [100] * 10)


def test_mnist_layouts_agree_and_damage_is_named(tmp_path):
    write_idx(tmp_path / "a" / "MNIST" / "raw", *IDX)
    write_idx(tmp_path / "b", *IDX, zipped=True)
    assert (
        load_dataset("mnist", tmp_path / "a").fingerprint()
        == load_dataset("mnist", tmp_path, tmp_path / "b").fingerprint()
    )
    (tmp_path / "b" / "t10k-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b")
    with pytest.raises(UserError, match=r"t10k-images-idx3-ubyte\.gz is damaged"):
        load_dataset("mnist", tmp_path / "b")
    write_idx(tmp_path / "c", (IDX[0][0], IDX[0][1][:-1]), IDX[1])
    with pytest.raises(UserError, match=r"30 images, but .* 29 labels"):
        load_dataset("mnist", tmp_path / "c")


def test_idx_labels_that_start_at_one(tmp_path):
    write_idx(tmp_path / "letters", *((images, labels + 1) for images, labels in IDX))
    letters = load_dataset("mnist", tmp_path, tmp_path / "letters")
    assert letters.classes == [str(number) for number in range(1, 11)]
    assert [int(letters.classes[label]) for label in letters.labels] == [1 + n % 10 for n in range(40)]


def cifar_files():
    split = {b"data": RNG.integers(0, 256, (6, 3072), dtype=np.uint8), b"fine_labels": [0, 1, 2] * 2}
    contents = {"train": split, "test": split, "meta": {b"fine_label_names": [b"ant", b"bee", b"cow"]}}
    return split[b"data"], {name: pickle.dumps(content, protocol=2) for name, content in contents.items()}


def write_archive(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def test_cifar_as_folder_and_archive(tmp_path):
    pixels, files = cifar_files()
    write_archive(tmp_path / "cifar-100-python.tar.gz", {f"cifar-100-python/{name}": c for name, c in files.items()})
    packed = load_dataset("cifar100", tmp_path)
    assert (packed.classes, packed.inputs[1, 2, 0, 5]) == (["ant", "bee", "cow"], pixels[1, 2053])
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert load_dataset("cifar100", tmp_path, tmp_path).fingerprint() == packed.fingerprint()


def test_code_and_escapes_are_refused(tmp_path):
    files = cifar_files()[1]
    for extra, cause in (
        ({"meta": pickle.dumps(RunsCode())}, "would run"),
        ({"meta": pickle.dumps({"fine_label_names": threading.Thread})}, r"would run .*threading\.Thread"),
        ({"../x": b""}, "points outside"),
    ):
        write_archive(tmp_path / "cifar-100-python.tar.gz", files | extra)
        with pytest.raises(UserError, match=cause):
            load_dataset("cifar100", tmp_path)
    assert not (tmp_path / "it ran").exists()


def test_mini_imagenet_layouts_agree(tmp_path):
    names = {"train": ["n01", "n04"], "val": ["n03"], "test": ["n02"]}
    write_images(tmp_path / "c", [name for group in names.values() for name in group], count=6, size=84)
    (tmp_path / "a").mkdir()
    (tmp_path / "b" / "images").mkdir(parents=True)
    for split, group in names.items():
        files = [file for name in group for file in sorted((tmp_path / "c" / name).iterdir())]
        content = {"image_data": np.stack([Image.open(file) for file in files])}
        content["class_dict"] = {name: list(range(6 * i, 6 * i + 6)) for i, name in enumerate(group)}
        (tmp_path / "a" / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl").write_bytes(
            pickle.dumps(content, protocol=5 if split == "test" else 4)
        )
        for file in files:
            (tmp_path / "b" / "images" / f"{file.parent.name}{file.name}").write_bytes(file.read_bytes())
        lines = [f"{file.parent.name}{file.name},{file.parent.name}\n" for file in files]
        (tmp_path / "b" / f"{split}.csv").write_text("filename,label\n" + "".join(lines))
    sets = [load_dataset("mini_imagenet", tmp_path, tmp_path / layout) for layout in "abc"]
    assert len({dataset.fingerprint() for dataset in sets}) == 1
    assert (sets[0].inputs.shape, sets[0].labels[sets[0].is_test].tolist()) == ((24, 3, 84, 84), [0, 1, 2, 3])


def test_clrs_with_and_without_lists(tmp_path):
    root = write_images(tmp_path / "CLRS", ["airport", "beach", "forest", "river"], count=4, size=256, suffix="tif")
    plain = load_dataset("clrs", tmp_path)
    assert (plain.inputs.shape, int(plain.is_test.sum())) == ((16, 3, 128, 128), 4)
    lists = {
        "train_task1": (["river", "airport"], "01"),
        "train_task2": (["beach", "forest"], "01"),
        "test": (plain.classes, "23"),
    }
    (root / "label/NC/run1").mkdir(parents=True)
    for name, (classes, numbers) in lists.items():
        lines = [f"CLRS\\{c}\\{n}.tif\t{plain.classes.index(c)}\r\n" for c in classes for n in numbers]
        (root / f"label/NC/run1/{name}.txt").write_text("".join(lines))
    listed = load_dataset("clrs", tmp_path)
    first = cut_into_tasks(listed, "given").tasks[0]
    assert listed.labels[first.train].tolist() == listed.labels[first.test].tolist() == [0, 0, 3, 3]
    inner = tmp_path / "CLRS" / "images"
    inner.mkdir()
    for name in plain.classes:
        (root / name).rename(inner / name)
    assert load_dataset("clrs", tmp_path, inner).fingerprint() == listed.fingerprint()


def test_pooling_mini_imagenets_splits_is_announced(tmp_path, capsys):
    write_images(tmp_path / "mini", ["train/n01", "train/n02", "val/n01", "val/n02"], count=3)
    assert load_dataset("mini_imagenet", tmp_path, tmp_path / "mini").is_test.sum() == 2
    assert "train and val are pooled" in capsys.readouterr().err


@pytest.mark.parametrize(("ranges", "part"), [(True, 2), (True, 8), (False, 2)])
def test_a_cut_download_resumes(ranges, part, tmp_path, monkeypatch):
    """The server hangs up after each `part` of the file. One that knows no ranges does so only once."""
    pixels, files = cifar_files()
    write_archive(tmp_path / "served", files)
    content, starts = (tmp_path / "served").read_bytes(), []
    piece = len(content) // part + 1

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            starts.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]) * ranges)
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            self.wfile.write(content[start : start + piece] if ranges or len(starts) == 1 else content)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/cifar")
        monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(content).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("MINDGAP_OFFLINE", "0")
        if part > ATTEMPTS:
            with pytest.raises(UserError, match="Run again to resume"):
                load_dataset("cifar100", tmp_path / "root")
        assert np.array_equal(load_dataset("cifar100", tmp_path / "root").inputs[:6].reshape(6, -1), pixels)
        server.shutdown()
    assert starts == [number * piece * ranges for number in range(part)]


def test_cifar10_is_read_as_torchvision_reads_it(tmp_path, monkeypatch):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        batch = {"data": RNG.integers(0, 256, (10, 3072), np.uint8), "labels": RNG.permutation(10).tolist()}
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)

    dataset = load_dataset("cifar10", tmp_path)
    for is_test in (False, True):
        theirs = CIFAR10(tmp_path, train=not is_test)
        assert np.array_equal(dataset.inputs[dataset.is_test == is_test].transpose(0, 2, 3, 1), theirs.data)
        assert (dataset.labels[dataset.is_test == is_test].tolist(), dataset.classes) == (
            theirs.targets,
            theirs.classes,
        )
    (folder / "data_batch_4").unlink()
    with pytest.raises(UserError, match="lacks these files of CIFAR-10: data_batch_4"):
        load_dataset("cifar10", tmp_path)


def test_fashion_mnist_never_takes_the_files_of_mnist(tmp_path):
    write_idx(tmp_path, *IDX)
    write_idx(tmp_path / "MNIST" / "raw", *IDX)
    with pytest.raises(UserError, match="FashionMNIST is not in"):
        load_dataset("fashion_mnist", tmp_path)
    write_idx(tmp_path / "FashionMNIST" / "raw", *IDX[::-1])
    dataset = load_dataset("fashion_mnist", tmp_path)
    assert (dataset.is_test.sum(), dataset.classes) == (30, FashionMNIST.classes)


def test_tiny_imagenet_is_tested_on_val_as_published_or_sorted_by_class(tmp_path):
    folder = tmp_path / "tiny-imagenet-200"
    write_images(folder, ["train/n01/images", "train/n02/images", "test/images"], count=2, suffix="JPEG")
    (folder / "val/images").mkdir(parents=True)
    for name, shade in (("val_0.JPEG", 0), ("val_1.JPEG", 255)):
        Image.new("L", (64, 64), shade).save(folder / "val/images" / name)
    (folder / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\t9\t9\nval_1.JPEG\tn01\t0\t0\t9\t9\n")

    def shades_by_class():
        dataset = load_dataset("tiny_imagenet", tmp_path)
        assert dataset.inputs.shape == (6, 3, 64, 64)
        tested = np.flatnonzero(dataset.is_test)
        return {dataset.classes[dataset.labels[index]]: dataset.inputs[index].mean() for index in tested}

    assert shades_by_class() == {"n02": 0, "n01": 255}
    for name, label in (("val_0.JPEG", "n02"), ("val_1.JPEG", "n01")):
        (folder / "val" / label).mkdir()
        (folder / "val/images" / name).rename(folder / "val" / label / name)
    assert shades_by_class() == {"n02": 0, "n01": 255}
