"""The parts of a rewrite: the node (`Site`), a rule (`Form`) and the result (`Replacement`)."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from divergence.graph.dataflow import Node
from divergence.graph.model import Model
from divergence.numerics.dtypes import Array
from divergence.program.op_types import SHAPE_ONLY
from divergence.rewriter.patch import NodeEdit, renamed
from divergence.rewriter.writer import Writer


@dataclass(frozen=True)
class Site:
    """One node, with the values that it read and gave.

    Their types and ranks hold for any input of the model. Their sizes and elements need not.
    """

    node: Node
    opset: int
    values: Mapping[str, Array]
    fixed: Collection[str]  # the inputs that never change
    fixed_axes: Collection[int]  # of the first input, whose sizes never change
    unread: Collection[str]  # the results that nothing needs
    run: Callable[[Model, dict[str, Any]], list[Any]]  # runs a small model on the baseline

    @property
    def inputs(self) -> list[str]:
        """In the node's own order, with "" for one that is left out."""
        return list(self.node.proto.input)

    @property
    def x(self) -> str:
        return self.node.proto.input[0]

    @property
    def data(self) -> Array:
        return self.values[self.x]

    @property
    def result(self) -> Array:
        return self.values[self.node.outputs[0]]

    def input(self, at: int) -> str:
        return self.inputs[at] if at < len(self.inputs) else ""

    def constant(self, at: int) -> Array | None:
        """Return an input's value, if it never changes."""
        return self.values[self.input(at)] if self.input(at) in self.fixed else None

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.node.attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value


# Writes what replaces a node, and returns the names of its results; or None if it does not suit.
Write = Callable[[Site, Writer], Sequence[str] | None]


@dataclass(frozen=True, eq=False)
class Form:
    """One way to write some ops. `words` complete the sentence "To fix it, ..."."""

    words: str
    op_types: Collection[str] | None  # None for any op
    write: Write


def form(words: str, op_types: Collection[str] | None = None) -> Callable[[Write], Form]:
    return lambda write: Form(words, op_types, write)


@dataclass(frozen=True)
class Replacement:
    """The nodes that take the place of one. They give its results under their old names."""

    node: Node
    nodes: Sequence[onnx.NodeProto]

    @property
    def edit(self) -> NodeEdit:
        """The edit that puts these nodes in place of the old one.

        A node in a body was run with its values renamed, so values are matched by position.
        """
        seen = self.node.proto

        def edit(old: onnx.NodeProto) -> list[onnx.NodeProto]:
            if old.op_type != seen.op_type or any(each.ref_attr_name for each in old.attribute):
                raise ValueError(f"{self.node.label} is not in the file as it was run")
            pairs = zip([*seen.input, *seen.output], [*old.input, *old.output], strict=True)
            names = dict(pairs)
            return [renamed(node, names) for node in self.nodes]

        return edit

    def working_on(self, data: Collection[str]) -> set[str]:
        """Return the names of the nodes that handle these values, and not only their shapes."""
        reached, found = set(data), set()
        for node in self.nodes:
            if node.op_type not in SHAPE_ONLY and not reached.isdisjoint(node.input):
                reached.update(filter(None, node.output))
                found.add(node.name)
        return found


def replacement(site: Site, chosen: Form) -> Replacement | None:
    """Write a node in one form, if that form suits it."""
    if chosen.op_types is not None and site.node.op_type not in chosen.op_types:
        return None
    writer = writer_for(site.node, site.opset)
    results = chosen.write(site, writer)
    return None if results is None else finished(site.node, writer, results, site.unread)


def writer_for(node: Node, opset: int) -> Writer:
    """Return a writer whose prefix is unique to this node.

    The prefix omits the node's name, or an option that matches that name would match the new nodes
    too.
    """
    number = zlib.crc32(repr((node.path, node.outputs)).encode())
    return Writer(f"patch_{number}/", opset)


def finished(
    node: Node, writer: Writer, results: Sequence[str], unread: Collection[str] = ()
) -> Replacement | None:
    """Give new results the node's own names. Return None if one that is needed is missing."""
    names = {new: old for new, old in zip(results, node.proto.output, strict=False) if new and old}
    if any(name not in names.values() and name not in unread for name in node.outputs):
        return None
    return Replacement(node, [renamed(each, names) for each in writer.nodes])
