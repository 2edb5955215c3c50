"""Measure what a language model forgets and learns when it is fine-tuned without old data, and what that costs.

    python benchmarks/language.py DATA results.csv smollm "plain" "stabilized" --seeds 0 1 2

The folder DATA holds `ag_news_csv/test.csv` and `banking_data/`. A method is `plain`, `replay` or `stabilized`,
followed by any settings, as in "plain lr=1e-4", "plain lora=8" or "stabilized rank=0".

Forgetting is the rise of the loss on news articles, and the gain is the fall of the loss on the new task. Each run has
a process of its own. Runs that are already in the results file are skipped.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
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

# A setup is a model with its new task: distilgpt2 learns Python's manual, and smollm learns Banking77's intents.
MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
EVALUATION_STEPS = {"distilgpt2": (5, 10, 20), "smollm": (3, 6, 10, 15, 25, 40, 70)}
BATCH_SIZES = {"distilgpt2": 4, "smollm": 8}
BLEND_FRACTIONS = (0.75, 0.5, 0.25)  # of a plain update that are kept when it is blended with the original weights
EVALUATION_BATCH_SIZE = 8
IGNORED_LABEL = -100

NEWS_ARTICLES = 32
NEWS_TOKENS = 40
MANUAL_TOKENS = 32
BANKING_TRAIN_SIZE = 2000
TEST_SIZE = 64
LONG_TEXT_COUNT = 2  # with --length, the size of a training batch and of each test set


def split_into_passages(tokenizer, text, length):
    """Return the text as examples of exactly `length` tokens. Any remainder is dropped."""
    passages = torch.tensor(tokenizer(text).input_ids).unfold(0, length, length).tolist()
    return [{"input_ids": token_ids, "labels": token_ids} for token_ids in passages]


def load_news(data, tokenizer, setup, count=NEWS_ARTICLES):
    """Return the openings of some news articles, on which forgetting is measured. Each setup gets different ones."""
    descriptions = pd.read_csv(data / "ag_news_csv/test.csv", header=None)[2]
    shuffled = descriptions.str.replace("\\", " ").sample(frac=1, random_state=0)
    openings = [
        split_into_passages(tokenizer, text, NEWS_TOKENS)[0]
        for text in shuffled[:1000]
        if len(tokenizer(text).input_ids) >= NEWS_TOKENS
    ]
    return openings[:count] if setup == "smollm" else openings[-count:]


def load_banking(data, split, count):
    """Return `count` of Banking77's questions as chats, in which the reply is the question's intent."""
    table = pd.read_csv(data / f"banking_data/{split}.csv").sample(count, random_state=0)
    return [
        {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": intent}]}
        for question, intent in table.values
    ]


def load_python_manual(tokenizer, length):
    """Return training and test passages of `length` tokens from the manual that comes with Python."""
    pages = dict.fromkeys(topics.values())  # without duplicates
    text = " ".join(" ".join(pages).split())
    train = []
    test = []
    for number, passage in enumerate(split_into_passages(tokenizer, text, length)):
        # Every 32nd stretch of 16 passages is held out. Single ones would share their subject with their neighbours.
        if number // 16 % 32 == 0:
            test.append(passage)
        else:
            train.append(passage)
    return train, test


def load_new_task(data, tokenizer, setup, length):
    """Return the new task's training and test examples. A `length` other than 0 always selects Python's manual."""
    if setup == "smollm" and not length:
        return load_banking(data, "train", BANKING_TRAIN_SIZE), load_banking(data, "test", TEST_SIZE)
    return load_python_manual(tokenizer, length or MANUAL_TOKENS)


def load_model(setup):
    """Return the setup's pretrained model in float32."""
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS[setup], dtype=torch.float32)


class LossTracker(transformers.TrainerCallback):
    """Measures the model's loss on general text and on the new task, in the same way for every method.

    Attributes:
        rises: The rise of the loss on general text at each of the `evaluation_steps`.
        seconds: The CPU time spent measuring, which does not count as training time.
    """

    def __init__(self, trainer, general_examples, new_examples, evaluation_steps):
        self.model = trainer.model
        self.evaluation_steps = evaluation_steps
        self.general_batches = self._collate(trainer, general_examples)
        self.new_batches = self._collate(trainer, new_examples)
        self.rises = []
        self.seconds = 0.0

    @staticmethod
    def _collate(trainer, examples):
        starts = range(0, len(examples), EVALUATION_BATCH_SIZE)
        return [trainer.data_collator(examples[start : start + EVALUATION_BATCH_SIZE]) for start in starts]

    @torch.no_grad()
    def mean_loss(self, batches):
        """Return the model's mean loss for each scored token in the batches."""
        started = time.process_time()
        self.model.eval()
        total_loss = 0.0
        total_tokens = 0
        with torch.random.fork_rng():
            for batch in batches:
                token_count = int((batch["labels"][:, 1:] != IGNORED_LABEL).sum())  # the first token is not predicted
                total_loss += float(self.model(**batch).loss) * token_count
                total_tokens += token_count
        self.seconds += time.process_time() - started
        return total_loss / total_tokens

    def on_train_begin(self, *_, **__):
        """Measure both losses before training."""
        self.general_loss_before = self.mean_loss(self.general_batches)
        self.new_loss_before = self.mean_loss(self.new_batches)

    def on_step_end(self, args, state, *_, **__):
        """Record the rise of the loss on general text, if an evaluation is due."""
        if state.global_step in self.evaluation_steps:
            self.rises.append(self.mean_loss(self.general_batches) - self.general_loss_before)

    def loss_changes(self):
        """Return how much the loss on general text has risen since training began, and that on the new task fallen."""
        return {
            "final_rise": self.mean_loss(self.general_batches) - self.general_loss_before,
            "gain": self.new_loss_before - self.mean_loss(self.new_batches),
        }


class PlainReplay(transformers.TrainerCallback):
    """Replays texts that the model has generated, as many as the Stabilizer does, but with plain cross-entropy."""

    def on_train_begin(self, args, *_, model, processing_class, **__):
        """Let the model generate its memory, which is a list of batches."""
        self.memory = mindgap.sample_memory(model, processing_class, seed=args.seed)

    def on_step_begin(self, args, state, *_, model, **__):
        """Add the gradient of one random batch of the memory to this step's."""
        batch = self.memory[int(torch.randint(len(self.memory), ()))]
        model.train()
        model(**batch).loss.backward()


def parse_method(method):
    """Split a method such as "plain lr=1e-4 lora=8" into its first word and a dict of its numeric settings."""
    kind, *assignments = method.split()
    settings = {}
    for assignment in assignments:
        key, value = assignment.split("=")
        settings[key] = float(value) if "." in value or "e" in value else int(value)
    return kind, settings


def make_training_arguments(folder, setup, seed, steps, length, learning_rate):
    """Return the Trainer's settings for a run on the CPU that saves and logs nothing."""
    return trl.SFTConfig(
        folder,
        max_steps=steps,
        learning_rate=learning_rate,
        per_device_train_batch_size=LONG_TEXT_COUNT if length else BATCH_SIZES[setup],
        gradient_checkpointing=bool(length),
        pad_to_multiple_of=None,
        seed=seed,
        use_cpu=True,
        bf16=False,  # many CPUs lack it
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )


def make_trainer(setup, arguments, tokenizer, train, test, lora_rank):
    """Return trl's SFTTrainer for the chat model, or else a plain Trainer. With `lora_rank`, it trains adapters."""
    lora = peft.LoraConfig(r=lora_rank, target_modules="all-linear", task_type="CAUSAL_LM") if lora_rank else None
    splits = {"train_dataset": datasets.Dataset.from_list(train), "eval_dataset": datasets.Dataset.from_list(test)}
    model = load_model(setup)
    if setup == "smollm":
        return trl.SFTTrainer(model, arguments, processing_class=tokenizer, peft_config=lora, **splits)
    if lora:
        model = peft.get_peft_model(model, lora)
    collator = transformers.default_data_collator
    return transformers.Trainer(model, arguments, collator, processing_class=tokenizer, **splits)


def evaluate_blends(model, original, tracker):
    """Move the model's weights back towards the original's in stages, and return the loss changes at each stage."""
    rows = []
    current_fraction = 1.0  # of the update that is still in the weights
    for fraction in BLEND_FRACTIONS:
        for weight, original_weight in zip(model.parameters(), original.parameters(), strict=True):
            weight.data.lerp_(original_weight.data, 1 - fraction / current_fraction)
        current_fraction = fraction
        rows.append({"method": f"blend share={fraction}"} | tracker.loss_changes())
    return rows


def fine_tune(data, setup, method, seed, steps, length):
    """Make one run, and return its rows for the results file. A plain run with seed 0 also gives rows for blends."""
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    kind, settings = parse_method(method)
    learning_rate = settings.pop("lr", 2e-4)
    lora_rank = settings.pop("lora", None)  # the settings that remain are the Stabilizer's

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[setup])
    train, test = load_new_task(data, tokenizer, setup, length)
    general = load_news(data, tokenizer, setup)
    test = test[:TEST_SIZE]
    if length:
        test = test[:LONG_TEXT_COUNT]
        general = general[:LONG_TEXT_COUNT]

    folder = tempfile.TemporaryDirectory()
    arguments = make_training_arguments(folder.name, setup, seed, steps, length, learning_rate)
    trainer = make_trainer(setup, arguments, tokenizer, train, test, lora_rank)
    tracker = LossTracker(trainer, general, list(trainer.eval_dataset), EVALUATION_STEPS[setup])
    trainer.add_callback(tracker)
    if kind == "replay":
        trainer.add_callback(PlainReplay())
    if kind == "stabilized":
        # The tracker does the measuring, so this callback evaluates as little as it can.
        callback = mindgap.TrainerWatcher(
            [general[:2], test[:2]],
            f"{folder.name}/run",
            switches=[0],
            every=steps,
            dense=0,
            memory="self",
            stabilizer=settings | {"seed": seed},
        )
        trainer.add_callback(callback)

    started = time.process_time()
    trainer.train()
    cost = {
        "seconds": time.process_time() - started - tracker.seconds,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }
    changes = tracker.loss_changes()
    rows = [{"method": method, "highest_rise": max([*tracker.rises, changes["final_rise"]])} | changes | cost]
    if method == "plain" and not length and seed == 0:
        rows += evaluate_blends(trainer.model, load_model(setup), tracker)
    return [{"setup": setup, "seed": seed, "steps": steps, "length": length} | row for row in rows]


def main():
    """Make the runs that the results file lacks, and add each to it."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the data sets")
    parser.add_argument("results", type=Path, help="the CSV file to add the results to")
    parser.add_argument("setup", choices=MODELS)
    parser.add_argument("methods", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--length",
        type=int,
        default=0,
        help="train on passages of Python's manual with this many tokens, only to measure the peak memory",
    )
    options = parser.parse_args()

    for seed, method in product(options.seeds, options.methods):
        run = {"setup": options.setup, "method": method, "seed": seed, "steps": options.steps, "length": options.length}
        results = pd.read_csv(options.results) if options.results.exists() else None
        if results is not None and (results[list(run)] == pd.Series(run)).all(axis=1).any():
            continue
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            new_results = pd.DataFrame(pool.submit(fine_tune, options.data, **run).result()).round(4)
        pd.concat([results, new_results]).to_csv(options.results, index=False)
        print(new_results.to_string(), flush=True)


if __name__ == "__main__":
    main()
