"""Repair fine-tuned Hugging Face models with both methods, and score the results on examples that chose nothing.

    python benchmarks/repairing_text.py DATA OUT smollm --seeds 0 1 2

The folder DATA holds `ag_news_csv/test.csv` and `banking_data/`. Each fine-tune and each repair is a process of its
own on one thread, whose CPU time and peak memory are recorded. Whatever OUT already holds is not made again.
"""

import json
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

LANGUAGE_MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
OLD_INTENT_COUNTS = {"banking_10": 10, "banking_67": 67}
METHODS = ("distill", "blend")


def measure(function: Callable, *arguments: object) -> dict:
    """Call a function on one thread, and return its dict of results with this process's CPU time and peak memory."""
    import torch

    torch.set_num_threads(1)
    results = function(*arguments) or {}
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return results | {"seconds": usage.ru_utime + usage.ru_stime, "megabytes": usage.ru_maxrss / 1024}


def run_once(record: Path, function: Callable, *arguments: object) -> dict:
    """Return the results of `measure` in a new process, or those that the file `record` already holds."""
    if not record.exists():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            record.write_text(json.dumps(pool.submit(measure, function, *arguments).result()))
    return json.loads(record.read_text())


def train_deployed_classifier(data: Path, base: Path, setup: str) -> None:
    """Train the classifier that a Banking77 setup starts from."""
    import fine_tunes

    fine_tunes.train_deployed_classifier(data, base, OLD_INTENT_COUNTS[setup])


def fine_tune(data: Path, folder: Path, base: str, setup: str, seed: int) -> None:
    """Make a setup's fine-tune, with its data."""
    import fine_tunes

    if setup in LANGUAGE_MODELS:
        fine_tunes.fine_tune_language_model(data, folder, setup, seed)
    else:
        fine_tunes.add_intents(data, folder, Path(base), OLD_INTENT_COUNTS[setup], seed)


def prepare(data: Path, out: Path, setup: str, seed: int) -> tuple[str, Path, dict]:
    """Make a fine-tune unless it exists. Return the name of its base model, its folder and its cost."""
    base = LANGUAGE_MODELS.get(setup, str(out / f"{setup}_deployed"))
    if setup in OLD_INTENT_COUNTS:
        run_once(out / f"{setup}_deployed.json", train_deployed_classifier, data, Path(base), setup)
    folder = out / f"{setup}_{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    return base, folder, run_once(folder / "fine_tune.json", fine_tune, data, folder, base, setup, seed)
