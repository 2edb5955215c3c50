"""The sizes of the small inputs, and the settings that mindgap and its references share."""

from typing import Any

SMALL = {
    "steps": 100,  # for each of the two tasks
    "test_examples": 1050,  # of both tasks together
    "jobs": 2,
    "runs": 12,
    "images": 1000,
    "table_rows": 100_000,
    "log_rows": 10_000,
    "loop_steps": 200,
    "deep_steps": 10,
    "language_steps": 10,
    "pretrained_steps": 20,
    "texts": 16,
}

CLASS_COUNT = 10
IMAGE_SHAPE = (3, 16, 16)
TRAIN_EXAMPLES = 2000  # for each task
BATCH_SIZE = 32  # new examples; as many again are replayed
MEMORY_SIZE = 200
EVALUATION_INTERVAL = 50
HIDDEN_WIDTH = 256
STEPS_OF_A_JOB = 100
PRETRAINED_SHAPE = (3, 64, 64)

LEARNING_RATE_SETTING = "lr=0.05"
# These make mindgap do the work of `plain.train`: replay with an MLP, evaluated on a fixed schedule.
REPLAY_SETTINGS = (
    "benchmark=folder",
    "data.path=tasks.npz",
    "model=mlp",
    f"model.hidden=[{HIDDEN_WIDTH},{HIDDEN_WIDTH}]",
    "strategy=er",
    "optimizer=sgd",
    LEARNING_RATE_SETTING,
    "augment=false",
    f"batch_size={BATCH_SIZE}",
    f"replay_size={BATCH_SIZE}",
    f"memory_size={MEMORY_SIZE}",
    f"eval.every={EVALUATION_INTERVAL}",
    "eval.dense=0",
    "logger=none",
)
UPDATE_SETTINGS = ("strategy=er", LEARNING_RATE_SETTING)
# At the scale 10, these are the default steps.
README_SETTINGS = ("strategy=lpr", "lr=0.5", "omega=0.01", "steps={readme_steps}", "hydra.run.dir=out")
README_STEPS = (50, 75, 100, 125)


def sizes_at(scale: int) -> dict[str, Any]:
    """Return each size of an input that is `scale` times as large as the small one."""
    readme_steps = [steps * scale for steps in README_STEPS]
    return {"scale": scale, "readme_steps": readme_steps} | {name: size * scale for name, size in SMALL.items()}
