"""Takes two values apart into pairs of tensors, with one comparer for each type of value.

Errors, tolerances, masks and metrics are defined on those pairs alone. So each means the same for a
tensor, a sequence and a map, and a value of any other type equals nothing.

| Value | Is compared as |
|---|---|
| A tensor | Itself |
| A map of numbers | A vector, in the order of its sorted keys |
| A sequence of such maps, with equal keys | A matrix with a row for each |
| Any other sequence | Its items; its first axis is their position |
| An empty optional | Nothing |
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from divergence.numerics.dtypes import Array, family


@dataclass(frozen=True)
class TensorPair:
    """Two tensors of one shape. `at` is their place in a sequence, and `mask` what counts."""

    expected: Array
    actual: Array
    at: tuple[int, ...] = ()
    mask: Array | None = None  # over the leading axes

    def counted(self) -> tuple[Array, Array]:
        """Return the elements that count, of both tensors."""
        if self.mask is None:
            return self.expected, self.actual
        return self.expected[self.mask], self.actual[self.mask]

    def position(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """Turn an index into the counted elements into one into the whole value."""
        if self.mask is not None and index:
            index = (*np.argwhere(self.mask)[index[0]].tolist(), *index[1:])
        return (*self.at, *index)


class UnlikeError(Exception):
    """Two values differ in "shape" or "type", so their elements cannot be paired."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind, self.detail = kind, detail


_Place = tuple[int, ...]
_Comparer = Callable[[Any, Any, _Place, Array | None], Iterator[TensorPair]]


def tensor_pairs(expected: Any, actual: Any, mask: Array | None = None) -> list[TensorPair]:
    """Pair the tensors in two values, or raise UnlikeError."""
    return list(_pairs(expected, actual, (), mask))


def is_comparable(value: Any) -> bool:
    """Tell whether a value, and all that it holds, is of a type that has a comparer."""
    if isinstance(value, list):
        return all(map(is_comparable, value))
    if isinstance(value, dict):
        return all(np.isscalar(each) for each in value.values())
    if isinstance(value, np.ndarray) and value.dtype == object:
        return all(isinstance(each, str | bytes) for each in value.flat)
    return value is None or isinstance(value, np.ndarray)


def fits_mask(value: Any, mask: Array) -> bool:
    """Tell whether a mask lies over a value's leading axes."""
    if not mask.ndim:
        return True
    if isinstance(value, list):
        return len(value) == len(mask) and all(map(fits_mask, value, mask))
    shape = (len(value),) if isinstance(value, dict) else np.shape(value)
    return bool(shape[: mask.ndim] == mask.shape)


def masked(value: Any, mask: Array | None) -> Any:
    """Return the part of a value that a mask keeps, as a value of the same type."""
    if mask is None or mask.all() or not fits_mask(value, mask):
        return value
    if isinstance(value, list):
        items = zip(value, np.broadcast_to(mask, (len(value), *mask.shape[1:])), strict=True)
        return [masked(item, np.asarray(kept)) for item, kept in items if kept.any()]
    if isinstance(value, dict):
        keys = zip(sorted(value), np.broadcast_to(mask, len(value)), strict=True)
        return {key: value[key] for key, is_kept in keys if is_kept}
    return None if value is None else value[mask]


def _pairs(expected: Any, actual: Any, at: _Place, mask: Array | None) -> Iterator[TensorPair]:
    comparer = _comparer_for(expected)
    if comparer is None or comparer is not _comparer_for(actual):
        raise UnlikeError("type", f"got {_describe(actual)}, expected {_describe(expected)}")
    return comparer(expected, actual, at, mask)


def _comparer_for(value: Any) -> _Comparer | None:
    for kind, comparer in _COMPARERS.items():
        if isinstance(value, kind):
            return comparer
    return None


def _tensors(expected: Any, actual: Any, at: _Place, mask: Array | None) -> Iterator[TensorPair]:
    if expected.shape != actual.shape:
        raise UnlikeError("shape", f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
    if family(expected.dtype) != family(actual.dtype):
        raise UnlikeError("type", f"the type is {actual.dtype}, not {expected.dtype}")
    is_masked = mask is not None and not mask.all() and fits_mask(expected, mask)
    yield TensorPair(expected, actual, at, _plainest(mask) if is_masked else None)


def _sequences(expected: Any, actual: Any, at: _Place, mask: Array | None) -> Iterator[TensorPair]:
    if len(expected) != len(actual):
        raise UnlikeError("shape", f"the sequence has {len(actual)} items, not {len(expected)}")
    if _are_rows([*expected, *actual]):
        yield from _tensors(_matrix(expected), _matrix(actual), at, mask)
        return
    if mask is not None and not fits_mask(expected, mask):
        mask = None
    for position, items in enumerate(zip(expected, actual, strict=True)):
        own_mask = np.asarray(mask[position]) if mask is not None and mask.ndim else mask
        yield from _pairs(items[0], items[1], (*at, position), own_mask)


def _maps(expected: Any, actual: Any, at: _Place, mask: Array | None) -> Iterator[TensorPair]:
    if expected.keys() != actual.keys():
        key = min(expected.keys() ^ actual.keys(), key=repr)
        raise UnlikeError("shape", f"only one side's map has the key {key!r}")
    return _tensors(_matrix([expected])[0], _matrix([actual])[0], at, mask)


def _nothing(expected: Any, actual: Any, at: _Place, mask: Array | None) -> Iterator[TensorPair]:
    return iter(())


_COMPARERS: dict[type, _Comparer] = {
    np.ndarray: _tensors,
    list: _sequences,
    dict: _maps,
    type(None): _nothing,
}


def _are_rows(items: list[Any]) -> bool:
    """Tell whether these are maps with the same keys, as a classifier's ZipMap gives."""
    if not items or not all(isinstance(each, dict) for each in items):
        return False
    return all(each.keys() == items[0].keys() for each in items)


def _matrix(maps: list[dict[Any, Any]]) -> Array:
    keys = sorted(maps[0])
    rows = []
    for each in maps:
        rows.append([each[key] for key in keys])
    matrix = np.array(rows)
    # The runtime computes these in float32, and hands them over as Python's floats.
    return matrix.astype(np.float32) if matrix.dtype == np.float64 else matrix


def _plainest(mask: Any) -> Array:
    """Drop a mask's last axes while it does not vary along them, so that equal masks act alike."""
    while mask.ndim > 1 and (mask == mask[..., :1]).all():
        mask = mask[..., 0]
    return np.asarray(mask)


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return "nothing" if value is None else f"a {type(value).__name__}"
