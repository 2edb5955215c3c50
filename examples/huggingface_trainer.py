"""Update a deployed transformer with Hugging Face's Trainer, plainly and stabilized, and watch the gap."""

import copy

import torch
from digits import rotated_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

import mindgap


def as_rows(inputs: torch.Tensor, labels: torch.Tensor) -> list[dict]:
    return [{"pixel_values": x.view(1, 28, 28), "labels": int(y)} for x, y in zip(inputs, labels, strict=True)]


def train(model: torch.nn.Module, rows: list[dict], steps: int, *callbacks: mindgap.TrainerWatcher) -> None:
    options = {"max_steps": steps, "learning_rate": 5e-3, "per_device_train_batch_size": 64, "save_strategy": "no"}
    options |= {"per_device_eval_batch_size": 500, "dataloader_pin_memory": False, "disable_tqdm": True}
    arguments = TrainingArguments("outputs/trainer", report_to="none", **options)
    Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks)).train()


training, held_out = rotated_digits([0, 45])
(old, new), test = [as_rows(*task) for task in training], [as_rows(*task)[::2] for task in held_out]
torch.manual_seed(0)
sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
deployed = ViTForImageClassification(ViTConfig(image_size=28, patch_size=14, num_channels=1, num_labels=10, **sizes))
train(deployed, old, 120)  # stands in for your pretrained model

for name, memory in (("plain", None), ("stabilized", [old[::8]])):
    # switches=[0]: the model already knows the first task, so this train() is the second.
    watch = mindgap.TrainerWatcher(test, f"outputs/trainer/{name}", name=name, switches=[0], memory=memory)
    train(copy.deepcopy(deployed), new, 60, watch)  # afterwards, the model holds the served weights
    for readout, metrics in watch.watcher.summary["by_readout"].items():
        old_task, new_task = metrics["final_acc_per_task"]
        print(f"{name}, {readout}: worst drop {metrics['worst_drop']:.1f}, old task {old_task:.1f}, new {new_task:.1f}")
