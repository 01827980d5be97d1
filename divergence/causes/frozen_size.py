"""`frozen-value`: tracing kept a size that this input changes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import show
from divergence.graph.dataflow import Node
from divergence.graph.patch import edited, with_attributes
from divergence.graph.program import Op
from divergence.numerics.dtypes import family

Sizes = tuple[int, ...]

_TRIALS = 48
_NOT_SIZES = ("dim", "dims", "axis", "axes", "perm")


def explain(case: Case) -> Diagnosis | None:
    """Give the graph this input's sizes in place of its own integers."""
    counts = any(type(read.value) is int for read in case.reads)
    if case.stage != "export" or not (case.has_dynamic_axes or counts):
        return None
    for (old, new), op in islice(_changes(case).items(), _TRIALS):
        if case.agrees(_run_resized(case, old, new)):
            was, now = (show(sizes if len(sizes) > 1 else sizes[0]) for sizes in (old, new))
            return Diagnosis(
                "frozen-value",
                f"The graph holds the size {was} of the export's example, where this input has "
                f"{now}. With that size it agrees.",
                advice="Do not turn sizes into Python ints (no int() or len()); use an adaptive "
                "op, or dynamic_shapes, and export again.",
                place=case.reference.place(op),
            )
    return None


def _run_resized(case: Case, old: Sizes, new: Sizes) -> Any:
    def swap(sizes: Sizes) -> Sizes:
        return new if sizes == old else tuple(new[0] if (size,) == old else size for size in sizes)

    given = {
        name: np.array(swap(sizes), case.constants[name].dtype).reshape(case.constants[name].shape)
        for name, sizes in _constants(case).items()
    }
    changed: dict[Op, Op] = {
        node: edited(node, with_attributes({k: swap(v) for k, v in _attributes(node).items()}))
        for node in case.nodes
        if min(new) > 0
    }
    return case.run_candidate(changed, given)


def _constants(case: Case) -> dict[str, Sizes]:
    return {
        name: tuple(value.ravel().tolist())
        for name, value in case.constants.items()
        if family(value.dtype) == "int" and 0 < value.size <= 8
    }


def _attributes(node: Node) -> dict[str, Sizes]:
    return {
        a.name: tuple(a.ints) for a in node.proto.attribute if a.ints and a.name not in _NOT_SIZES
    }


def _changes(case: Case) -> dict[tuple[Sizes, Sizes], Op]:
    """Pair integers of the graph with the sizes that a torch op was given in their place."""
    stored = list(_constants(case).values())
    stored += [sizes for node in case.nodes for sizes in _attributes(node).values()]
    extents, found = _extents(case), dict[tuple[Sizes, Sizes], Op]()
    for op, window in _windows(case):
        found.update(
            ((old, window), op) for old in stored if len(old) == len(window) and old != window
        )
    for op, sizes in _arguments(case):
        changes = [(old, sizes) for old in stored if len(old) == len(sizes) > 1]
        changes += [((each,), (size,)) for size in sizes for old in stored for each in old]
        for old, new in changes:
            if old != new and max(old) > 0 and 0 not in new and not extents.isdisjoint(new):
                found.setdefault((old, new), op)
    return found


def _windows(case: Case) -> Iterator[tuple[Op, Sizes]]:
    """An adaptive pool is exported as a plain one, with the window that suited the example."""
    prints = case.reference.prints
    for op in case.torch_ops:
        if "adaptive" in op.kind and op.inputs[0] in prints and op.outputs[0] in prints:
            shapes = zip(
                prints[op.inputs[0]].shape[2:], prints[op.outputs[0]].shape[2:], strict=True
            )
            yield op, tuple(max(before // after, 1) for before, after in shapes)


def _arguments(case: Case) -> Iterator[tuple[Op, Sizes]]:
    for op in case.torch_ops:
        for name, value, *_ in op.arguments():
            sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
            if name not in _NOT_SIZES and all(type(size) is int for size in sizes):
                yield op, sizes


def _extents(case: Case) -> set[int]:
    """Return the integers that this input gives rise to."""
    evidence = case.evidence
    tensors = [
        *evidence.reference_inputs.values(),
        *case.reference.feeds.values(),
        evidence.expected,
    ]
    counts = {read.value for read in case.reads if type(read.value) is int}
    return counts.union(*map(np.shape, tensors))
