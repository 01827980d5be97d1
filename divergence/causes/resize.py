"""Looks for other sizes of the sample at which a module and its export agree.

A file does not record the shape of the example that it was traced on, so it has to be guessed.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from divergence.bisector.agreement import Agreement, Tolerance
from divergence.bisector.rungs import GraphRung, ModuleRung
from divergence.bisector.search import Search
from divergence.causes.case import Case
from divergence.graph.axes import Axis, dynamic_axes
from divergence.graph.program import Program

_WORK = 1 << 28  # elements that all trials together may compute
_Run = tuple[str, Program]  # the sizes in words, and the module's run on them
_runs: WeakKeyDictionary[Search, _Run | None] = WeakKeyDictionary()


def agreeing_run(case: Case) -> _Run | None:
    """One answer serves all the findings of a search."""
    if case.search not in _runs:
        tested = case.outcome.stride.tested
        assert isinstance(tested, GraphRung)
        elements = sum(found.size for found in case.reference.prints.values())
        count = min(max(_WORK // (elements + 1), 2), 12)
        trials = islice(_other_sizes(dynamic_axes(tested.model), tested.feeds), count)
        _runs[case.search] = next(filter(None, (_try(case, *each) for each in trials)), None)
    return _runs[case.search]


def _try(case: Case, axes: list[Axis], size: int) -> _Run | None:
    from divergence.eager.trace import trace

    plain, tested, pairs = case.outcome.stride.plain, case.outcome.stride.tested, case.search.pairs
    assert isinstance(plain, ModuleRung) and isinstance(tested, GraphRung)
    if not all(name in pairs for name, _ in axes):
        return None
    feeds = _resized(tested.feeds, axes, size)
    call = plain.call.with_leaves({pairs[name].target: feeds[name] for name, _ in axes})
    # The module goes first: where Python refuses to divide by a zero size, the runtime would die.
    try:
        other = trace(plain.module, call, plain.names)
    except Exception:
        return None
    outputs = list(other.returned.values()), tested.varied(feeds=feeds).outputs
    if not Agreement(*outputs, Tolerance()).cures(case.outcome.agreement):
        return None
    where = " and ".join(f"axis {at} of {name!r}" for name, at in axes[:2])
    return f"{where} at size {size}", other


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
