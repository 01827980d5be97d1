"""Picks out the findings that only change a mask's fill value, and so change no output.

A 16-bit type cannot hold float32's lowest value, so converters clamp it. After a Softmax, -65504
is as good as -3e38.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from divergence import budgets
from divergence.numerics.compare import errors
from divergence.numerics.dtypes import Array, as_wide, is_float
from divergence.numerics.handle import on_host
from divergence.numerics.tolerances import FLOAT32_TOLERANCE
from divergence.numerics.values import FILL
from divergence.program.evaluator import Evaluator
from divergence.program.program import boundary
from divergence.search.finding import Finding, Kind
from divergence.search.state import Search


class _Fill(NamedTuple):
    where: Array
    values: Array  # the subject's, at those places


def harmless_fills(search: Search, findings: Sequence[Finding]) -> list[Finding]:
    """Return the findings whose fill values change no output when put into the baseline.

    All are tried at once, and a group that does change an output is split in halves.
    """
    fills = {each: fill for each in findings if (fill := _other_fill(search, each))}
    harmless, groups = list[Finding](), [list(fills)] if fills else []
    for group in groups:
        if not _changes_outputs(search, {each.region.target: fills[each] for each in group}):
            harmless += group
        elif len(group) > 1 and len(groups) < budgets.MEASURED_FINDINGS:
            groups += group[: len(group) // 2], group[len(group) // 2 :]
    return harmless


def _other_fill(search: Search, finding: Finding) -> _Fill | None:
    """Return the elements that are past the tolerance, if all are fill values on both sides."""
    if finding.local.kind is not Kind.WRONG or finding.repeats:
        return None
    tensors = search.tensors(finding)
    expected, actual = tensors.expected, tensors.actual
    if not (is_float(expected) and is_float(actual) and expected.shape == actual.shape):
        return None
    where = errors(expected, actual) > finding.local.tolerance
    ours, theirs = as_wide(expected)[where], as_wide(actual)[where]
    are_fills = (np.abs(ours) >= FILL) & (np.sign(ours) * theirs >= FILL)
    return _Fill(where, theirs) if where.any() and are_fills.all() else None


def _changes_outputs(search: Search, fills: Mapping[str, _Fill]) -> bool:
    """Tell whether the baseline's outputs change when it uses the subject's fill values."""
    baseline = search.baseline

    def filled(name: str, value: Any) -> Any:
        if name not in fills:
            return value
        changed = np.array(on_host(value))
        changed[fills[name].where.reshape(changed.shape)] = fills[name].values
        return changed

    def with_fill(name: str) -> Any:
        return filled(name, search.values.handle(name))

    after = baseline.descendants(fills)
    made = {name for op in after for name in op.outputs}
    pins = {name: partial(with_fill, name) for name in {*boundary(after), *fills} - made}
    names = [name for name in baseline.outputs if name in made or name in fills]
    clean = search.values.many(names)
    moved = Evaluator(baseline, pins, keep=0, observe=filled).many(names)
    positions = {name: at for at, name in enumerate(baseline.outputs)}
    seen = (search.acceptance.compare(positions[name], clean[name], moved[name]) for name in names)
    return any(each.error > FLOAT32_TOLERANCE for each in seen)
