"""Describes a node of the subject to the equivalents that could replace it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from divergence.backends.program import OnnxProgram
from divergence.graph.dataflow import Node
from divergence.graph.model import Model, dynamic_axes
from divergence.program.program import Op
from divergence.rewriter.equivalents.site import Site
from divergence.search.state import Search


def site_of(search: Search, op: Op, given: Mapping[str, Any]) -> Site | None:
    """Describe a node as a `Site`, or return None unless it is a node of the file, on tensors.

    `given` are the inputs that are already known.
    """
    baseline, graph = search.graphs
    node = graph.ops[op.index]
    if any(_lies_in(other, node) for other in graph.ops):
        return None  # it does a part of the work of an If or a Loop that was unrolled
    values = {n: given[n] if n in given else search.values.get(n) for n in node.inputs}
    values.update(zip(node.outputs, baseline.run(node, list(values.values())), strict=True))
    if not all(isinstance(value, np.ndarray) for value in values.values()):
        return None

    def run(model: Model, feeds: dict[str, Any]) -> list[Any]:
        return baseline.backend.load(model, part=True)(feeds)

    fixed = [name for name in node.inputs if _is_fixed(graph, node, name)]
    unread = [name for name in node.outputs if _is_unread(graph.model, node, name)]
    return Site(node, graph.model.opset(), values, fixed, _fixed_axes(graph, node), unread, run)


def _lies_in(inner: Op, outer: Op) -> bool:
    return len(inner.path) > len(outer.path) and inner.path[: len(outer.path)] == outer.path


def _is_unread(model: Model, node: Node, name: str) -> bool:
    """Tell whether nothing reads an output.

    In a subgraph the answer is always no, since a branch that did not run may read it.
    """
    is_needed = name in model.outputs or any(name in other.inputs for other in model.nodes)
    return len(node.path) == 1 and not is_needed


def _is_fixed(graph: OnnxProgram, node: Node, name: str) -> bool:
    """Tell whether an input is the same in every run, and in every turn of a loop."""
    if graph.is_constant(name):
        return not any(_lies_in(node, maker) for maker in graph.ancestors([name]))
    is_from_sizes = name not in graph.input_dependent and len(node.path) == 1
    makers = graph.ancestors([name]) if is_from_sizes else []
    measured = [maker.inputs[0] for maker in makers if maker.op_type in ("Shape", "Size")]
    return is_from_sizes and all(_has_one_shape(graph.model, each) for each in measured)


def _has_one_shape(model: Model, name: str) -> bool:
    return not dynamic_axes(model) and None not in (_declared_sizes(model, name) or [None])


def _fixed_axes(graph: OnnxProgram, node: Node) -> list[int]:
    is_typed = bool(node.inputs) and len(node.path) == 1
    sizes = _declared_sizes(graph.model, node.inputs[0]) if is_typed else []
    return [axis for axis, size in enumerate(sizes) if size is not None]


def _declared_sizes(model: Model, name: str) -> list[int | None]:
    if name not in model.types:
        return []
    axes = model.types[name].type.tensor_type.shape.dim
    return [axis.dim_value if axis.HasField("dim_value") else None for axis in axes]
