"""Types and formatting helpers that all explanations of processing steps share."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np

from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, is_float

_SHOWN = 6  # numbers of a list
_LONGEST_TEXT = 60


class Sides(NamedTuple):
    """What to call the two sides in a sentence."""

    ours: str = "the reference"
    theirs: str = "the candidate"

    def swapped(self) -> "Sides":
        return Sides(self.theirs, self.ours)


class Named(NamedTuple):
    """A difference that was recognised. Two places with one `kind` have the same fault."""

    kind: str
    words: str


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."


def number(value: Any) -> str:
    is_whole = isinstance(value, int | np.integer | np.bool_)
    return str(int(value)) if is_whole else f"{float(value) + 0.0:.5g}"


def numbers(values: Iterable[Any]) -> str:
    """Return a short list of numbers, in brackets."""
    texts = [number(each) for each in values]
    return f"[{', '.join(texts[:_SHOWN])}{', ...' if len(texts) > _SHOWN else ''}]"


def describe_gap(ours: Array, theirs: Array) -> str:
    """Say how a value differs from the one that was expected. A few exact ones are shown."""
    seen = compare(ours, theirs)
    if is_float(ours) or seen.kind != "values" or not seen.count:
        return seen.describe()
    at = tuple(np.argwhere(ours != theirs)[0].tolist())
    one, other = _shown(ours[at], theirs[at])
    if ours.size == 1:
        return f"it is {other}, not {one}"
    return f"{seen.count} of {seen.size} values differ, first at {list(at)}: {other}, not {one}"


def _shown(ours: Any, theirs: Any) -> tuple[str, str]:
    """Return two values for printing; of long texts, the part where they start to differ."""
    if not isinstance(ours, str):
        return str(ours), str(theirs)
    start = len(list(takewhile(bool, map(eq, ours, theirs)))) - _LONGEST_TEXT // 3
    start = max(start, 0) if max(len(ours), len(theirs)) > _LONGEST_TEXT else 0
    end = start + _LONGEST_TEXT
    one, other = (
        "..." * bool(start) + each[start:end] + "..." * (len(each) > end) for each in (ours, theirs)
    )
    return repr(one), repr(other)


def one_or_each(values: Iterable[Any]) -> str:
    """Return one number if all print alike, and else the list."""
    values = list(values)
    return number(values[0]) if len(set(map(number, values))) == 1 else numbers(values)
