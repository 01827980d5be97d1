"""Replaces If, Loop, Scan and function calls by the nodes that they run on this input.

The result is a flat program, so every search works inside control flow unchanged.
"""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper

from divergence.backends.program import OnnxProgram
from divergence.graph.arrays import tensor_of
from divergence.graph.dataflow import Node, make_node, sorted_nodes, subgraphs
from divergence.numerics.compare import Failure
from divergence.program.evaluator import Evaluator
from divergence.program.op_types import CONTROL_FLOW
from divergence.program.program import Op
from divergence.rewriter.patch import renamed

MAX_NODES = 20_000


class _StaysWholeError(Exception):
    pass


def has_body(program: OnnxProgram, node: Node) -> bool:
    if node.op_type == "Scan" and program.model.opset() < 9:
        return False  # its first form had a batch axis and lengths
    return node.op_type in CONTROL_FLOW or _function(program, node.proto) is not None


def unroll(program: OnnxProgram, chosen: Collection[Op]) -> list[Node]:
    """Return the program's nodes with the chosen ones opened, down to plain ops.

    One that would give over MAX_NODES nodes, or that raises, stays whole.
    """
    values = Evaluator(program)
    nodes: list[Node] = []
    for node in program.ops:
        opened = [node]
        if node in chosen:
            with suppress(_StaysWholeError):
                opened = _Opener(program, node, values.many(node.inputs)).nodes
        nodes += opened
    return [replace(node, index=index) for index, node in enumerate(nodes)]


def _function(program: OnnxProgram, node: onnx.NodeProto) -> onnx.FunctionProto | None:
    key = node.domain, node.op_type, node.overload
    functions = program.model.skeleton.functions
    return next((f for f in functions if (f.domain, f.name, f.overload) == key), None)


class _Opener:
    """Flattens one control-flow node or function call into `nodes`.

    It runs the body node by node, and keeps a renamed copy of each node that ran.
    """

    def __init__(self, program: OnnxProgram, outer: Node, values: dict[str, Any]) -> None:
        self._program = program
        self._values = values
        self._names = (f"{outer.outputs[0]}::{n}" for n in count())
        self.nodes: list[Node] = []
        self._add(outer)

    def _add(self, node: Node) -> None:
        if len(self.nodes) > MAX_NODES:
            raise _StaysWholeError
        if not has_body(self._program, node):
            results = self._program.run(node, [self._values[name] for name in node.inputs])
            self._values.update(zip(node.outputs, results, strict=True))
            self.nodes.append(node)
            return
        openers = {"If": self._if, "Loop": self._loop, "Scan": self._scan}
        results = openers.get(node.op_type, self._call)(node)
        for name, result in zip(node.proto.output, results, strict=False):
            if name:
                self._glue(node, "Identity", result, output=name)

    def _glue(self, outer: Node, kind: str, *inputs: str, output: str = "", **fields: Any) -> str:
        """Add a node that does a part of the outer node's own work, and so bears its name."""
        proto = helper.make_node(kind, inputs, [output or next(self._names)], outer.name, **fields)
        self._add(replace(make_node(0, proto, outer.path), context=outer.context))
        return str(proto.output[0])

    def _constant(self, outer: Node, value: Any) -> str:
        return self._glue(outer, "Constant", value=tensor_of(np.asarray(value)))

    def _read(self, name: str) -> Any:
        if isinstance(self._values[name], Failure):
            raise _StaysWholeError
        return self._values[name]

    def _body(self, outer: Node, key: str, inputs: Iterable[str], context: str) -> list[str]:
        graph = dict(subgraphs(outer.proto))[key]
        return self._inline(outer, graph, inputs, key, context)

    def _inline(
        self, outer: Node, graph: onnx.GraphProto, inputs: Iterable[str], key: str, context: str
    ) -> list[str]:
        names = dict(zip((value.name for value in graph.input), inputs, strict=False))
        for tensor in graph.initializer:
            names[tensor.name] = self._glue(outer, "Constant", value=tensor)
        context = f"{context} of {outer.label!r}" + (outer.context and f", in {outer.context}")
        for inner in sorted_nodes(graph, nested=True):
            names.update((name, next(self._names)) for name in inner.outputs)
            node = make_node(0, renamed(inner.proto, names), (*outer.path, key, *inner.path))
            self._add(replace(node, context=context))
        return [names.get(value.name, value.name) for value in graph.output]

    def _if(self, node: Node) -> list[str]:
        key = "then_branch" if self._read(node.proto.input[0]).item() else "else_branch"
        return self._body(node, key, (), key)

    def _loop(self, node: Node) -> list[str]:
        state: list[str]
        limit, condition, *state = node.proto.input
        going = condition or self._constant(node, True)
        collected = []
        turns = range(self._read(limit).item()) if limit else count()
        for turn in turns:
            if (condition or not limit) and not self._read(going).item():
                break
            inputs = self._constant(node, np.int64(turn)), going, *state
            going, *results = self._body(node, "body", inputs, f"iteration {turn}")
            state = results[: len(state)]
            collected.append(results[len(state) :])
        if not collected:
            raise _StaysWholeError
        return state + [self._stack(node, column, 0) for column in zip(*collected, strict=True)]

    def _scan(self, node: Node) -> list[str]:
        fields = node.attributes
        scanned = fields["num_scan_inputs"]
        state, sources = list(node.proto.input[:-scanned]), node.proto.input[-scanned:]
        axes = fields.get("scan_input_axes", [0] * scanned)
        backward = fields.get("scan_input_directions", [0] * scanned)
        collected = []
        for turn in range(self._read(sources[0]).shape[axes[0]]):
            at = [self._constant(node, np.int64(-1 - turn if back else turn)) for back in backward]
            items = [
                self._glue(node, "Gather", source, index, axis=axis)
                for source, index, axis in zip(sources, at, axes, strict=True)
            ]
            results = self._body(node, "body", state + items, f"iteration {turn}")
            state = results[: len(state)]
            collected.append(results[len(state) :])
        if not collected:
            raise _StaysWholeError
        columns = list(zip(*collected, strict=True))
        axes = fields.get("scan_output_axes", [0] * len(columns))
        backward = fields.get("scan_output_directions", [0] * len(columns))
        return state + [
            self._stack(node, column[::-1] if back else column, axis)
            for column, axis, back in zip(columns, axes, backward, strict=True)
        ]

    def _stack(self, node: Node, items: Iterable[str], axis: int) -> str:
        if self._program.model.opset() < 13:
            rows = [self._glue(node, "Unsqueeze", item, axes=[axis]) for item in items]
        else:
            axes = self._constant(node, np.array([axis], np.int64))
            rows = [self._glue(node, "Unsqueeze", item, axes) for item in items]
        return self._glue(node, "Concat", *rows, axis=axis)

    def _call(self, node: Node) -> list[str]:
        function = _function(self._program, node.proto)
        assert function is not None
        graph = onnx.GraphProto(node=function.node)
        graph.input.extend(onnx.ValueInfoProto(name=name) for name in function.input)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in function.output)
        _bind(graph, {a.name: a for a in [*function.attribute_proto, *node.proto.attribute]})
        inputs = [*node.proto.input, *[""] * len(function.input)]
        return self._inline(node, graph, inputs, function.name, f"function {function.name!r}")


def _bind(graph: onnx.GraphProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Replace references to a function's attributes by their values."""
    for node in graph.node:
        for _, body in subgraphs(node):
            _bind(body, given)
        for attribute in [a for a in node.attribute if a.ref_attr_name]:
            name, value = attribute.name, given.get(attribute.ref_attr_name)
            if value is None:
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(value)
                attribute.name = name
