"""References for the commands that need no torch: the libraries alone read the same files, and draw one figure.

Each function imports its own libraries, because their start-up is part of what is compared.
"""

import json
from pathlib import Path


def draw_lines(lines: list) -> None:
    """Save a figure with a line for each sequence of numbers."""
    from matplotlib.figure import Figure

    figure = Figure()
    axes = figure.subplots()
    for line in lines:
        axes.plot(line)
    figure.savefig("plain.png")


def read_runs(scale: int) -> None:
    """Read each run's summary and accuracies, and average the accuracies."""
    import pandas as pd

    histories = []
    for run in Path("runs").glob("[0-9]*"):
        strategy = json.loads((run / "summary.json").read_text("utf-8"))["strategy"]
        histories.append(pd.read_csv(run / "history.csv").assign(strategy=strategy))
    accuracies = pd.concat(histories, ignore_index=True).eval("accuracy = correct / total")
    accuracies.groupby(["strategy", "eval_task", "step"])["accuracy"].mean().to_csv("plain.csv")


def report(scale: int) -> None:
    """Average the runs, and draw them."""
    import pandas as pd

    read_runs(scale)
    draw_lines([means["accuracy"] for _, means in pd.read_csv("plain.csv").groupby(["strategy", "eval_task"])])


def check(scale: int) -> None:
    """Read an update's predictions and accuracies, and draw the accuracies."""
    import pandas as pd

    pd.read_csv("week1/predictions.csv")
    history = pd.read_csv("week1/history.csv")
    draw_lines([task["correct"] / task["total"] for _, task in history.groupby("eval_task")])


def compare(scale: int) -> None:
    """Join two tables of predictions, and compute both accuracies for each class and each country."""
    import pandas as pd

    joined = pd.read_csv("old.csv").merge(pd.read_csv("new.csv")[["id", "prediction"]], on="id", validate="1:1")
    is_right = joined[["prediction_x", "prediction_y"]].eq(joined["label"], axis=0)
    for column in ("label", "country"):
        is_right.groupby(joined[column]).mean()


def read_log(scale: int) -> None:
    """Read the log of accuracies, and find each task's lowest."""
    import pandas as pd

    pd.read_csv("log.csv").min()


def decode_images(scale: int) -> None:
    """Decode every image, and draw one figure."""
    import numpy as np
    from PIL import Image

    images = np.stack([Image.open(path) for path in Path("images").glob("*/*.png")])
    draw_lines([images.mean(axis=(1, 2, 3))])


def make_workspace(scale: int) -> None:
    """Make an empty W&B workspace, without saving it."""
    from wandb_workspaces.workspaces import Workspace

    Workspace(entity="team", project="mindgap")
