"""Save files of tensors atomically, and load them without running any code that they contain."""

import io
import json
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mindgap.store import inert_pickle
from mindgap.store.migrations import upgrade_checkpoint, upgrade_model
from mindgap.support.errors import UserError
from mindgap.support.files import atomic_write

# An exported model holds its classes and preprocessing under this key of its metadata, as JSON.
METADATA_KEY = "mindgap"

# The advice at the end of every error about an unusable checkpoint.pt.
START_AGAIN = "Delete it to start this run again from its beginning."


def save_tensors(path: Path, content: dict[str, Any], private: bool = False) -> None:
    """Save `content` like `torch.save`, but never leave half a file. Only the user can read a `private` one."""
    # torch's own file writer reports a full disk as a failed internal assertion, so it writes to memory first.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path, private) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load_tensors(path: Path) -> Any:
    """Load a file that holds only tensors and plain values, as mindgap's own files do, onto the CPU."""
    with _explain_load_errors(path):
        return torch.load(path, map_location="cpu", weights_only=True)


def load_checkpoint(path: Path) -> Any:
    """Load a PyTorch or safetensors checkpoint from any source onto the CPU.

    Objects other than tensors and plain values, such as a training script's arguments, become `Inert` placeholders.
    """
    with _explain_load_errors(path):
        if path.suffix == ".safetensors":
            return _load_safetensors(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # Before raising this, torch has checked that the file is neither TorchScript nor a tar archive.
            return torch.load(path, map_location="cpu", weights_only=False, pickle_module=inert_pickle)


def _load_safetensors(path: Path) -> Any:
    """Return the file's state dict. If mindgap exported it, return its metadata with a "state_dict" entry."""
    from safetensors import safe_open
    from safetensors.torch import load_file

    with safe_open(path, "pt") as file:
        export_metadata = (file.metadata() or {}).get(METADATA_KEY)
    if export_metadata:
        return json.loads(export_metadata) | {"state_dict": load_file(path)}
    return load_file(path)


@contextmanager
def _explain_load_errors(path: Path) -> Iterator[None]:
    """Turn any error from loading `path` into a `UserError` that names the cause and the remedy."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns about the file's format. The errors below say what matters.
            yield
    except ImportError:
        raise UserError(f"{path} needs safetensors: pip install safetensors.") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"{path} cannot be read: {error.strerror or 'there is no such file'}.") from error
    except Exception as error:  # A damaged file can raise anything.
        if program_format := _detect_program_format(path):
            raise UserError(
                f"{path} is {program_format}, which holds code as well as weights. Save its state_dict() instead."
            ) from error
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(f"{path} is refused: loading it would run code. Save a state_dict instead.") from error
        raise UserError(f"{path} is damaged or cut short, or is not a PyTorch checkpoint. Copy it again.") from error


def _detect_program_format(path: Path) -> str | None:
    """Return the name of the file's format if it is TorchScript or torch.export, and otherwise None."""
    try:
        with zipfile.ZipFile(path) as archive:
            file_names = {member.rpartition("/")[2] for member in archive.namelist()}
    except (OSError, zipfile.BadZipFile):
        return None
    if "constants.pkl" in file_names:
        return "a TorchScript archive"
    if file_names & {"archive_format", "serialized_exported_program.json"}:
        return "a torch.export program"
    return None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the `checkpoint.pt` of an unfinished run, in the current format."""
    try:
        saved = load_tensors(path)
    except UserError as error:
        raise UserError(f"{error} {START_AGAIN}") from error
    return upgrade_checkpoint(saved, path)


def read_model(path: Path) -> dict[str, Any]:
    """Return the `model.pt` of a finished run, in the current format."""
    return upgrade_model(load_tensors(path), path)
