"""Fine-tuning a language model with no old data: what it forgets and learns, and what that costs.

    python benchmarks/language.py DATA results.csv smollm "plain" "stabilized" --seeds 0 1 2

DATA holds `ag_news_csv/test.csv` and `banking_data/`. A method is `plain`, `replay` or `stabilized`, with
settings such as `lr=1e-4`, `lora=8` or `rank=0`.
Each run has a process of its own, and those in the results are not repeated."""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import pandas as pd
import peft
import torch
import transformers
import trl

import mindgap

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LOOKS = {"distilgpt2": (5, 10, 20), "smollm": (3, 6, 10, 15, 25, 40, 70)}
BLENDS = (0.75, 0.5, 0.25)


def passages(tokenizer, text, length):
    return [
        {"input_ids": row, "labels": row}
        for row in torch.tensor(tokenizer(text).input_ids).unfold(0, length, length).tolist()
    ]


def news(data, tokenizer, setup):
    """The first 40 tokens of 32 articles. The two set-ups have none in common."""
    articles = (
        pd.read_csv(data / "ag_news_csv/test.csv", header=None)[2].str.replace("\\", " ").sample(frac=1, random_state=0)
    )
    rows = [
        own[0]
        for text in articles[:1000]
        if len(tokenizer(text).input_ids) >= 40 and (own := passages(tokenizer, text, 40))
    ]
    return rows[:32] if setup == "smollm" else rows[-32:]


def domain(data, tokenizer, setup, length):
    """Training rows and test rows: Banking77's questions with their intents as answers, or Python's manual."""
    if setup == "smollm" and not length:
        return [
            [
                {
                    "prompt": [{"role": "user", "content": text}],
                    "completion": [{"role": "assistant", "content": intent}],
                }
                for text, intent in pd.read_csv(data / f"banking_data/{side}.csv").sample(count, random_state=0).values
            ]
            for side, count in (("train", 2000), ("test", 64))
        ]
    rows = passages(tokenizer, " ".join(" ".join(dict.fromkeys(topics.values())).split()), length or 32)
    held_out = [place // 16 % 32 == 0 for place in range(len(rows))]  # in runs, since neighbours share their subject
    return [[row for row, flag in zip(rows, held_out, strict=True) if flag == side] for side in (False, True)]


class Scorer(transformers.TrainerCallback):
    """The model's own loss, whatever the method. Its time does not count."""

    def __init__(self, trainer, general, new, looks):
        self.model, self.looks, self.seconds, self.curve = trainer.model, looks, 0.0, []
        self.general, self.new = (
            [trainer.data_collator(rows[at : at + 8]) for at in range(0, len(rows), 8)] for rows in (general, new)
        )

    @torch.no_grad()
    def loss(self, batches):
        started, model = time.process_time(), self.model.eval()
        with torch.random.fork_rng():
            losses = [(float(model(**batch).loss), int((batch["labels"][:, 1:] != -100).sum())) for batch in batches]
        self.seconds += time.process_time() - started
        return sum(loss * count for loss, count in losses) / sum(count for _, count in losses)

    def on_train_begin(self, *_, **__):
        self.general_before, self.new_before = self.loss(self.general), self.loss(self.new)

    def on_step_end(self, args, state, *_, **__):
        if state.global_step in self.looks:
            self.curve.append(self.loss(self.general) - self.general_before)

    def figures(self):
        return {
            "final_rise": self.loss(self.general) - self.general_before,
            "gain": self.new_before - self.loss(self.new),
        }


class Replay(transformers.TrainerCallback):
    """Cross-entropy on as many sampled rows as the Stabilizer replays."""

    def on_train_begin(self, args, *_, model, processing_class, **__):
        self.memory = mindgap.sample_memory(model, processing_class, seed=args.seed)

    def on_step_begin(self, args, state, *_, model, **__):
        model.train()(**self.memory[int(torch.randint(len(self.memory), ()))]).loss.backward()


def run(data, setup, method, seed, steps, length):
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    kind, *given = method.split()
    settings = {
        key: float(value) if "." in value or "e" in value else int(value)
        for key, value in (own.split("=") for own in given)
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[setup])
    load = lambda: transformers.AutoModelForCausalLM.from_pretrained(MODELS[setup], dtype=torch.float32)  # noqa: E731
    train, test = domain(data, tokenizer, setup, length)
    folder, general = tempfile.TemporaryDirectory(), news(data, tokenizer, setup)
    arguments = trl.SFTConfig(
        folder.name,
        max_steps=steps,
        learning_rate=settings.pop("lr", 2e-4),
        per_device_train_batch_size=2 if length else 8 if setup == "smollm" else 4,
        gradient_checkpointing=bool(length),
        pad_to_multiple_of=None,
        seed=seed,
        use_cpu=True,
        bf16=False,  # many CPUs lack it
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    rank = settings.pop("lora", None)
    adapters = rank and peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = {
        "train_dataset": datasets.Dataset.from_list(train),
        "eval_dataset": datasets.Dataset.from_list(test[: 2 if length else 64]),
    }
    if setup == "smollm":
        trainer = trl.SFTTrainer(load(), arguments, processing_class=tokenizer, peft_config=adapters, **rows)
    else:
        model = peft.get_peft_model(load(), adapters) if adapters else load()
        trainer = transformers.Trainer(
            model, arguments, transformers.default_data_collator, processing_class=tokenizer, **rows
        )
    scorer = Scorer(trainer, general[: 2 if length else None], list(trainer.eval_dataset), LOOKS[setup])
    trainer.add_callback(scorer)
    if kind == "replay":
        trainer.add_callback(Replay())
    if kind == "stabilized":
        options = {"every": steps, "dense": 0, "memory": "self", "stabilizer": settings | {"seed": seed}}
        trainer.add_callback(
            mindgap.TrainerWatcher([general[:2], test[:2]], f"{folder.name}/run", switches=[0], **options)
        )
    started = time.process_time()
    trainer.train()
    cost = {
        "seconds": time.process_time() - started - scorer.seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    facts, figures = {"setup": setup, "seed": seed, "steps": steps, "length": length}, scorer.figures()
    results = [facts | {"method": method, "highest_rise": max([*scorer.curve, figures["final_rise"]])} | figures | cost]
    if method == "plain" and not length and not seed:
        kept, deployed = 1.0, load()
        for share in BLENDS:
            for new, old in zip(trainer.model.parameters(), deployed.parameters(), strict=True):
                new.data.lerp_(old.data, 1 - share / kept)
            results.append(facts | {"method": f"blend share={(kept := share)}"} | scorer.figures())
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("setup", choices=MODELS)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--length", type=int, default=0, help="tokens in each row of Python's manual, for memory alone")
    options = parser.parse_args()
    for seed, method in ((seed, method) for seed in options.seeds for method in options.methods):
        done = pd.read_csv(options.results) if options.results.exists() else None
        key = {"setup": options.setup, "method": method, "seed": seed, "steps": options.steps, "length": options.length}
        if done is None or not (done[list(key)] == pd.Series(key)).all(axis=1).any():
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                rows = pd.DataFrame(pool.submit(run, options.data, **key).result()).round(4)
            pd.concat([done, rows]).to_csv(options.results, index=False)
            print(rows.to_string(), flush=True)


if __name__ == "__main__":
    main()
