"""The provider and optimiser steps, which run one graph on two backends."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from divergence.bisector.choices import follow_choices
from divergence.bisector.finding import Pair
from divergence.bisector.fusions import bisect, sweep
from divergence.bisector.inside import look_inside
from divergence.bisector.outcome import Outcome
from divergence.bisector.overflow import find_overflow
from divergence.bisector.passes import name_passes
from divergence.bisector.rank import rank
from divergence.bisector.replay import replay
from divergence.bisector.rungs import GraphRung
from divergence.bisector.search import Search
from divergence.bisector.settings import try_without_memory_reuse, try_without_tf32
from divergence.bisector.windows import Windows
from divergence.graph import kinds
from divergence.graph.evaluator import Evaluator
from divergence.graph.program import Program
from divergence.numerics.rounding import NOISE_MARGIN, nudge, type_budget


def search_one_graph(outcome: Outcome, *, thorough: bool) -> Search:
    plain, tested = outcome.stride.plain, outcome.stride.tested
    assert isinstance(plain, GraphRung) and isinstance(tested, GraphRung)
    backend = try_without_tf32(outcome, plain, tested)
    reference, candidate = plain.bare_program(), tested.varied(backend=backend).bare_program()
    halves = type_budget(np.dtype(np.float16)) if plain.has_halves else 0.0
    outcome.allowed = max(reference.coarsest(), candidate.coarsest(), halves)
    is_provider = outcome.stride.stage == "provider"
    walk = partial(_providers, outcome) if is_provider else partial(_optimisers, outcome, thorough)
    search = look_inside(walk(reference, candidate), walk)
    if not outcome.is_grey and not outcome.is_explained_by(search):
        try_without_memory_reuse(outcome, tested)
    return search


def _paired_by_name(outcome: Outcome, reference: Program, candidate: Program) -> Search:
    search = outcome.new_search(reference, candidate)
    search.pairs = {name: Pair(name) for name in [*reference.feeds, *reference.producer]}
    search.matched = set(search.pairs)
    return search


def _providers(outcome: Outcome, reference: Program, candidate: Program) -> Search:
    search = _paired_by_name(outcome, reference, candidate)
    replay(search)
    if not search.findings and not outcome.is_grey and outcome.stride.tested.has_halves:
        find_overflow(search, outcome.agreement.spread)
    if not search.findings and not outcome.is_grey:
        windows = Windows(search)
        bisect(windows, windows.nodes)  # a provider may fuse nodes too, until they are exposed
    rank(search)
    return search


def _optimisers(outcome: Outcome, thorough: bool, reference: Program, candidate: Program) -> Search:
    search = _paired_by_name(outcome, reference, candidate)
    windows = Windows(search)
    if not outcome.agreement.agrees and not _is_noise(outcome, reference):
        follow_choices(windows)
        rank(search)
        if not outcome.is_explained_by(search):
            bisect(windows, windows.nodes)
    if thorough and all(finding.amplifies for finding in search.findings):
        sweep(windows)
    rank(search)
    for finding in search.findings:
        if not finding.amplifies:
            finding.optimizers = name_passes(outcome, windows, finding)
    return search


def _is_noise(outcome: Outcome, program: Program) -> bool:
    """Tell whether the step's error is what one ulp at every op does to this model."""
    error = outcome.agreement.error
    if not outcome.is_grey or error <= 2 * outcome.allowed:
        return outcome.is_grey

    def shake(name: str, value: Any) -> Any:
        op = program.producer[name]
        exact = op.kind in kinds.LAYOUT or name not in program.dynamic
        return value if exact else nudge(value, op.index)

    shaken = Evaluator(program, keep=0, observe=shake).many(program.outputs)
    noise = outcome.against_plain([shaken[name] for name in program.outputs])
    return noise.is_grey(outcome.allowed) and error <= NOISE_MARGIN * noise.error
