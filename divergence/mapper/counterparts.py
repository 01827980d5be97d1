"""Pairs values by the ops that make them, for where no later value can prove a pair.

That is so between two faults, and behind an op that masks one.
"""

from collections.abc import Mapping

from divergence.graph.products import is_foreign
from divergence.mapper.matcher import Matcher
from divergence.numerics.fingerprint import Fingerprint
from divergence.program.op_types import AFFINE, MATMUL_LIKE, QDQ, kind_of
from divergence.program.program import Op, Program, has_weights, in_order, products
from divergence.search.finding import Pair, Region
from divergence.search.state import Search

Cut = tuple[str, Pair]
Fingerprints = Mapping[str, Fingerprint]

_LAYER_OPS = 5  # a product, its bias and its normalisation, with reshapes between
_BIASED = ("addmm", "convolution", "Gemm", "Conv", "QLinearConv", "QGemm")


def first_layer(
    search: Search, region: Region, matcher: Matcher, fingerprints: Fingerprints
) -> Cut | None:
    """Pair the results of a weighted layer that both sides of a region start with."""
    ours, theirs = layer_of(search.subject, region.nodes), layer_of(search.baseline, region.ops)
    if not ours or not theirs:
        return None
    return _cut(ours[-1].outputs[0], theirs[-1].outputs[0], region, matcher, fingerprints)


def between_steps(
    search: Search, region: Region, matcher: Matcher, fingerprints: Fingerprints
) -> Cut | None:
    """Cut a region after its first step, or before its last, if both sides have that step.

    What is next to the step must not be something that an exporter could have folded into it.
    """
    subject, baseline = search.subject, search.baseline
    ours, theirs = _steps(subject, region.nodes), _steps(baseline, region.ops)
    if min(len(ours), len(theirs)) < 2:
        return None
    our_kinds = [kind_of(step[0].op_type) for step in ours]
    their_kinds = [kind_of(step[0].op_type) for step in theirs]

    def is_shared(at: int, beside: int) -> bool:
        """Tell whether both sides have the step `at`, with nothing `beside` it folded in."""
        if our_kinds[at] != their_kinds[at] or products(region.nodes) != products(region.ops):
            return False
        may_be_folded = their_kinds[beside] in AFFINE and our_kinds != their_kinds
        call = theirs[at][0].call
        is_one_call = call is not None and call is theirs[beside][0].call
        return not may_be_folded and not is_one_call

    are_layers = _starts_a_stack(ours) and _starts_a_stack(theirs)
    if (are_layers or is_shared(0, 1)) and not _is_fused(ours[:2]):
        our_step, their_step = ours[0], theirs[0]
        if their_step[0].op_type.endswith("_relu") and our_kinds[1] == "relu":
            our_step = ours[1]  # torch's quantised layers include their Relu
    elif is_shared(-1, -2) and not _is_fused(ours[-2:]):
        our_step, their_step = ours[-2], theirs[-2]
        if not (_has_one_input(subject, ours[-1][0]) and _has_one_input(baseline, theirs[-1][0])):
            return None
    else:
        return None
    return _cut(our_step[-1].outputs[0], their_step[-1].outputs[0], region, matcher, fingerprints)


def _starts_a_stack(steps: list[list[Op]]) -> bool:
    """Tell whether the first step is a layer, and a later one is too."""
    return bool(products(steps[0])) and any(products(step) for step in steps[1:])


def by_position(search: Search, layer: Op, fingerprints: Fingerprints) -> Cut | None:
    """Pair a layer with the one that reads the same value, in the same turn among its readers."""
    subject, baseline = search.subject, search.baseline
    data = data_of(subject, layer)
    while data not in search.pairs:
        op = subject.producer.get(data)
        if op is None or op.op_type not in QDQ:
            return None
        data = subject.origin(op.inputs[0])
    pair = search.pairs[data]
    ours, theirs = _layers_on(subject, data), _layers_on(baseline, baseline.origin(pair.target))
    if len(ours) != len(theirs) or layer not in ours:
        return None
    value, target = layer_end(subject, layer), layer_end(baseline, theirs[ours.index(layer)])
    found, other = fingerprints.get(value), baseline.fingerprints.get(target)
    if found and other and found.group == other.group and target not in search.matched:
        return value, Pair.like(target, found)
    return None


def _layers_on(program: Program, name: str) -> list[Op]:
    """Return the layers that read a value, directly or through reshapes and quantisation."""
    names, found = [name], set()
    for each in names:
        for op in program.consumers[each]:
            if program.is_alias(op) or op.op_type in QDQ:
                names += op.outputs
            if has_weights(program, op):
                found.add(op)
    return in_order(found)


def data_of(program: Program, layer: Op) -> str:
    """Return the value that a layer multiplies by its weights, before any reshape."""
    return program.origin(next(filter(program.input_dependent.__contains__, layer.inputs), ""))


def layer_end(program: Program, layer: Op) -> str:
    """Return a layer's result after its bias and normalisation."""
    ops = [layer]
    while len(ops) < _LAYER_OPS:
        readers = program.consumers[ops[-1].outputs[0]]
        if len(readers) != 1:
            break
        ops += readers
    return (layer_of(program, ops) or [layer])[-1].outputs[0]


def _is_fused(steps: list[list[Op]]) -> bool:
    """Tell whether a step has a vendor's op, which may include a neighbour's bias, as BiasGelu."""
    return any(is_foreign(op) for step in steps for op in step)


def _cut(
    value: str, target: str, region: Region, matcher: Matcher, fingerprints: Fingerprints
) -> Cut | None:
    """Pair two values, if they lie inside the region and can have the same shape."""
    found = fingerprints.get(value)
    if value == region.value or not found or not matcher.in_shape(target, found.shape):
        return None
    return value, Pair.like(target, found)


def _steps(program: Program, ops: list[Op]) -> list[list[Op]]:
    """Return the ops that compute, each layer together with what may be folded into it."""
    steps, rest = list[list[Op]](), program.computing(ops)
    while rest:
        step = layer_of(program, rest[:3]) or rest[:1]
        if steps and step[0].op_type in QDQ:
            steps[-1] += step
        else:
            steps.append(step)
        rest = rest[len(step) :]
    return steps


def layer_of(program: Program, ops: list[Op]) -> list[Op]:
    """Return the first product with the bias and the normalisation that may be folded into it."""
    ops = program.computing(ops)
    if not ops or ops[0].op_type not in MATMUL_LIKE or not _has_one_input(program, ops[0]):
        return []
    layer = ops[:1]
    for op in ops[1:3]:
        is_bias = op.op_type.lower() == "add" and layer[-1].op_type not in _BIASED
        if not (is_bias or kind_of(op.op_type) == "batchnorm") or not _has_one_input(program, op):
            break
        layer.append(op)
    return layer


def _has_one_input(program: Program, op: Op) -> bool:
    return sum(name in program.input_dependent for name in op.inputs) == 1
