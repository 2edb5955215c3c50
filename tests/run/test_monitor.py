import json

import pytest

from mindgap.run import monitor
from mindgap.store.folder import RunFolder
from mindgap.training.callbacks.progress import ProgressDisplay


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


def test_the_search_does_not_inflate_the_time_left(train, monkeypatch):
    """With a made-up clock, a step trains for 1 s, searches for 2 s, or evaluates a thousand examples in 1 s."""
    estimates = {}
    observe = ProgressDisplay.observe
    seconds = {"training": 0.0, "evaluation": 0.0}

    def observe_with_made_up_clock(display, step):
        seconds["training"] = float(step)
        if step:
            seconds["evaluation"] += display._test_examples_by_step.get(step, 2000) / 1000
        display.record.seconds.update(seconds)
        observe(display, step)
        if step > 1:
            estimates[step] = (display._estimate_seconds_left(step), sum(seconds.values()))

    monkeypatch.setattr(ProgressDisplay, "observe", observe_with_made_up_clock)
    train("benchmark=split_mnist", "strategy=finetune", "tasks=5", "steps=20", "eval.every=20", "eval.dense=0")
    estimate, spent = estimates[30]
    assert estimate == pytest.approx(sum(seconds.values()) - spent, rel=0.1)
