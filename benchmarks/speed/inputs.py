"""The benchmark's inputs. They are generated from a seed, so it needs no data set and no network."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import mindgap
from benchmarks.speed import sizes

PLUGINS = Path(__file__).resolve().parents[2] / "examples" / "plugins"


def make_images(task: int, count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return images of random dots, and their labels. Each class of each task has its own likely places for dots."""
    rng = np.random.default_rng(task)
    labels = np.arange(count) % sizes.CLASS_COUNT
    chances = rng.choice([0.05, 0.2], (sizes.CLASS_COUNT, *shape), p=[0.7, 0.3])
    return 255 * (rng.random((count, *shape)) < chances[labels]).astype(np.uint8), labels


def write_tasks(prefix: str, train_count: int, test_count: int, shape: tuple[int, ...]) -> None:
    """Write two tasks to `old.npz` and `new.npz`, and both together to `tasks.npz`. The counts are for each task."""
    splits = np.repeat(["train", "test"], [train_count, test_count])
    tasks = []
    for task, name in enumerate(("old", "new"), start=1):
        images, labels = make_images(task, len(splits), shape)
        np.savez(f"{prefix}{name}.npz", x=images, y=labels, split=splits)
        tasks.append({"x": images, "y": labels, "split": splits, "task": np.full(len(splits), task)})
    np.savez(f"{prefix}tasks.npz", **{key: np.concatenate([task[key] for task in tasks]) for key in tasks[0]})


def write_image_folders(count: int) -> None:
    """Write PNG files, in a folder for each class."""
    for number, (image, label) in enumerate(zip(*make_images(1, count, sizes.IMAGE_SHAPE), strict=True)):
        path = Path("images", f"class_{label}", f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(path)


def write_predictions(count: int) -> None:
    """Write two equally good models' predictions among 77 classes. Each table has its rows in another order."""
    rng = np.random.default_rng(0)
    labels = rng.integers(77, size=count)
    examples = pd.DataFrame(
        {
            "id": [f"ticket-{number}" for number in range(count)],
            "label": [f"intent_{label}" for label in labels],
            "country": [f"country_{country}" for country in rng.integers(40, size=count)],
        }
    )
    for name in ("old", "new"):
        predictions = np.where(rng.random(count) < 0.02, rng.integers(77, size=count), labels)
        table = examples.assign(prediction=[f"intent_{label}" for label in predictions])
        table.sample(frac=1, random_state=rng).to_csv(f"{name}.csv", index=False)


def write_accuracy_log(count: int) -> None:
    """Write a log of two tasks' accuracies, in which the task switches halfway."""
    rng = np.random.default_rng(0)
    steps = np.arange(1, count + 1)
    accuracies = {f"task_{task}": rng.uniform(80, 90, count).round(2) for task in (1, 2)}
    pd.DataFrame({"step": steps, "train_task": 1 + (steps > count // 2), **accuracies}).to_csv("log.csv", index=False)


def write_runs(steps: int, run_count: int) -> None:
    """Train the runs that other commands start from."""
    mindgap.train([*sizes.REPLAY_SETTINGS, f"steps={steps}"], "run")
    mindgap.train([*sizes.REPLAY_SETTINGS, f"steps={steps}", "data.path=old.npz", "benchmark.task_count=1"], "week0")
    mindgap.update("week0", "new.npz", "week1", sizes.UPDATE_SETTINGS)
    mindgap.update("week0", "new.npz", "forgetful", ["strategy=finetune", "lr=0.05"])

    for number in range(run_count):  # four methods, with more seeds as the input grows
        method = ("er", "finetune", "ace", "joint")[number % 4]
        settings = [f"strategy={method}", f"seed={number // 4}", f"steps={sizes.STEPS_OF_A_JOB}"]
        mindgap.train([*sizes.REPLAY_SETTINGS, *settings], f"runs/{number}")

    resnet = ["model=timm/resnet18", "model.pretrained=false", f"model.input_size={sizes.PRETRAINED_SHAPE[-1]}"]
    data = ["benchmark=folder", "data.path=photos_old.npz", "benchmark.task_count=1"]
    batches = ["batch_size=16", "replay_size=16", "memory_size=300", "steps=20", "eval.every=1000", "eval.dense=0"]
    mindgap.train(
        [*resnet, *data, *batches, "strategy=finetune", "optimizer=adamw", "lr=0.001", "logger=none"], "resnet"
    )


def write_all(scale: int) -> None:
    """Write every input of this scale to the working directory."""
    size = sizes.sizes_at(scale)
    write_tasks("", sizes.TRAIN_EXAMPLES, size["test_examples"] // 2, sizes.IMAGE_SHAPE)
    write_tasks("photos_", 400, 50, sizes.PRETRAINED_SHAPE)
    write_image_folders(size["images"])
    write_predictions(size["table_rows"])
    write_accuracy_log(size["log_rows"])
    write_runs(size["steps"], size["runs"])
    shutil.copytree(PLUGINS, "plugins")
