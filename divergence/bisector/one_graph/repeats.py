"""Finds the nodes that give another result each time: random numbers, state and races.

Bisection trusts every run, so these must be known, and left out of it, before it starts.
"""

from collections.abc import Container, Iterator
from functools import partial
from typing import Any

from divergence import budgets
from divergence.backends.backend import Backend
from divergence.comparison.agreement import Agreement
from divergence.comparison.variants import GraphVariant
from divergence.graph.dataflow import Node
from divergence.graph.scatters import overwrites, updates_collide
from divergence.numerics.compare import agree, compare
from divergence.numerics.tolerances import SOME_OF, tolerance_of
from divergence.numerics.values import size_of
from divergence.program.evaluator import Evaluator
from divergence.program.program import NodePath, Op
from divergence.progress import log, tracker
from divergence.report.text import listed
from divergence.safety import attempt
from divergence.search.finding import Finding, Kind, LocalError, Region, Tensors
from divergence.search.stage_result import StageResult
from divergence.search.state import Search


def unrepeatable(result: StageResult) -> tuple[GraphVariant, float] | None:
    """Return a variant that gives other outputs in a fresh session, and by how much they differ."""
    for variant in reversed(result.stage.graphs):
        if not variant.raised and (error := variation(result, variant)):
            return variant, error
    return None


def variation(result: StageResult, variant: GraphVariant) -> float:
    """Return how far a fresh session's outputs are from a variant's, or 0 if too near to matter."""
    error = Agreement(variant.outputs, variant.run_fresh(), result.run.acceptance.default).error
    log.debug("%s differs from itself by %.1e", variant.label, error)
    return error if error > max(result.tolerance, SOME_OF * min(result.agreement.error, 1)) else 0.0


def variation_note(variant: GraphVariant, error: float) -> str:
    return f"{variant.label} is nondeterministic: two sessions differ by {error:.1e}."


def colliding_scatters(search: Search, left_out: Container[NodePath]) -> list[Op]:
    """Return the scatters whose updates collide, so that their threads may race.

    Their inputs show this, whereas repeated runs may agree by luck.
    """
    program, found = search.graphs[0], list[Op]()
    values = Evaluator(program)

    def collides(node: Node) -> bool:
        return updates_collide(node, values.many(node.inputs))

    for op in _nodes_to_repeat(search, left_out):
        node = program.ops[op.index]
        if overwrites(node) and attempt(partial(collides, node)):
            found.append(node)
    return found


def collision_note(scatters: list[Op]) -> str:
    names = [f"{op.op_type} {op.label!r}" for op in scatters]
    return (
        f"Different updates go to one place in {listed(names, 4)}, and the spec lets any of them "
        "win. That may be the reason, but no node was seen to vary on its own."
    )


def find_varying(search: Search, backend: Backend, left_out: Container[NodePath] = ()) -> None:
    """Add a finding for each node that differs between runs on the same inputs."""
    repeat_nodes(search, backend, _nodes_to_repeat(search, left_out))


def _nodes_to_repeat(search: Search, left_out: Container[NodePath]) -> list[Op]:
    program = search.graphs[0]
    return [n for n in program.without_constants(program.live) if n.path[:1] not in left_out]


def repeat_nodes(search: Search, backend: Backend, nodes: list[Op]) -> None:
    """Run each of these nodes again and again, and add a finding for each that varies."""
    program = search.graphs[0]
    tracker().begin("Repeating nodes", len(nodes))
    for done, node in enumerate(nodes):
        tracker().reach(done)
        feeds = search.values.many(program.needs([node]))
        size = len(nodes) * size_of(list(feeds.values()))
        most = budgets.affordable(budgets.ALL_REPEATS, len(nodes), 2, budgets.NODE_REPEATS)
        count = budgets.affordable(budgets.REPEATED_BYTES, size, 2, most)
        varying = _first_to_vary(node, program.repeat([node], feeds, node.outputs, backend, count))
        if varying is None:
            continue
        name, expected, actual = varying
        if agree(search.values.get(name), actual):  # its impact is measured from that one
            expected, actual = actual, expected
        seen, tolerance = compare(expected, actual), tolerance_of(expected)
        local = LocalError(seen, tolerance, Kind.VARIES, varies_on=backend.label)
        region = Region.in_one_graph(program.with_constants([node]), name, node)
        search.compared.update(region.nodes)
        search.add(Finding(region, local, Tensors(feeds, feeds, expected, actual)))


def _first_to_vary(node: Op, runs: Iterator[list[Any]]) -> tuple[str, Any, Any] | None:
    """Return the first result that differs from the first run's: its name, and both values."""
    first = next(runs, [])
    for again in runs:
        for name, one, other in zip(node.outputs, first, again, strict=True):
            if not agree(one, other):
                return name, one, other
    return None
