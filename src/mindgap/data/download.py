"""Fetching a file once, whole and checked, even when several jobs want it at the same time."""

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
ATTEMPTS = 5  # for each URL, while each brings more bytes
_BLOCK = 2**16


class Unavailable(UserError):
    """The data set is not on this machine and no server could be reached."""


def require_network() -> None:
    if offline():
        raise Unavailable("MINDGAP_OFFLINE is set")


def download(urls: Sequence[str], md5: str, path: Path) -> None:
    """Try each URL in turn. A server that sends the wrong bytes is an error, unlike one that is out of reach."""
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
                resumed = _size(partial) > 0
                if _fetch(url, partial, md5) or (resumed and _fetch(url, partial, md5)):
                    os.replace(partial, path)
                    return
                failure = UserError(f"{url} was cut short or is another file (its MD5 is not {md5}). Nothing was kept.")
            except (OSError, HTTPException) as error:
                if kept := _size(partial):
                    failure = UserError(f"{url} was cut short after {kept:,} bytes ({error!r}). Run again to resume.")
                failure = failure or Unavailable(f"{url}: {error}")
    assert failure is not None
    raise failure


def _fetch(url: str, partial: Path, md5: str) -> bool:
    """Complete `partial`, and say if it is the right file. A wrong one is deleted."""
    for attempt in range(1, ATTEMPTS + 1):
        before = _size(partial)
        try:
            _append(url, partial)
            break
        except (OSError, HTTPException):
            if _size(partial) <= before or attempt == ATTEMPTS:
                raise
    digest = hashlib.md5(usedforsecurity=False)
    with partial.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    if digest.hexdigest() != md5:
        partial.unlink()
    return partial.exists()


def _append(url: str, partial: Path) -> None:
    start = _size(partial)
    headers = {"User-Agent": "mindgap"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        response = urlopen(Request(url, headers=headers), timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is missing
            return
        raise
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with (
        response,
        partial.open(mode) as file,
        Progress(console=err, transient=True, disable=not err.is_terminal) as bar,
    ):
        task = bar.add_task("Downloading", total=response.length)
        while block := response.read1(_BLOCK):
            bar.advance(task, file.write(block))
        if response.length:
            raise IncompleteRead(b"", response.length)
        os.fsync(file.fileno())


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
