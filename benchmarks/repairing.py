"""Run `mindgap update` on three new domains of PACS, and repair each update with both methods.

Each domain's images are split once: 45% are for training, and 20% are the runs' test examples. No run sees the rest. A
third of those are the validation split, for choosing settings, and two thirds are the fresh split, for the results.
Updates that already have a result are skipped.
"""

import argparse
import contextlib
import io
import json
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import mindgap
from mindgap.cli.main import run_command

# For each new domain, the two domains that the deployed model knows.
KNOWN_DOMAINS = {
    "sketch": ("photo", "art_painting"),
    "cartoon": ("photo", "art_painting"),
    "art_painting": ("cartoon", "sketch"),
}
REPORTED_SHIFTS = ["cartoon", "art_painting"]  # The repair's settings were chosen on the sketches.
SPLIT_FRACTIONS = {"train": 0.45, "test": 0.2, "validation": 0.35 / 3, "fresh": 0.7 / 3}
COMMON_OVERRIDES = [
    "benchmark=folder",
    "logger=none",
    "batch_size=16",
    "replay_size=16",
    "eval.dense=0",
    "eval.every=1000",
]
FIRST_RUN_OVERRIDES = [
    "model=timm/resnet18.a1_in1k",
    "model.input_size=64",
    "benchmark.task_count=1",
    "strategy=finetune",
    "steps=300",
    "optimizer=adamw",
    "lr=0.001",
    "schedule=warmup_cooldown",
]
METHODS = ["strategy=steady", "strategy=er optimizer=adamw lr=0.001 schedule=warmup_cooldown"]
REPAIR_METHODS = ("distill", "blend")
BAD_INPUT_EXIT_CODE = 2


def list_images(pacs: Path, domains: tuple[str, ...]) -> pd.DataFrame:
    """Return a table with the path, the label and the split of every image of these domains."""
    tables = []
    for domain in domains:
        files = sorted((pacs / domain).glob("*/*"))
        splits = np.random.default_rng(0).choice(list(SPLIT_FRACTIONS), len(files), p=list(SPLIT_FRACTIONS.values()))
        tables.append(pd.DataFrame({"path": files, "label": [file.parent.name for file in files], "split": splits}))
    return pd.concat(tables)


def write_image_list(images: pd.DataFrame, path: Path) -> Path:
    """Write the training and test images, which are all that a run may see, to a CSV file, and return its path."""
    images[images["split"].isin(["train", "test"])].to_csv(path, index=False)
    return path


def run_mindgap(*arguments: object) -> int:
    """Run a mindgap command in this process without its output, and return its exit code. Raise on bad input."""
    with contextlib.redirect_stdout(io.StringIO()):
        exit_code = run_command(list(map(str, arguments)))
    assert exit_code != BAD_INPUT_EXIT_CODE, arguments
    return exit_code


def predictions_of(run: Path, images: pd.DataFrame) -> pd.DataFrame:
    """Return a table of each image's label and the class that the run's model predicts for it."""
    predictions = mindgap.load(run).predict(images["path"].tolist())
    return pd.DataFrame({"label": images["label"].tolist(), "prediction": predictions})


def train_deployed_model(old_images: pd.DataFrame, name: str, out: Path) -> Path:
    """Train a model on the old domains, adopt it as a deployed model, and return the folder of the adopting run."""
    first_run = out / f"first_{name}"
    adopting_run = out / f"adopted_{name}"
    data = f"data.path={write_image_list(old_images, first_run.with_suffix('.csv'))}"
    run_mindgap("train", *COMMON_OVERRIDES, data, *FIRST_RUN_OVERRIDES, f"hydra.run.dir={first_run}")
    run_mindgap("train", *COMMON_OVERRIDES, data, f"init={first_run}", "steps=0", f"hydra.run.dir={adopting_run}")
    return adopting_run


class UpdateScorer:
    """Compares updates with the deployed model, on old and new images that no run has seen."""

    def __init__(self, deployed_run: Path, old_images: pd.DataFrame, new_images: pd.DataFrame) -> None:
        self.old_images = old_images
        self.new_images = new_images
        self.old_predictions = predictions_of(deployed_run, old_images)
        self.new_accuracy_before = self.new_accuracy(deployed_run)

    def score_repair(self, run: Path, method: str) -> dict[str, object]:
        """Repair an update, and return its columns of the results.

        The `new_` columns are accuracies on the new domain, before the update and after the repair. `holds` says
        whether the default limits hold again on the old images. If no repair passes, the old model stays deployed.
        """
        repaired = Path(f"{run} {method}")
        started = time.process_time()
        passes = run_mindgap("repair", run, "--out", repaired, "--method", method) == 0
        scores = {"seconds": time.process_time() - started, "passes": passes, "new_before": self.new_accuracy_before}
        if not passes:
            return scores | {"new_after": self.new_accuracy_before}
        description = json.loads((repaired / "summary.json").read_text())["repair"]
        verdict = mindgap.compare(self.old_predictions, predictions_of(repaired, self.old_images))
        return scores | {
            "new_after": self.new_accuracy(repaired),
            "distilled": description["distilled"],
            "share": description["share"],
            "flips": verdict.details["limits"]["max_flips"]["value"],
            "drop": verdict.details["limits"]["max_drop"]["value"],
            "holds": verdict.passed,
        }

    def new_accuracy(self, run: Path) -> float:
        """Return the run's accuracy on the new domain, in percent."""
        table = predictions_of(run, self.new_images)
        return 100 * (table["label"] == table["prediction"]).mean()


def run_shift(shift: str, pacs: Path, out: Path, split: str, seeds: list[int], methods: list[str]) -> None:
    """Update a model on the domain `shift` with each seed and method, and write each result to a JSON file."""
    old_images = list_images(pacs, KNOWN_DOMAINS[shift])
    new_images = list_images(pacs, (shift,))
    deployed_run = train_deployed_model(old_images, KNOWN_DOMAINS[shift][0], out)
    scorer = UpdateScorer(
        deployed_run, old_images[old_images["split"] == split], new_images[new_images["split"] == split]
    )
    for seed, method in product(seeds, methods):
        run = out / f"{shift} {seed} {method}"
        result_file = Path(f"{run} {split}.json")
        if result_file.exists():
            continue
        new_data = write_image_list(new_images, out / f"{shift}.csv")
        run_mindgap("update", deployed_run, new_data, "--out", run, "steps=60", f"seed={seed}", *method.split())
        update = {"shift": shift, "seed": seed, "method": method, "new_unrepaired": scorer.new_accuracy(run)}
        results = [update | {"repair": repair} | scorer.score_repair(run, repair) for repair in REPAIR_METHODS]
        result_file.write_text(json.dumps(results))
        print(result_file.read_text(), flush=True)


def main() -> None:
    """Run the chosen shifts, and collect all results in one CSV file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path, help="the PACS data set, with a folder for each domain")
    parser.add_argument("out", type=Path, help="the folder for the runs, and for fresh.csv with the results")
    parser.add_argument("--rows", choices=["fresh", "validation"], default="fresh", help="the split to evaluate on")
    parser.add_argument("--shifts", nargs="+", default=REPORTED_SHIFTS, help="the new domains")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", default=METHODS, help="each is a quoted list of overrides")
    options = parser.parse_args()

    out = options.out.absolute()
    out.mkdir(exist_ok=True)
    for shift in options.shifts:
        run_shift(shift, options.pacs.absolute(), out, options.rows, options.seeds, options.methods)
    results = pd.concat(pd.read_json(path) for path in sorted(out.glob(f"* {options.rows}.json")))
    results.round(3).to_csv(out / f"{options.rows}.csv", index=False)


if __name__ == "__main__":
    main()
