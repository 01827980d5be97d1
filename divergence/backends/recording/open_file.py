"""Keeps a file of many values open, since opening it reads its whole index."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from divergence.safety import undo_at_end


class OpenFile:
    """A file that is opened on first use, and closed when the public call that used it ends."""

    def __init__(self, path: Path, opener: Callable[[Path], Any]) -> None:
        self.path, self._opener = path, opener
        self._file: Any = None

    def get(self) -> Any:
        if self._file is None:
            self._file = self._opener(self.path)
            undo_at_end(self._close)
        return self._file

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
