"""The search between two programs that are built differently: an export, or another model."""

import logging
from collections.abc import Mapping

import numpy as np

from divergence.graph.products import is_foreign
from divergence.mapper.counterparts import first_layer
from divergence.mapper.lockstep import LockStep
from divergence.mapper.resync import Resync
from divergence.mapper.structural_diff import find_missing
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import is_float
from divergence.program.program import Op
from divergence.progress import log, tracker
from divergence.search.exact_ops import own_rounding
from divergence.search.finding import Pair
from divergence.search.narrow_types import held_to_its_type
from divergence.search.state import Search

# Healthy groups, such as attention, rarely run deeper than this without a value that matches.
_HORIZON = 10


def align(search: Search, inputs: Mapping[str, str], *, thorough: bool = False) -> None:
    """Pair the programs' values and add a finding for each region whose result is wrong."""
    walk, progress = LockStep(search, inputs), tracker()
    progress.begin("Comparing nodes", len(search.subject.ops))
    reassigned = -1
    while reassigned < len(walk.reassigned):  # a new pairing unsettles the outputs after it
        reassigned = len(walk.reassigned)
        for name, target in zip(search.subject.outputs, search.baseline.outputs, strict=True):
            _walk_on(walk, thorough)
            while not _settle_output(walk, name, target):
                _walk_on(walk, thorough)
    search.skip_unused()
    if log.isEnabledFor(logging.DEBUG):
        _log_unmatched(walk)
    if search.reduced_precision:
        search.values.rewind()
        rounding = filter(None, (own_rounding(search, each) for each in search.findings))
        search.findings = [held_to_its_type(search, each) for each in rounding]
    find_missing(search)


def _log_unmatched(walk: LockStep) -> None:
    baseline = walk.search.baseline
    for op in baseline.working(baseline.live):
        if walk.search.matched.isdisjoint(op.outputs):
            log.debug("never matched: the baseline's %s", baseline.describe(op.outputs[0]))


def _walk_on(walk: LockStep, thorough: bool) -> None:
    """Match values to the end. Where none matches for too long, find where the sides diverge."""
    horizon, progress = _HORIZON, tracker()
    while op := walk.advance():
        progress.reach(op.index)
        for name in op.outputs:
            depth = walk.depth.get(name)
            if depth is not None and depth > horizon:
                if not walk.go_back(name):
                    horizon = _HORIZON if _resync(walk, name) else 2 * horizon
                break
            if depth == 0 and horizon > _HORIZON and _closes_deep_group(walk, op, horizon):
                horizon = _HORIZON
            if thorough and depth == 0 and name in walk.search.pairs:
                _look_behind_mask(walk, op, name)


def _closes_deep_group(walk: LockStep, op: Op, horizon: int) -> bool:
    """Tell whether an op that matched ends the long stretch for which the horizon was doubled."""
    return any(2 * walk.depth.get(name, 0) >= horizon for name in op.inputs)


def _resync(walk: LockStep, end: str, last_resort: Pair | None = None) -> bool:
    """Force the pairs that bring the sides back in step; return whether there were any."""
    log.debug("out of step: nothing has matched for %s ops, up to %r", walk.depth.get(end), end)
    attempt = Resync(walk, end)
    with walk.search.values.holding(walk.sources(attempt.cone)):
        proposals = attempt.alike() if walk.rounds else {}
        if not proposals:
            proposals = attempt.proved()
        if not proposals and last_resort:
            proposals = attempt.narrowed(end, last_resort)
        for name, pair in proposals.items():
            walk.force(name, pair)
    return bool(proposals)


def _settle_output(walk: LockStep, name: str, target: str) -> bool:
    """Pair an output with the baseline's. Return False if the walk must first revisit some ops."""
    search, root = walk.search, walk.matcher.root
    expected, actual = search.values.get(target), walk.values.get(name)
    pair, paired = Pair(target), search.pairs.get(name)
    if isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        floats = is_float(expected) and is_float(actual)
        pair = Pair(target, expected.shape, actual.dtype if floats else None)
    if paired and (root(paired.target), paired.shape) == (root(target), pair.shape):
        return True
    if paired and not agree(expected, actual):
        _note_crossing(walk, name, paired)
    is_settled = paired or name not in search.subject.producer or agree(expected, actual)
    del actual  # which judging its region computes again
    if is_settled:
        walk.force(name, pair)
        return name in search.pairs
    if not walk.go_back(name):
        _resync(walk, name, last_resort=pair)
    return False


def _note_crossing(walk: LockStep, name: str, pair: Pair) -> None:
    """Note an output that has matched the baseline's output at another position."""
    search, root = walk.search, walk.matcher.root
    for at, target in enumerate(search.baseline.outputs):
        if root(target) == root(pair.target):
            search.crossed[search.subject.outputs.index(name)] = at


def _look_behind_mask(walk: LockStep, op: Op, name: str) -> None:
    """Find a faulty layer that a later op of its own group masks, such as a closed gate.

    Both sides must have as many ops after the layer, so that none was folded into it.
    """
    search = walk.search
    if not any(walk.depth.get(value) for value in op.inputs):
        return
    region = search.region(name, search.pairs[name].target)
    if any(map(is_foreign, region.nodes)):
        return
    layer = first_layer(search, region, walk.matcher, walk.fingerprints)
    if layer is None:
        return
    value, pair = layer
    subject, baseline = search.subject, search.baseline
    ours = subject.computing(subject.descendants([value], set(region.nodes)))
    theirs = baseline.computing(baseline.descendants([pair.target], set(region.ops)))
    if ours and len(ours) == len(theirs):
        walk.force(value, pair)
