"""The Python functions that match mindgap's commands. Each call is timed as a whole process, with its imports."""

import mindgap
from benchmarks.speed import sizes


def train(scale: int) -> None:
    mindgap.train([*sizes.REPLAY_SETTINGS, f"steps={sizes.sizes_at(scale)['steps']}"], "out")


def update(scale: int) -> None:
    mindgap.update("week0", "new.npz", "out", sizes.UPDATE_SETTINGS)


def explain(scale: int) -> None:
    mindgap.explain("run", out="out")


def check(scale: int) -> None:
    mindgap.check("week1", "out", explain=False)


def compare(scale: int) -> None:
    mindgap.compare("old.csv", "new.csv", slice="country")


def repair(scale: int) -> None:
    mindgap.repair("forgetful", "out")


def export(scale: int) -> None:
    mindgap.export("week0", "out/model.pt2")


def report_tables(scale: int) -> None:
    mindgap.report_tables("runs")


def metrics_from_csv(scale: int) -> None:
    mindgap.metrics_from_csv("log.csv")


def load_and_predict(scale: int) -> None:
    from benchmarks.speed.plain import load_split  # it imports torch, which the other calls should not pay for

    model = mindgap.load("week1")
    for task in ("old", "new"):
        model.predict(load_split(task, "test")[0].cpu())


def update_resnet(scale: int, settings: list[str]) -> float:
    """Update a ResNet-18 with AdamW, and return the seconds of training, without evaluation."""
    steps = sizes.sizes_at(scale)["pretrained_steps"]
    run = mindgap.update("resnet", "photos_new.npz", "out", [*settings, f"steps={steps}"])
    return run.summary["seconds"]["training"]


def steady_on_a_resnet(scale: int) -> float:
    return update_resnet(scale, ["strategy=steady"])


def replay_on_a_resnet(scale: int) -> float:
    return update_resnet(scale, ["strategy=er", "optimizer=adamw", "schedule=warmup_cooldown"])
