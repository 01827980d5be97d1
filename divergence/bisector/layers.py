"""Pairs a layer by structure, where no later value can prove the pair."""

from __future__ import annotations

from divergence.bisector.finding import Finding, Pair
from divergence.bisector.lockstep import LockStep
from divergence.graph import kinds
from divergence.graph.program import Op, Program

_BIASED = ("addmm", "convolution", "Gemm", "Conv")


def first_layer(walk: LockStep, region: Finding) -> tuple[str, Pair] | None:
    """Pair the results of a weighted layer that both sides of a region start with."""
    search = walk.search
    ours, theirs = _layer(search.candidate, region.nodes), _layer(search.reference, region.ops)
    if not ours or not theirs:
        return None
    value, target = ours[-1].outputs[0], theirs[-1].outputs[0]
    found = walk.prints.get(value)
    if value == region.value or not found or not walk.matcher.in_shape(target, found.shape):
        return None
    return value, Pair.like(target, found)


def _layer(program: Program, ops: list[Op]) -> list[Op]:
    """Return the first product with the bias and the normalisation that may be folded into it."""
    ops = program.computing(ops)
    if not ops or ops[0].kind not in kinds.PRODUCT or not _has_one_input(program, ops[0]):
        return []
    layer = ops[:1]
    for op in ops[1:3]:
        is_bias = op.kind.lower() == "add" and layer[-1].kind not in _BIASED
        is_norm = "batch_norm" in op.kind or op.kind == "BatchNormalization"
        if not (is_bias or is_norm) or not _has_one_input(program, op):
            break
        layer.append(op)
    return layer


def _has_one_input(program: Program, op: Op) -> bool:
    return sum(name in program.dynamic for name in op.inputs) == 1
