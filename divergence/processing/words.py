"""What every explanation of a processing step is made of."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, is_float

_SHOWN = 6  # numbers of a list
_LONGEST_TEXT = 80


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
    if ours.size == 1:
        return f"it is {_shown(theirs.item())}, not {_shown(ours.item())}"
    at = tuple(np.argwhere(ours != theirs)[0].tolist())
    first = f"{_shown(theirs[at])} for {_shown(ours[at])}"
    return f"{seen.count} of {seen.size} values differ, first at {list(at)}: {first}"


def _shown(value: Any) -> str:
    if not isinstance(value, str):
        return str(value)
    return repr(
        value if len(value) <= _LONGEST_TEXT else f"{value[:20]}...{value[20 - _LONGEST_TEXT :]}"
    )


def one_or_each(values: Iterable[Any]) -> str:
    """Return one number if all print alike, and else the list."""
    values = list(values)
    return number(values[0]) if len(set(map(number, values))) == 1 else numbers(values)
