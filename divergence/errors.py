"""The errors that the library raises."""

import signal
from pathlib import Path


class DivergenceError(Exception):
    """The base of every error that the library raises. It says what was wrong and what to try."""


class RunError(DivergenceError):
    """A runtime refused a graph, or raised while it ran one."""


def cannot_write(path: object, error: OSError) -> DivergenceError:
    return DivergenceError(
        f"Could not write {path}: {error.strerror or error}. Check that the folder exists and that "
        "its disk has room (TMPDIR sets where temporary files go)."
    )


def refuse_existing(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise DivergenceError(f"{path} exists and will not be overwritten. Use a new name.")


def exit_reason(code: int) -> str:
    """Name the signal or the exit code that ended a child process."""
    return signal.Signals(-code).name if code < 0 else f"exit code {code}"


def first_line(error: BaseException | str, limit: int = 400) -> str:
    """Return a message, short enough to quote."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    silent = "no message" if isinstance(error, str) else type(error).__name__
    return (lines[0] if lines else silent)[:limit]
