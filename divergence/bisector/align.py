"""The search between two programs that are built differently: an export, or another model."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from divergence.bisector.finding import Pair
from divergence.bisector.layers import first_layer
from divergence.bisector.lockstep import LockStep
from divergence.bisector.missing import find_missing
from divergence.bisector.resync import Resync
from divergence.bisector.search import Search
from divergence.graph.program import Op
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import is_float
from divergence.progress import tracker

# Healthy groups, such as attention, rarely run deeper than this without a value that matches.
_HORIZON = 10


def align(search: Search, inputs: Mapping[str, str], *, thorough: bool = False) -> None:
    """Pair the programs' values and add a finding for each region whose result is wrong."""
    walk, progress = LockStep(search, inputs), tracker()
    progress.begin("Comparing nodes", len(search.candidate.ops))
    ends = list(zip(search.candidate.outputs, search.reference.outputs, strict=True))
    while ends:
        _walk_on(walk, thorough)
        if _settle_output(walk, *ends[0]):
            del ends[0]
    search.skip_unused()
    find_missing(search)


def _walk_on(walk: LockStep, thorough: bool) -> None:
    horizon, progress = _HORIZON, tracker()
    while op := walk.advance():
        progress.reach(op.index)
        for name in op.outputs:
            depth = walk.depth.get(name)
            if depth is not None and depth > horizon:
                horizon = _HORIZON if _resync(walk, name) else 2 * horizon
                break
            if depth == 0 and horizon > _HORIZON and _closes_deep_group(walk, op, horizon):
                horizon = _HORIZON
            if thorough and depth == 0 and name in walk.search.pairs:
                _look_behind_mask(walk, op, name)


def _closes_deep_group(walk: LockStep, op: Op, horizon: int) -> bool:
    return any(2 * walk.depth.get(name, 0) >= horizon for name in op.inputs)


def _resync(walk: LockStep, end: str, last_resort: Pair | None = None) -> bool:
    attempt = Resync(walk, end)
    with walk.search.values.holding(walk.sources(attempt.cone)):
        guesses = (walk.search.lossy and attempt.alike()) or attempt.proved()
        if not guesses and last_resort:
            guesses = attempt.narrowed(end, last_resort)
        for name, pair in guesses.items():
            walk.force(name, pair)
    return bool(guesses)


def _settle_output(walk: LockStep, name: str, target: str) -> bool:
    """Return whether an output is now accounted for; if not, the walk has more to revisit."""
    search, root = walk.search, walk.matcher.root
    expected, actual = search.values.get(target), walk.values.get(name)
    pair, paired = Pair(target), search.pairs.get(name)
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        floats = is_float(expected) and is_float(actual)
        pair = Pair(target, expected.shape, actual.dtype if floats else None)
    if paired and (root(paired.target), paired.shape) == (root(target), pair.shape):
        return True
    if paired or name not in search.candidate.producer or agree(expected, actual):
        walk.force(name, pair)
        return True
    _resync(walk, name, last_resort=pair)
    return False


def _look_behind_mask(walk: LockStep, op: Op, name: str) -> None:
    """Find a faulty layer that a later op of its own group masks, such as a closed gate.

    Both sides must have as many ops after the layer, so that none was folded into it.
    """
    search = walk.search
    if not any(walk.depth.get(value) for value in op.inputs):
        return
    region = search.region(name, search.pairs[name].target)
    if layer := first_layer(walk, region):
        value, pair = layer
        after = search.candidate.descendants([value], set(region.nodes))
        later = search.reference.descendants([pair.target], set(region.ops))
        if len(search.candidate.computing(after)) == len(search.reference.computing(later)) > 0:
            walk.force(value, pair)
