import json

from mindgap.run import monitor
from mindgap.store.folder import RunFolder


def test_time_left_holds_while_a_worker_is_between_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(monitor.time, "monotonic", lambda: now)
    folders = [RunFolder(tmp_path / str(job)) for job in range(10)]
    for folder in folders[:2]:
        folder.path.mkdir()
        (folder / "progress.json").write_text(json.dumps({"seconds_left": 120}))
    watcher, now = monitor.Monitor(folders), 0
    assert watcher.status() == ("0/10 done, 2 running, 0 failed", ", about 10 min left")

    (folders[0] / "summary.json").touch()
    (folders[1] / "progress.json").write_text(json.dumps({"seconds_left": 0}))
    now = 120
    assert watcher.status() == ("1/10 done, 1 running, 0 failed", ", about 8 min left")
