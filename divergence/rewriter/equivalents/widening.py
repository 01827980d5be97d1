"""The same ops in a wider type, between Casts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from divergence.graph.arrays import element_type_of
from divergence.graph.dataflow import Node
from divergence.numerics.dtypes import family
from divergence.numerics.tolerances import is_narrow
from divergence.rewriter.equivalents.site import Form, Replacement, Site, finished, writer_for
from divergence.rewriter.writer import Writer

Type = np.dtype[Any]


def _is_short_integer(dtype: Type) -> bool:
    return family(dtype) == "int" and dtype.itemsize <= 2


def _in_type(wide: str, suits: Callable[[Type], bool]) -> Form:
    def write(site: Site, writer: Writer) -> list[str] | None:
        if not site.inputs or not suits(site.data.dtype):
            return None
        types = {name: value.dtype for name, value in site.values.items()}
        narrow = site.data.dtype
        results = _widened(site.node, writer, types, narrow, np.dtype(wide), {})
        return _narrowed(site.node, writer, results, types, narrow)

    return Form(f"compute it in {wide}, between Casts", None, write)


IN_FLOAT32 = _in_type("float32", is_narrow)
# Each wide type holds every value of the types that it suits.
WIDER = (
    IN_FLOAT32,
    _in_type("int32", _is_short_integer),
    _in_type("float32", _is_short_integer),
    _in_type("int64", lambda dtype: dtype.name in ("int32", "uint32")),
)
DOUBLE = _in_type("float64", lambda dtype: dtype.name in ("float32", "int32"))


def run_in_float32(
    nodes: Sequence[Node], types: Mapping[str, Type], narrow: Type, opset: int
) -> list[Replacement]:
    """Widen a run of nodes. Within the run, values pass from one to the next in float32."""
    wide_names: dict[str, str] = {}
    found = []
    for node in nodes:
        writer = writer_for(node, opset)
        results = _widened(node, writer, types, narrow, np.dtype(np.float32), wide_names)
        for name, result in zip(node.proto.output, results, strict=True):
            if name and types[name] == narrow:
                wide_names[name] = result
        found.append(finished(node, writer, _narrowed(node, writer, results, types, narrow)))
    return list(filter(None, found))


def _widened(
    node: Node,
    writer: Writer,
    types: Mapping[str, Type],
    narrow: Type,
    wide: Type,
    wide_names: Mapping[str, str],
) -> list[str]:
    """Copy a node, with each narrow input cast, unless `wide_names` has it wide already."""
    names = {name: wide_names.get(name) for name in node.inputs if types[name] == narrow}
    names = {name: known or writer.cast(name, wide) for name, known in names.items()}
    inputs = [names.get(name) or name for name in node.proto.input]
    if node.op_type == "Cast" and types[node.outputs[0]] == narrow:
        return writer.copy(node.proto, inputs, to=element_type_of(wide))
    return writer.copy(node.proto, inputs)


def _narrowed(
    node: Node, writer: Writer, results: list[str], types: Mapping[str, Type], narrow: Type
) -> list[str]:
    return [
        writer.cast(result, narrow) if name and types[name] == narrow else result
        for name, result in zip(node.proto.output, results, strict=True)
    ]
