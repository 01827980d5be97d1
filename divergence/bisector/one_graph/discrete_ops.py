"""Finds the ops that turn the harmless rounding of a fusion into another answer."""

from copy import copy
from functools import partial
from typing import Any

from divergence import budgets
from divergence.bisector.one_graph.windows import Probe, Windows
from divergence.numerics.compare import compare
from divergence.numerics.tolerances import (
    CLEAR_DRIFT,
    accumulated_rounding,
    tolerance_of,
)
from divergence.program.evaluator import Evaluator
from divergence.search.amplification import as_amplifier
from divergence.search.choices import choices_to_cut_at, chooses
from divergence.search.drift import Drift, is_jump
from divergence.search.finding import Finding, Region, Tensors


def follow_choices(windows: Windows) -> None:
    """Run with fusions intact between the ops that choose, and blame each whose choice flips."""
    search, program = windows.search, windows.program
    choices = choices_to_cut_at(program, windows.nodes)
    if not choices:
        return
    left_out = set(program.without_constants(program.live)).difference(windows.nodes)
    fused = copy(search.subject)
    fused.runs_together = True
    free = Evaluator(fused, keep=0)
    for node in left_out:
        for name in node.outputs:
            free.pin(name, partial(search.clean, name))
    for finding in Drift(search).follow(free, choices):
        if _starts_from_rounding(finding.amplifier or finding):
            search.add(finding)
    search.compared.update(program.ancestors(name for op in choices for name in op.outputs))


def flipped_within(windows: Windows, probe: Probe) -> Finding | None:
    """Return the choice in a differing window whose inputs are only rounding apart, if any."""
    program, made = windows.program, {name for node in probe.nodes for name in node.outputs}
    choices = [node for node in probe.nodes if chooses(program, node)]
    for node in reversed(choices[-budgets.LAST_CHOICES :]):
        inputs = program.needs([node])
        seen = windows.probe(probe.nodes, [n for n in (*inputs, *node.outputs) if n in made])
        expected = {name: (seen.feeds | seen.expected)[name] for name in inputs}
        actual = {name: (seen.feeds | seen.actual)[name] for name in inputs}
        before = _largest_error(expected, actual)
        tolerance = tolerance_of(*expected.values())
        limit = min(accumulated_rounding(tolerance), CLEAR_DRIFT * max(tolerance, seen.tolerance))
        if not tolerance or not 0 < before <= limit:
            continue
        for name in node.outputs:
            region = Region.in_one_graph(program.with_constants([node]), name, node)
            tensors = Tensors(expected, actual, seen.expected[name], seen.actual[name])
            finding = as_amplifier(region, tensors)
            if is_jump(
                windows.search, region, tensors.actual, finding.local.difference.error, before
            ):
                return finding
    return None


def _starts_from_rounding(finding: Finding) -> bool:
    """Tell whether an op's inputs differ only by rounding, so that no earlier fusion is wrong."""
    assert finding.tensors is not None
    clean, inputs = finding.tensors.baseline_inputs, finding.tensors.subject_inputs
    return _largest_error(clean, inputs) <= accumulated_rounding(tolerance_of(*clean.values()))


def _largest_error(expected: dict[str, Any], actual: dict[str, Any]) -> float:
    return max((compare(expected[name], actual[name]).error for name in actual), default=0.0)
