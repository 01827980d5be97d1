"""Finds the smallest graph that still shows a finding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from divergence import budgets
from divergence.backends.program import OnnxProgram
from divergence.dialect import either, without_reproducer
from divergence.errors import DivergenceError
from divergence.numerics.compare import Failure, compare
from divergence.numerics.handle import on_host
from divergence.numerics.tolerances import SOME_OF
from divergence.program.program import Op, in_order
from divergence.reproducer.writer import Example, write_reproducer
from divergence.safety import attempt
from divergence.search.finding import Finding, Kind
from divergence.search.shrink import shrink
from divergence.search.specimen import Specimen
from divergence.search.state import Search

_RADII = (0, 1, 2, 3, 4, 6, 8, 16, 32)  # how far back from the fault a graph is grown


def save_reproducer(
    search: Search,
    finding: Finding,
    passes: Sequence[str],
    folder: Path,
    versions: Mapping[str, str],
) -> Path:
    """Write the smallest graph that shows a finding to `folder`, as a reproducer.

    `passes` are those whose disabling is known to resolve the finding.
    """
    if not search.subject.can_be_cut:
        raise DivergenceError(
            f"Both sides are modules, so there is no graph to cut. {without_reproducer()}"
        )
    if search.graphs[1].backend.recorded:
        raise DivergenceError(
            f"A recording cannot be run again, so it has no reproducer. {without_reproducer()}"
        )
    # An error under the tolerance shows only together with the op that magnifies it.
    program, region, end = search.graphs[1], finding.region, finding.amplifier or finding
    between = program.descendants([region.value], set(program.ancestors([end.region.value])))
    core = program.without_constants({*region.nodes, *between}) or [end.region.node]
    cutter = _Cutter(search, program, end)
    for nodes in _growing(program, core):
        if example := cutter.example(nodes):
            break
    else:
        inputs = either("report.inputs", "the file that --save-inputs writes")
        raise DivergenceError(
            "The fault does not show once these nodes are cut out of the model. Report the whole "
            f"model, with {inputs}."
        )
    # Last node first, since dropping a node also drops the nodes that only fed it.
    tries = (
        0
        if program.backend.compiles
        else min(budgets.REMOVED_NODES, budgets.REMOVAL_WORK // len(nodes))
    )
    for node in [each for each in reversed(nodes) if each not in core][:tries]:
        rest = cutter.feeding_end([each for each in nodes if each is not node])
        if node in nodes and (smaller := cutter.example(rest)):
            nodes, example = rest, smaller
    example = attempt(partial(cutter.shrunk, nodes, example)) or example
    return write_reproducer(example, program.backend, passes, folder, versions)


def _growing(program: OnnxProgram, core: list[Op]) -> Iterator[list[Op]]:
    """Yield the core with more and more of what feeds it: a tie needs the rounding before it."""
    nodes, reached = set(core), 0
    for radius in _RADII:
        for _ in range(radius - reached):
            nodes.update(program.producer[n] for n in program.needs(nodes) if n in program.producer)
        reached = radius
        yield in_order(nodes)
    # A near tie can need all of it, to the last bit.
    yield program.without_constants(program.ancestors(n for node in core for n in node.outputs))


class _Cutter:
    def __init__(self, search: Search, program: OnnxProgram, end: Finding) -> None:
        self._search, self._program, self._value = search, program, end.region.value
        self._local, self._tensors = end.local, search.tensors(end)
        self._clean = search.corrected(search.pairs)

    def feeding_end(self, nodes: list[Op]) -> list[Op]:
        """Return those of the nodes that feed the faulty value, directly or through each other."""
        outside = set(self._program.needs(nodes))
        feeding = self._program.ancestors([self._value], outside.__contains__)
        return in_order(set(feeding).intersection(nodes))

    def example(self, nodes: list[Op]) -> Example | None:
        """Return these nodes with their data, if the fault shows in them."""
        program, name, local, tensors = self._program, self._value, self._local, self._tensors
        nodes = self.feeding_end(nodes)
        if not nodes:
            return None
        needs = program.needs(nodes)
        own = local.kind is not Kind.AMPLIFIES and set(needs) <= set(tensors.subject_inputs)
        feeds = {n: tensors.subject_inputs[n] for n in needs} if own else self._clean.many(needs)
        expected = tensors.expected if own else on_host(self._search.clean(name))
        actual = program.run_part(nodes, feeds, [name])[name]
        if isinstance(actual, Failure) and not local.raised:
            return None
        tolerance = local.difference.error / 2 if local.kind is Kind.ROUNDS else local.tolerance
        if compare(expected, actual).error <= max(tolerance, local.difference.share(SOME_OF)):
            return None
        model = program.part(nodes, feeds, [name])
        raw = {each: program.raw(each, value) for each, value in feeds.items()}
        return Example(model, raw, program.raw(name, expected), tolerance)

    def shrunk(self, nodes: list[Op], example: Example) -> Example | None:
        """Return the example on the smallest inputs that show the fault."""
        search, local = self._search, self._local
        if not (search.has_one_graph and local.kind is Kind.WRONG):
            return None
        clear = replace(local, tolerance=max(local.tolerance, local.difference.share(SOME_OF)))
        whole = Specimen(search, self.feeding_end(nodes), example.feeds, [self._value], clear)
        smallest = shrink(whole).specimen if whole.is_cheap else whole
        if smallest is whole:
            return None
        return Example(smallest.model, smallest.feeds, smallest.expected[0], example.tolerance)
