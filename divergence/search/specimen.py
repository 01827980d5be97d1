"""A few nodes cut out with their inputs, to experiment with on both backends of one graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from divergence.backends.backend import Backend, Runner, run_model, try_loading
from divergence.graph.model import Model
from divergence.numerics.compare import Failure, compare
from divergence.numerics.tolerances import MOST_OF, tolerance_of
from divergence.program.program import Op, results_of
from divergence.rewriter.patch import NodeEdit, Patch, apply
from divergence.search.finding import Finding, LocalError
from divergence.search.state import Search


@dataclass(frozen=True, eq=False)
class Specimen:
    """Some nodes with their inputs. Each side runs lazily, the baseline first.

    An experiment may give it inputs that are not valid. The CPU refuses those, in another process,
    where a GPU would read past the end of a buffer.
    """

    search: Search
    nodes: Sequence[Op]
    feeds: Mapping[str, Any]
    outputs: Sequence[str]
    local: LocalError  # of the fault that it was cut out for
    edits: Mapping[Op, NodeEdit] = field(default_factory=dict)
    runners: dict[str, Runner] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, search: Search, finding: Finding) -> Specimen:
        """Cut out a finding's nodes, with each of their results that the model goes on to use."""
        graph, local = search.graphs[1], finding.local
        nodes = graph.without_constants(finding.region.nodes) or [finding.region.node]
        inputs = search.tensors(finding).subject_inputs
        feeds = {n: inputs[n] if n in inputs else search.values.get(n) for n in graph.needs(nodes)}
        outside = set(graph.live).difference(nodes)
        outputs = [
            name
            for name in results_of(nodes)
            if name in (finding.region.value, *graph.outputs)
            or outside.intersection(graph.consumers.get(name, ()))
        ]
        if finding.amplifier:  # its error is under the tolerance, and counts all the same
            local = replace(local, tolerance=min(local.tolerance, local.difference.share(MOST_OF)))
        return cls(search, nodes, feeds, outputs, local)

    def fed(self, changes: Mapping[str, Any]) -> Specimen:
        """Return a copy with other inputs. It reuses the sessions if their shapes are the same."""
        keeps_shapes = all(value.shape == self.feeds[n].shape for n, value in changes.items())
        runners = self.runners if keeps_shapes else {}
        return replace(self, feeds={**self.feeds, **changes}, runners=runners)

    def edited(self, edits: Mapping[Op, NodeEdit]) -> Specimen:
        return replace(self, edits=edits, runners={})

    @cached_property
    def model(self) -> Model:
        graph = self.search.graphs[1]
        part = graph.part(self.nodes, dict(self.feeds), self.outputs)
        order: Sequence[Op] = graph.with_constants(self.nodes)
        patch = Patch({(order.index(node),): edit for node, edit in self.edits.items()})
        return apply(part, [patch]) if self.edits else part

    @cached_property
    def expected(self) -> list[Any]:
        backend = self.search.graphs[0].backend
        return self._run("baseline", backend.switched("isolated") or backend)

    @cached_property
    def actual(self) -> list[Any]:
        backend = self.search.graphs[1].backend
        return self._run("subject", backend.switched("placed") or backend)

    @property
    def placement(self) -> Mapping[str, bool] | None:
        """Whether each node ran on the subject's device, if known. Read `actual` first."""
        return self.search.graphs[1].backend.placement(self.runners["subject"])

    @property
    def left_to_cpu(self) -> list[str]:
        return [name for name, is_on_device in (self.placement or {}).items() if not is_on_device]

    @property
    def is_cheap(self) -> bool:
        """Tell whether it can be run many times: no load compiles, and no run ends the worker."""
        return not (self.search.graphs[1].backend.compiles or self.local.ends_the_worker)

    @property
    def is_valid(self) -> bool:
        """Tell whether the baseline takes it, and gives something to compare."""
        if any(isinstance(each, Failure) for each in self.expected):
            return False
        return compare(self.expected, self.expected).size > 0

    @property
    def shows_fault(self) -> bool:
        """Tell whether the original fault recurs: the subject raises, or gives other values."""
        if not self.is_valid:
            return False
        if isinstance(self.actual[0], Failure):
            return self.local.raised
        return not self.local.raised and not self.are_alike(self.expected, self.actual)

    @property
    def agrees(self) -> bool:
        return self.is_valid and self.are_alike(self.expected, self.actual)

    def is_cured_in(self, changed: Specimen) -> bool:
        """Tell whether the sides agree on `changed`, without more nodes falling back to the CPU."""
        return changed.agrees and len(changed.left_to_cpu) <= len(self.left_to_cpu)

    def are_alike(self, expected: Sequence[Any], actual: Sequence[Any]) -> bool:
        for ours, theirs in zip(expected, actual, strict=True):
            tolerance = tolerance_of(ours) and (self.local.tolerance or tolerance_of(ours))
            if compare(ours, theirs, by_parts=self.local.by_parts).error > tolerance:
                return False
        return True

    def _run(self, side: str, backend: Backend) -> list[Any]:
        if side not in self.runners:
            self.runners[side] = try_loading(self.model, backend, part=True)
        return list(run_model(self.model, self.runners[side], dict(self.feeds)).values())
