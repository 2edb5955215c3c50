import json
import re
import struct
from pathlib import Path

from helpers import PLUGINS, Finished
from wandb.proto.wandb_internal_pb2 import Record

from mindgap.cli.main import run_command

BLOCK = 32768


def read_back(folder):
    """The config, history and summary of the one offline run in a folder. Its file is a LevelDB log of records."""
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    content, position, pending, records = path.read_bytes(), 7, b"", []
    while position < len(content):
        if BLOCK - position % BLOCK < 7:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending, position = pending + content[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            records.append(Record.FromString(pending))
            pending = b""

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    run = next(record.run for record in records if record.HasField("run"))
    history = [values(record.history.item) for record in records if record.HasField("history")]
    summary = values(item for record in records for item in record.summary.update)
    return run, values(run.config.update), history, summary


def plotted_keys(panel):
    """(where W&B looks for it, key) for everything that a panel shows."""
    axes = [getattr(panel, "x", None), getattr(panel, "y", None), getattr(panel, "media_keys", None)]
    axes += [column.metric for column in getattr(panel, "columns", None) or []]
    for key in (key for axis in axes if axis for key in (axis if isinstance(axis, list) else [axis])):
        yield type(key).__name__, getattr(key, "name", key)


def test_offline_run_holds_the_results_and_every_key_of_the_dashboard(capsys):
    options = "strategy=aar", "precondition=lpr", "tasks=4"
    assert run_command(["train", *Finished.small(*options, "logger=wandb", "probes=all"), "hydra.run.dir=run"]) == 0
    assert capsys.readouterr().err.count("wandb sync") == 1
    run, (_, config, history, summary) = Finished("run"), read_back("run")
    logged = {row["_step"]: row["acc/task_1"] for row in history if "acc/task_1" in row}
    assert logged == {row.step: 100 * row.correct / row.total for row in run.history if row.eval_task == 1}
    assert (config["strategy"], config["omega"], summary["worst_drop"]) == ("aar", 0.01, run.metrics["worst_drop"])

    from mindgap.report.workspace import build_workspace

    in_history = {key for row in history for key in row} | {"Step"}
    places = {"Config": config, "SummaryMetric": summary, "str": in_history, "Metric": in_history}
    panels = [panel for section in build_workspace("team", "project").sections for panel in section.panels]
    keys = [key for panel in panels for key in plotted_keys(panel)]
    assert len(keys) > 20
    assert [key for place, key in keys if key not in places[place]] == []
    for pattern in filter(None, (getattr(panel, "metric_regex", None) for panel in panels)):
        assert any(re.fullmatch(pattern, key) for key in in_history)

    assert run_command(["train", *Finished.small(*options), "hydra.run.dir=quiet"]) == 0
    assert run.same_weights(Finished("quiet"))


def test_sweep_gives_one_run_per_job_even_after_a_resume(monkeypatch):
    monkeypatch.setenv("FAULT", "raise 15 1")
    overrides = Finished.small(*PLUGINS, "loss=faulty", "logger=wandb", "seed=0,1", "hydra.launcher.n_jobs=1")
    overrides.append("eval.dense=12")
    assert [run_command(["train", "-m", *overrides, "hydra.sweep.dir=grid"]) for _ in range(2)] == [1, 0]
    runs = [read_back(folder) for folder in sorted(Path("grid/rotated_mnist").iterdir())]
    assert [(run.run_group, config["seed"]) for run, config, _, _ in runs] == [("grid", 0), ("grid", 1)]
    assert runs[0][0].run_id != runs[1][0].run_id
    for _, _, history, _ in runs:
        assert [row["_step"] for row in history if "acc/mean" in row] == list(range(12, 25))


def test_a_failure_does_not_stop_the_run(train, monkeypatch, capsys):
    monkeypatch.setattr("wandb.Run.log", lambda *_, **__: 1 / 0)
    assert train("logger=wandb").summary["status"] == "complete"
    assert capsys.readouterr().err.count("W&B failed") == 1


def test_dashboard_command(refusal, capsys):
    assert "MINDGAP_OFFLINE" in refusal("dashboard")
    assert run_command(["dashboard", "--dry-run", "--tasks", "2"]) == 0
    assert "Accuracy per task: 4 panels" in capsys.readouterr().out
