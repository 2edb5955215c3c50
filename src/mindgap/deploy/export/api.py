"""Writing the model that a run serves as one file, which is put in place only after it has been verified."""

import json
import os
import shutil
import tempfile
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from mindgap import __version__
from mindgap.deploy.export.formats import FORMATS, ExportFormat
from mindgap.deploy.export.verification import verify_export
from mindgap.deploy.gate.runs import check_run
from mindgap.deploy.gate.verdict_files import store_verdict
from mindgap.models.adopted import AdoptedBackbone
from mindgap.models.preparation import network_preprocessing
from mindgap.run.load import load_run
from mindgap.run.trained import TrainedModel
from mindgap.store.folder import RunFolder
from mindgap.store.migrations import FORMAT
from mindgap.store.summary import require_no_task_labels
from mindgap.store.verdict import read_verdict, reason_not_to_deploy
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import atomic_write

MAX_CAUSE_CHARACTERS = 300


def export_run(run: Path, out: Path, *, trust: bool = False, force: bool = False) -> str:
    """Export a finished run's model, and return a message that says how the file was verified.

    Args:
        run: The run's folder.
        out: The file to write. Its suffix chooses the format. After a failure, an existing file is unchanged.
        trust: Whether to run any code that the run's config names.
        force: Whether to export even a run that collapsed or does not pass its check.
    """
    export_format = _choose_format(out)
    model = load_run(run, trust).requires_grad_(False)
    require_no_task_labels(RunFolder(run).require_summary())
    if not force:
        objection = reason_not_to_deploy(RunFolder(run)) or _check_unchecked_update(run)
        if objection:
            raise UserError(f"{objection} To export it anyway, add --force.")

    with tempfile.TemporaryDirectory() as scratch:  # Nothing appears beside `out` until the file is verified.
        draft = Path(scratch, f"model{out.suffix.lower()}")
        try:
            exported = export_format.write(model, draft, json.dumps(_metadata(model), ensure_ascii=False))
            verification = verify_export(exported, model, run)
        except (UserError, OSError):
            raise
        except Exception as error:  # An exporter passes on whatever tracing the user's code raises.
            raise UserError(
                f"The model of {run} cannot be exported as {out.suffix}: {_root_cause(error)} Another format may work."
            ) from error
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out) as partial:
            shutil.copyfile(draft, partial)
    return f"Wrote {out}, with {len(model.classes)} classes. {verification} {exported.remark}".strip()


def _check_unchecked_update(run: Path) -> str | None:
    """Give an update that was never checked the default check, and return a sentence if it does not pass."""
    if "lineage" not in RunFolder(run).require_summary() or read_verdict(run):
        return None
    judgement = check_run(run, {}, {}, explain=False)
    store_verdict(judgement, out=run if os.access(run, os.W_OK) else None, run=run)
    if judgement.verdict != "PASSED":
        return f"{run} had not been checked, and does not pass the default check. {judgement.headline}"
    notice(f"{run} had not been checked. It passes the default check.")
    return None


def _choose_format(out: Path) -> ExportFormat:
    """Return the format that the suffix of `out` names, and raise if the packages that it needs are missing."""
    export_format = FORMATS.get(out.suffix.lower())
    if export_format is None:
        raise UserError(f"--out {out}: the name has to end in {', '.join(FORMATS)}.")
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Give the name of a file.")
    missing = [package for package in export_format.packages if not find_spec(package)]
    if missing:
        raise UserError(f"A {out.suffix} file needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    return export_format


def _metadata(model: TrainedModel) -> dict[str, object]:
    """Return what a server needs to know about the model. Every exported file carries this as JSON."""
    backbone = model.network.backbone
    constructor = None  # how timm or torchvision builds the model, if it came from one of them
    if isinstance(backbone, AdoptedBackbone) and backbone.origin:
        constructor = {
            "library": backbone.origin.library,
            "name": backbone.origin.name,
            "arguments": backbone.origin.arguments | {"num_classes": len(model.classes)},
        }
    return {
        "format": FORMAT,
        "exported_by": f"mindgap {__version__}",
        "classes": model.classes,
        "shape": list(model.shape),
        "input_range": model.input_range,
        "framing": asdict(model.resize_crop) if model.resize_crop else None,  # how an image is resized and cropped
        "preprocessing": network_preprocessing(model.network),
        "model": constructor,
    }


def _root_cause(error: BaseException) -> str:
    """Return the type and first line of the innermost exception, which torch's exporters wrap in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else ""
    return f"{type(error).__name__}: {first_line[:MAX_CAUSE_CHARACTERS].rstrip('.')}."
