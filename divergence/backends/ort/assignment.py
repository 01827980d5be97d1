"""Writes the session option that keeps some nodes on the CPU.

ONNX Runtime gives each node to the rule whose pattern is the longest one in the node's name. So
`cpu(Add_1)` also moves `Add_10`, unless a longer pattern holds that one on the GPU.
"""

import re
from collections.abc import Collection, Iterable

ASSIGNMENT = "session.name_based_layer_assignment"
FIRST_RELEASE = (1, 28)
_SYNTAX = re.compile(r"[,;()=]")  # no pattern can hold these


def cpu_rules(names: Collection[str], all_names: Iterable[str]) -> str:
    """Return the option's value that moves the nodes with these `names`, and spares the others."""
    moved = list(dict.fromkeys(map(_pattern, names)))
    held = []
    for name in all_names:
        matching = [pattern for pattern in moved if pattern in name]
        if matching and name not in names:
            held.append(_longer_pattern(max(matching, key=len), name))
    held = [pattern for pattern in dict.fromkeys(held) if pattern not in moved]
    rules = f"cpu({', '.join(moved)})"
    return f"{rules};gpu({', '.join(held)})" if held else rules


def _pattern(name: str) -> str:
    return max(_SYNTAX.split(name), key=len).strip()


def _longer_pattern(pattern: str, name: str) -> str:
    """Return the shortest valid pattern in `name` that extends `pattern`, or else `pattern`."""
    start = name.index(pattern)
    end = start + len(pattern)
    pieces = [name[start:later] for later in range(end + 1, len(name) + 1)]
    pieces += [name[earlier:end] for earlier in reversed(range(start))]
    return next((piece for piece in pieces if _pattern(piece) == piece), pattern)
