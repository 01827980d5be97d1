"""Lists the other legal values of an attribute."""

import re
from itertools import islice, permutations
from typing import Any

import numpy as np
from onnx import AttributeProto

from divergence.backends.ort.schemas import Attribute

_USUAL_FLOATS = (1e-12, 1e-8, 1e-6, 1e-5, 1e-3, 0.01, 0.1, 0.2, 1 / 6, 0.5, 1.0, 0.0, -0.5, -0.75)
TYPES = ("to", "dtype", "stash_type", "output_dtype")  # changing these changes the graph's types
_LIST = r"(?:: |either |of )((?:\w+(?: ?\(default\))?(?:, or |, and |, | and | or ))+\w+)"
_COUNTS = re.compile("group|size|num|block|head|stride|dilation|shape|step|factor|bits|output_[hw]")


def is_legal(name: str, value: Any) -> bool:
    """Tell whether a value could be an attribute's: sizes and counts are positive."""
    numbers = [v for v in (value if isinstance(value, list) else [value]) if isinstance(v, int)]
    return not _COUNTS.search(name) or all(number > 0 for number in numbers)


def other_values(attribute: Attribute, now: Any, hints: list[Any], rank: int) -> list[Any]:
    """Return what else a schema's attribute may be, on an input of this rank."""
    found: list[Any] = []
    for value in _values(attribute, now, hints, rank):
        if value != now and value not in found and is_legal(attribute.name, value):
            found.append(value)
    return found


def _values(attribute: Attribute, now: Any, hints: list[Any], rank: int) -> list[Any]:
    name, numbers = attribute.name, [h for h in hints if type(h) in (int, float)]
    if attribute.type == AttributeProto.STRING:
        return [h for h in hints if isinstance(h, bytes)] + _words(attribute.description, name)
    if attribute.type == AttributeProto.FLOAT:
        return [float(np.float32(value)) for value in (*numbers, *_USUAL_FLOATS)]
    if attribute.type == AttributeProto.FLOATS and now and len(now) == 1:
        return [[float(np.float32(value))] for value in numbers]
    if attribute.type == AttributeProto.INT:
        integers = [h for h in numbers if type(h) is int and abs(h) < 2**31]
        return list(range(rank)) if "axis" in name else [0, 1, *integers, 2]
    return _lists(name, now, hints, rank) if attribute.type == AttributeProto.INTS else []


def _lists(name: str, now: Any, hints: list[Any], rank: int) -> list[list[int]]:
    if name == "perm":
        return [list(order) for order in islice(permutations(range(rank)), 24) if order]
    sequences = [list(hint) for hint in hints if isinstance(hint, list | tuple) and hint]
    lists = [each for each in sequences if all(type(item) is int for item in each)]
    if name == "axes":
        fitting = [each for each in lists if all(-rank <= axis < rank for axis in each)]
        return fitting + [[axis] for axis in range(rank)]
    length = len(now) if now else (rank - 2) * (2 if name == "pads" else 1)
    if now and name == "pads":  # none at all, or starts and ends swapped
        lists += [[0] * length, [*now[length // 2 :], *now[: length // 2]]]
    return [each * (length // len(each)) for each in lists if length > 0 and not length % len(each)]


def _words(description: str, name: str) -> list[bytes]:
    """Extract a string attribute's legal values from its description.

    Schemas give them only in prose: quoted, in capitals, or in a list.
    """
    quoted = re.findall(r"""["'`]([A-Za-z][\w]*)["'`]""", description)
    capitals = re.findall(r"\b[A-Z]{3,}(?:_[A-Z]+)*\b", description)
    runs = re.findall(_LIST, description)
    enumerated = [word for run in runs for word in re.findall(r"\w+", run)]
    words = dict.fromkeys(quoted + capitals + enumerated)
    return [word.encode() for word in words if word not in (name, "and", "or", "default")]
