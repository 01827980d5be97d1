"""Finds what a kernel's fault needs, by taking one thing at a time away from the node cut out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.messages import Evidence, show
from divergence.causes.runtime.sites import site_of
from divergence.graph.dataflow import Node
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, as_wide, is_float, largest
from divergence.numerics.tolerances import CLEAR_DRIFT, is_narrow
from divergence.numerics.values import peak
from divergence.program.op_types import sums_its_input
from divergence.rewriter.equivalents.site import replacement
from divergence.rewriter.equivalents.widening import WIDER
from divergence.rewriter.patch import with_attributes
from divergence.safety import attempt
from divergence.search.shrink import Axis, keeping, length_of, shrink
from divergence.search.specimen import Specimen

_LARGE = 16  # values from here on may be what a fault needs
_FAR_FROM_ZERO = 16  # spreads
_LOOKED_AT = 256  # results
_TRIVIAL = 4  # up to this length, many ops have nothing to do that could go wrong


class _Values(NamedTuple):
    """A kind of value, and how to take it out of a tensor."""

    words: Callable[[Specimen], str]
    remove: Callable[[Array], Any]
    is_rare: bool = False  # taking it out leaves the other values as they are


def trigger(case: Case) -> Evidence | None:
    """Say what the fault needs. That is worked out for the first suspect of each op type."""
    op_type = case.region.node.op_type
    if not case.is_leading or case.local.ends_the_worker or op_type in _explored(case):
        return None
    _explored(case).add(op_type)
    needs = attempt(lambda: list(_needs(case, Specimen.of(case.search, case.finding))))
    if not needs:
        return None
    template = " The fault needs {needs}: without {which}, the two agree."
    which = "any one of those" if len(needs) > 1 else "that"
    return Evidence(template, needs="; and ".join(needs), which=which)


@once_per_search
def _explored(case: Case) -> set[str]:
    return set()


def _needs(case: Case, specimen: Specimen) -> Iterator[str]:
    if not specimen.shows_fault:
        return
    kind = next((each for each in _VALUES if _needs_values(specimen, each)), None)
    if kind:
        yield kind.words(specimen)
    if case.graph_backend.compiles:  # other values need no new load, but all the rest do
        return
    if kind is None or kind.remove is np.abs:
        yield from _size(specimen)
    if len(specimen.nodes) == 1:
        yield from _element_type(case, specimen)
        yield from _attributes(case, specimen)


def _goes(specimen: Specimen, changed: Specimen) -> bool:
    """A change that only sends the node to the CPU shows nothing of the kernel."""
    return changed.agrees and len(changed.left_to_cpu) <= len(specimen.left_to_cpu)


# Values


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
        return f"a sum ({total:.3g}) past {_range_of(specimen)}"
    if _passes_range(specimen, top * top):
        return f"values (up to {top:.3g}) whose squares pass {_range_of(specimen)}"
    return f"values as large as these (up to {top:.3g})"


_VALUES = (
    _Values(lambda _: "NaN in its input", _without_nan, is_rare=True),
    _Values(lambda _: "infinity in its input", _without_infinity, is_rare=True),
    _Values(lambda _: "NaN or infinity", _finite, is_rare=True),
    _Values(lambda _: "values that lie far from zero, beside their spread", _centred),
    _Values(_large_values, _for_a_small_sum),
    _Values(_large_values, _scaled_down),
    _Values(lambda _: "negative values", np.abs),
)


def _needs_values(specimen: Specimen, kind: _Values) -> bool:
    """Unless the kind is rare, any other values might do as well. So it is tried on others too."""
    if not _goes_without(specimen, kind):
        return False
    if kind.is_rare:
        return True
    turned = specimen.fed({n: np.flip(v).copy() for n, v in _floats(specimen).items()})
    return turned.shows_fault and _goes_without(turned, kind)


def _goes_without(specimen: Specimen, kind: _Values) -> bool:
    changes = {}
    for name, value in _floats(specimen).items():
        new = np.asarray(kind.remove(as_wide(value))).astype(value.dtype)
        if new.tobytes() != value.tobytes():
            changes[name] = new
    changed = specimen.fed(changes)
    if not changes or not _goes(specimen, changed):
        return False
    # Where nearly all results have become one value, there was nothing left to get wrong.
    return kind.is_rare or 2 * _variety(changed) >= _variety(specimen)


def _variety(specimen: Specimen) -> int:
    return len(np.unique(np.ravel(specimen.expected[0])[:_LOOKED_AT]))


def _floats(specimen: Specimen) -> Mapping[str, Array]:
    return {name: value for name, value in specimen.feeds.items() if is_float(value) and value.size}


# Sizes, types and attributes


def _size(specimen: Specimen) -> Iterator[str]:
    smallest, settled = shrink(specimen)
    error = compare(smallest.expected, smallest.actual).error
    grows_slowly = error < CLEAR_DRIFT * smallest.local.tolerance
    bounds = [group[0] for group in settled if _needs_length(smallest, group, grows_slowly)]
    if not bounds:
        return
    lengths = " by ".join(str(length_of(smallest, each)) for each in bounds)
    axes = " and ".join(str(at) for _, at in bounds)
    about = "about " if grows_slowly else ""
    words = f"a size from {about}{lengths} on, along {'axes' if bounds[1:] else 'axis'} {axes}"
    if _floats(smallest) and _passes_range(smallest, terms := _terms(smallest)):
        words += f" (a sum of {terms} values, a count past {_range_of(smallest)})"
    yield words


def _needs_length(smallest: Specimen, group: Sequence[Axis], grows_slowly: bool) -> bool:
    """Tell whether the fault goes on a shorter axis, whichever positions are left out."""
    length = length_of(smallest, group[0])
    positions = np.arange(length)
    shorter = [np.delete(positions, at) for at in (-1, length // 2, length // 3)]
    if grows_slowly:  # the rounding of one position more or less may then decide
        shorter = [positions[: length // 2], positions[length // 2 :], positions[::2]]
    are_right = (_goes(smallest, keeping(smallest, group, kept)) for kept in shorter)
    return length > _TRIVIAL and all(are_right)


def _element_type(case: Case, specimen: Specimen) -> Iterator[str]:
    if (site := site_of(case.search, specimen.nodes[0], specimen.feeds)) is None:
        return
    for widened in filter(None, (replacement(site, form) for form in WIDER)):
        changed = specimen.edited({site.node: widened.edit})
        (kernel,) = (node.name for node in widened.nodes if node.op_type != "Cast")
        if changed.agrees and kernel not in changed.left_to_cpu:
            yield f"the type {site.data.dtype}"
            return


def _attributes(case: Case, specimen: Specimen) -> Iterator[str]:
    node = case.search.graphs[1].ops[specimen.nodes[0].index]
    for name in _optional_attributes(node, case.search.graphs[1].model.opset()):
        if _goes(specimen, specimen.edited({node: with_attributes({name: None})})):
            yield f"{name}={show(node.attributes[name])}"


def _optional_attributes(node: Node, opset: int) -> list[str]:
    names = [each.name for each in node.proto.attribute if not each.HasField("g")]
    if onnx.defs.has(node.op_type, node.proto.domain):
        declared = onnx.defs.get_schema(node.op_type, opset, node.proto.domain).attributes
        names = [name for name in names if not declared[name].required]
    return names[: budgets.DROPPED_ATTRIBUTES]
