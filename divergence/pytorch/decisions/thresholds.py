"""Reads from a function's code the numbers that it compares with, or steps a loop by.

`len()`, `int()` and `float()` give plain numbers, whose comparisons cannot be watched. So such a
number is assumed to be compared with each of these thresholds.
"""

import dis
import inspect
from collections import defaultdict
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_COMPARING_CALLS = ("range", "min", "max")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")

_Operand = float | tuple[str, ...]  # a constant, or a name with its attributes


def thresholds(frame: FrameType) -> dict[_Operand, float]:
    """Return the current value of each threshold in a frame's code, keyed by constant or name."""
    found = {}
    for operand in _operands(frame.f_code):
        value = _look_up(frame, operand) if isinstance(operand, tuple) else operand
        if type(value) in (int, float):
            found[operand] = value
    return found


def _look_up(frame: FrameType, names: tuple[str, ...]) -> Any:
    """Follow a name's attributes without running any property."""
    value = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:]:
        value = inspect.getattr_static(value, name, None)
    return value


@lru_cache(maxsize=256)
def _operands(code: CodeType) -> list[_Operand]:
    starts, line = dict(dis.findlinestarts(code)), None
    lines = defaultdict(list)
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        lines[line].append(instruction)
    found = []
    for instructions in lines.values():
        if any(map(_compares, instructions)):
            found += _loaded(instructions)
    return found


def _compares(instruction: dis.Instruction) -> bool:
    is_call = instruction.opname == "LOAD_GLOBAL" and instruction.argval in _COMPARING_CALLS
    return is_call or instruction.opname == "COMPARE_OP"


def _loaded(instructions: list[dis.Instruction]) -> list[_Operand]:
    found: list[_Operand] = []
    for instruction in instructions:
        name, value = instruction.opname, instruction.argval
        if name in _CONSTANTS and isinstance(value, int | float):
            found.append(value)
        elif name.startswith(_VARIABLES):  # one instruction may load two
            found += [(each,) for each in (value if isinstance(value, tuple) else [value])]
        elif name == "LOAD_ATTR" and found and isinstance(found[-1], tuple):
            found[-1] = (*found[-1], value)
    return found
