"""Saving and loading tensors: atomically, and without running code from the file."""

import io
import json
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from mindgap.store import inert_pickle
from mindgap.store.migrations import upgrade_checkpoint, upgrade_model
from mindgap.support.errors import UserError
from mindgap.support.files import replacing

METADATA_KEY = "mindgap"  # under which an exported file carries its classes and preprocessing, as JSON

START_AGAIN = "Delete it to start this run again from its beginning."


def save_tensors(path: Path, content: dict[str, Any], private: bool = False) -> None:
    buffer = io.BytesIO()  # torch's own writer reports a full disk as a failed internal assertion
    torch.save(content, buffer)
    with replacing(path, private) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_tensors(path: Path) -> Any:
    """A file of tensors and plain data, as mindgap writes them."""
    with _naming_the_fault(path):
        return torch.load(path, map_location="cpu", weights_only=True)


def load_checkpoint(path: Path) -> Any:
    """Anyone's checkpoint. Any other object in it, such as a script's arguments, is read as an `Inert`."""
    with _naming_the_fault(path):
        if path.suffix == ".safetensors":
            return _load_safetensors(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch has checked by now that the file is neither TorchScript nor a tar
            return torch.load(path, map_location="cpu", weights_only=False, pickle_module=inert_pickle)


def _load_safetensors(path: Path) -> Any:
    from safetensors import safe_open
    from safetensors.torch import load_file

    with safe_open(path, "pt") as file:
        exported = (file.metadata() or {}).get(METADATA_KEY)
    return json.loads(exported) | {"state_dict": load_file(path)} if exported else load_file(path)


@contextmanager
def _naming_the_fault(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's remarks on the format; the errors below say what matters
            yield
    except ImportError:
        raise UserError(f"{path} needs safetensors: pip install safetensors.") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"{path} cannot be read: {error.strerror or 'there is no such file'}.") from error
    except Exception as error:  # a damaged file can raise anything
        if program := _program_format(path):
            raise UserError(f"{path} is {program}, which is code as well as weights. Save its state_dict().") from error
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(f"{path} is refused: loading it would run code. Save a state_dict instead.") from error
        raise UserError(f"{path} is damaged or cut short, or is not a PyTorch checkpoint. Copy it again.") from error


def _program_format(path: Path) -> str | None:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in names:
            return "a TorchScript archive"
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "a torch.export program"
    return None


def read_checkpoint(path: Path) -> dict[str, Any]:
    """An unfinished run's own."""
    try:
        saved = load_tensors(path)
    except UserError as error:
        raise UserError(f"{error} {START_AGAIN}") from error
    return upgrade_checkpoint(saved, path)


def read_model(path: Path) -> dict[str, Any]:
    """A finished run's `model.pt`."""
    return upgrade_model(load_tensors(path), path)
