"""Update pretrained models with and without the protections, for the manual's results on pretrained models.

    python benchmarks/pretrained.py PLAN.csv RESULTS.csv

This runs each line of the plan that the results lack, and prints the means. A results file can serve as a plan, so
`python benchmarks/pretrained.py benchmarks/results/pretrained.csv mine.csv` repeats everything.
$MINDGAP_DATA has to hold PACS/ (with a folder for each domain) and banking_data/ (with train.csv and test.csv).
"""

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
from pretrained_loops import BankingExperiment, VitLoraExperiment
from pretrained_pacs import PacsExperiment, bf16_autocast

from mindgap.loops.evaluation.batches import read_batch
from mindgap.loops.evaluation.outputs import extract_scores
from mindgap.models.eval_mode import eval_mode
from mindgap.support.process import keep_freed_memory

# Each has lists of `old_test_batches` and `new_test_batches`, and a method `update` that trains on the new task.
EXPERIMENTS = {"pacs": PacsExperiment, "banking": BankingExperiment, "vit_lora": VitLoraExperiment}

PLAN_COLUMNS = [
    "task",  # a key of EXPERIMENTS
    "shift",  # which new data the model learns
    "rows",  # the split to evaluate on: validation or test
    "method",  # a name for the settings
    "settings",
    "steps",
    "seed",
    "looks",  # a key of EVALUATION_SCHEDULES
]
# The live network is the one that is trained. The served one is its moving average, if the method has one.
NETWORKS = ("live", "served")
SCORES = [
    "drop",  # the worst drop in the old task's accuracy
    "transient",  # how much of that drop has recovered by the end
    "old",  # the final accuracy on the old task
    "new",  # the final accuracy on the new task
    "flips",  # the percentage of old test examples that were right before the update, and are wrong after it
]
SCORE_COLUMNS = [f"{score}_{network}" for network in NETWORKS for score in SCORES]
RESULT_COLUMNS = ["before", *SCORE_COLUMNS, "move_percent", "seconds", "peak_mb"]

# Whether to evaluate after a step, out of so many. The last step is always evaluated.
EVALUATION_SCHEDULES = {
    "dense": lambda step, steps: step <= 20 or step % 5 == 0,
    "sparse": lambda step, steps: step in (steps // 8, steps // 4, steps // 2),
    "end": lambda step, steps: False,
}


def correct_predictions(model, batches):
    """Return a boolean tensor that says, for each example in the batches, whether the model predicts its label."""
    is_correct = []
    with eval_mode(model), bf16_autocast():
        for raw_batch in batches:
            batch = read_batch(raw_batch, model)
            is_correct.append(extract_scores(batch.run_model(model)).argmax(dim=1) == batch.labels)
    return torch.cat(is_correct)


def percent_true(mask):
    """Return the percentage of a boolean tensor's entries that are true."""
    return 100 * mask.double().mean().item()


class UpdateRecorder:
    """Evaluates the old task during an update and the new task at its end, and times the training in between.

    Attributes:
        scores: The values of the `SCORE_COLUMNS`, once the update is over.
        was_correct: For each old test example, whether the model was right before the update.
        seconds: The CPU time of training, without the evaluations.
        largest_move_percent: The largest move of the outputs that the step limit has measured.
    """

    def __init__(self, experiment, steps, schedule):
        self.experiment = experiment
        self.steps = steps
        self.schedule = schedule
        self.drops = {network: [] for network in NETWORKS}
        self.scores = {}
        self.seconds = 0.0
        self.largest_move_percent = 0.0

    def on_step(self, step, live, served, **logged):
        """Evaluate both networks if that is due. Call this with step 0 before training, and after every update."""
        self.largest_move_percent = max(self.largest_move_percent, 100 * logged.get("train/move", 0.0))
        if step == 0:
            self.was_correct = correct_predictions(live, self.experiment.old_test_batches)
        else:
            self.seconds += time.process_time() - self.training_resumed_at
            if step == self.steps or EVALUATION_SCHEDULES[self.schedule](step, self.steps):
                self._evaluate("live", live, step)
                if served is not None:
                    self._evaluate("served", served, step)
        self.training_resumed_at = time.process_time()

    def _evaluate(self, name, network, step):
        """Record the network's accuracy drop on the old task, and after the last step, all of its scores."""
        is_correct = correct_predictions(network, self.experiment.old_test_batches)
        drops = self.drops[name]
        drops.append(percent_true(self.was_correct) - percent_true(is_correct))
        if step != self.steps:
            return
        self.scores[f"old_{name}"] = percent_true(is_correct)
        self.scores[f"new_{name}"] = percent_true(correct_predictions(network, self.experiment.new_test_batches))
        self.scores[f"flips_{name}"] = percent_true(self.was_correct & ~is_correct)
        if self.schedule != "end":
            self.scores[f"drop_{name}"] = max(drops)
            self.scores[f"transient_{name}"] = max(0, *drops) - max(0, drops[-1])


def load_experiment(planned_run):
    """Return the experiment for a line of the plan. The first time, this trains its deployed model and caches it."""
    return EXPERIMENTS[planned_run["task"]](planned_run["shift"], planned_run["rows"])


def run_update(planned_run, results_path):
    """Carry out one line of the plan, and append its results to the file."""
    experiment = load_experiment(planned_run)
    steps = int(planned_run["steps"])
    recorder = UpdateRecorder(experiment, steps, planned_run["looks"])
    experiment.update(planned_run["settings"].split(), steps, int(planned_run["seed"]), recorder.on_step)
    results = recorder.scores | {
        "before": percent_true(recorder.was_correct),
        "move_percent": recorder.largest_move_percent,
        "seconds": recorder.seconds,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    with results_path.open("a", newline="") as file:
        writer = csv.DictWriter(file, PLAN_COLUMNS + RESULT_COLUMNS, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(planned_run | {column: round(value, 2) for column, value in results.items()})


def read_runs(path):
    """Return the `PLAN_COLUMNS` of each line of a plan or a results file. A missing file has no lines."""
    rows = csv.DictReader(path.read_text().splitlines()) if path.exists() else []
    return [{column: row[column] for column in PLAN_COLUMNS} for row in rows]


def call_in_forked_process(function, *arguments):
    """Call the function in a new process, and wait for it to end."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


def mean_results(results_path):
    """Return the means over seeds and shifts. Drops come only from the runs that evaluated during the update."""
    groups = pd.read_csv(results_path).groupby(["task", "rows", "steps", "method", "settings"])
    return groups[RESULT_COLUMNS].mean().assign(runs=groups.size(), runs_with_drops=groups["drop_live"].count())


def main(plan_path, results_path):
    """Try each planned run that has no results once, and print the means. The plan may be edited meanwhile."""
    keep_freed_memory()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    logging.disable(logging.INFO)
    attempted = []
    while True:
        skipped = read_runs(results_path) + attempted
        waiting = [planned_run for planned_run in read_runs(plan_path) if planned_run not in skipped]
        if not waiting:
            break
        next_run = waiting[0]
        attempted.append(next_run)
        # One process fills the cache and another makes the update, so that the peak memory is that of the update alone.
        call_in_forked_process(load_experiment, next_run)
        call_in_forked_process(run_update, next_run, results_path)
    print(mean_results(results_path).round(2).to_string())


if __name__ == "__main__":
    main(plan_path=Path(sys.argv[1]), results_path=Path(sys.argv[2]))
