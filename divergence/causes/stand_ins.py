"""The reference's values that could stand in for a constant of the candidate."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from divergence.causes.case import Case
from divergence.causes.folding import folded_forms
from divergence.graph.program import Op, Program, boundary
from divergence.numerics.dtypes import Array, family, is_float, widen
from divergence.numerics.fingerprint import Fingerprint


@dataclass(frozen=True)
class StandIn:
    label: str  # empty unless it comes from parameters
    value: Array
    maker: Op | None = None
    folded: bool = False  # in the form that an exporter gives it


def stand_ins(case: Case) -> list[StandIn]:
    """Return the values in the reference's region that do not depend on the input's data."""
    reference, ops = case.reference, case.finding.ops
    makers = [op for op in ops if op.kind != "t" and not _is_internal(reference, op)]
    found = []
    for name in [*boundary(ops), *(name for op in makers for name in op.outputs)]:
        value = None if name in reference.dynamic else case.reference_value(name)
        if isinstance(value, np.ndarray):
            found.append(StandIn(_label(reference, name), value, reference.producer.get(name)))
    return found + [StandIn(label, value, folded=True) for label, value in folded_forms(case)]


def fitting(case: Case, stored: Array, options: list[StandIn]) -> list[StandIn]:
    """Return the options that fit a constant, in each layout that fits, the likest first."""
    ours = Fingerprint.of(stored)

    def likeness(option: StandIn) -> float:
        theirs = Fingerprint.of(option.value)
        return ours.likeness(theirs) if ours and theirs else 0.0

    found = [
        replace(option, value=form.astype(stored.dtype, copy=False))
        for option in options
        for form in _forms(case, stored, option)
    ]
    return sorted(found, key=likeness, reverse=True)


def unaccounted(case: Case) -> bool:
    """Tell whether the candidate holds a weight whose values the reference's region has not."""
    known = [
        widen(option.value).astype(np.float64).ravel() for option in stand_ins(case) if option.label
    ]
    weights = [value for value in case.constants.values() if is_float(value) and value.size > 8]
    if not known or not weights:
        return False
    pool = np.sort(np.concatenate(known))
    for found in filter(None, map(Fingerprint.of, weights)):
        at = np.searchsorted(pool, found.sample - 1e-6 * np.abs(found.sample))
        if not np.allclose(pool.take(at, mode="clip"), found.sample, rtol=1e-5, atol=0):
            return True
    return False


def _is_internal(program: Program, op: Op) -> bool:
    """Tell whether a constant is made inside a torch function, rather than by the user's code."""
    return op.call is not None and not program.dynamic.isdisjoint(op.call.results)


def _label(program: Program, name: str) -> str:
    """Name a value after the largest float weight that it is made from."""
    sources = boundary(program.ancestors([name])) if name in program.producer else [name]
    named = [each for each in sources if program.weight_name(each) and each not in program.feeds]
    values = {each: program.stored(each) for each in named}
    best = max(
        named, key=lambda each: (is_float(values[each]), np.size(values[each])), default=name
    )
    return program.weight_name(best)


def _forms(case: Case, stored: Array, option: StandIn) -> list[Array]:
    value, wanted = option.value, family(stored.dtype)
    if family(value.dtype) != wanted and (option.label or wanted != "float"):
        return []
    if value.size != stored.size:
        # A table may have been built for the size of the export's example.
        resized = case.has_dynamic_axes and not option.label and stored.size > 1
        return [value] if resized and value.ndim == stored.ndim else []
    if value.ndim == 2 and value.T.shape == stored.shape and min(value.shape) > 1:
        return [value, value.T] if value.shape == stored.shape else [value.T]
    return [value.reshape(stored.shape)]
