"""`divergence compare` for two programs, each given as `file.py:function`."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import Any

from divergence.cli.options import RUNTIME_FLAGS, changed_flag
from divergence.cli.samples import for_programs
from divergence.cli.user_module import load_function
from divergence.errors import DivergenceError
from divergence.pipelines.side import Pipeline

_FOR_MODELS = {"module": None, "precision": None, "runner": None, **RUNTIME_FLAGS}


def are_programs(options: argparse.Namespace) -> bool:
    return any(map(_names_a_function, (options.model, options.other or "")))


def load_programs(options: argparse.Namespace) -> tuple[Pipeline, Pipeline, list[Any]]:
    """Return both programs and their samples."""
    specs = options.model, options.other or ""
    if not all(map(_names_a_function, specs)):
        raise DivergenceError("A program is compared with another. Give two, as file.py:function.")
    if flag := changed_flag(options, _FOR_MODELS):
        raise DivergenceError(f"{flag} is for a model's file. Two programs load their own.")
    samples = for_programs(options.inputs) or [None]
    first = load_function(specs[0])
    _forget_namesakes(*specs)
    second = load_function(specs[1])
    return Pipeline(first, name=specs[0]), Pipeline(second, name=specs[1]), samples


def _names_a_function(argument: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]{2,}):\w+", argument)) and not Path(argument).exists()


def _forget_namesakes(first: str, second: str) -> None:
    """Let the second program import its own `utils.py`, if the first has one of that name too."""
    ours, theirs = (Path(each.rpartition(":")[0]).resolve().parent for each in (first, second))
    for name, module in list(sys.modules.items()) if ours != theirs else ():
        top, file = name.partition(".")[0], str(vars(module).get("__file__") if module else "")
        is_ours = file.startswith((str(ours / f"{top}.py"), f"{ours / top}{os.sep}"))
        if is_ours and ((theirs / f"{top}.py").exists() or (theirs / top / "__init__.py").exists()):
            del sys.modules[name]
