"""Pretrained weights: never fetched when offline, and fetched once however many jobs want them."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

import torch
from filelock import FileLock

from mindgap.store.identity import digest
from mindgap.support.errors import UserError
from mindgap.support.process import offline


@contextmanager
def obeying_offline() -> Iterator[None]:
    """Models fetch their weights through torch.hub or huggingface_hub. Only the latter has an offline mode."""
    with ExitStack() as undo:
        if offline():
            undo.enter_context(patch.object(torch.hub, "urlopen", _refuse))
            undo.enter_context(patch.dict(os.environ, HF_HUB_OFFLINE="1"))
            if constants := sys.modules.get("huggingface_hub.constants"):  # it reads the variable only on import
                undo.enter_context(patch.object(constants, "HF_HUB_OFFLINE", True))
        yield


def _refuse(*_: object, **__: object) -> NoReturn:
    raise OSError("MINDGAP_OFFLINE is set, and the file is not cached")


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """One process at a time builds the pretrained model `name`, so the others find its weights in the cache."""
    with ExitStack() as undo:
        with suppress(OSError):  # nothing can be fetched into a read-only cache anyway
            Path(torch.hub.get_dir()).mkdir(parents=True, exist_ok=True)
            undo.enter_context(FileLock(Path(torch.hub.get_dir(), f".mindgap-{digest(name)}.lock")))
        try:
            with obeying_offline():
                yield
        except (OSError, RuntimeError) as error:
            uncached = offline() and isinstance(error, OSError)
            reason = "MINDGAP_OFFLINE is set, and they are not cached" if uncached else str(error).splitlines()[0]
            raise UserError(
                f"The weights of {name} could not be fetched ({reason}). model.pretrained=false needs none."
            ) from error
