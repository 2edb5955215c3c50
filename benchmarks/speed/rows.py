"""The rows of the table: what is timed, on which input, and against which reference."""

from typing import NamedTuple

from benchmarks.speed.sizes import (
    LEARNING_RATE_SETTING,
    README_SETTINGS,
    README_STEPS,
    REPLAY_SETTINGS,
    SMALL,
    STEPS_OF_A_JOB,
    UPDATE_SETTINGS,
)

Arguments = tuple[str, ...]  # for the Python interpreter


class Reference(NamedTuple):
    """Something that does the core of a row's work without mindgap, or with less of it."""

    name: str
    arguments: Arguments


class Row(NamedTuple):
    """One entry point. Its small input has `size` of the `unit`. A size of 0 means that it takes no input."""

    name: str
    size: int
    unit: str
    ours: Arguments
    reference: Reference


def command(*arguments: str) -> Arguments:
    """Return the arguments that run a command of mindgap."""
    return ("-m", "mindgap", *arguments)


def function(name: str) -> Arguments:
    """Return the arguments that call a function of this package, given as `module.function`."""
    return ("-m", "benchmarks.speed.call", name, "{scale}")


def reference(name: str, function_name: str) -> Reference:
    """Return a reference that is a function of this package."""
    return Reference(name, function(function_name))


def command_and_function(name: str, size: int, unit: str, arguments: list[str], against: Reference) -> list[Row]:
    """Return the rows of a command and of the Python function of the same name."""
    return [
        Row(f"mindgap {name}", size, unit, command(name, *arguments), against),
        Row(f"{name}()", size, unit, function(f"functions.{name}"), against),
    ]


TWO_TASKS = [*REPLAY_SETTINGS, "steps={steps}", "hydra.run.dir=out"]
SHORT_JOBS = [*REPLAY_SETTINGS, f"steps={STEPS_OF_A_JOB}", "hydra.launcher.n_jobs=1", "hydra.sweep.dir=out"]
# With a fixed learning rate, there would be nothing to tune and only one trial.
TUNED_JOBS = [setting for setting in SHORT_JOBS if setting != LEARNING_RATE_SETTING]
PLUGINS = ["--config-dir", "plugins", "loss=focal", "parts=synaptic", "probes=distance", "readouts=[neighbour]"]
PLAIN_TRAINING = reference("A plain loop", "plain.train")
PLAIN_UPDATE = reference("A plain loop on one task", "plain.update")
REPLAY_LOOP = reference("The loop with plain replay", "own_loop.replay")

COMMAND_ROWS = [
    Row(
        "The README's command",
        sum(README_STEPS),
        "steps",
        command("train", *README_SETTINGS),
        reference("Its matrix products", "readme_command.matrix_products"),
    ),
    *command_and_function("train", 2 * SMALL["steps"], "steps", TWO_TASKS, PLAIN_TRAINING),
    Row(
        "mindgap train, with four plugins",
        2 * SMALL["steps"],
        "steps",
        command("train", *TWO_TASKS, *PLUGINS),
        PLAIN_TRAINING,
    ),
    Row(
        "mindgap train -m",
        SMALL["jobs"],
        "jobs",
        command("train", "-m", *SHORT_JOBS, "seed=range({jobs})"),
        reference("Plain loops", "plain.sweep"),
    ),
    Row(
        "mindgap tune",
        SMALL["jobs"],
        "trials",
        command("tune", *TUNED_JOBS, "tune.trials={jobs}"),
        reference("Plain loops", "plain.tune"),
    ),
    Row(
        "mindgap inspect",
        SMALL["images"],
        "images",
        command("inspect", "benchmark=folder", "data.path=images", "data.root=out/cache", "--out", "out/tasks.png"),
        reference("Pillow and one figure", "bare.decode_images"),
    ),
    Row(
        "mindgap report",
        SMALL["runs"],
        "runs",
        command("report", "runs", "--out", "out"),
        reference("pandas and one figure", "bare.report"),
    ),
    Row(
        "report_tables()",
        SMALL["runs"],
        "runs",
        function("functions.report_tables"),
        reference("pandas", "bare.read_runs"),
    ),
    Row(
        "metrics_from_csv()",
        SMALL["log_rows"],
        "lines",
        function("functions.metrics_from_csv"),
        reference("pandas", "bare.read_log"),
    ),
    *command_and_function("explain", 2 * SMALL["steps"], "steps", ["run", "--out", "out"], PLAIN_TRAINING),
    *command_and_function(
        "update", SMALL["steps"], "steps", ["week0", "new.npz", "--out", "out", *UPDATE_SETTINGS], PLAIN_UPDATE
    ),
    *command_and_function(
        "check",
        SMALL["test_examples"],
        "examples",
        ["week1", "--out", "out", "--no-explain"],
        reference("pandas and one figure", "bare.check"),
    ),
    Row(
        "mindgap check, explaining a failure",
        SMALL["test_examples"],
        "examples",
        command("check", "forgetful", "--out", "out"),
        reference("One plain evaluation", "plain.predict"),
    ),
    *command_and_function(
        "compare",
        SMALL["table_rows"],
        "examples",
        ["old.csv", "new.csv", "--slice", "country", "--out", "out"],
        reference("pandas", "bare.compare"),
    ),
    *command_and_function("repair", SMALL["steps"], "steps", ["forgetful", "--out", "out"], PLAIN_UPDATE),
    *command_and_function(
        "export",
        SMALL["test_examples"] // 2,
        "examples",
        ["week0", "--out", "out/model.pt2"],
        reference("torch.export", "plain.export"),
    ),
    Row(
        "load(), TrainedModel.predict()",
        SMALL["test_examples"],
        "examples",
        function("functions.load_and_predict"),
        reference("One plain evaluation", "plain.predict"),
    ),
    Row(
        "mindgap dashboard",
        0,
        "",
        command("dashboard", "--dry-run"),
        reference("An empty workspace", "bare.make_workspace"),
    ),
]
LOOP_ROWS = [
    Row(
        "steady on a ResNet-18",
        SMALL["pretrained_steps"],
        "steps",
        function("functions.steady_on_a_resnet"),
        reference("strategy=er", "functions.replay_on_a_resnet"),
    ),
    Row(
        "Watcher",
        SMALL["loop_steps"],
        "steps",
        function("own_loop.watcher"),
        reference("The loop with plain evaluations", "own_loop.evaluated_replay"),
    ),
    Row(
        "WatcherCallback",
        SMALL["loop_steps"],
        "steps",
        function("lightning_loop.with_callback"),
        reference("Lightning's validation", "lightning_loop.with_validation"),
    ),
    Row(
        "AARLoss, CosineHead",
        SMALL["loop_steps"],
        "steps",
        function("own_loop.aar_loss"),
        reference("Cross-entropy", "own_loop.cross_entropy"),
    ),
    Row("LPR", SMALL["loop_steps"], "steps", function("own_loop.lpr"), REPLAY_LOOP),
    Row("Stabilizer on an MLP", SMALL["loop_steps"], "steps", function("own_loop.stabilizer"), REPLAY_LOOP),
    Row(
        "Stabilizer on 32 layers with LoRA",
        SMALL["deep_steps"],
        "steps",
        function("language.deep_stabilizer"),
        reference("Replay of as many tokens", "language.deep_replay"),
    ),
    Row(
        "TrainerWatcher, distilgpt2 with LoRA",
        SMALL["language_steps"],
        "steps",
        function("language.stabilized_fine_tune"),
        reference("A fine-tune without replay", "language.plain_fine_tune"),
    ),
    Row(
        "sample_memory()",
        SMALL["texts"],
        "texts",
        function("language.sample_memory"),
        reference("transformers' generate", "language.generate"),
    ),
]
ROWS = COMMAND_ROWS + LOOP_ROWS
