"""Repair and blend fine-tuned Hugging Face models, and score the results on examples that chose nothing.

    python benchmarks/repairing_text.py DATA OUT smollm --seeds 0 1 2

The folder DATA holds `ag_news_csv/test.csv` and `banking_data/`. Each fine-tune and each repair is a process of its
own on one thread, whose CPU time and peak memory are recorded. Whatever OUT already holds is not made again.
The repair's settings were chosen on `distilgpt2` and `banking_tuning`.
"""

import argparse
import json
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

LANGUAGE_MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# In a fixed shuffle of Banking77's intents, the positions of the old ones and of the new ones.
INTENTS = {
    "banking_tuning": (range(10, 20), range(10)),
    "banking_10": (range(30, 40), range(20, 30)),
    "banking_67": (range(10, 77), range(10)),
}
# A language model's repair is compared with these blends, which ignore the limits and keep about 90% of the gain.
FIXED_BLENDS = {"blend_40": 0.4, "blend_50": 0.5}
# If a language model's repair narrowly fails, it is repeated with these limits, so that its forgetting can be measured.
LOOSE_LIMITS = {"max_drop": 2, "max_flips": 4}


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

    fine_tunes.train_deployed_classifier(data, base, INTENTS[setup])


def fine_tune(data: Path, folder: Path, base: str, setup: str, seed: int) -> None:
    """Make a setup's fine-tune, with its data."""
    import fine_tunes

    if setup in LANGUAGE_MODELS:
        fine_tunes.fine_tune_language_model(data, folder, setup, seed)
    else:
        fine_tunes.add_intents(data, folder, Path(base), INTENTS[setup], seed)


def prepare(data: Path, out: Path, setup: str, seed: int) -> tuple[str, Path, dict]:
    """Make a fine-tune unless it exists. Return the name of its base model, its folder and its cost."""
    base = LANGUAGE_MODELS.get(setup, str(out / f"{setup}_deployed"))
    if setup in INTENTS:
        run_once(out / f"{setup}_deployed.json", train_deployed_classifier, data, Path(base), setup)
    folder = out / f"{setup}_{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    return base, folder, run_once(folder / "fine_tune.json", fine_tune, data, folder, base, setup, seed)


def repair(base: str, folder: Path, name: str) -> dict:
    """Make the repair "blend", "distill" or "distill_loose", and return the verdict and what was chosen."""
    import mindgap

    old_data = folder / "old.jsonl"
    verdict = mindgap.repair(
        folder / "tuned",
        folder / name,
        base=base,
        old_data=old_data if old_data.exists() else None,
        new_data=folder / "new.jsonl",
        method=name.removesuffix("_loose"),
        **(LOOSE_LIMITS if name.endswith("_loose") else {}),
    )
    verdict.show()
    chosen = next((blend for blend in verdict.details["blends"] if blend["best"]), {})
    return {"verdict": verdict.verdict, "distilled": chosen.get("distilled"), "share": chosen.get("share")}


def save_blend(base: str, folder: Path, name: str) -> dict:
    """Save one of the `FIXED_BLENDS` of a language model and its fine-tune."""
    import torch
    import transformers

    old, tuned = (
        transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        for source in (base, folder / "tuned")
    )
    for old_weights, new_weights in zip(old.parameters(), tuned.parameters(), strict=True):
        old_weights.data.lerp_(new_weights.data, FIXED_BLENDS[name])
    old.save_pretrained(folder / name)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder / name)
    return {"share": FIXED_BLENDS[name]}


def score(base: str, folder: Path, model: str) -> dict:
    """Compare a model with the base model on the fresh examples.

    `forgetting` is the rise of the loss on news or the drop in accuracy on the old intents. `gain` is the fall of the
    loss on the new task or the accuracy on the new intents. `holds` says whether the default limits hold there.
    """
    import mindgap

    verdict = mindgap.compare(base, folder / model, folder / "fresh_old.jsonl", new_data=folder / "fresh_new.jsonl")
    details = verdict.details
    if loss := details["measures"].get("loss"):
        results = {"forgetting": loss["final_drop"], "gain": loss["before"][-1] - loss["final"][-1]}
    else:
        results = {"forgetting": details["limits"]["max_drop"]["value"], "gain": details["figures"]["new"][0]["after"]}
    return results | {"flips": details["limits"]["max_flips"]["value"], "holds": verdict.verdict != "FAILED"}


def run_seed(data: Path, out: Path, setup: str, seed: int) -> list[dict]:
    """Return a row of results for the fine-tune, and one for each repair or blend of it."""
    base, folder, cost = prepare(data, out, setup, seed)
    rows = []
    for model in ("tuned", "distill", *(["distill_loose", *FIXED_BLENDS] if setup in LANGUAGE_MODELS else ["blend"])):
        if model == "distill_loose" and (folder / "distill").exists():
            continue
        make_model = save_blend if model in FIXED_BLENDS else repair
        row = cost if model == "tuned" else run_once(folder / f"{model}.json", make_model, base, folder, model)
        scores = {}
        if (folder / model).exists():
            scores = run_once(folder / f"{model}_scores.json", score, base, folder, model)
        rows.append({"setup": setup, "seed": seed, "model": model} | scores | row)  # The cost is that of `row`.
        print(rows[-1], flush=True)
    return rows


def main() -> None:
    """Run the seeds of one setup, and write their results to OUT/SETUP.csv."""
    import pandas as pd

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the data sets")
    parser.add_argument("out", type=Path, help="the folder for the models and the results")
    parser.add_argument("setup", choices=[*LANGUAGE_MODELS, *INTENTS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()

    out = options.out.absolute()
    out.mkdir(exist_ok=True)
    rows = [row for seed in options.seeds for row in run_seed(options.data, out, options.setup, seed)]
    pd.DataFrame(rows).round(4).to_csv(out / f"{options.setup}.csv", index=False)


if __name__ == "__main__":
    main()
