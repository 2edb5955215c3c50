"""A run's served model as one file, which takes its place only once it has been seen to answer as the run did."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

from mindgap import __version__
from mindgap.deploy.export_check import verify
from mindgap.deploy.export_formats import FORMATS
from mindgap.models.adopted import Adopted
from mindgap.models.preparation import preprocessing
from mindgap.run.load import load_run
from mindgap.run.trained import TrainedModel
from mindgap.store.migrations import FORMAT
from mindgap.support.errors import UserError
from mindgap.support.files import replacing


def export(run: Path, out: Path, *, trust: bool = False) -> str:
    """Write `out` in the format that its suffix names, and return what to tell the user."""
    if (kind := FORMATS.get(out.suffix.lower())) is None:
        raise UserError(f"--out {out}: the name has to end in {', '.join(FORMATS)}.")
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file.")
    if missing := [package for package in kind.packages if not find_spec(package)]:
        raise UserError(f"A {out.suffix} file needs {' and '.join(missing)}: pip install 'mindgap[export]'.")
    model = load_run(run, None if trust else "If you trust it, add --trust.").requires_grad_(False)
    # Until it is verified, the file lies in a folder of its own, on the same disk.
    nearest = next(folder for folder in out.parents if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=nearest) as scratch:
        draft = Path(scratch, f"model{out.suffix.lower()}")
        try:
            written = kind.write(model, draft, json.dumps(_metadata(model), ensure_ascii=False))
            evidence = verify(written, model, run)
        except (UserError, OSError):
            raise
        except Exception as error:  # an exporter raises whatever tracing someone's code has raised
            raise UserError(
                f"The model of {run} cannot be exported as {out.suffix}: {_cause(error)} Another format may work."
            ) from error
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            draft.replace(partial)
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
        "preprocessing": preprocessing(model.network),
        "model": built_by,
    }


def _cause(error: BaseException) -> str:
    """The exporters wrap what went wrong in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}."
