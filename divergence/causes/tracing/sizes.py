"""`frozen-value`: tracing kept a size that this input changes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from divergence import budgets
from divergence.causes.case import Case, torch_ops_of
from divergence.causes.cause import AN_EXPORT, Diagnosis, Need, Proposals, proposes
from divergence.causes.messages import Evidence
from divergence.causes.runner import Edit
from divergence.causes.tracing.dependence import is_fixed, same_op
from divergence.graph.dataflow import Node
from divergence.numerics.dtypes import family
from divergence.program.program import Op, Program
from divergence.rewriter.patch import edited, with_attributes

Sizes = tuple[int, ...]

_RANK = 8  # a longer list of integers is no shape
_NOT_SIZES = ("dim", "dims", "axis", "axes", "perm")
_KEEP_SIZES = (
    "Keep sizes away from Python's int(), len(), min() and max(), or use dynamic_shapes, and "
    "export again."
)
_FIXED_WINDOW = (
    "An adaptive pool is exported with a fixed window. Resize its input to one size first, or "
    "export it for one size."
)


_SIZES_VARY = Need(
    lambda case: case.has_dynamic_axes or any(type(read.value) is int for read in case.reads),
    "no axis is dynamic, and no count was read from a tensor",
)


@proposes(AN_EXPORT, _SIZES_VARY, most=budgets.ATTRIBUTE_EDITS)
def frozen_size(case: Case) -> Proposals:
    """Try this input's sizes in place of the graph's own integers."""
    for (old, new), op in _changes(case).items():
        holders = [name for name, sizes in _constants(case).items() if sizes == old]
        wording = partial(_diagnosis, case, op, old, new)
        yield Edit(partial(wording, next(iter(holders), None)), *_resized(case, old, new, None))
        # One number may be a length here and a width there, so each constant is also tried alone.
        for name in holders[: budgets.EQUAL_SIZES] if len(holders) > 1 else ():
            yield Edit(partial(wording, name), *_resized(case, old, new, name))


def _diagnosis(case: Case, op: Op, old: Sizes, new: Sizes, holder: str | None) -> Diagnosis | None:
    is_count = any(type(read.value) is int and read.value in new for read in case.reads)
    if not is_count and is_fixed(case, partial(_sizes_in, case, op, old, new)):
        return None  # it is only another size, which a later cause can patch
    was, now = (sizes if len(sizes) > 1 else sizes[0] for sizes in (old, new))
    template = (
        "The graph holds the size {was:show}{where}, where PyTorch works out {now:show} for this "
        "input. With that size it agrees. The graph is right only for inputs that give {was:show}."
    )
    advice = _FIXED_WINDOW if "adaptive" in op.op_type else _KEEP_SIZES
    words = Evidence(template, was=was, now=now, where=holder and f" in {holder!r}")
    return Diagnosis("frozen-value", words, advice=advice, place=case.baseline.place(op))


def _sizes_in(case: Case, op: Op, old: Sizes, new: Sizes, program: Program) -> object:
    """Return what an op was given in some run, at the places where this run has the new sizes."""
    # A -1 in the graph follows the input by itself.
    changed = {size for size, was in zip(new, old, strict=True) if was not in (size, -1)}
    ours = [size for sizes in _sizes_of(case.baseline, op) for size in sizes]
    if (other := same_op(case, program, op)) is None:
        return None
    theirs = [size for sizes in _sizes_of(program, other) for size in sizes]
    return [there for here, there in zip(ours, theirs, strict=False) if here in changed]


def _sizes_of(program: Program, op: Op) -> list[Sizes]:
    return [*_windows(program, op), *_arguments(program, op)]


def _resized(
    case: Case, old: Sizes, new: Sizes, only: str | None
) -> tuple[dict[Op, Op], dict[str, Any]]:
    """Return the nodes and constants with one size swapped for another: everywhere, or in one."""

    def swap(sizes: Sizes) -> Sizes:
        return new if sizes == old else tuple(new[0] if (size,) == old else size for size in sizes)

    given = {
        name: np.array(swap(sizes), case.constants[name].dtype).reshape(case.constants[name].shape)
        for name, sizes in _constants(case).items()
        if only in (None, name)
    }
    changed: dict[Op, Op] = {
        node: edited(node, with_attributes({k: swap(v) for k, v in _attributes(node).items()}))
        for node in case.nodes
        if min(new) > 0 and not only
    }
    return changed, given


def _constants(case: Case) -> dict[str, Sizes]:
    small = {name: value for name, value in case.constants.items() if 0 < value.size <= _RANK}
    return {n: tuple(v.ravel().tolist()) for n, v in small.items() if family(v.dtype) == "int"}


def _attributes(node: Node) -> dict[str, Sizes]:
    return {
        a.name: tuple(a.ints) for a in node.proto.attribute if a.ints and a.name not in _NOT_SIZES
    }


def _changes(case: Case) -> dict[tuple[Sizes, Sizes], Op]:
    """Pair integers of the graph with the sizes that a torch op was given in their place."""
    stored = list(_constants(case).values())
    stored += [sizes for node in case.nodes for sizes in _attributes(node).values()]
    extents, found = _extents(case), dict[tuple[Sizes, Sizes], Op]()
    for op, window in _with_ops(case, _windows):
        found.update(
            ((old, window), op) for old in stored if len(old) == len(window) and old != window
        )
    for op, sizes in _with_ops(case, _arguments):
        changes = [(old, sizes) for old in stored if len(old) == len(sizes) > 1]
        changes += [((each,), (size,)) for size in sizes for old in stored for each in old]
        for old, new in changes:
            if old != new and max(old) > 0 and 0 not in new and not extents.isdisjoint(new):
                found.setdefault((old, new), op)
    return found


def _windows(program: Program, op: Op) -> Iterator[Sizes]:
    """Yield the window size that an adaptive pool needs for this input.

    It is exported as a plain pool, with the window that suited the example.
    """
    if "adaptive" in op.op_type:
        given, made = map(program.fingerprints.get, (op.inputs[0], op.outputs[0]))
        if given and made:
            shapes = zip(given.shape[2:], made.shape[2:], strict=True)
            yield tuple(max(before // after, 1) for before, after in shapes)


def _arguments(program: Program, op: Op) -> Iterator[Sizes]:
    for name, value, *_ in torch_ops_of(program, [op])[0].arguments():
        sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
        if name not in _NOT_SIZES and all(type(size) is int for size in sizes):
            yield sizes


def _with_ops(
    case: Case, sizes_of: Callable[[Program, Op], Iterator[Sizes]]
) -> list[tuple[Op, Sizes]]:
    return [(op, sizes) for op in case.torch_ops for sizes in sizes_of(case.baseline, op)]


def _extents(case: Case) -> set[int]:
    """Return the integers that this input gives rise to."""
    tensors = case.tensors
    arrays = [*tensors.baseline_inputs.values(), *case.baseline.feeds.values(), tensors.expected]
    counts = {read.value for read in case.reads if type(read.value) is int}
    return counts.union(*map(np.shape, arrays))
