"""For pretrained.py: experiments that update a transformer in a plain loop, with replay alone or a `Stabilizer`."""

import csv

import numpy as np
import peft
import torch
import transformers
from pretrained_pacs import (
    BATCH_SIZE,
    DATA,
    TEST,
    TRAIN,
    VALIDATION,
    bf16_autocast,
    deployed_model_name,
    load_cached,
    load_pacs,
    pacs_indices,
    split_number,
    task_domains,
)

import mindgap
from mindgap.data.timeline import Position
from mindgap.methods.schedules import WarmupCooldown

BANKING_INTENTS = 77
INTENTS_PER_TASK = 10
FIRST_INTENT = {"intents": 0, "other_intents": 20}  # where each shift's 20 intents start, in a fixed shuffle of all


def do_nothing(*_, **__):
    """Stand in for `on_step` when nothing is measured."""


class PlainLoopExperiment:
    """The training loop of the experiments here.

    A subclass sets `old_indices` and `new_indices` to the training examples of the two tasks, and `deployed_weights`
    to the `state_dict` of a model that knows the old task.
    """

    memory_size = 500

    def build_model(self):
        """Return the pretrained model, with a new head."""
        raise NotImplementedError

    def make_batch(self, indices):
        """Return the model's keyword arguments, with the labels, for the examples with these indices."""
        raise NotImplementedError

    def update(self, settings, steps, seed, on_step):
        """Train the deployed model on the new task, while replaying some of the old one."""
        model = self.build_model()
        model.load_state_dict(self.deployed_weights)
        self.train(model, self.new_indices, self.old_indices, settings, steps, seed, on_step)

    def train(self, model, indices, old_indices, settings, steps, seed, on_step=do_nothing):
        """Train the model with AdamW, warm-up and cool-down, and return it.

        Args:
            model: The model.
            indices: The examples to train on.
            old_indices: The examples from which the replay memory is drawn. There may be none.
            settings: A list with "lr=...", and to use a Stabilizer, "stabilizer" and any "keyword=number" for it.
            steps: The number of updates.
            seed: The random seed.
            on_step: Called before training and after each update, with the step, the live model, the served one or
                None, and any logged values as keywords.
        """
        options = parse_numeric_settings(settings)
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        memory = rng.permutation(old_indices)[: self.memory_size]
        epoch_count = steps * BATCH_SIZE // len(indices) + 1
        order = np.concatenate([rng.permutation(indices) for _ in range(epoch_count)])
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable, float(options.pop("lr")), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: WarmupCooldown()(Position(1, step, steps)))
        on_step(0, model, None)

        stabilizer = None
        if "stabilizer" in settings:
            stabilizer = mindgap.Stabilizer(model, optimizer, seed=seed, **options)
            memory_chunks = np.split(memory, range(BATCH_SIZE, len(memory), BATCH_SIZE))
            stabilizer.start_task(map(self.make_batch, memory_chunks), steps=steps)
        model.train()
        for step in range(steps):
            with bf16_autocast():
                loss = model(**self.make_batch(order[step * BATCH_SIZE : (step + 1) * BATCH_SIZE])).loss
                if stabilizer:
                    loss = loss + stabilizer.replay_loss()
                elif len(memory):
                    loss = loss + model(**self.make_batch(rng.permutation(memory)[:BATCH_SIZE])).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if stabilizer:
                on_step(step + 1, model, stabilizer.served, **{"train/move": stabilizer._protector.limit.moved})
            else:
                on_step(step + 1, model, None)
        return model


def parse_numeric_settings(settings):
    """Return the settings of the form "key=number" as a dict, with whole numbers as ints. Other words are left out."""
    options = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        if text:
            number = float(text)
            options[key] = int(number) if number.is_integer() else number
    return options


class BankingExperiment(PlainLoopExperiment):
    """all-MiniLM-L6-v2 knows 10 intents of Banking77, and learns 10 more.

    Args:
        shift: A key of `FIRST_INTENT`, which chooses the 20 intents.
        split: The split to evaluate on: "validation" or "test".
    """

    model_name = "sentence-transformers/all-MiniLM-L6-v2"
    max_tokens = 24
    evaluation_batch_size = 40

    def __init__(self, shift, split):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_name)
        train_rows = read_banking_file("train")
        test_rows = read_banking_file("test")
        self.texts = [row["text"] for row in train_rows + test_rows]
        _, intents = np.unique([row["category"] for row in train_rows + test_rows], return_inverse=True)
        # The old task gets the labels 0 to 9, and the new one 10 to 19. Examples with other labels are not used.
        self.labels = np.random.default_rng(0).permutation(BANKING_INTENTS)[intents] - FIRST_INTENT[shift]
        is_old = self.labels // INTENTS_PER_TASK == 0
        is_new = self.labels // INTENTS_PER_TASK == 1

        is_held_out = np.random.default_rng(0).random(len(train_rows)) < 0.2
        splits = np.concatenate([np.where(is_held_out, VALIDATION, TRAIN), np.full(len(test_rows), TEST)])
        self.old_indices = np.flatnonzero(is_old & (splits == TRAIN))
        self.new_indices = np.flatnonzero(is_new & (splits == TRAIN))
        is_evaluated = splits == split_number(split)
        self.old_test_batches = self._batches_by_length(np.flatnonzero(is_old & is_evaluated))
        self.new_test_batches = self._batches_by_length(np.flatnonzero(is_new & is_evaluated))
        self.deployed_weights = load_cached(f"minilm_{shift}", self._train_deployed_model)

    def build_model(self):
        """Return the pretrained encoder, with a new head for both tasks' intents."""
        torch.manual_seed(0)
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            self.model_name, num_labels=2 * INTENTS_PER_TASK
        )

    def make_batch(self, indices):
        """Return the tokenized texts and the labels of these examples."""
        texts = [self.texts[index] for index in indices]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt")
        return {**tokens, "labels": torch.from_numpy(self.labels[indices])}

    def _train_deployed_model(self):
        """Return the weights of a model that is trained on the old intents."""
        return self.train(self.build_model(), self.old_indices, [], ["lr=3e-4"], steps=150, seed=0).state_dict()

    def _batches_by_length(self, indices):
        """Return the examples in batches of similar length, which need little padding."""
        by_length = np.array(sorted(indices, key=lambda index: len(self.tokenizer.tokenize(self.texts[index]))))
        size = self.evaluation_batch_size
        return [self.make_batch(by_length[start : start + size]) for start in range(0, len(by_length), size)]


class VitLoraExperiment(PlainLoopExperiment):
    """DINOv2's small vision transformer, with LoRA adapters that know two domains of PACS, learns a third.

    Args:
        shift: The name of the new domain.
        split: The split to evaluate on: "validation" or "test".
    """

    memory_size = 300
    evaluation_batch_count = 5

    def __init__(self, shift, split):
        old_domains, new_domains = task_domains(shift)
        self.old_indices = pacs_indices(old_domains, TRAIN)
        self.new_indices = pacs_indices(new_domains, TRAIN)
        self.old_test_batches = self._evaluation_batches(old_domains, split)
        self.new_test_batches = self._evaluation_batches(new_domains, split)
        self.deployed_weights = load_cached(deployed_model_name("vit", shift), self._train_deployed_model)

    def build_model(self):
        """Return the pretrained transformer, with a new head and adapters on its query and value projections."""
        torch.manual_seed(0)
        vit = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=7)
        targets = r".*\.(query|value|q_proj|v_proj)"
        return peft.get_peft_model(vit, peft.LoraConfig(r=8, target_modules=targets, modules_to_save=["classifier"]))

    def make_batch(self, indices):
        """Return the central 56 × 56 pixels of these images, normalised about as for ImageNet, and their labels."""
        pacs = load_pacs()
        crops = torch.from_numpy(pacs.images[indices])[..., 4:60, 4:60]
        return {"pixel_values": (crops / 255 - 0.45) / 0.225, "labels": torch.from_numpy(pacs.labels[indices])}

    def _train_deployed_model(self):
        """Return the weights of a model that is trained on the old domains."""
        return self.train(self.build_model(), self.old_indices, [], ["lr=1e-3"], steps=100, seed=0).state_dict()

    def _evaluation_batches(self, domains, split):
        """Return the batches of these domains' images in the named split."""
        indices = pacs_indices(domains, split_number(split))
        return [self.make_batch(chunk) for chunk in np.array_split(indices, self.evaluation_batch_count)]


def read_banking_file(split):
    """Return the rows of Banking77's "train" or "test" file, as dicts with a `text` and a `category`."""
    return list(csv.DictReader((DATA / "banking_data" / f"{split}.csv").read_text("utf-8").splitlines()))
