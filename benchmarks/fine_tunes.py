"""The fine-tunes that `repairing_text.py` repairs. They are made with transformers and trl alone, as a user's would be.

Each function writes `tuned/` and `new.jsonl` to a folder. It also writes `fresh_old.jsonl` and `fresh_new.jsonl`, whose
examples neither the fine-tune nor the repair ever sees.
"""

import json
from pathlib import Path

import datasets
import language
import numpy as np
import pandas as pd
import torch
import transformers

STEPS = 100
LANGUAGE_RATE = 2e-4
FRESH_TEXTS = 128
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEPLOYED_EPOCHS = 5
CLASSIFIER_RATE = 3e-4
CLASSIFIER_BATCH_SIZE = 32
SPLIT_FRACTIONS = {"train": 0.55, "test": 0.3, "fresh": 0.15}


def write_json_lines(path: Path, examples: list[dict]) -> None:
    """Write one example on each line."""
    path.write_text("".join(json.dumps(example) + "\n" for example in examples))


def fine_tune_language_model(data: Path, folder: Path, setup: str, seed: int) -> None:
    """Fine-tune one of the language models of `language.py` on its new task, without any protection."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(language.MODELS[setup])
    train, test = language.load_new_task(data, tokenizer, setup, length=0)
    arguments = language.make_training_arguments(str(folder / "trainer"), setup, seed, STEPS, 0, LANGUAGE_RATE)
    trainer = language.make_trainer(setup, arguments, tokenizer, train, test, lora_rank=None)
    trainer.train()
    trainer.save_model(folder / "tuned")

    def as_texts(examples: list[dict]) -> list[dict]:
        return [{"text": tokenizer.decode(example["input_ids"])} for example in examples]

    if setup == "smollm":
        write_json_lines(folder / "new.jsonl", train)
        write_json_lines(folder / "fresh_new.jsonl", language.load_banking(data, "test", FRESH_TEXTS))
    else:
        write_json_lines(folder / "new.jsonl", as_texts(train))
        write_json_lines(folder / "fresh_new.jsonl", as_texts(test))
    write_json_lines(folder / "fresh_old.jsonl", as_texts(language.load_news(data, tokenizer, setup, FRESH_TEXTS)))


def load_intents(data: Path, intents: tuple[range, range]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the questions of Banking77's old and new intents, with the columns `text`, `label` and `split`."""
    table = pd.concat(pd.read_csv(data / f"banking_data/{name}.csv") for name in ("train", "test"))
    table = table.rename(columns={"category": "label"}).drop_duplicates("text")
    rng = np.random.default_rng(0)
    names = rng.permutation(sorted(set(table["label"])))
    table["split"] = rng.choice(list(SPLIT_FRACTIONS), len(table), p=list(SPLIT_FRACTIONS.values()))
    old_names, new_names = (names[positions] for positions in intents)
    return table[table["label"].isin(old_names)], table[table["label"].isin(new_names)]


def train_classifier(model: torch.nn.Module, examples: pd.DataFrame, folder: Path, steps: int, seed: int) -> None:
    """Train a text classifier with a plain Trainer, and save it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    labels = examples["label"].map(model.config.label2id).tolist()
    dataset = datasets.Dataset.from_dict({**tokenizer(examples["text"].tolist()), "labels": labels})
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=CLASSIFIER_RATE,
        warmup_steps=steps // 10,
        per_device_train_batch_size=CLASSIFIER_BATCH_SIZE,
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


def label_settings(names: list[str]) -> dict[str, dict]:
    """Return the settings of `from_pretrained` that name a classifier's classes."""
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def train_deployed_classifier(data: Path, folder: Path, intents: tuple[range, range]) -> None:
    """Train the classifier that knows the old intents."""
    old, _ = load_intents(data, intents)
    train = old[old["split"] == "train"]
    torch.manual_seed(0)
    names = sorted(set(old["label"]))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, **label_settings(names))
    train_classifier(model, train, folder, DEPLOYED_EPOCHS * len(train) // CLASSIFIER_BATCH_SIZE, seed=0)


def add_intents(data: Path, folder: Path, deployed: Path, intents: tuple[range, range], seed: int) -> None:
    """Widen the deployed classifier's head, and fine-tune it on the new intents alone. Also write `old.jsonl`."""
    old, new = load_intents(data, intents)
    old_model = transformers.AutoModelForSequenceClassification.from_pretrained(deployed)
    names = [*old_model.config.id2label.values(), *sorted(set(new["label"]))]
    torch.manual_seed(seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        deployed, ignore_mismatched_sizes=True, **label_settings(names)
    )
    for name, old_weights in old_model.classifier.named_parameters():
        model.classifier.get_parameter(name).data[: len(old_weights)] = old_weights.data
    train_classifier(model, new[new["split"] == "train"], folder / "tuned", STEPS, seed)

    for name, table in (("old", old), ("new", new)):
        is_fresh = table["split"] == "fresh"
        write_json_lines(folder / f"{name}.jsonl", table[~is_fresh].to_dict("records"))
        write_json_lines(folder / f"fresh_{name}.jsonl", table[is_fresh].drop(columns="split").to_dict("records"))
