"""The Python interface for updating a deployed model: `update`, `check`, `compare`, `repair` and `export`.

The commands of the same names call these functions. Each imports what it needs only when it is called, so that
checking a run or comparing two tables does not wait for torch.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mindgap.deploy.arguments import Limit, Names, parse_limits, parse_measure_limits, parse_names
from mindgap.deploy.gate.runs import check_run
from mindgap.deploy.gate.verdict_files import store_verdict, withdraw_verdict
from mindgap.deploy.huggingface.sources import find_compared_models, find_models, is_model_folder, require_last_model
from mindgap.deploy.verdict import Verdict
from mindgap.support.errors import UserError
from mindgap.support.files import absolute_path
from mindgap.support.process import add_import_paths, swap_attribute

if TYPE_CHECKING:
    import pandas as pd

    from mindgap.deploy.huggingface.inputs import TextData
    from mindgap.run.api import Run

REPAIR_METHODS = ("distill", "blend")


def update(
    run: str | Path,
    data: str | Path,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
) -> "Run":
    """Teach the model of a finished run one new batch of data, as `mindgap update` does.

    Args:
        run: The folder of a finished run or update. It is never changed.
        data: The new data, which become one task: a folder of images, a list or an `.npz` file.
        out: A new folder for the update. If it holds the same update unfinished, that is resumed.
        overrides: Settings that differ from those of `run`, such as `["steps=100"]`.
        config_dir: A folder with your own config files and Python modules.

    Returns:
        The finished update. One that diverges raises no error, and fails `mindgap.check`.

    Raises:
        UserError: A setting or the data cannot be used, or `out` holds something else.

    Example:
        ```python
        import numpy as np

        import mindgap

        rng = np.random.default_rng(0)
        for name in ("old", "new"):
            labels = rng.integers(0, 2, 600)
            np.savez(f"{name}.npz", x=rng.normal(2 * labels[:, None], 1, (600, 8)).astype("float32"), y=labels)
        settings = ["benchmark=folder", "data.path=old.npz", "benchmark.task_count=1", "steps=20", "logger=none"]
        mindgap.train([*settings, "model=mlp", "model.hidden=[16]"], "runs/w0")

        run = mindgap.update("runs/w0", "new.npz", "runs/w1", ["steps=5"])
        print(run.metrics["final_acc_per_task"])
        ```
    """
    from mindgap.config.command_line import read_command_line
    from mindgap.deploy.update.api import run_update
    from mindgap.run.api import Run, in_callers_process, require_override_list

    require_override_list(overrides)
    with in_callers_process():
        composer, run_overrides, _ = read_command_line(overrides, config_dir=config_dir)
        summary = run_update(composer, absolute_path(run), absolute_path(data), absolute_path(out), run_overrides)
    return Run(absolute_path(out), summary)


def check(
    run: str | Path,
    out: str | Path | None = None,
    *,
    max_drop: Limit = None,
    max_class_drop: Limit = None,
    max_flips: Limit = None,
    max_total_drop: Limit = None,
    max_dip: Limit = None,
    min_new: Limit = None,
    max_measure_drop: Mapping[str, Limit] | None = None,
    allow_undecided: bool = False,
    explain: bool = True,
    trust: bool = False,
    config_dir: str | Path | None = None,
) -> Verdict:
    """Decide whether an update is fit to serve, as `mindgap check` does. The run records the verdict.

    Each limit is a number, `"off"` to remove it, or None for its default.

    Args:
        run: The folder of an update or a Watcher, or of an ordinary run, whose last task is then checked.
        out: Where to write `check.html`, `check.md` and `check.json`. The default is `run`.
        max_drop: The limit on each earlier task's final drop in accuracy, in points. The default is 1.
        max_class_drop: The limit on each class's drop in accuracy and in precision. The default is 5.
        max_flips: The limit on the percentage of old test examples that turn wrong. The default is 3.
        max_total_drop: The limit on each earlier task's drop from its best in the chain of updates. The default is 3.
        max_dip: The limit on each earlier task's worst drop during the update. It is off by default.
        min_new: The lowest acceptable accuracy on the new task. By default, that only has to have been learned.
        max_measure_drop: The limit on each other measure's change for the worse, such as `{"loss": 0.1}`.
        allow_undecided: Whether an UNDECIDED verdict counts as passed.
        explain: Whether to run the model after a failure, to find the layers at fault and a possible repair.
        trust: Whether to run any code that the run's config names. Give it only for a run that you trust.
        config_dir: A folder with your own Python modules, if the run's model needs them.

    Returns:
        The verdict. A failure raises no error, so test the result with `if`.

    Raises:
        UserError: The run or a limit cannot be used, or the verdict cannot be written.

    Example:
        ```python
        import torch

        import mindgap

        inputs = torch.randn(400, 2)
        model = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.eye_(model.weight)
        watcher = mindgap.Watcher(model, [(inputs, inputs.argmax(dim=1))] * 2, "outputs/mine")
        watcher.end_task()
        model.weight.data[0, 0] = 2  # stands in for an update
        watcher.step()
        watcher.end_task()

        verdict = mindgap.check("outputs/mine", max_drop=2)
        print(verdict.verdict, verdict.reasons)
        ```
    """
    run = absolute_path(run)
    out = absolute_path(out) if out else run
    withdraw_verdict(out, run)
    limits = parse_limits(
        max_drop=max_drop,
        max_class_drop=max_class_drop,
        max_flips=max_flips,
        max_total_drop=max_total_drop,
        max_dip=max_dip,
        min_new=min_new,
    )
    with _importing_from(config_dir):
        judgement = check_run(run, limits, parse_measure_limits(max_measure_drop), explain, trust)
    judgement.allows_undecided = allow_undecided
    store_verdict(judgement, out, run, limits)
    return Verdict(judgement, out)


def compare(
    old: "str | Path | pd.DataFrame",
    new: "str | Path | pd.DataFrame",
    data: "str | Path | pd.DataFrame | None" = None,
    overrides: Sequence[str] = (),
    *,
    new_data: "str | Path | pd.DataFrame | None" = None,
    out: str | Path | None = None,
    id: str | None = None,
    prediction: str | None = None,
    label: str | None = None,
    score: str | None = None,
    slice: Names = (),
    metric: Names = (),
    separator: str | None = None,
    positive: str | int | bool | None = None,
    threshold: float | None = None,
    max_drop: Limit = None,
    max_class_drop: Limit = None,
    max_slice_drop: Limit = None,
    max_flips: Limit = None,
    min_new: Limit = None,
    max_measure_drop: Mapping[str, Limit] | None = None,
    allow_undecided: bool = False,
    trust: bool = False,
    config_dir: str | Path | None = None,
) -> Verdict:
    """Decide whether one model may replace another, as `mindgap compare` does.

    The arguments are the command's flags. Each limit is a number, `"off"` to remove it, or None for its default.

    Args:
        old: The model in service: a DataFrame or a file with its predictions, logs of lm-evaluation-harness, a run's
            folder, a checkpoint, or a Hugging Face model's folder or name. A DataFrame's index counts as a column.
        new: The model that is to replace it, in any such form. A Trainer's folder stands for all its checkpoints.
        data: A table of labels, or for models the old test data. Leave it out if the tables of predictions hold the
            labels, or to let a language model write its own.
        overrides: Settings of the models and the data, such as `["new.model=timm/resnet18"]`.
        new_data: For Hugging Face models, a table of examples of what the new model was fine-tuned on.
        out: Where to write `check.html`, `check.md` and `check.json`. By default, nothing is written.
        id: The column by which examples are matched.
        prediction: The column of predictions, or the old and the new model's as `"old_column,new_column"`.
        label: The column of labels.
        score: The column of probabilities or other scores. For one column a class, give a pattern such as `"p_*"`.
        slice: The columns whose values are judged one by one, such as `["country", "device"]`.
        metric: Any of `precision`, `recall`, `f1`, `auroc`, `average_precision` and `log_loss`. `mae` and `rmse` make
            the comparison a regression, and `exact_match` says that the predictions are free answers.
        separator: The text between several labels in one cell.
        positive: Which of two classes is the positive one.
        threshold: The score from which on a class is predicted. For probabilities, the default is 0.5.
        max_drop: The limit on each task's drop in accuracy, in points. The default is 1.
        max_class_drop: The limit on each class's drop in accuracy and in precision. The default is 5.
        max_slice_drop: The limit on each slice's drop in accuracy. The default is 5.
        max_flips: The limit on the percentage of test examples that turn wrong. The default is 3.
        min_new: The lowest acceptable accuracy on `new_data`. By default, that only has to have been learned.
        max_measure_drop: The limit on each metric's change for the worse, in its own unit, such as `{"f1": 0.01}`.
        allow_undecided: Whether an UNDECIDED verdict counts as passed.
        trust: Whether to run any code that a run's config or a model names. Give it only for those that you trust.
        config_dir: A folder with your own config files and Python modules.

    Returns:
        The verdict. A failure raises no error, so test the result with `if`.

    Raises:
        UserError: The inputs cannot be read in exactly one way, or do not hold the same examples.

    Example:
        ```python
        import pandas as pd

        import mindgap

        old = pd.DataFrame({"y": [0, 1] * 200, "p": [0.2, 0.9] * 195 + [0.6] * 10})
        old["country"] = ["FR"] * 80 + ["US"] * 320
        new = old.assign(p=[0.4] * 40 + old["p"].tolist()[40:])
        verdict = mindgap.compare(old, new, label="y", score="p", slice="country", max_measure_drop={"auroc": 0.01})
        print(verdict.markdown)
        ```
    """
    from mindgap.deploy.gate.compare import Comparison, judge_comparison  # imports pandas
    from mindgap.deploy.gate.inputs.options import TableOptions

    out = absolute_path(out) if out else None
    if out and is_model_folder(out):
        raise UserError(
            f"--out {out} holds a model, and a verdict there would seem to be its own. Choose another folder."
        )
    withdraw_verdict(out)
    limits = parse_limits(
        max_drop=max_drop,
        max_class_drop=max_class_drop,
        max_slice_drop=max_slice_drop,
        max_flips=max_flips,
        min_new=min_new,
    )
    options = TableOptions(
        id=id,
        prediction=prediction,
        label=label,
        score=score,
        slices=tuple(parse_names(slice)),
        metrics=tuple(parse_names(metric)),
        separator=separator,
        positive=None if positive is None else str(positive),
        threshold=threshold,
    )
    measure_limits = parse_measure_limits(max_measure_drop)
    # Settings such as model= say that a folder with a config.json holds a checkpoint of another library.
    models = None if overrides else find_compared_models(old, new)
    if models:
        if options != TableOptions(label=label):
            raise UserError("Of the flags for columns and metrics, only --label applies to Hugging Face models.")
        from mindgap.deploy.huggingface.compare import compare_models  # imports torch and transformers

        judgement = compare_models(*models, _text_data(data, new_data, label), limits, measure_limits, trust)
    else:
        if new_data is not None:
            raise UserError("--new-data applies only to two Hugging Face models, without key=value settings.")
        comparison = Comparison(
            _table_or_path("old", old),
            _table_or_path("new", new),
            None if data is None else _table_or_path("data", data),
            options,
            overrides,
            absolute_path(config_dir) if config_dir else None,
            trust,
        )
        with _importing_from(config_dir):
            judgement = judge_comparison(comparison, limits, measure_limits)
    judgement.allows_undecided = allow_undecided
    store_verdict(judgement, out)
    return Verdict(judgement, out)


def repair(
    model: str | Path,
    out: str | Path,
    *,
    base: str | Path | None = None,
    old_data: "str | Path | pd.DataFrame | None" = None,
    new_data: "str | Path | pd.DataFrame | None" = None,
    label: str | None = None,
    method: Literal["distill", "blend"] = "distill",
    max_drop: Limit = None,
    max_class_drop: Limit = None,
    max_flips: Limit = None,
    max_total_drop: Limit = None,
    min_new: Limit = None,
    max_measure_drop: Mapping[str, Limit] | None = None,
    allow_undecided: bool = False,
    trust: bool = False,
    config_dir: str | Path | None = None,
) -> Verdict:
    """Undo the forgetting of an update or of a fine-tuned Hugging Face model, as `mindgap repair` does.

    A limit that you leave at None is that of an update's last check, or else its default.

    Args:
        model: The folder of an update, or the fine-tuned model's folder or name. It is never changed.
        out: A new folder for the repaired model. Nothing is written if the verdict is FAILED.
        base: The Hugging Face model that was fine-tuned. Leave this and the next three out for an update.
        old_data: A table of examples of what `base` knows. A language model can write its own.
        new_data: A table of examples of what `model` was fine-tuned on.
        label: The column of a classifier's labels, if that is not `label`.
        method: `"distill"`, or `"blend"` to only blend the old and the new weights, which takes no gradient step.
        max_drop: As for `mindgap.check`.
        max_class_drop: As for `mindgap.check`.
        max_flips: As for `mindgap.check`.
        max_total_drop: As for `mindgap.check`. It applies only to an update.
        min_new: As for `mindgap.check`.
        max_measure_drop: The limit on the rise of a language model's loss, as in the default `{"loss": 0.1}`.
        allow_undecided: Whether an UNDECIDED verdict counts as passed.
        trust: Whether to run any code that the run's config or a model names. Give it only for those that you trust.
        config_dir: A folder with your own Python modules, if the run's model needs them.

    Returns:
        The verdict on the repaired model, which is FAILED if no repair passes.

    Raises:
        UserError: The model or the data cannot be used, or `out` holds something else.

    Example:
        ```python
        import numpy as np

        import mindgap

        rng = np.random.default_rng(0)
        for name in ("old", "new"):
            labels = rng.integers(0, 2, 600)
            np.savez(f"{name}.npz", x=rng.normal(2 * labels[:, None], 1, (600, 8)).astype("float32"), y=labels)
        settings = ["benchmark=folder", "data.path=old.npz", "benchmark.task_count=1", "steps=20", "logger=none"]
        mindgap.train([*settings, "model=mlp", "model.hidden=[16]"], "runs/w0")
        mindgap.update("runs/w0", "new.npz", "runs/w1", ["steps=5"])

        verdict = mindgap.repair("runs/w1", "runs/w1b", max_flips=1)
        print(verdict.verdict, verdict.folder)
        ```
    """
    from mindgap.run.api import preserve_process_state  # imports torch

    if method not in REPAIR_METHODS:
        raise UserError(f"--method {method}: the methods are {' and '.join(REPAIR_METHODS)}.")
    out = absolute_path(out)
    limits = parse_limits(
        max_drop=max_drop,
        max_class_drop=max_class_drop,
        max_flips=max_flips,
        max_total_drop=max_total_drop,
        min_new=min_new,
    )
    measure_limits = parse_measure_limits(max_measure_drop)
    with preserve_process_state(), _importing_from(config_dir):
        if base is None:
            from mindgap.deploy.repair.runs import repair_run

            is_model = any(isinstance(source.location, Path) for source in find_models(model))
            if is_model or old_data is not None or new_data is not None or label or measure_limits:
                raise UserError(
                    "To repair a Hugging Face model, give its base model too: BASE TUNED --new-data FILE. To repair an "
                    "update, give neither data nor --label nor --max-measure-drop."
                )
            judgement = repair_run(absolute_path(model), out, method, limits, allow_undecided, trust)
        else:
            sources = require_last_model(base), require_last_model(model)
            from mindgap.deploy.huggingface.repair import repair_model

            data = _text_data(old_data, new_data, label)
            judgement = repair_model(*sources, data, out, method, limits, measure_limits, allow_undecided, trust)
    return Verdict(judgement, None if judgement.failures else out)


def export(
    run: str | Path, out: str | Path, *, force: bool = False, trust: bool = False, config_dir: str | Path | None = None
) -> str:
    """Write a run's model as a file that can be served without mindgap, as `mindgap export` does.

    An update that was never checked gets the default check first.

    Args:
        run: The folder of a finished run or update.
        out: The file to write. Its suffix chooses the format: `.onnx`, `.pt2` or `.safetensors`.
        force: Whether to export even a run that collapsed or does not pass its check.
        trust: Whether to run any code that the run's config names. Give it only for a run that you trust.
        config_dir: A folder with your own Python modules, if the run's model needs them.

    Returns:
        A message that says how the file was verified against the run's predictions.

    Raises:
        UserError: The run does not pass its check, or its model cannot be exported in this format.

    Example:
        ```python
        import mindgap

        run = mindgap.train(["strategy=er", "tasks=2", "steps=10", "model.hidden=[32]", "logger=none"])
        print(mindgap.export(run.folder, "model.safetensors"))
        ```
    """
    from mindgap.deploy.export.api import export_run  # these import torch
    from mindgap.run.api import preserve_process_state

    with preserve_process_state(), _importing_from(config_dir):
        return export_run(absolute_path(run), absolute_path(out), trust=trust, force=force)


def _table_or_path(name: str, source: object) -> "Path | pd.DataFrame":
    """Return a DataFrame as it is, and a path in its absolute form."""
    import pandas as pd

    if isinstance(source, str | os.PathLike):
        return absolute_path(os.fspath(source))
    if isinstance(source, pd.Series):
        return source.to_frame(source.name or ("label" if name == "data" else "prediction"))
    if isinstance(source, pd.DataFrame):
        return source
    raise UserError(f"{name} is a {type(source).__name__}. Give a path or a pandas DataFrame.")


def _text_data(old_data: object, new_data: object, label: str | None) -> "TextData":
    """Return the tables that were given for Hugging Face models."""
    from mindgap.deploy.huggingface.inputs import TextData

    old = None if old_data is None else _table_or_path("The old data", old_data)
    new = None if new_data is None else _table_or_path("The new data", new_data)
    return TextData(old, new, label)


@contextmanager
def _importing_from(config_dir: str | Path | None) -> Iterator[None]:
    """Let a run's config find the user's modules, in `config_dir` and in the current folder."""
    with swap_attribute(sys, "path", sys.path.copy()):
        user_folders = [absolute_path(config_dir)] if config_dir else []
        add_import_paths([*user_folders, absolute_path(".")])
        yield
