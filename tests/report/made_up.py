"""Run folders whose curves are made up, so that every figure can be worked out by hand."""

import copy
from functools import cache
from pathlib import Path

import numpy as np

from mindgap.config.composer import Composer
from mindgap.data.timeline import Timeline
from mindgap.metrics.history import HistoryRow
from mindgap.store.predictions import Prediction
from mindgap.store.record import EvaluationResult, Record
from mindgap.store.summary import describe
from mindgap.support.files import write_json

_COMPOSER = Composer()


@cache
def _config(overrides):
    return _COMPOSER.resolve_config(overrides.split()).settings.config


def store(record, folder=None, **facts):
    folder = Path("runs") / (folder or str(len(list(Path("runs").glob("*")))))
    folder.mkdir(parents=True)
    record.write(folder)
    usual = {"seed": 0, "task_names": [], "classes": list("0123456789"), "fingerprints": {"data": "mnist"}}
    write_json(folder / "summary.json", record.summary(describe(**usual | facts)))
    return folder


def record_of(steps, accuracy, readouts=("head",), every=10**6, rows=10000, **state):
    """`accuracy(task in training, its steps so far, evaluated task, read-out)` gives percent."""
    timeline, record = Timeline(steps), Record(list(readouts), **state)
    for step in timeline.evaluation_steps(every, 10):
        task, done, _ = timeline.after(step)
        record.history += [
            HistoryRow(step, task, seen, readout, round(rows / 100 * accuracy(task, done, seen, readout)), rows)
            for seen in range(1, task + 1)
            for readout in readouts
        ]
    return record


def write_run(overrides, seed=0, gap=1.0, final=90.0, data="mnist", strategy=None, names=(), learns=True, **state):
    """Every task stays at `final`, but for a dip of `gap` + k points at the second step after switch k. A new task has
    half of that at its first step, unless the run never `learns`. A second read-out is one point lower."""
    config = copy.deepcopy(_config(overrides)) | {"seed": seed}
    task_count = config["tasks"] or config["benchmark"]["task_count"] or 20
    steps = config["steps"] if isinstance(config["steps"], list) else [config["steps"]] * task_count
    readouts = list(dict.fromkeys([*config["readouts"], "head"]))

    def accuracy(task, done, seen, readout):
        level = final / 2 if learns and done == 1 and seen == task else final
        return level - (gap + task - 1 if done == 2 else 0) - readouts.index(readout)

    benchmark = config["choices"]["benchmark"]
    return store(
        record_of(steps, accuracy, readouts, **state),
        strategy=strategy or config["choices"]["strategy"],
        benchmark=benchmark,
        seed=seed,
        steps=steps,
        config=config,
        task_names=list(names),
        explicit=sorted(override.partition("=")[0] for override in overrides.split()),
        rows=70000 if "mnist" in benchmark else {"clrs": 15000}.get(benchmark, 60000),
        fingerprints={"data": data},
    )


def write_own(name, config=None, seed=0, steps=(5, 5), accuracy=None, names=(), **options):
    """As a Watcher does."""
    record = record_of(steps, accuracy or (lambda task, done, *_: 92 if done == 2 else 95), **options)
    config = {**(config or {}), "seed": seed, "eval": {"every": 50, "dense": 10}}
    facts = {"steps": list(steps), "config": config, "task_names": list(names)}
    return store(record, strategy=name, benchmark="own_loop", seed=seed, **facts)


def write_update(folder, lineage, names, before, after, dip=0, **state):
    """An update, or without `lineage` an adopted model. Each task has 100 test rows, of which the first `before` were
    right and the last `after` are. The earlier tasks lose `dip` points at the second step, and twice that live."""
    steps = [0] * (len(names) - 1) + [5 if lineage else 0]

    def accuracy(_, done, seen, readout):
        return after[seen - 1] if done == 5 else before[seen - 1] - (done == 2) * dip * (1 + (readout == "head"))

    record, rows = record_of(steps, accuracy, ("ema", "head"), rows=100, **state), np.arange(100)
    was_right, is_right = [rows < count for count in before], [rows >= 100 - count for count in after]
    if lineage:
        record.history[:0] = [
            HistoryRow(0, len(names) - 1, len(names), name, before[-1], 100) for name in record.readouts
        ]
        for task, flags in ((len(names) - 1, was_right), (len(names), is_right)):
            answers = {key: [own.astype(int) for own in flags] for key in record.readouts}
            record.end_task(EvaluationResult(0, task, [np.ones(100, int)] * len(names), answers))
    record.predictions = [
        Prediction(task, str(row), "cat", *("cat" if flags[row] else "dog" for flags in both))
        for task, both in enumerate(zip(was_right, is_right, strict=True), start=1)
        for row in rows
    ]
    facts = {"id": folder, "steps": steps, "task_names": list(names)} | ({"lineage": lineage} if lineage else {})
    config = _config("strategy=steady")
    return store(record, folder, strategy="steady", benchmark="folder", config=config, **facts)
