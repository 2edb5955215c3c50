"""Downloading a file once, with a checksum and resumption, even when several jobs want it at the same time."""

import hashlib
import os
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from rich.progress import Progress

from mindgap.support.console import err, notice
from mindgap.support.errors import UserError
from mindgap.support.process import offline

TIMEOUT_SECONDS = 20
ATTEMPTS = 5  # for each URL, as long as every attempt brings more bytes
_CHUNK_BYTES = 2**16


class Unavailable(UserError):
    """The data set is not on this machine, and no server could be reached."""


def require_network() -> None:
    """Raise `Unavailable` if the user has forbidden the network with `MINDGAP_OFFLINE`."""
    if offline():
        raise Unavailable("MINDGAP_OFFLINE is set")


def download(urls: Sequence[str], md5: str, path: Path) -> None:
    """Download a file to `path` from the first of `urls` that works, unless it is there already.

    Raises:
        Unavailable: If no server could be reached. A caller may fall back on other data.
        UserError: If a server sent the wrong bytes or only some of them, and no other server sent the right file.
    """
    require_network()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.part")
    failure: UserError | None = None
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        for url in urls:
            notice(f"Downloading {url}")
            try:
                was_resumed = _file_size(partial) > 0
                is_correct = _download_and_verify(url, partial, md5)
                if not is_correct and was_resumed:  # The bytes from before may be at fault, so start from scratch.
                    is_correct = _download_and_verify(url, partial, md5)
                if is_correct:
                    os.replace(partial, path)
                    return
                failure = UserError(
                    f"The download from {url} was cut short or is another file: its MD5 checksum is not {md5}. "
                    "It was deleted. Check your connection and run again."
                )
            except (OSError, HTTPException) as error:
                received_bytes = _file_size(partial)
                if received_bytes:
                    failure = UserError(
                        f"The download from {url} was cut short after {received_bytes:,} bytes ({error!r}). "
                        "Run again to resume."
                    )
                elif failure is None:
                    failure = Unavailable(f"{url}: {error}")
    assert failure is not None
    raise failure


def _download_and_verify(url: str, partial: Path, md5: str) -> bool:
    """Download the rest of the file `partial`, and return whether its checksum is `md5`. If not, it is deleted."""
    for attempt in range(1, ATTEMPTS + 1):
        size_before = _file_size(partial)
        try:
            _download_rest(url, partial)
            break
        except (OSError, HTTPException):
            if _file_size(partial) <= size_before or attempt == ATTEMPTS:
                raise
    digest = hashlib.md5(usedforsecurity=False)
    with partial.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    if digest.hexdigest() != md5:
        partial.unlink()
    return partial.exists()


def _download_rest(url: str, partial: Path) -> None:
    """Ask once for the bytes that `partial` lacks, and append them. If the whole file comes, it overwrites them."""
    headers = {"User-Agent": "mindgap"}
    start = _file_size(partial)
    if start:
        headers["Range"] = f"bytes={start}-"
    try:
        response = urlopen(Request(url, headers=headers), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # Nothing is missing.
            return
        raise
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with (
        response,
        partial.open(mode) as file,
        Progress(console=err, transient=True, disable=not err.is_terminal) as progress,
    ):
        bar = progress.add_task("Downloading", total=response.length)
        while chunk := response.read1(_CHUNK_BYTES):
            file.write(chunk)
            progress.advance(bar, len(chunk))
        if response.length:  # It counts the bytes that were announced and have not arrived.
            raise IncompleteRead(b"", response.length)
        os.fsync(file.fileno())


def _file_size(path: Path) -> int:
    """Return a file's size in bytes, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0
