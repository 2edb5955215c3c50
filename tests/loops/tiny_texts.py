"""Tiny Hugging Face models that have really learned and forgotten something, with their data.

The language model first learns to count up through the letters, and is then fine-tuned to count down. The classifier
first learns three topics, and is then fine-tuned on two others alone. A text's topic shows in one of its words.
"""

import copy
import json
from pathlib import Path

import numpy as np
import tiny
import torch
import transformers as hf

LETTERS = list("abcdefghijklmnopq")
TOPICS = {"apple": "a", "bread": "b", "cheese": "c", "dates": "d", "eggs": "e"}
OLD_TOPICS, NEW_TOPICS = list(TOPICS)[:3], list(TOPICS)[3:]
SIZES = tiny.TOKENS | tiny.SIZES | {"hidden_size": 32, "intermediate_size": 64}


def counting(count, step, seed):
    """Texts that go through the letters. Those that count down start with a word that the others never have."""
    rng = np.random.default_rng(seed)
    texts = []
    for _ in range(count):
        first, length = rng.integers(17), rng.integers(8, 30)
        letters = [LETTERS[(first + step * position) % 17] for position in range(length)]
        texts.append({"text": " ".join(letters if step > 0 else ["<image>", *letters])})
    return texts


def on_topics(count, topics, seed):
    rng = np.random.default_rng(seed)
    rows = []
    for topic in np.resize(topics, count).tolist():
        words = rng.choice(LETTERS[5:], rng.integers(4, 9)).tolist()
        words.insert(rng.integers(len(words)), TOPICS[topic])
        rows.append({"text": " ".join(words), "label": topic})
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def batch_of(model, rows):
    batch = dict(tiny.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt"))
    batch.pop("token_type_ids", None)
    if "label" in rows[0]:
        return batch | {"labels": torch.tensor([model.config.label2id[row["label"]] for row in rows])}
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def train(model, rows, steps, rate):
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate)
    everything = batch_of(model, rows)
    for _ in range(steps):
        chosen = torch.randint(len(rows), (16,))
        model(**{name: values[chosen] for name, values in everything.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def save(model, folder, chat=False):
    model.save_pretrained(folder)
    tiny.tokenizer(chat).save_pretrained(folder)


def label_settings(names):
    return {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}


def write_language_models(folder):
    """`base` with tied embeddings, `tuned`, and a Trainer's folder whose first checkpoint has not yet forgotten."""
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True))
    save(train(model, counting(200, 1, 0), 120, 0.01), folder / "base")
    new = counting(300, -1, 1)
    train(model, new, 2, 0.001).save_pretrained(folder / "trainer/checkpoint-2")
    train(model, new, 2, 0.001).save_pretrained(folder / "trainer/checkpoint-4")
    train(model, new, 60, 0.005).save_pretrained(folder / "trainer/checkpoint-100")
    save(model, folder / "tuned")
    write_rows(folder / "old.jsonl", counting(300, 1, 2))
    write_rows(folder / "new.jsonl", new)


def write_classifiers(folder):
    """`deployed`, and `widened`, which has its five classes in another order and a head that was started afresh."""
    torch.manual_seed(0)
    config = hf.BertConfig(**SIZES, initializer_range=0.1, **label_settings(OLD_TOPICS))
    deployed = train(hf.BertForSequenceClassification(config).eval(), on_topics(300, OLD_TOPICS, 0), 120, 0.005)
    save(deployed, folder / "deployed")

    widened = hf.BertForSequenceClassification(hf.BertConfig(**SIZES, **label_settings(list(TOPICS)[::-1])))
    widened.bert = copy.deepcopy(deployed.bert)
    new = on_topics(400, NEW_TOPICS, 1)
    save(train(widened.eval(), new, 100, 0.005), folder / "widened")
    write_rows(folder / "old_topics.jsonl", on_topics(600, OLD_TOPICS, 2))
    write_rows(folder / "new_topics.jsonl", new)


@torch.no_grad()
def loss_of(folder, rows):
    """The loss that transformers itself computes."""
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return float(model(**batch_of(model, rows)).loss)


def accuracy_of(folder, rows):
    predictions = hf.pipeline("text-classification", str(folder), device="cpu")(
        [row["text"] for row in rows], batch_size=64
    )
    return 100 * np.mean(
        [prediction["label"] == row["label"] for prediction, row in zip(predictions, rows, strict=True)]
    )
