"""`frozen-value`: the module's code depends on an input's shape, and the graph holds one outcome.

A file does not record the shape of its example. So other sizes are tried, until both sides agree.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from numbers import Number
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from divergence.bisector.agreement import Agreement, Tolerance
from divergence.bisector.rungs import GraphRung, ModuleRung
from divergence.bisector.search import Search
from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import call_name
from divergence.graph import kinds
from divergence.graph.axes import Axis, dynamic_axes
from divergence.graph.program import Call, Op, Place, Program, boundary
from divergence.numerics.compare import Failure

if TYPE_CHECKING:
    from divergence.eager.program import EagerProgram

_WORK = 1 << 28  # elements that all trials together may compute
_Run = tuple[str, "EagerProgram"]  # the sizes in words, and the module's run on them
_runs: WeakKeyDictionary[Search, _Run | None] = WeakKeyDictionary()  # one serves all findings


def explain(case: Case) -> Diagnosis | None:
    if case.stage != "export" or not case.may_hold_sizes:
        return None
    if case.search not in _runs:
        _runs[case.search] = _agreeing_run(case)
    if (run := _runs[case.search]) is None:
        return None
    sizes, other = run
    if _takes_other_path(case, other):
        return Diagnosis(
            "frozen-value",
            f"A size decides what PyTorch runs here, or how often, and the graph holds one path. "
            f"With {sizes}, PyTorch takes that path, and the outputs agree.",
            advice="Write it without a Python branch or loop on the size (or script it), and "
            "export again.",
        )
    if case.finding.op and _passes_other_numbers(case, other) and not _reads_a_shape(case):
        return Diagnosis(
            "frozen-value",
            f"PyTorch works out an argument of {call_name(case.finding.op)} from a size, where the "
            f"graph holds a constant. With {sizes}, the outputs agree.",
            advice="Do not turn sizes into Python ints (no int() or len()), and export again.",
        )
    return None


def _agreeing_run(case: Case) -> _Run | None:
    from divergence.eager.trace import trace

    plain, tested = case.outcome.stride.plain, case.outcome.stride.tested
    assert isinstance(plain, ModuleRung) and isinstance(tested, GraphRung)
    paths = {
        name: case.search.pairs[name].target for name in tested.feeds if name in case.search.pairs
    }
    elements = sum(found.size for found in case.reference.prints.values())
    trials = min(max(_WORK // (elements + 1), 2), 12)
    for axes, size in islice(_other_sizes(dynamic_axes(tested.model), tested.feeds), trials):
        if not all(name in paths for name, _ in axes):
            continue
        feeds = _resized(tested.feeds, axes, size)
        actual = tested.varied(feeds=feeds).outputs
        call = plain.call.with_leaves({paths[name]: feeds[name] for name, _ in axes})
        if any(isinstance(value, Failure) for value in actual):
            continue
        with suppress(Exception):  # the module may well refuse this size
            other = trace(plain.module, call, plain.names)
            if Agreement(list(other.returned.values()), actual, Tolerance()).cures(
                case.outcome.agreement
            ):
                where = " and ".join(f"axis {at} of {name!r}" for name, at in axes[:2])
                return f"{where} at size {size}", other
    return None


def _other_sizes(
    groups: list[list[Axis]], feeds: dict[str, Any]
) -> Iterator[tuple[list[Axis], int]]:
    """Yield sizes on either side of likely thresholds and remainders. The axes take turns."""
    options = []
    for axes in groups:
        name, at = axes[0]
        if now := np.shape(feeds[name])[at]:
            sizes = [now - 1, now // 2, now + 1, 2 * now, now - 2, now - 3, now // 4, 1]
            options.append([(axes, n) for n in dict.fromkeys(sizes) if 0 < n != now])
    return filter(None, chain.from_iterable(zip_longest(*options)))


def _resized(feeds: dict[str, Any], axes: list[Axis], size: int) -> dict[str, Any]:
    """Cut or repeat the sample's own data, so that ids and masks stay valid."""
    feeds = dict(feeds)
    for name, at in axes:
        feeds[name] = feeds[name].take(range(size), at, mode="wrap")
    return feeds


def _calls(program: Program, ops: Iterable[Op]) -> dict[Call, tuple[str, Place]]:
    """Torch picks its own ops by size too, so only the user's calls tell of their branches."""
    return {op.call: (op.call.name, program.place(op)) for op in program.working(ops) if op.call}


def _takes_other_path(case: Case, other: Program) -> bool:
    program = case.reference
    now, then = (Counter(_calls(each, each.live).values()) for each in (program, other))
    if case.finding.extra or case.finding.op is None:
        return bool(then - now)
    ops = case.finding.missing or case.finding.ops
    return any(now[call] != then[call] for call in _calls(program, ops).values()) or any(
        place.module == program.place(case.finding.op).module for _, place in then - now
    )


def _passes_other_numbers(case: Case, other: Program) -> bool:
    from divergence.eager.ops import flat

    then = [(key, flat(call.template, Number)) for call, key in _calls(other, other.live).items()]
    now = _calls(case.reference, case.finding.ops).items()
    return any((key, flat(call.template, Number)) not in then for call, key in now)


def _reads_a_shape(case: Case) -> bool:
    """Tell whether the nodes could follow a size; if they do so wrongly, nothing is frozen."""
    program = case.candidate
    static = [name for name in boundary(case.finding.nodes) if name not in program.dynamic]
    return any(op.kind in kinds.SHAPE_ONLY for op in program.ancestors(static))
