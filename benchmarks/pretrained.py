"""Updates of pretrained models, with and without the protections: the figures of docs/pretrained.md.

    python benchmarks/pretrained.py PLAN.csv RESULTS.csv

runs each line of the plan that the results lack, and prints the means. A results file is its own plan, so
`python benchmarks/pretrained.py benchmarks/results/pretrained.csv mine.csv` repeats it all.
$MINDGAP_DATA has to hold PACS/ (a folder for each domain) and banking_data/ (train.csv and test.csv)."""

import csv
import logging
import multiprocessing
import resource
import sys
import time
from pathlib import Path

import lightning  # noqa: F401  # imported once, before the runs are forked
import pandas as pd
import timm  # noqa: F401
import torch
import transformers
from pretrained_loops import Banking, VitWithLora
from pretrained_pacs import Pacs, bf16

from mindgap.loops.evaluation.batches import read_batch
from mindgap.loops.evaluation.label_alignment import scores_of
from mindgap.models.eval_mode import eval_mode
from mindgap.support.process import keep_freed_memory

TASKS = {"pacs": Pacs, "banking": Banking, "vit_lora": VitWithLora}
PLAN = ["task", "shift", "rows", "method", "settings", "steps", "seed", "looks"]
SCORES = ["drop", "transient", "old", "new", "flips"]
RESULTS = [
    *PLAN,
    "before",
    *(f"{s}_{n}" for n in ("live", "served") for s in SCORES),
    "move_percent",
    "seconds",
    "peak_mb",
]
LOOKS = {
    "dense": lambda step, steps: step <= 20 or step % 5 == 0,
    "sparse": lambda step, steps: step in (steps // 8, steps // 4, steps // 2),
    "end": lambda step, steps: False,
}


def right(model, batches):
    with eval_mode(model), bf16():
        read = (read_batch(batch, model) for batch in batches)
        return torch.cat([scores_of(own.output_of(model)).argmax(dim=1) == own.labels for own in read])


def percent(marks):
    return 100 * marks.double().mean().item()


class Looks:
    """Scores the old task on the schedule and the new one at the end, and times what lies between."""

    def __init__(self, task, steps, schedule):
        self.task, self.steps, self.schedule = task, steps, schedule
        self.curves, self.result, self.seconds, self.move = {"live": [], "served": []}, {}, 0.0, 0.0

    def __call__(self, step, live, served, **logged):
        self.move = max(self.move, 100 * logged.get("train/move", 0.0))
        if not step:
            self.before = right(live, self.task.old)
        else:
            self.seconds += time.process_time() - self.resumed
            for name, network in (("live", live), ("served", served)):
                if network is not None and (step == self.steps or LOOKS[self.schedule](step, self.steps)):
                    self.score(name, network, step)
        self.resumed = time.process_time()

    def score(self, name, network, step):
        now, curve = right(network, self.task.old), self.curves[name]
        curve.append(percent(self.before) - percent(now))
        if step == self.steps:
            scores = {"old": percent(now), "new": percent(right(network, self.task.new))}
            scores["flips"] = percent(self.before & ~now)
            if self.schedule != "end":
                scores |= {"drop": max(curve), "transient": max(0, *curve) - max(0, curve[-1])}
            self.result |= {f"{key}_{name}": value for key, value in scores.items()}


def prepare(line):
    return TASKS[line["task"]](line["shift"], line["rows"])


def run(line, results):
    task = prepare(line)
    looks = Looks(task, int(line["steps"]), line["looks"])
    task.update(line["settings"].split(), int(line["steps"]), int(line["seed"]), looks)
    scores = looks.result | {"before": percent(looks.before), "move_percent": looks.move, "seconds": looks.seconds}
    scores["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with results.open("a", newline="") as file:
        writer = csv.DictWriter(file, RESULTS, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(line | {key: round(value, 2) for key, value in scores.items()})


def lines(path):
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return [{key: row[key] for key in PLAN} for row in rows]


def main(plan, results):
    keep_freed_memory()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    logging.disable(logging.INFO)
    tried = []
    while waiting := [line for line in lines(plan) if line not in lines(results) + tried]:
        tried.append(waiting[0])
        # Processes of their own, so that peak memory is this update's alone, without filling the cache.
        for work, arguments in ((prepare, [waiting[0]]), (run, [waiting[0], results])):
            process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
            process.start()
            process.join()
    print(means(results).round(2).to_string())


def means(results):
    """Over seeds and shifts. Drops count only the runs that looked during the update."""
    runs = pd.read_csv(results).groupby(["task", "rows", "steps", "method", "settings"])
    return runs[RESULTS[len(PLAN) :]].mean().assign(runs=runs.size(), runs_with_drops=runs["drop_live"].count())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
