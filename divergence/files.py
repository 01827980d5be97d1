"""Writes files so that a failure leaves nothing behind and loses nothing."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from divergence.errors import DivergenceError, cannot_write


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise DivergenceError(f"{path} exists and will not be overwritten. Use a new name.")


def refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise DivergenceError(f"{path} is a folder. Name the file to write.")


def refuse_same(path: Path, protected: Iterable[Path]) -> None:
    """Raise if a path is, under any name, one of the files that were compared."""
    for file in protected:
        with suppress(OSError):  # one of them does not exist
            if path.samefile(file):
                raise DivergenceError(f"{path} is one of the files under test. Use another name.")


def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    try:
        return tempfile.TemporaryDirectory("-divergence", ignore_cleanup_errors=True)
    except OSError as error:
        raise cannot_write("a temporary folder", error) from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Give a path to write to instead. What is written at it and beside it then moves into place.

    The file or folder at `path` moves last, so it is never there without its companions.
    """
    try:
        target = path.resolve()  # write through a link, as `open` does
        # Not `tempfile`'s: on Windows, files would keep its folder's private access list.
        folder = target.with_name(f".divergence-{secrets.token_hex(8)}")
        try:
            folder.mkdir()
            yield (draft := folder / target.name)
            for each in sorted(folder.iterdir(), key=draft.__eq__):
                _move(each, target.with_name(each.name))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():  # it is empty, and may be someone's working folder
        for each in source.iterdir():
            each.replace(target / each.name)
        return
    if target.is_file():
        shutil.copymode(target, source)
    source.replace(target)
