"""Runs a window of consecutive nodes whole on two backends, from identical inputs.

Exposing a value blocks the fusion that would have consumed it, so only what leaves is compared.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from divergence.bisector.search import Search
from divergence.graph.program import Op
from divergence.numerics.compare import Difference, Failure, compare
from divergence.numerics.rounding import FLOAT32_BUDGET, budget
from divergence.runtime.backend import Backend
from divergence.runtime.program import OnnxProgram


@dataclass
class Probe:
    """A window run on both backends. `name` is the value leaving it that differs most."""

    nodes: list[Op]
    name: str
    difference: Difference
    allowed: float
    feeds: dict[str, Any]
    expected: dict[str, Any]
    actual: dict[str, Any]

    def exceeds(self, threshold: float = 0.0) -> bool:
        return self.difference.error > max(self.allowed, threshold)


class Windows:
    """`nodes` are those that windows are cut from; constants are rebuilt in each window."""

    def __init__(self, search: Search) -> None:
        reference, candidate = search.reference, search.candidate
        assert isinstance(reference, OnnxProgram) and isinstance(candidate, OnnxProgram)
        self.search, self.program, self.tested = search, reference, candidate.backend
        self.nodes = reference.without_constants(reference.live)
        self._live = set(reference.live)

    def leaving(self, nodes: Sequence[Op]) -> list[str]:
        program, inside = self.program, set(nodes)
        return [
            name
            for node in nodes
            for name in node.outputs
            if name in program.outputs
            or any(op not in inside and op in self._live for op in program.consumers[name])
        ]

    def probe(
        self, nodes: Sequence[Op], exposed: Sequence[str] = (), backend: Backend | None = None
    ) -> Probe:
        """Run a window. `exposed` values are fetched too, but only those that leave it count."""
        program, leaving = self.program, self.leaving(nodes)
        feeds = self.search.values.many(program.needs(nodes))
        outputs = list(dict.fromkeys([*leaving, *exposed]))
        expected = program.run_part(nodes, feeds, outputs)
        actual = program.run_part(nodes, feeds, outputs, backend or self.tested)
        if isinstance(expected[outputs[0]], Failure):  # this window cannot be cut out
            actual = expected = dict.fromkeys(outputs)
        extra = max(max(program.rounding(n), self.tested.rounding(n.kind)) for n in nodes)
        probes = []
        for name in leaving:
            allowed = budget(expected[name]) and max(budget(expected[name], *feeds.values()), extra)
            difference = compare(expected[name], actual[name], allowed)
            probes.append(Probe(list(nodes), name, difference, allowed, feeds, expected, actual))
        return max(
            probes, key=lambda each: each.difference.error / (each.allowed or FLOAT32_BUDGET)
        )
