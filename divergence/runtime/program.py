"""An ONNX graph as a program, run node by node or a stretch at a time on a real backend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from divergence.errors import RunError
from divergence.graph import kinds
from divergence.graph.cut import cut
from divergence.graph.dataflow import Node, subgraphs
from divergence.graph.model import Model
from divergence.graph.program import Op, Place, Program, boundary, in_order
from divergence.graph.provenance import place_of
from divergence.numerics.compare import Failure
from divergence.numerics.values import size_of
from divergence.runtime.backend import Backend, Runner

_KEPT_SESSIONS = 128
_THREADED_BYTES = 1 << 17


class OnnxProgram(Program):
    """Weights are fed as inputs, so alike nodes share a session and no weight is held twice."""

    ops: Sequence[Node]
    is_graph = True

    def __init__(
        self,
        model: Model,
        backend: Backend,
        feeds: Mapping[str, Any],
        outputs: Sequence[str],
        nodes: Sequence[Node] | None = None,
    ) -> None:
        super().__init__(model.nodes if nodes is None else nodes, feeds, outputs)
        self.model = model
        self.backend = backend
        self._sessions: dict[Any, Runner] = {}
        self._constant: set[Op] = set()
        for node in self.ops:
            if node.kind not in kinds.RANDOM and all(map(self.is_constant, node.inputs)):
                self._constant.add(node)

    def with_nodes(self, nodes: Sequence[Node]) -> OnnxProgram:
        return OnnxProgram(self.model, self.backend, self.feeds, self.outputs, nodes)

    def is_constant(self, name: str) -> bool:
        """Tell whether a value is known before any input is: a weight, or made from weights."""
        op = self.producer.get(name)
        return name not in self.feeds if op is None else op in self._constant

    def stored(self, name: str) -> Any:
        return self.model.array(name)

    def place(self, op: Node) -> Place:
        return place_of(op.proto)

    def rounding(self, op: Op) -> float:
        return self.backend.rounding(op.kind)

    def release(self) -> None:
        self._sessions.clear()

    def execute(self, op: Node, inputs: Sequence[Any]) -> list[Any]:
        if op.kind == "Constant" and op.proto.attribute[0].name == "value":
            return [numpy_helper.to_array(op.proto.attribute[0].t)]
        # DynamicQuantizeLSTM scales each thread's rows apart, so its result depends on the threads.
        small = size_of(list(inputs)) < _THREADED_BYTES and op.kind != "DynamicQuantizeLSTM"
        shareable = all(isinstance(value, np.ndarray) for value in inputs) and not (
            op.kind in kinds.RANDOM  # a session's generator moves on with each run
            or op.kind == "Dropout"
            or op.kind.startswith("Optional")
            or any(subgraphs(op.proto))
        )
        if not shareable:
            feeds = dict(zip(op.inputs, inputs, strict=True))
            part = cut(self.model, [op.proto], feeds, op.outputs, shaped=False)
            return self.backend.open(part, part=True, small=small)(feeds)
        proto = _anonymous(op)
        feeds = {f"i{at}": value for at, value in enumerate(inputs)}
        key = proto.SerializeToString(), small, *(value.dtype for value in inputs)
        session = self._sessions.pop(key, None)
        if session is None:
            part = cut(self.model, [proto], feeds, filter(None, proto.output), shaped=False)
            session = self.backend.open(part, part=True, small=small)
        self._sessions[key] = session
        if len(self._sessions) > _KEPT_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return session(feeds)

    def with_constants(self, nodes: Iterable[Op]) -> list[Node]:
        """Add the nodes that make a group's constants: fusions and kernels depend on them."""
        nodes = list(nodes)
        constants = self.ancestors(filter(self.is_constant, boundary(nodes)))
        return [self.ops[op.index] for op in in_order({*nodes, *constants})]

    def without_constants(self, nodes: Iterable[Op]) -> list[Op]:
        return [node for node in nodes if node not in self._constant]

    def needs(self, nodes: Iterable[Op]) -> list[str]:
        """Return the values that a part made of `nodes` must be fed."""
        return [name for name in boundary(nodes) if not self.is_constant(name)]

    def part(self, nodes: Iterable[Op], feeds: Mapping[str, Any], outputs: Iterable[str]) -> Model:
        """Cut nodes out as a model, with their weights in place."""
        whole = self.with_constants(nodes)
        stored = [name for name in boundary(whole) if name not in feeds]
        return cut(self.model, [node.proto for node in whole], feeds, outputs, stored)

    def run_part(
        self,
        nodes: Sequence[Op],
        feeds: Mapping[str, Any],
        outputs: Sequence[str],
        backend: Backend | None = None,
    ) -> dict[str, Any]:
        """Run nodes together in one session. If that raises, each result is the Failure."""
        try:
            session = (backend or self.backend).open(self.part(nodes, feeds, outputs), part=True)
            return dict(zip(outputs, session(feeds), strict=True))
        except RunError as error:
            return dict.fromkeys(outputs, Failure(nodes[0].index, str(error)))


def _anonymous(node: Node) -> onnx.NodeProto:
    source = node.proto
    proto = onnx.NodeProto(op_type=source.op_type, domain=source.domain, attribute=source.attribute)
    if source.overload:
        proto.overload = source.overload
    proto.input.extend(name and f"i{node.inputs.index(name)}" for name in source.input)
    proto.output.extend(name and f"o{at}" for at, name in enumerate(source.output))
    return proto
