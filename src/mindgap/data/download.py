"""Fetching a file once, whole and checked, even when several jobs want it at the same time."""

import socket
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from mindgap.support.console import notice
from mindgap.support.environment import offline
from mindgap.support.errors import UserError
from mindgap.support.files import replacing

TIMEOUT_SECONDS = 20


class Unavailable(UserError):
    """The data set is not on this machine and no server could be reached."""


def require_network() -> None:
    if offline():
        raise Unavailable("MINDGAP_OFFLINE is set")


def download(urls: Sequence[str], md5: str, path: Path) -> None:
    """Try each URL in turn. A server that sends the wrong bytes is an error, unlike one that is out of reach."""
    require_network()
    from torchvision.datasets.utils import download_url

    path.parent.mkdir(parents=True, exist_ok=True)
    previous_timeout = socket.getdefaulttimeout()
    failure: UserError | None = None
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        for url in urls:
            notice(f"Downloading {url}")
            socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision sets none, and would wait for ever
            try:
                with replacing(path) as partial:
                    download_url(url, partial.parent, partial.name, md5)
                return
            except (RuntimeError, HTTPException):
                failure = UserError(f"{url} was cut short or is another file (its MD5 is not {md5}). Nothing was kept.")
            except OSError as error:
                failure = failure or Unavailable(f"{url}: {error}")
            finally:
                socket.setdefaulttimeout(previous_timeout)
    assert failure is not None
    raise failure
