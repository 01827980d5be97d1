"""Finds the kind of input value that triggers a fault, by removing each kind from both sides."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from divergence.causes.case import Case
from divergence.causes.messages import Evidence
from divergence.causes.trace_guards import could_be_branch
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, as_wide, family
from divergence.numerics.values import peak
from divergence.program.program import Given


class _Kind(NamedTuple):
    words: str
    families: tuple[str, ...]  # of the types that can hold it
    remove: Callable[[Array], Any]


def _distinct(indices: Array) -> Array:
    if not indices.ndim:
        return np.zeros_like(indices)
    steps = np.arange(indices.shape[0]).reshape(-1, *[1] * (indices.ndim - 1))
    return np.broadcast_to(steps, indices.shape)


def _finite(values: Array) -> Any:
    return np.nan_to_num(as_wide(values), nan=0, posinf=1, neginf=-1)


def _not_tiny(values: Array) -> Array:
    return np.where(np.abs(values) < 1e-3, as_wide(values) * 1e4 + 0.1, values)


_KINDS = (
    _Kind("masked positions", ("bool",), np.ones_like),
    _Kind("masked positions", ("bool",), np.zeros_like),
    _Kind("NaN or infinity", ("float",), _finite),
    _Kind("zeros", ("float", "int"), lambda x: np.where(x == 0, 1, x)),
    _Kind("tiny magnitudes", ("float",), _not_tiny),
    _Kind("large magnitudes", ("float",), lambda x: as_wide(x) * (4 / max(peak(x), 4))),
    _Kind("negative values", ("float", "int"), np.abs),
    _Kind("repeated indices", ("int",), _distinct),
    _Kind("values that lie exactly on a boundary", ("float",), lambda x: as_wide(x) * 1.003),
)


def needed_values(case: Case) -> str:
    """Name the kind of value without which the two regions agree; "" if there is none."""
    agrees_already = case.local.difference.error <= case.local.tolerance
    if agrees_already or could_be_branch(case):
        return ""
    for kind in _KINDS:
        ours, theirs = {}, {}
        for name, target, value in _shared_inputs(case):
            if family(value.dtype) in kind.families:
                changed = np.asarray(kind.remove(value)).astype(value.dtype)
                if not _same_bytes(changed, value):
                    ours[target], theirs[name] = changed, case.search.pairs[name].convert(changed)
        if ours and _agree_on(case, ours, theirs, may_be_uniform="bool" in kind.families):
            return kind.words
    return ""


def only_for(case: Case) -> Evidence | None:
    """Say for which values alone a fault shows, if it needs special ones."""
    kind = needed_values(case)
    return Evidence(" It shows only for {kind}.", kind=kind) if kind else None


def _shared_inputs(case: Case) -> Iterator[tuple[str, str, Array]]:
    """Yield each input's name on both sides, and the baseline's value."""
    pairs, tensors = case.search.pairs, case.tensors
    for name, given in tensors.subject_inputs.items():
        if name in pairs and name in case.subject.input_dependent:
            for target, value in tensors.baseline_inputs.items():
                is_tensor = isinstance(value, np.ndarray)
                if is_tensor and (target == pairs[name].target or _same_bytes(value, given)):
                    yield name, target, value


def _same_bytes(value: Array, other: Any) -> bool:
    return value.size == np.size(other) and value.tobytes() == np.asarray(other).tobytes()


def _agree_on(case: Case, ours: Given, theirs: Given, *, may_be_uniform: bool) -> bool:
    """Tell whether the regions agree on these inputs, with a result that is not constant."""
    expected, actual = case.run_baseline(given=ours), case.run_subject(given=theirs)
    if not all(isinstance(each, np.ndarray) for each in (expected, actual)):
        return False
    expected = case.local.aligned(expected, actual)
    if expected.shape != actual.shape or not expected.size:
        return False
    is_uniform = expected.size > 1 and not (expected != expected.flat[0]).any()
    if is_uniform and not may_be_uniform:
        return False
    return compare(expected, actual, by_parts=case.local.by_parts).error <= case.local.tolerance
