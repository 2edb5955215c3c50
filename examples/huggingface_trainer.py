"""Update a deployed transformer with Hugging Face's Trainer, first plainly and then stabilized, and measure the gap."""

import copy

import torch
from digits import rotated_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

import mindgap


def to_examples(task):
    """Turn a task's inputs and labels into the list of dicts that the Trainer takes."""
    inputs, labels = task
    return [
        {"pixel_values": pixels.view(1, 28, 28), "labels": int(label)}
        for pixels, label in zip(inputs, labels, strict=True)
    ]


def train(model, examples, steps, callbacks=None):
    """Train with an ordinary Trainer."""
    arguments = TrainingArguments(
        "outputs/trainer",
        max_steps=steps,
        learning_rate=5e-3,
        per_device_train_batch_size=64,
        per_device_eval_batch_size=500,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=examples, callbacks=callbacks).train()


train_sets, test_sets = rotated_digits([0, 45])  # upright digits are the old task, and rotated ones the new
old_examples = to_examples(train_sets[0])
new_examples = to_examples(train_sets[1])
test_examples = [to_examples(task)[::2] for task in test_sets]

# A tiny vision transformer, trained on the old task, stands in for your pretrained model.
torch.manual_seed(0)
config = ViTConfig(
    image_size=28,
    patch_size=14,
    num_channels=1,
    num_labels=10,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
)
deployed = ViTForImageClassification(config)
train(deployed, old_examples, steps=120)

# Without a memory, the callback only measures. With some examples of each old task, it also stabilizes the training.
memories = {"plain": None, "stabilized": [old_examples[::8]]}
for name, memory in memories.items():
    callback = mindgap.TrainerWatcher(
        test_examples,
        f"outputs/trainer/{name}",
        name=name,
        switches=[0],  # the model already knows the first task, so the second starts at step 0
        memory=memory,
    )
    model = copy.deepcopy(deployed)
    train(model, new_examples, steps=60, callbacks=[callback])  # afterwards, `model` has the weights to deploy

    # A stabilized run has two read-outs: one for the averaged weights, and one for the weights that were trained.
    for readout, metrics in callback.watcher.summary["by_readout"].items():
        old_task, new_task = metrics["final_acc_per_task"]
        print(f"{name}, {readout}: worst drop {metrics['worst_drop']:.1f}, old task {old_task:.1f}, new {new_task:.1f}")
