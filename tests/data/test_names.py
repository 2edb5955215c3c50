"""Other data under a built-in benchmark have their own name."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import Finished, write_idx

import mindgap
from mindgap.config.composer import Composer
from mindgap.run.plan import Planner
from mindgap.store.benchmark_name import name_after_data

RNG = np.random.default_rng(0)
CLOTHES = [(RNG.integers(0, 256, (count, 28, 28)), np.arange(count) % 10) for count in (100, 20)]


def benchmark_of(*overrides):
    return Planner().plan(Composer().resolve_config(Finished.small(*overrides))).description["benchmark"]


@pytest.mark.parametrize("path", ["sets", "sets/FashionMNIST", "sets/FashionMNIST/raw"])
def test_the_name_is_that_of_the_data_sets_folder(path):
    write_idx(Path("sets/FashionMNIST/raw"), *CLOTHES)
    assert benchmark_of(f"data.path={path}") == "rotated_FashionMNIST"


def test_mnist_itself_keeps_its_name(full_data):
    assert benchmark_of("benchmark=split_mnist", f"data.path={full_data}/MNIST") == "split_mnist"


@pytest.mark.parametrize(
    ("benchmark", "source", "examples", "path", "name"),
    [
        ("cifar100_lite", "cifar100", 900, "/d/birds/cifar-100-python.tar.gz", "birds_lite"),
        ("cifar100_lite", "cifar100", 60_000, "/d/copy", "cifar100_lite"),
        ("clrs", "clrs", 900, "C:\\my fields", "my-fields"),
        ("mini_imagenet", "mini_imagenet", 900, "/d/a_sample", "a_sample_data"),
        ("folder", "folder", 900, "/d/photos", "folder"),
    ],
)
def test_names_under_other_benchmarks(benchmark, source, examples, path, name):
    run = {"benchmark": benchmark, "rows": examples, "config": {"benchmark": {"source": source}}}
    assert name_after_data(run, path) == name


def test_a_stored_run_gets_the_name_too_and_is_reused(train, capsys):
    write_idx(Path("fashion"), *CLOTHES)
    line = "benchmark=split_mnist", "data.path=fashion", "steps=2"
    run = train(*line)
    assert "joint on split_fashion" in capsys.readouterr().out
    for file in (run.folder / "run.json", run.folder / "summary.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"benchmark": "split_mnist"}))
    assert train(*line, folder=run.folder).summary["id"] == run.summary["id"]
    assert "joint on split_fashion" in capsys.readouterr().out
    assert set(mindgap.report_tables(run.folder)["summary"]["benchmark"]) == {"split_fashion"}
