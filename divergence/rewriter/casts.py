"""Gives a graph that mixes types the Casts with which it loads."""

from collections.abc import Mapping, Sequence
from functools import partial

import onnx
from onnx import helper

from divergence.graph.mixed_types import Mismatch
from divergence.rewriter.patch import Patch


def with_casts(found: Sequence[Mismatch]) -> Patch:
    edits = {}
    for node in dict.fromkeys(each.node for each in found):
        types = {name: each.to for each in found if each.node is node for name in each.odd}
        edits[node.path] = partial(casting, types)
    return Patch(edits, infers_types=True)


def casting(types: Mapping[str, int], node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return a node that reads some of its inputs in other types, after the Casts to those."""
    names = {name: f"{node.output[0]}/cast/{name}" for name in types}
    casts = [
        helper.make_node("Cast", [old], [new], new, to=types[old]) for old, new in names.items()
    ]
    node.input[:] = [names.get(name, name) for name in node.input]
    return [*casts, node]
