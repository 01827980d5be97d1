"""The kinds of value that a kernel's fault may need, and how to take each out of its inputs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from divergence.numerics.dtypes import Array, as_wide, is_float, largest
from divergence.numerics.tolerances import is_narrow
from divergence.numerics.values import peak
from divergence.program.op_types import sums_its_input
from divergence.search.specimen import Specimen

_LARGE = 16  # values from here on may be what a fault needs
_FAR_FROM_ZERO = 16  # spreads
_LOOKED_AT = 256  # results


class Values(NamedTuple):
    """A kind of value, and how to take it out of a tensor."""

    words: Callable[[Specimen], str]
    remove: Callable[[Array], Any]
    is_rare: bool = False  # taking it out leaves the other values as they are
    is_ordinary: bool = False  # any large tensor has some, so the fault may need a size too


def needed_values(specimen: Specimen) -> Values | None:
    return next((kind for kind in _VALUES if _needs_values(specimen, kind)), None)


def count_past_range(specimen: Specimen) -> str:
    """Say so if the node sums more values than its type can count."""
    if not _floats(specimen) or not _passes_range(specimen, terms := _terms(specimen)):
        return ""
    return f" (a sum of {terms} values, a count past {_range_of(specimen)})"


def _without_nan(x: Array) -> Any:
    return np.where(np.isnan(x), 0, x)


def _without_infinity(x: Array) -> Any:
    return np.where(np.isinf(x), np.sign(x) * (peak(x) or 1), x)


def _finite(x: Array) -> Any:
    return _without_nan(_without_infinity(x))


def _centred(x: Array) -> Any:
    return x - x.mean() if abs(x.mean()) > _FAR_FROM_ZERO * x.std() > 0 else x


def _scaled_down(x: Array) -> Any:
    return x / peak(x) if peak(x) > _LARGE else x


def _for_a_small_sum(x: Array) -> Any:
    """Scale by a power of two, which rounds nothing, so that even the sum of all is small."""
    total = float(np.abs(x[np.isfinite(x)]).sum(dtype=np.float64))
    return x * 2.0 ** -np.ceil(np.log2(max(total / 2**15, 1)))


def _lead(specimen: Specimen) -> Array:
    return max(_floats(specimen).values(), key=peak)


def _terms(specimen: Specimen) -> int:
    """Return how many values of its input the node sums up for each result."""
    if not sums_its_input(specimen.nodes[-1].op_type):
        return 1
    return int(_lead(specimen).size // specimen.expected[0].size)


def _passes_range(specimen: Specimen, number: float) -> bool:
    dtype = _lead(specimen).dtype
    return is_narrow(dtype) and number > largest(dtype)


def _range_of(specimen: Specimen) -> str:
    dtype = _lead(specimen).dtype
    return f"{dtype}'s range, which ends at {largest(dtype):.5g}"


def _large_values(specimen: Specimen) -> str:
    op_type, top = specimen.nodes[-1].op_type, peak(_lead(specimen))
    result = peak(specimen.expected[0])
    means = dict.fromkeys(("ReduceMean", "GlobalAveragePool"), result * _terms(specimen))
    total = {**means, "ReduceL2": result**2}.get(op_type, 0.0)
    if _passes_range(specimen, total):
        return f"a sum (up to {total:.3g}) past {_range_of(specimen)}"
    if _passes_range(specimen, top * top):
        return f"values (up to {top:.3g}) whose squares pass {_range_of(specimen)}"
    return f"values as large as these (up to {top:.3g})"


_VALUES = (
    Values(lambda _: "NaN in its input", _without_nan, is_rare=True),
    Values(lambda _: "infinity in its input", _without_infinity, is_rare=True),
    Values(lambda _: "NaN or infinity", _finite, is_rare=True),
    Values(lambda _: "values that lie far from zero, relative to their spread", _centred),
    Values(_large_values, _for_a_small_sum),
    Values(_large_values, _scaled_down),
    Values(lambda _: "negative values", np.abs, is_ordinary=True),
)


def _needs_values(specimen: Specimen, kind: Values) -> bool:
    """Tell whether the fault disappears once this kind of value is removed.

    Unless the kind is rare, any change of values might do that, so flipped inputs are tried too.
    """
    if not _goes_without(specimen, kind):
        return False
    if kind.is_rare:
        return True
    turned = specimen.fed({n: np.flip(v).copy() for n, v in _floats(specimen).items()})
    return turned.shows_fault and _goes_without(turned, kind)


def _goes_without(specimen: Specimen, kind: Values) -> bool:
    changes = {}
    for name, value in _floats(specimen).items():
        new = np.asarray(kind.remove(as_wide(value))).astype(value.dtype)
        if new.tobytes() != value.tobytes():
            changes[name] = new
    changed = specimen.fed(changes)
    if not changes or not specimen.is_cured_in(changed):
        return False
    # Where nearly all results have become one value, there was nothing left to get wrong.
    return kind.is_rare or 2 * _variety(changed) >= _variety(specimen)


def _variety(specimen: Specimen) -> int:
    return len(np.unique(np.ravel(specimen.expected[0])[:_LOOKED_AT]))


def _floats(specimen: Specimen) -> Mapping[str, Array]:
    return {name: value for name, value in specimen.feeds.items() if is_float(value) and value.size}
