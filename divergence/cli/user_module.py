"""Loads `--module` or a program, and says where the user's own code went wrong."""

import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from divergence.errors import DivergenceError, first_line
from divergence.pipelines.side import Pipeline
from divergence.pytorch.side import Eager, is_module

_PACKAGE = str(Path(__file__).parents[1])
_LIBRARIES = re.compile(f"site-packages|^<|^{re.escape(str(Path(os.__file__).parent))}")


def load_module(spec: str) -> Any:
    """Import `package.file:factory`, and return the module that it is or makes."""
    where, colon, _ = spec.rpartition(":")
    if not colon or not where:
        raise DivergenceError(f"--module {spec!r} names no factory. Write package.file:factory.")
    with _naming(f"--module {spec}"):
        module = _made(spec, _imported(spec, f"--module {spec}"))
    if not is_module(module) and not isinstance(module, Eager):
        raise DivergenceError(
            f"{spec} gave a {type(module).__name__}. It should return an nn.Module."
        )
    return module


def load_function(spec: str) -> Any:
    """Import `file.py:function`, and return that function."""
    with _naming(spec):
        found = _imported(spec, spec)
    function = found.function if isinstance(found, Pipeline) else found
    if not callable(function):
        raise DivergenceError(f"{spec} is a {type(found).__name__}. Name a function.")
    return function


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except DivergenceError:
        raise
    except (Exception, SystemExit) as error:
        raise DivergenceError(f"{what} {what_went_wrong(error)}") from error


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


def _imported(spec: str, what: str) -> Any:
    where, _, name = spec.rpartition(":")
    sys.argv[:] = [where]  # a training script may parse its own flags as it is imported
    sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        if not Path(where).is_file():  # else a namesake in another folder would be taken for it
            raise DivergenceError(f"Cannot load {what}: there is no {where}. Check its path.")
        sys.path.insert(0, str(Path(where).resolve().parent))
        where = Path(where).stem
    try:
        imported = importlib.import_module(where)
    except ModuleNotFoundError as error:
        if not f"{where}.".startswith(f"{error.name}."):
            raise  # it is there, and lacks what it imports
        raise DivergenceError(
            f"Cannot load {what}: {first_line(error)}. Run from the folder that holds it."
        ) from error
    if not hasattr(imported, name):
        raise DivergenceError(f"Cannot load {what}: {imported!r} has no {name!r}.")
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
