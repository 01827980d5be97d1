"""Makes other inputs for a region, to check that a result is not particular to this input."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from divergence.causes.case import Case
from divergence.numerics.dtypes import Array, as_wide, is_float
from divergence.numerics.values import scale_of

_BOX = 4  # coordinates
_PERIOD = 4099  # a prime, so that the pattern does not line up with an axis

_Change = Callable[[Array], Array]


class OtherInputs(NamedTuple):
    """The values to give each side's region in place of its own."""

    baseline: dict[str, Any]
    subject: dict[str, Any]


def other_inputs(
    case: Case, also_read: Mapping[str, Any] | None = None, draw: int = 0
) -> Iterator[OtherInputs]:
    """Yield other inputs, the most different first. `also_read` are inputs that an edit adds.

    Each `draw` gives other values. Elements move by their flat position, which two forms of one
    value have in common.
    """
    ours = _data(case.subject.input_dependent, case.tensors.subject_inputs | dict(also_read or {}))
    theirs = _data(case.baseline.input_dependent, case.tensors.baseline_inputs)
    changes = [_rotated]
    if any(map(is_float, [*ours.values(), *theirs.values()])):
        # A quantised region clips whatever leaves the range that it was calibrated on.
        changes = [_shrunk, _rotated] if case.is_quantised else [_shifted, _shrunk, _rotated]
    if any(node.op_type == "NonMaxSuppression" for node in case.region.nodes):
        changes = [_crowded]  # any other would turn boxes inside out
    for change in changes:
        yield _changed_alike(case, ours, theirs, partial(change, draw=draw))


def is_usable(result: Any) -> bool:
    """Tell whether a result can be evidence. Mostly NaN cannot: any op passes NaN on."""
    if is_float(result):
        return bool(np.count_nonzero(np.isnan(result)) <= result.size / 2)
    return isinstance(result, np.ndarray | list)


def _data(names: set[str], values: Mapping[str, Any]) -> dict[str, Array]:
    return {n: v for n, v in values.items() if n in names and isinstance(v, np.ndarray)}


def _changed_alike(
    case: Case, ours: dict[str, Array], theirs: dict[str, Array], change: _Change
) -> OtherInputs:
    """Change both sides' inputs. One that follows from another is computed from it again."""
    baseline, pairs = case.baseline, case.search.pairs
    targets = {name: pairs[name].target for name in ours if name in pairs}
    if set(map(baseline.origin, targets.values())) == set(map(baseline.origin, theirs)):
        return OtherInputs(_each(change, theirs), _each(change, ours))
    wanted = {*theirs, *targets.values()}
    origins = set(map(baseline.origin, wanted))
    between = baseline.descendants(origins, set(baseline.ancestors(wanted)))
    roots = origins.difference(*(op.outputs for op in between))
    given = _each(change, _data(roots, case.search.values.many(sorted(roots))))
    values = baseline.run_ops(between, case.search.values.get, wanted, given)
    return OtherInputs(
        {name: values[name] for name in theirs},
        {name: pairs[name].convert(values[target]) for name, target in targets.items()},
    )


def _each(change: _Change, values: dict[str, Array]) -> dict[str, Array]:
    return {name: change(value) for name, value in values.items()}


def _wave(shape: tuple[int, ...], draw: int) -> Array:
    # A step near the golden angle spreads the values evenly.
    steps = np.arange(1, min(math.prod(shape), _PERIOD) + 1)
    return np.resize(np.sin(2.4 * (draw + 1) * steps, dtype=np.float32), shape)


def _shifted(value: Array, draw: int) -> Array:
    """Move floats by up to twice their typical size, which changes signs too.

    Every second draw takes that size to be at least one: near zero, many functions are alike.
    """
    if not is_float(value):
        return value
    typical = max(scale_of(value) or 1, draw % 2)
    moves = _wave(value.shape, draw) * np.float32(2 * typical)
    return np.asarray(as_wide(value) + moves).astype(value.dtype, copy=False)


def _shrunk(value: Array, draw: int) -> Array:
    """Shrink floats by up to 30%, which keeps their signs, their zeros and their range."""
    if not is_float(value):
        return value
    factors = 0.85 + 0.15 * _wave(value.shape, draw)
    return np.asarray(as_wide(value) * factors).astype(value.dtype, copy=False)


def _rotated(value: Array, draw: int) -> Array:
    """Roll the elements, which keeps indices and masks valid."""
    return np.roll(value, draw + 1)


def _crowded(value: Array, draw: int) -> Array:
    """Move boxes part of the way towards one of them, so that they overlap by many amounts.

    That keeps their corners in order, and any other floats within their range. A masked score
    stays infinite, and draws no other score towards itself.
    """
    if not is_float(value) or value.size < _BOX:
        return value
    flat, boxes = as_wide(value).ravel(), math.ceil(value.size / _BOX)
    centre = np.resize(np.roll(flat, -_BOX * draw)[:_BOX], flat.size)
    kept = np.repeat(0.02 + 0.98 * _wave((boxes,), draw) ** 4, _BOX)[: flat.size]
    with np.errstate(all="ignore"):
        moved = centre + kept * (flat - centre)
    return np.where(np.isfinite(moved), moved, flat).astype(value.dtype).reshape(value.shape)
