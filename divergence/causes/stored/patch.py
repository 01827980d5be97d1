"""Puts other values in the place of a region's stored ones."""

from collections.abc import Mapping

import numpy as np
import onnx

from divergence.causes.case import Case
from divergence.graph.arrays import tensor_of
from divergence.numerics.dtypes import Array
from divergence.program.program import NodePath, Op
from divergence.rewriter.patch import NodeEdit, Patch, with_attributes


def weight_patch(case: Case, values: Mapping[str, Array], *, private: bool) -> Patch | None:
    """Return the patch that gives constants these values, or None if it cannot be made.

    Healthy nodes that share a constant keep its old value. If `private`, so do the other suspects.
    """
    if (graph := case.graph) is None:
        return None
    edits: dict[NodePath, NodeEdit] = {}
    weights, copies = {}, {}
    faulty = case.search.faulty_nodes
    for name, value in values.items():
        maker, readers = graph.producer.get(name), graph.consumers[name]
        if not set(readers) <= (set(case.nodes) if private else faulty):
            copies[name] = f"{name}/{case.region.value}"
            weights[copies[name]] = np.array(value, order="C")
        elif maker is None:
            weights[name] = np.array(value, order="C")
        elif graph.model.skeleton.graph.node[int(maker.path[0])].op_type == "Constant":
            edits[maker.path] = with_attributes({"value": tensor_of(value)})
        else:
            return None

    def reading_copies(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        node.input[:] = [copies.get(name, name) for name in node.input]
        return [node]

    own = [node for node in case.nodes if not copies.keys().isdisjoint(node.inputs)]
    if any(len(node.path) > 1 for node in own):
        return None  # inside a subgraph or a function, values have other names
    return Patch(
        edits | {node.path: reading_copies for node in own}, weights, case.local.changes_form
    )


def first_reader(case: Case, name: str) -> Op | None:
    """Return the node where a stored value first meets the input's data."""
    readers = case.subject.descendants([name], set(case.region.nodes))
    return next(filter(case.subject.depends_on_input, readers), None)
