"""Runs a window of consecutive nodes whole on two backends, from identical inputs.

Exposing a value blocks the fusion that would have consumed it, so only what leaves is compared.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from divergence.backends.backend import Backend
from divergence.graph.arrays import dtype_of
from divergence.numerics.compare import Difference, Failure, compare
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, tolerance_of, type_tolerance
from divergence.program.op_types import HALF_TYPES
from divergence.program.program import Op, results_of
from divergence.progress import log
from divergence.search.state import Search

_REMEMBERED = 12  # probes, each with its tensors


@dataclass
class Probe:
    """A window run on both backends. `name` is the value leaving it that differs most."""

    nodes: list[Op]
    name: str
    difference: Difference
    tolerance: float
    feeds: dict[str, Any]
    expected: dict[str, Any]
    actual: dict[str, Any]

    @property
    def is_refused(self) -> bool:
        """Whether the window failed once cut out, and so shows neither a fault nor its absence."""
        return self.expected is self.actual

    def exceeds(self, threshold: float = 0.0) -> bool:
        return self.difference.error > max(self.tolerance, threshold)


class Windows:
    """Cuts windows out of `nodes` and runs them. Constants are rebuilt in each window."""

    def __init__(self, search: Search) -> None:
        baseline, subject = search.graphs
        self.search, self.program, self.subject = search, baseline, subject.backend
        self.nodes = baseline.without_constants(baseline.live)
        self._probed: dict[tuple[Op, ...], Probe] = {}
        self._live, self._all_nodes = set(baseline.live), list(self.nodes)
        # Each backend's outputs, if they are at hand: a window of all the nodes would give those.
        self.of_the_whole: tuple[dict[str, Any], dict[str, Any]] | None = None

    def leaving(self, nodes: Sequence[Op]) -> list[str]:
        """Return the values that a window makes for the nodes after it, or as outputs."""
        program, inside = self.program, set(nodes)
        readers = {name: set(program.consumers[name]) - inside for n in nodes for name in n.outputs}
        return [name for name in readers if name in program.outputs or readers[name] & self._live]

    def probe(
        self, nodes: Sequence[Op], exposed: Sequence[str] = (), backend: Backend | None = None
    ) -> Probe:
        """Run a window. `exposed` values are fetched too, but only those that leave it count."""
        key = tuple(nodes)
        if not self.subject.compiles or exposed or backend:
            return self._run(nodes, exposed, backend)
        if key not in self._probed:  # a load may take minutes
            self._probed[key] = self._run(nodes, (), None)
            while len(self._probed) > _REMEMBERED:
                del self._probed[next(iter(self._probed))]
        return self._probed[key]

    def _narrowest(self, nodes: Sequence[Op]) -> float:
        """Return the tolerance of any 16-bit type that the data has inside a window."""
        model, inner = self.program.model, results_of(self.program.working(nodes))
        declared = model.types if model.has_16bit_floats else {}
        types = {declared[name].type.tensor_type.elem_type for name in inner if name in declared}
        narrow = map(dtype_of, types.intersection(HALF_TYPES))
        return max(map(type_tolerance, narrow), default=0.0)

    def _run(self, nodes: Sequence[Op], exposed: Sequence[str], backend: Backend | None) -> Probe:
        program, leaving = self.program, self.leaving(nodes)
        feeds = self.search.values.many(program.needs(nodes))
        outputs = list(dict.fromkeys([*leaving, *exposed]))
        is_the_whole = list(nodes) == self._all_nodes and not exposed and not backend
        if is_the_whole and self.of_the_whole:
            expected, actual = (
                {name: each[name] for name in outputs} for each in self.of_the_whole
            )
        else:
            expected = program.run_part(nodes, feeds, outputs)
            actual = program.run_part(nodes, feeds, outputs, backend or self.subject)
        is_refused = (
            self.subject.compiles
            and not self.search.raised
            and isinstance(actual[outputs[0]], Failure)
        )
        if is_refused or isinstance(expected[outputs[0]], Failure):  # it cannot be cut out
            actual = expected = dict.fromkeys(outputs)
        else:
            self.search.compared.update(program.with_constants(nodes))
        extra = max(program.backend.rounding, self.subject.rounding, self._narrowest(nodes))
        probes = []
        for name in leaving:
            tolerance = tolerance_of(expected[name]) and max(
                tolerance_of(expected[name], *feeds.values()), extra
            )
            difference = compare(
                expected[name], actual[name], tolerance, by_parts=self.search.by_parts
            )
            probes.append(Probe(list(nodes), name, difference, tolerance, feeds, expected, actual))
        worst = max(probes, key=lambda p: p.difference.error / (p.tolerance or FLOAT32_TOLERANCE))
        ends = nodes[0].label, nodes[-1].label
        log.debug("window from %r to %r: error %.1e", *ends, worst.difference.error)
        return worst
