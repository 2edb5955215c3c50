"""A run's served model as one file, which takes its place only once it has been seen to answer as the run did."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from itertools import chain, count, pairwise, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mindgap import __version__
from mindgap.deploy.export.formats import FORMATS, Written
from mindgap.deploy.kept_examples import kept_rows
from mindgap.models.adopted import Adopted
from mindgap.models.classifier import MASKED
from mindgap.models.preparation import preprocessing
from mindgap.run.load import load_run
from mindgap.run.trained import TrainedModel
from mindgap.store.folder import RunFolder
from mindgap.store.kept import read_kept
from mindgap.store.migrations import FORMAT
from mindgap.store.predictions import verified_predictions
from mindgap.store.verdict import objection_to
from mindgap.support.errors import UserError
from mindgap.support.files import replacing

RANDOM_ROWS = 32
TOLERANCE = 5e-4  # of the largest score: runtimes add and fuse in another order


def export(run: Path, out: Path, *, trust: bool = False, force: bool = False) -> str:
    """Write `out` in the format that its suffix names, and return what to tell the user."""
    if (kind := FORMATS.get(out.suffix.lower())) is None:
        raise UserError(f"--out {out}: the name has to end in {', '.join(FORMATS)}.")
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")
    if missing := [package for package in kind.packages if not find_spec(package)]:
        raise UserError(f"A {out.suffix} file needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    model = load_run(run, trust).requires_grad_(False)
    if not force and (objection := objection_to(RunFolder(run))):
        raise UserError(f"{objection} To export it all the same, add --force.")
    with tempfile.TemporaryDirectory() as scratch:  # nothing lies beside `out` until it is verified
        draft = Path(scratch, f"model{out.suffix.lower()}")
        try:
            written = kind.write(model, draft, json.dumps(_metadata(model), ensure_ascii=False))
            evidence = _verify(written, model, run)
        except (UserError, OSError):
            raise
        except Exception as error:  # an exporter raises whatever tracing someone's code has raised
            raise UserError(
                f"The model of {run} cannot be exported as {out.suffix}: {_cause(error)} Another format may work."
            ) from error
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            shutil.copyfile(draft, partial)
    return f"Wrote {out}, with {len(model.classes)} classes. {evidence} {written.remark}".strip()


def _metadata(model: TrainedModel) -> dict[str, object]:
    backbone = model.network.backbone
    origin = backbone.origin if isinstance(backbone, Adopted) else None
    built_by = origin and {
        "library": origin.library,
        "name": origin.name,
        "arguments": origin.arguments | {"num_classes": len(model.classes)},
    }
    return {
        "format": FORMAT,
        "exported_by": f"mindgap {__version__}",
        "classes": model.classes,
        "shape": list(model.shape),
        "input_range": model.input_range,
        "framing": model.framing and asdict(model.framing),
        "preprocessing": preprocessing(model.network),
        "model": built_by,
    }


def _cause(error: BaseException) -> str:
    """The exporters wrap what went wrong in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}."


@torch.no_grad()
def _verify(written: Written, model: TrainedModel, run: Path) -> str:
    """Raise unless the file passes, and otherwise say what it was compared with."""
    inputs, answers = _kept_rows(model, run) or (_random_rows(model), None)
    largest, ties = 0.0, 0
    for rows in _batches(len(inputs), model.chunk_rows):
        batch = model.as_floats(torch.from_numpy(np.array(inputs[rows])))
        expected, found = model(batch), written.scores(batch)
        if found.shape != expected.shape:
            raise _failed(f"it gives scores of shape {tuple(found.shape)}, not {tuple(expected.shape)}")
        answerable = expected.isfinite() & (expected != MASKED)
        tolerance = TOLERANCE * float(torch.where(answerable, expected, 0).abs().max())
        if written.same_scores:
            difference = float(torch.where(answerable, found - expected, 0).abs().max())
            if not difference <= tolerance:
                raise _failed(f"its scores differ from the run's by {difference:.3g}")
            largest = max(largest, difference)
        elif not _ranks_alike(found, expected, tolerance):
            raise _failed("it ranks the classes otherwise than the run")
        recorded, given = expected.argmax(dim=1) if answers is None else answers[rows], found.argmax(dim=1)
        if not _are_best(recorded, expected, tolerance):
            raise _other_answers(run)
        if not _are_best(given, expected, tolerance):
            raise _failed("it gives other answers than the run")
        ties += int((given != recorded).sum())
    source = f"the run's own answers on its {len(inputs):,} test rows"
    if answers is None:
        source = f"mindgap.load's answers on {len(inputs)} seeded random inputs (the run's test rows are not at hand)"
    but = f", but for {ties} where two classes tie" if ties else ""
    return f"It gives {source}{but}." + (f" Scores differ by at most {largest:.1g}." if written.same_scores else "")


def _kept_rows(model: TrainedModel, run: Path) -> tuple[np.ndarray, Tensor] | None:
    folder, kept = RunFolder(run), read_kept(run)
    summary = folder.finished()
    if kept is None and summary["config"]["benchmark"]["source"] == "folder":
        with suppress(UserError):  # its data have moved or changed
            kept = kept_rows(folder, summary)
    if kept is None or not (names := [line.after for line in verified_predictions(folder)]):
        return None
    number = {name: index for index, name in enumerate(model.classes)}
    if len(names) != len(kept.test.inputs) or not number.keys() >= set(names):
        raise _other_answers(run)
    return kept.test.inputs, torch.tensor([number[name] for name in names])


def _random_rows(model: TrainedModel) -> np.ndarray:
    """Noise of varied brightness and contrast, since a model gives plain noise one answer."""
    low, high = model.input_range or (-1.0, 1.0)
    rng, per_channel = np.random.default_rng(0), (RANDOM_ROWS, model.shape[0], *[1] * (len(model.shape) - 1))
    contrast = rng.random(per_channel)
    values = contrast * rng.random((RANDOM_ROWS, *model.shape)) + (1 - contrast) * rng.random(per_channel)
    return (low + (high - low) * values).astype(np.float32)


def _batches(rows: int, size: int) -> Iterator[slice]:
    """A single row first, since tracing can go wrong for that length alone."""
    starts = takewhile(lambda start: start < rows, chain([0], count(1, max(3, size))))
    return (slice(*bounds) for bounds in pairwise([*starts, rows]))


def _are_best(classes: Tensor, scores: Tensor, tolerance: float) -> bool:
    return bool((scores.gather(1, classes[:, None])[:, 0] >= scores.amax(dim=1) - 2 * tolerance).all())


def _ranks_alike(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """A softmax may round different scores to the same, so only a reversal counts."""
    ordered, order = expected.sort(dim=1)
    reversed_ = found.gather(1, order).diff(dim=1) < 0
    return not (found.isnan().any() or (reversed_ & (ordered.diff(dim=1) > 2 * tolerance)).any())


def _failed(how: str) -> UserError:
    return UserError(f"The exported file was discarded, because {how}. Another format may work.")


def _other_answers(run: Path) -> UserError:
    return UserError(f"{run}: model.pt does not give the answers in predictions.csv, so nothing was written.")
