"""Tells which inputs only describe the others: masks, lengths and positions.

Such an input is built anew for each size, where data is cut or repeated. A wrong guess costs
coverage and nothing else, since both sides get the same input and the reference may refuse it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from divergence.graph.model import Axis
from divergence.numerics.dtypes import Array, as_wide, family
from divergence.numerics.values import FILL

_MASK = re.compile("mask|pad|valid|keep", re.IGNORECASE)
_LENGTHS = re.compile(r"len(s|gths?)?(\b|_)", re.IGNORECASE)
_POSITIONS = re.compile(r"(\b|_)pos(itions?)?(\b|_)", re.IGNORECASE)
_TOKENS = re.compile("ids|token|segment|label", re.IGNORECASE)
_ADDED = -1e4  # the padding value for an additive mask whose example has no padding


@dataclass(frozen=True)
class PaddingMask:
    """Marks the real positions of each row, along one axis."""

    along: int
    keep: float
    drop: float

    def kept(self, value: Array) -> Array:
        """Return it as booleans, with a row for each of the batch."""
        return np.asarray(value == self.keep).reshape(-1, value.shape[self.along])


@dataclass(frozen=True)
class CausalMask:
    """Lets each query see the keys up to its own."""

    keep: float
    drop: float


@dataclass(frozen=True)
class Pattern:
    """Any other mask. It is stretched, which keeps a diagonal."""


@dataclass(frozen=True)
class Lengths:
    """Holds each row's number of real positions along an axis of another input."""

    along: Axis


@dataclass(frozen=True)
class Positions:
    """Counts up along its last axis."""

    start: int


Role = PaddingMask | CausalMask | Pattern | Lengths | Positions


def find_roles(arrays: Mapping[str, Array]) -> dict[str, Role]:
    """Return the role of each input that has one. The rest are data."""
    roles: dict[str, Role] = {}
    for name, value in arrays.items():
        if not value.size or value.dtype.kind == "c" or family(value.dtype) == "text":
            continue
        data = [
            each
            for each in arrays
            if each != name and each not in roles and not _has_telling_name(each)
        ]
        # An input without a telling name gets a role only if it comes after a data input.
        is_first = not any(each in data for each in takewhile(name.__ne__, arrays))
        if data and (_has_telling_name(name) or not is_first):
            others = {each: arrays[each].shape for each in data}
            found = (role_of(name, value, others) for role_of in (_positions, _lengths, _mask))
            if role := next(filter(None, found), None):
                roles[name] = role
    return roles


def _has_telling_name(name: str) -> bool:
    return any(pattern.search(name) for pattern in (_MASK, _LENGTHS, _POSITIONS))


def kinship(one: str, other: str) -> int:
    """Rate how well two inputs' names go together, as `decoder_mask` does with `decoder_ids`."""
    ours, theirs = (set(re.findall("[a-z]+", name.lower())) for name in (one, other))
    return len(ours & theirs) - len(ours ^ theirs)


_Shapes = Mapping[str, tuple[int, ...]]


def _lengths(name: str, value: Array, others: _Shapes) -> Lengths | None:
    if family(value.dtype) != "int" or value.ndim > 1 or value.min() < 1:
        return None
    longest, is_named, fitting = int(value.max()), _LENGTHS.search(name), []
    for other, shape in others.items():
        for at, size in enumerate(shape):
            has_its_rows = value.size in (*shape[:at], *shape[at + 1 :]) or not value.ndim
            may_fit = size >= longest if is_named else size == longest > 2 and at and value.ndim
            if has_its_rows and may_fit:
                fitting.append((size, -kinship(name, other), not at, at, other))
    if not fitting:
        return None
    *_, at, other = min(fitting)
    return Lengths((other, at))


def _positions(name: str, value: Array, others: _Shapes) -> Positions | None:
    if family(value.dtype) != "int":
        return None
    rows = value.reshape(-1, value.shape[-1] if value.ndim else 1).astype(np.int64)
    counting = (np.diff(rows) == 1).all(axis=1)
    if _POSITIONS.search(name):
        return Positions(int(rows[counting.argmax(), 0])) if counting.any() else None
    is_plain = counting.all() and rows.shape[1] > 2 and not rows[:, 0].any()
    describes = any(rows.shape[1] in shape for shape in others.values())
    return Positions(0) if is_plain and describes and not _TOKENS.search(name) else None


def _mask(name: str, value: Array, others: _Shapes) -> Role | None:
    wide = as_wide(value)
    low, high = float(wide.min()), float(wide.max())
    is_added = high == 0 and low <= -FILL
    has_two_values = bool(((wide == low) | (wide == high)).all())
    if not value.ndim or not has_two_values or not (is_added or {low, high} <= {0, 1}):
        return None
    leads_another = any(shape[: value.ndim] == value.shape for shape in others.values())
    is_named = bool(_MASK.search(name))
    is_likely = leads_another and value.ndim == 2 and high == 1 and not _TOKENS.search(name)
    if low != high and not (value.ndim == 2 and leads_another) and _is_causal(wide):
        return CausalMask(float(wide[..., -1, 0].flat[0]), float(wide[..., 0, -1].flat[0]))
    if not (is_named or is_likely):
        return None
    return _padding_mask(name, value, low, high) or (Pattern() if is_named else None)


def _is_causal(value: Array) -> bool:
    if value.ndim < 2 or (value.ndim == 2 and value.shape[0] != value.shape[1]):
        return False
    return bool(((value == value[..., -1, 0].flat[0]) == causal(*value.shape[-2:])).all())


def causal(queries: int, keys: int) -> Array:
    return np.tri(queries, keys, keys - queries, dtype=bool)


def _padding_mask(name: str, value: Array, low: float, high: float) -> PaddingMask | None:
    long = [at for at, size in enumerate(value.shape) if at and size > 1]
    if len(long) > 1:
        return None
    along = long[0] if long else value.ndim - 1
    rows = as_wide(value).reshape(-1, value.shape[along])
    uniform = rows[(rows == rows[:, :1]).all(axis=1)]
    if low < 0:
        keep, drop = high, low
    elif not high and family(value.dtype) == "float":
        keep, drop = 0.0, _ADDED
    else:  # the longest row has no padding; PyTorch's own `key_padding_mask` marks the padding
        keep = float(uniform[0, 0]) if len(uniform) else float("pad" not in name.lower())
        drop = 1 - keep
    kept = rows == keep
    is_padded = kept.any(axis=1).all() and (np.diff(kept).sum(axis=1) <= 1).all()
    return PaddingMask(along, keep, drop) if is_padded else None
