"""For pretrained.py: updates of transformers in a plain loop, with replay alone or with a `Stabilizer`."""

import csv

import numpy as np
import peft
import torch
import transformers
from pretrained_pacs import BATCH, DATA, DOMAINS, SHIFTS, bf16, cached, pacs, pacs_rows

import mindgap
from mindgap.data.timeline import Position
from mindgap.methods.schedules import WarmupCooldown

FIRST_INTENT = {"intents": 0, "other_intents": 20}  # of each shift's 20, in a fixed shuffle of Banking77's


class OwnLoop:
    """A model of transformers in a plain loop. `settings` are `lr=...`, `stabilizer`, and its keywords."""

    memory_size, batch_size = 500, BATCH

    def update(self, settings, steps, seed, look):
        self.train(self.load(), self.new_rows, self.old_rows, settings, steps, seed, look)

    def load(self):
        model = self.build()
        model.load_state_dict(self.deployed)
        return model

    def train(self, model, rows, earlier, settings, steps, seed, look=lambda *_, **__: None):
        options = {key: float(value) for key, _, value in (own.partition("=") for own in settings) if value}
        torch.manual_seed(seed)
        size = self.batch_size
        draws = np.random.default_rng(seed)
        memory = draws.permutation(earlier)[: self.memory_size]
        order = np.concatenate([draws.permutation(rows) for _ in range(steps * size // len(rows) + 1)])
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, options.pop("lr"), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: WarmupCooldown()(Position(1, step, steps)))
        look(0, model, None)
        stabilizer = None
        if "stabilizer" in settings:
            stabilizer = mindgap.Stabilizer(model, optimizer, seed=seed, **whole(options))
            stabilizer.start_task(map(self.batch, np.split(memory, range(size, len(memory), size))), steps=steps)
        model.train()
        for step in range(steps):
            with bf16():
                loss = model(**self.batch(order[step * size : (step + 1) * size])).loss
                if stabilizer:
                    loss = loss + stabilizer.replay_loss()
                elif len(memory):
                    loss = loss + model(**self.batch(draws.permutation(memory)[:size])).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            logged = {"train/move": stabilizer._protector.limit.moved} if stabilizer else {}
            look(step + 1, model, stabilizer.served if stabilizer else None, **logged)
        return model


def whole(options):
    return {key: int(value) if value.is_integer() else value for key, value in options.items()}


class Banking(OwnLoop):
    """all-MiniLM-L6-v2 knows 10 intents of Banking77, and learns 10 more."""

    name, max_tokens = "sentence-transformers/all-MiniLM-L6-v2", 24

    def __init__(self, shift, rows):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        train, test = banking_file("train"), banking_file("test")
        self.texts = [row["text"] for row in train + test]
        intents = np.unique([row["category"] for row in train + test], return_inverse=True)[1]
        self.labels = np.random.default_rng(0).permutation(77)[intents] - FIRST_INTENT[shift]
        sides = np.r_[np.random.default_rng(0).random(len(train)) < 0.2, np.full(len(test), 2)]
        self.old_rows, self.new_rows = (np.flatnonzero((self.labels // 10 == k) & (sides == 0)) for k in (0, 1))
        scored = sides == (1 if rows == "validation" else 2)
        self.old, self.new = (self.by_length(np.flatnonzero((self.labels // 10 == k) & scored)) for k in (0, 1))
        self.deployed = cached(f"minilm_{shift}", self.deploy)

    def deploy(self):
        return self.train(self.build(), self.old_rows, [], ["lr=3e-4"], 150, 0).state_dict()

    def build(self):
        torch.manual_seed(0)
        return transformers.AutoModelForSequenceClassification.from_pretrained(self.name, num_labels=20)

    def batch(self, rows):
        texts = [self.texts[row] for row in rows]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        return {**tokens, "labels": torch.from_numpy(self.labels[rows])}

    def by_length(self, rows):
        rows = sorted(rows, key=lambda row: len(self.tokenizer.tokenize(self.texts[row])))
        return [self.batch(np.array(rows[at : at + 40])) for at in range(0, len(rows), 40)]


class VitWithLora(OwnLoop):
    """DINOv2's small ViT at 56 pixels, with adapters that know two domains of PACS, learns a third."""

    memory_size = 300

    def __init__(self, shift, rows):
        tasks, side = [SHIFTS[shift], (DOMAINS.index(shift),)], 1 if rows == "validation" else 2
        self.old_rows, self.new_rows = (pacs_rows(own, 0) for own in tasks)
        self.old, self.new = (list(map(self.batch, np.array_split(pacs_rows(own, side), 5))) for own in tasks)
        self.deployed = cached("vit_{}{}".format(*SHIFTS[shift]), self.deploy)

    def deploy(self):
        return self.train(self.build(), self.old_rows, [], ["lr=1e-3"], 100, 0).state_dict()

    def build(self):
        torch.manual_seed(0)
        vit = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=7)
        targets = r".*\.(query|value|q_proj|v_proj)"
        return peft.get_peft_model(vit, peft.LoraConfig(r=8, target_modules=targets, modules_to_save=["classifier"]))

    def batch(self, rows):
        images, labels = (torch.from_numpy(own[rows]) for own in pacs()[:2])
        return {"pixel_values": (images[..., 4:60, 4:60] / 255 - 0.45) / 0.225, "labels": labels}


def banking_file(side):
    return list(csv.DictReader((DATA / "banking_data" / f"{side}.csv").read_text("utf-8").splitlines()))
