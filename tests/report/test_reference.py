"""The published sweeps are small, still open, and give the figures that stand beside them."""

import tarfile

import pandas as pd
import pytest
from helpers import ROOT

from mindgap import report_tables
from mindgap.metrics.accuracy import all_metrics
from mindgap.report.runs import find_runs

REFERENCE = ROOT / "multirun" / "reference"
METRICS = ["final_acc", "stability_gap", "worst_drop", "wc_acc"]
BASELINES = {"steady_ablation": "steady lr=1", "aar_mnist": "er lr=0.1"}
SWEEPS = sorted(path.name for path in REFERENCE.iterdir() if path.is_dir())
QUICK = ("aar_cifar100", "steady")


def test_size():
    assert sum(path.stat().st_size for path in REFERENCE.rglob("*") if path.is_file()) < 5_000_000


@pytest.mark.parametrize(
    "sweep", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SWEEPS]
)
def test_stored_runs_give_the_published_metrics(sweep, tmp_path):
    with tarfile.open(REFERENCE / sweep / "runs.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    tables = report_tables(tmp_path / sweep, baseline=BASELINES.get(sweep))
    published, reported = pd.read_csv(REFERENCE / sweep / "runs.csv"), tables["runs"]
    assert (
        reported[["run", "readout", "status"]].values.tolist()
        == published[["run", "readout", "status"]].values.tolist()
    )
    assert reported[METRICS].to_numpy(float) == pytest.approx(published[METRICS].to_numpy(), rel=1e-5, nan_ok=True)
    assert not reported["setting"].str.contains("Before version").any()  # an old fault's note is no label
    for name, frame in tables.items():
        assert set(frame) >= set(pd.read_csv(REFERENCE / sweep / f"{name}.csv"))
    assert set(tables) == {path.stem for path in (REFERENCE / sweep).glob("*.csv")}
    for run in (run for run in find_runs([tmp_path / sweep]) if run.status == "complete"):
        from_history = all_metrics(run.curves[run.summary["readout"]])
        assert run.summary["metrics"]["transient_drop"] == from_history["transient_drop"] is not None
        assert [from_history[name] for name in METRICS] == pytest.approx(
            [run.summary["metrics"][name] for name in METRICS]
        )
