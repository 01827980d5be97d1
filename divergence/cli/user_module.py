"""Loads `--module`, and says where the user's own code went wrong."""

import importlib
import inspect
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from divergence.errors import DivergenceError, first_line
from divergence.pytorch.side import Eager, is_module

_PACKAGE = str(Path(__file__).parents[1])
_LIBRARIES = re.compile(f"site-packages|^<|^{re.escape(str(Path(os.__file__).parent))}")


def load_module(spec: str) -> Any:
    """Import `package.file:factory`, and return the module that it is or makes."""
    where, colon, name = spec.rpartition(":")
    if not colon or not where:
        raise DivergenceError(f"--module {spec!r} names no factory. Write package.file:factory.")
    sys.argv[:] = [where]  # a training script may parse its own flags as it is imported
    sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        sys.path.insert(0, str(Path(where).absolute().parent))
        where = Path(where).stem
    try:
        module = _made(spec, _imported(spec, where, name))
    except DivergenceError:
        raise
    except (Exception, SystemExit) as error:
        raise DivergenceError(f"--module {spec} {what_went_wrong(error)}") from error
    if not is_module(module) and not isinstance(module, Eager):
        raise DivergenceError(
            f"{spec} gave a {type(module).__name__}. It should return an nn.Module."
        )
    return module


def what_went_wrong(error: BaseException) -> str:
    """Describe an error that came from the user's own code, by their innermost line."""
    where = ""
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(_PACKAGE) and not _LIBRARIES.search(frame.filename):
            where = f" at {frame.filename}:{frame.lineno}"
    if isinstance(error, SystemExit):
        return (
            f"tried to exit{where} ({error.code}). Put the code that is meant for a script under "
            '`if __name__ == "__main__":`.'
        )
    return f"raised {type(error).__name__}{where}: {first_line(error)}"


def _imported(spec: str, where: str, name: str) -> Any:
    try:
        imported = importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise  # it is there, and lacks what it imports
        raise DivergenceError(
            f"Cannot load --module {spec}: {first_line(error)}. Run from the folder that holds it."
        ) from error
    if not hasattr(imported, name):
        raise DivergenceError(f"Cannot load --module {spec}: {imported!r} has no {name!r}.")
    return getattr(imported, name)


def _made(spec: str, factory: Any) -> Any:
    if is_module(factory) or not callable(factory):
        return factory
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise DivergenceError(
            f"--module {spec} cannot be called without arguments ({error}). Name a function that "
            "takes none, and builds the module."
        ) from error
    return factory()
