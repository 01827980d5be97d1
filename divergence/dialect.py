"""Words a message for its reader: with Python's arguments, or with the command line's flags."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_has_flags = ContextVar("has_flags", default=False)
_has_session_flags = ContextVar("has_session_flags", default=False)


@contextmanager
def on_command_line(*, makes_sessions: bool = True) -> Iterator[None]:
    """Make messages name flags.

    Two programs make their own sessions, which no flag can change. So without `makes_sessions`,
    a session's settings are still given in Python.
    """
    tokens = _has_flags.set(True), _has_session_flags.set(makes_sessions)
    try:
        yield
    finally:
        _has_flags.reset(tokens[0])
        _has_session_flags.reset(tokens[1])


def either(python: str, command: str) -> str:
    """Return the first text in Python, and the second on the command line."""
    return command if _has_flags.get() else python


def option(name: str) -> str:
    """Name an option: `time_limit=`, or `--time-limit`."""
    return either(f"{name}=", "--" + name.replace("_", "-"))


def option_with(name: str, value: Any) -> str:
    """Give an option its value: `metric='kl'`, or `--metric kl`."""
    flag = option(name) if value is True else f"{option(name)} {shlex.quote(str(value))}"
    return either(f"{name}={value!r}", flag)


def either_setting(python: str, command: str) -> str:
    """Like `either`, for a text about a session's settings."""
    return command if _has_session_flags.get() else python


def entries(name: str, values: Mapping[str, Any]) -> str:
    """Give `session_options` or `provider_options`, for which a flag is repeated."""
    flag = "--" + name.removesuffix("s").replace("_", "-")
    flags = [f"{flag} {shlex.quote(f'{key}={value}')}" for key, value in values.items()]
    return either_setting(f"{name}={dict(values)}", " ".join(flags))


def disabled_optimizers(names: Sequence[str]) -> str:
    flag = f"--disable-optimizers {shlex.join(names)}"
    return either_setting(f"disabled_optimizers={list(names)}", flag)


def without_reproducer() -> str:
    """Return what to do where no reproducer can be written."""
    return either("Use values().", "Share what --save and --save-inputs write instead.")


def reproducer() -> str:
    """Name the way to write a suspect's reproducer."""
    return either("save_reproducer()", "--reproducer")


def comparing() -> str:
    """Name the way to compare two sides."""
    return either("find_first_divergence()", "`divergence compare`")


def planning() -> str:
    """Name the way to find the nodes to keep in float."""
    return either("plan_precision()", "`divergence plan`")


def remote_side() -> str:
    """Name the ways to run a side that was so far only recorded."""
    return either("OnnxRuntime(python=...) or CustomRuntime", "--python")


def no_optimizer() -> str:
    """Name the setting that turns the optimiser off."""
    return either_setting("optimize=False", "--optimize none")
