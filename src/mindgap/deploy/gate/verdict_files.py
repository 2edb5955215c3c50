"""Storing a verdict, so that no folder ever holds a stale one or files that disagree.

A check first withdraws the earlier verdict, and stores its own at the end. If it is stopped in between, or the disk is
full, there is no verdict at all.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from mindgap.deploy.gate.check_json import judgement_to_json
from mindgap.deploy.gate.judgement import EXIT_PASSED, Judgement
from mindgap.deploy.gate.limits import Limits
from mindgap.deploy.gate.pages import html_page, markdown_page
from mindgap.report import render
from mindgap.store.folder import CHECK_FILES, RunFolder
from mindgap.store.verdict import withdraw_pass, write_verdict
from mindgap.support.console import notice
from mindgap.support.errors import UserError
from mindgap.support.files import write_json

LOCK_FILE = ".check.lock"


def withdraw_verdict(out: Path | None, run: Path | None = None) -> None:
    """Remove the pages of an earlier check from `out` and from the judged `run`, and withdraw that run's pass.

    Raises:
        UserError: If `out` is another run's folder, or has a file of the user's under the name of a page.
    """
    if out and RunFolder(out).description() and not (run and out.resolve() == run.resolve()):
        raise UserError(f"--out {out} is a run, whose own check this would replace. Choose another folder.")
    if out and (foreign_files := RunFolder(out).foreign_files(CHECK_FILES)):
        raise UserError(
            f"{foreign_files[0]} was not written by mindgap, and would be replaced. Choose another folder with --out."
        )
    run = _if_writable_run(run)
    with _locked(out, run):
        _remove_verdict(out, run)


def store_verdict(
    judgement: Judgement, out: Path | None, run: Path | None = None, limits: Limits | None = None
) -> None:
    """Write a verdict's pages, and record it in the run that it is about.

    Args:
        judgement: The verdict.
        out: The folder for `check.json`, `check.md` and `check.html`, or None to write no pages.
        run: The run that was judged, if any. `export` and `update` consult its record later.
        limits: The limits that the user set. The run records them too, for `repair`.
    """
    if run and not _if_writable_run(run):
        notice(f"{run} cannot be written, so it does not record this verdict.")
        run = None
    markdown, html = (markdown_page(judgement), html_page(judgement)) if out else ("", "")
    shows_examples = judgement.shows_texts or judgement.get_input is not None
    with _locked(out, run, create=True):
        _remove_verdict(out, run)  # Another check may have ended in the meantime.
        try:
            if run:
                write_verdict(run, judgement.headline, passed=judgement.exit_code == EXIT_PASSED, limits=limits or {})
            if out:
                write_json(out / "check.json", judgement_to_json(judgement))
                render.write(out / "check.md", markdown)
                render.write(out / "check.html", html, private=shows_examples)
        except BaseException:
            _remove_verdict(out, run)
            raise


def _if_writable_run(run: Path | None) -> Path | None:
    """Return the folder if it holds a run and can be changed. With `--out`, a read-only run can be checked too."""
    return run if run and os.access(run, os.W_OK) and RunFolder(run).description() else None


def _remove_verdict(out: Path | None, run: Path | None) -> None:
    if run:
        withdraw_pass(run)
    for folder in (out, run):
        if folder and folder.is_dir() and not RunFolder(folder).foreign_files(CHECK_FILES):
            for name in reversed(CHECK_FILES):  # check.json goes last, because it marks the other two as mindgap's.
                (folder / name).unlink(missing_ok=True)


@contextmanager
def _locked(out: Path | None, run: Path | None, create: bool = False) -> Iterator[None]:
    """Keep other checks out of those of the two folders that exist, after creating `out` if asked to."""
    try:
        if out and create:
            out.mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            for folder in sorted({folder.resolve() for folder in (out, run) if folder and folder.is_dir()}):
                locks.enter_context(FileLock(folder / LOCK_FILE))
            yield
    except OSError as error:
        raise UserError(
            f"The verdict cannot be written to {out or run} ({error.strerror}). Choose another folder with --out."
        ) from error
