"""The errors that the library raises."""

import signal


class DivergenceError(Exception):
    """The base of every error that the library raises. It says what was wrong and what to try.

    An error inside your own `forward` is not one of these: it comes through as it is.
    """


class RunError(DivergenceError):
    """A runtime refused a graph, or raised while it ran one."""


class LoadError(RunError):
    """A runtime refused a graph before it ran anything."""


class CrashError(RunError):
    """A run ended its process, or left the device unusable for it."""


class HangError(CrashError):
    """A run gave no result in time, and its process was stopped."""


class TooOldError(DivergenceError):
    """A dependency is too old for this. It is not a finding, and only the current step fails."""


class MachineError(DivergenceError):
    """The machine lacks memory, a library or a device. No node may be blamed for that."""


class OutOfTime(BaseException):
    """The user's time limit has passed. No `except Exception` takes this for a failed run."""


def cannot_write(path: object, error: OSError) -> DivergenceError:
    return DivergenceError(
        f"Could not write {path}: {error.strerror or error}. Check that the folder exists and that "
        "its disk has room (TMPDIR sets where temporary files go)."
    )


def exit_reason(code: int) -> str:
    """Name the signal or the exit code that ended a child process."""
    if code >= 0:
        return f"exit code {code}"
    names = {each.value: each.name for each in signal.Signals}
    return names.get(-code, f"signal {-code}")


def first_line(error: BaseException | str, limit: int = 400) -> str:
    """Return a message, short enough to quote."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    silent = "no message" if isinstance(error, str) else type(error).__name__
    return (lines[0] if lines else silent)[:limit]
