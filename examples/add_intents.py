"""Add intents to a deployed text classifier: widen its head, fine-tune it, and repair it into a folder that is gated.

    python examples/add_intents.py                           # a toy model and toy data, made here in seconds
    python examples/add_intents.py DEPLOYED OLD.csv NEW.csv  # your own

The tables have the columns `text`, `label` and `split`, where the split is train or test.
"""

import itertools
import shutil
import sys
from pathlib import Path

import pandas as pd
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import mindgap

FOLDER = Path("outputs/intents")


def label_settings(names):
    """Return the settings that give a classifier these classes."""
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def widen_head(deployed, labels):
    """Load a classifier with an output for each of the labels that it lacks. Its old outputs keep their weights."""
    old_model = AutoModelForSequenceClassification.from_pretrained(deployed)
    old_names = [old_model.config.id2label[index] for index in range(old_model.config.num_labels)]
    names = old_names + sorted(set(labels) - set(old_names))
    model = AutoModelForSequenceClassification.from_pretrained(
        deployed, ignore_mismatched_sizes=True, **label_settings(names)
    )
    weights = model.state_dict()
    for name, old_weight in old_model.state_dict().items():
        if old_weight.shape != weights[name].shape:  # transformers has started the whole head afresh
            weights[name][: len(old_names)] = old_weight
    return model


def fine_tune(model, tokenizer, table, folder, learning_rate):
    """Train on a table's training examples with an ordinary Trainer, and save the model in the folder."""
    training = table[table["split"] == "train"]
    examples = [
        {**tokenizer(text, truncation=True), "label": model.config.label2id[label]}
        for text, label in zip(training["text"], training["label"], strict=True)
    ]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=100,
        learning_rate=learning_rate,
        per_device_train_batch_size=32,
        save_strategy="no",
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


def toy_table(words_by_intent):
    """Return a table of made-up requests, each of which has one of its intent's words."""
    openings = ["please", "hello", "i need", "help with", "what about", "tell me about", "quick question on"]
    endings = ["today", "now", "again", "thanks", "for me", "this week", "abroad"]
    rows = [
        {"text": f"{opening} my {word} {ending}", "label": intent}
        for intent, words in words_by_intent.items()
        for opening, word, ending in itertools.product(openings, words, endings)
    ]
    table = pd.DataFrame(rows).sample(frac=1, random_state=0, ignore_index=True)
    return table.assign(split=["train" if row % 2 else "test" for row in table.index])


def make_toy_classifier(old, new, folder):
    """Train a tiny BERT on the old intents, and save it in the folder."""
    words = sorted({word for text in [*old["text"], *new["text"]] for word in text.split()})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
        **label_settings(sorted(set(old["label"]))),
    )
    fine_tune(transformers.BertForSequenceClassification(config), tokenizer, old, folder, learning_rate=5e-3)


shutil.rmtree(FOLDER, ignore_errors=True)
transformers.set_seed(0)
if len(sys.argv) > 1:
    deployed = sys.argv[1]
    old, new = (pd.read_csv(path, dtype=str, keep_default_na=False) for path in sys.argv[2:4])
    learning_rate = 1e-4
else:
    deployed = FOLDER / "deployed"
    old = toy_table({"balance": ["balance", "funds"], "card": ["card", "pin"], "transfer": ["transfer", "payment"]})
    new = toy_table({"loan": ["loan", "mortgage"], "refund": ["refund", "chargeback"]})
    learning_rate = 5e-3
    make_toy_classifier(old, new, deployed)

# The fine-tune sees only the new intents, so it forgets the old ones.
model = widen_head(deployed, new["label"])
fine_tune(model, AutoTokenizer.from_pretrained(deployed), new, FOLDER / "tuned", learning_rate)
mindgap.compare(deployed, FOLDER / "tuned", old, new_data=new).show()

verdict = mindgap.repair(FOLDER / "tuned", FOLDER / "gated", base=deployed, old_data=old, new_data=new)
verdict.show()
if not verdict:
    sys.exit(verdict.exit_code)

classify = transformers.pipeline("text-classification", str(verdict.folder))
for text in (old["text"][0], new["text"][0]):
    print(f"{text}: {classify(text)[0]['label']}")
