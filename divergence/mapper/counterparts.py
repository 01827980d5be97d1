"""Pairs values by the ops that make them, where no later value can prove a pair.

That is the case between two faults, and before an op that masks a fault.
"""

from collections.abc import Mapping

from divergence.graph.products import is_foreign
from divergence.mapper.matcher import Matcher
from divergence.numerics.fingerprint import RELATED, Fingerprint
from divergence.program.op_types import AFFINE, MATMUL_LIKE, QDQ, kind_of
from divergence.program.program import Op, Program, has_weights, in_order, products, results_of
from divergence.search.finding import Pair, Region
from divergence.search.state import Search

Cut = tuple[str, Pair]
Fingerprints = Mapping[str, Fingerprint]

_LAYER_OPS = 5  # a product, its bias and its normalisation, with reshapes between
_ADDING, _NORMS = ("add", "qlinearadd"), ("batchnorm",)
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


def forks(program: Program, ops: list[Op]) -> list[str]:
    """Return the intermediate values of some ops that an op outside them also reads."""
    computing = [op for op in program.computing(ops) if op.op_type not in QDQ]
    inside, found = set(ops), []
    for op in in_order({*computing, *program.descendants(results_of(computing), inside)})[:-1]:
        for name in op.outputs:
            readers = filter(program.depends_on_input, program.consumers[name])
            if not inside.issuperset(readers):
                found.append(name)
    return found


def at_fork(search: Search, region: Region) -> Cut | None:
    """Cut a region at its fork, if each side has one and they are alike."""
    ours, theirs = forks(search.subject, region.nodes), forks(search.baseline, region.ops)
    if len(ours) != 1 or len(theirs) != 1:
        return None
    found = search.subject.fingerprints.get(ours[0])
    other = search.baseline.fingerprints.get(theirs[0])
    if found and other and other.likeness(found) > RELATED:
        return ours[0], Pair.like(theirs[0], found)
    return None


def past_bias(search: Search, region: Region) -> Cut | None:
    """End a layer's region after its bias and any norm that was folded into it, on both sides.

    Quantisation error is large enough that a layer looks as much like its counterpart without them.
    """
    subject, baseline = search.subject, search.baseline
    maker = baseline.producer.get(baseline.origin(region.target))
    if maker is None or not (products(region.nodes) and _ends_a_layer(maker)):
        return None
    value, target = region.value, region.target
    has_bias = any(op.op_type in _BIASED or kind_of(op.op_type) in _ADDING for op in region.nodes)
    bias = None if has_bias else _next_op(subject, value, _ADDING)
    norm = _next_op(baseline, target, _NORMS)
    has_norm = any(kind_of(op.op_type) in _NORMS for op in region.nodes)
    if norm and not (has_norm or _next_op(subject, bias.outputs[0] if bias else value, _NORMS)):
        maker, target = norm, norm.outputs[0]
    is_biased = len(maker.inputs) > 2 or kind_of(maker.op_type) in _NORMS
    if bias and is_biased:
        value = bias.outputs[0]
    found = subject.fingerprints.get(value)
    return (value, Pair.like(target, found)) if found else None


def past_last_op(search: Search, region: Region) -> Cut | None:
    """Extend a region by the subject's next op, if the baseline's side ends in that kind of op."""
    subject, theirs = search.subject, search.baseline.computing(region.ops)
    kind = kind_of(theirs[-1].op_type) if theirs else ""
    ours = [op for op in subject.computing(region.nodes) if op.op_type not in QDQ]
    if not ours or kind in AFFINE or kind == kind_of(ours[-1].op_type.removeprefix("QLinear")):
        return None
    op = _next_op(subject, region.value, (kind,))
    if op is None or op.outputs[0] not in subject.fingerprints:
        return None
    return op.outputs[0], Pair.like(region.target, subject.fingerprints[op.outputs[0]])


def _ends_a_layer(op: Op) -> bool:
    return kind_of(op.op_type) in ("conv", "matmul", *_NORMS)


def _next_op(program: Program, name: str, kinds: tuple[str, ...]) -> Op | None:
    """Return a value's only reader, past any quantisers, if it is of a kind and has one input."""
    while len(readers := program.consumers[name]) == 1:
        (op,) = readers
        if op.op_type not in QDQ:
            return op if kind_of(op.op_type) in kinds and _has_one_input(program, op) else None
        name = op.outputs[0]
    return None


def by_position(search: Search, layer: Op, fingerprints: Fingerprints) -> Cut | None:
    """Pair a layer with the baseline's that has the same position among its input's readers.

    Failing that, single-input ops before either layer are skipped: one side may have lost one.
    """
    subject, baseline = search.subject, search.baseline
    data = data_of(subject, layer)
    while data not in search.pairs:
        op = subject.producer.get(data)
        if op is None or not _leads_on(subject, op, through_ops=True):
            return None
        data = data_of(subject, op)
    start = baseline.origin(search.pairs[data].target)
    for through_ops in (False, True):
        ours = _layers_on(subject, data, through_ops)
        theirs = _layers_on(baseline, start, through_ops)
        if len(ours) == len(theirs) and layer in ours:
            break
    else:
        return None
    value, target = layer_end(subject, layer), layer_end(baseline, theirs[ours.index(layer)])
    # Quantisers between a product and its bias hide that from `layer_end`.
    lacks_bias = value in layer.outputs and layer.op_type not in _BIASED
    if lacks_bias and baseline.producer[target].op_type in ("addmm", "add", "Add", "Gemm"):
        bias = _next_op(subject, value, _ADDING)
        value = bias.outputs[0] if bias else value
    found, other = fingerprints.get(value), baseline.fingerprints.get(target)
    if found and other and found.group == other.group and target not in search.matched:
        return value, Pair.like(target, found)
    return None


def _layers_on(program: Program, name: str, through_ops: bool) -> list[Op]:
    """Return the layers that read a value, directly or after ops that lead on to them."""
    names, found = [name], set()
    for each in names:
        for op in program.consumers[each]:
            if has_weights(program, op):
                found.add(op)
            elif _leads_on(program, op, through_ops):
                names += op.outputs
    return in_order(found)


def _leads_on(program: Program, op: Op, through_ops: bool) -> bool:
    """Tell whether an op reshapes or quantises; with `through_ops`, also if it has one input."""
    if program.is_alias(op) or op.op_type in QDQ:
        return True
    return through_ops and op.op_type not in MATMUL_LIKE and _has_one_input(program, op)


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
