"""Saving and loading tensors: atomically, and without running code from the file."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from mindgap.support.errors import UserError
from mindgap.support.files import replacing


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer reports a full disk as a failed internal assertion
    torch.save(content, buffer)
    with replacing(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def load_tensors(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except ImportError:
        raise UserError(f"{path} needs safetensors: pip install safetensors.") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except Exception as error:  # a damaged file can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(f"{path} is refused: loading it would run code. Save a state_dict instead.") from error
        raise UserError(f"{path} is damaged or cut short, or is not a PyTorch checkpoint.") from error
