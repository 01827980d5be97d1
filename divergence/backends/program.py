"""An ONNX graph as a program, run node by node or a stretch at a time on a real backend."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx

from divergence.backends.backend import Backend, Runner
from divergence.backends.validation import has_usual_ranks, is_safe
from divergence.backends.weight_cache import WeightCache
from divergence.errors import LoadError, MachineError, RunError
from divergence.graph.arrays import array_of
from divergence.graph.dataflow import Node, subgraphs
from divergence.graph.model import Model
from divergence.graph.products import may_multiply
from divergence.graph.provenance import place_of
from divergence.numerics.compare import Failure
from divergence.numerics.values import size_of
from divergence.program.op_types import HALF_TYPES, RANDOM
from divergence.program.program import Feeds, Fetch, Op, Place, Program, boundary, in_order
from divergence.progress import tracker
from divergence.rewriter.extract import extract
from divergence.rewriter.patch import Patch, apply, edited, with_attributes

_KEPT_SESSIONS = 128  # a model seldom has more kinds of node
_KEPT_ON_DEVICE = 8  # each has its own streams, library handles and memory arena there
_THREADED_BYTES = 1 << 17  # under this, starting threads costs more than the op


class OnnxProgram(Program):
    """An ONNX graph whose nodes run on a backend, one at a time or in parts.

    On the CPU, weights are fed as inputs, so similar nodes share a session that holds no weight. On
    a device they stay initializers, which are sent to the worker once.
    """

    ops: Sequence[Node]
    can_be_cut = has_names = True

    def __init__(
        self,
        model: Model,
        backend: Backend,
        feeds: Feeds,
        outputs: Sequence[str],
        nodes: Sequence[Node] | None = None,
    ) -> None:
        super().__init__(model.nodes if nodes is None else nodes, feeds, outputs)
        self.model = model
        self.backend = backend
        self.precision = backend.precision
        self.runs_together = backend.on_device
        self._sessions: dict[Any, Runner] = {}
        self._weights: WeakValueDictionary[str, Any] = WeakValueDictionary()  # those in use
        self._cache = WeightCache(model)
        self._constant: set[Op] = set()
        self._need_shapes: set[int] = set()
        self._is_guarded = False
        for node in self.ops:
            if not node.is_random and all(map(self.is_constant, node.inputs)):
                self._constant.add(node)

    def with_nodes(self, nodes: Sequence[Node]) -> OnnxProgram:
        return OnnxProgram(self.model, self.backend, self.feeds, self.outputs, nodes)

    def with_backend(self, backend: Backend) -> OnnxProgram:
        return OnnxProgram(self.model, backend, self.feeds, self.outputs, self.ops)

    def guarded(self) -> OnnxProgram:
        other = copy(self)
        other._is_guarded = self.backend.switched("isolated") is not None
        return other

    def is_constant(self, name: str) -> bool:
        """Tell whether a value is known before any input is: a weight, or made from weights."""
        op = self.producer.get(name)
        return name not in self.feeds if op is None else op in self._constant

    def scaling(self, name: str) -> tuple[Any, Any] | None:
        """Return the scale and zero point of a value that is held as integers."""
        return None

    def stored(self, name: str) -> Any:
        value = self._cache.read(name)
        if self.backend.on_device and name in self.model.weights:
            value = self._weights.setdefault(name, value)
        return value

    def place(self, op: Node) -> Place:
        return place_of(op.proto)

    def rounding(self, op: Op) -> float:
        is_exact = self.backend.precision == "tf32" and not may_multiply(op)
        return 0.0 if is_exact else self.backend.rounding

    def widened(self, op: Node) -> Op:
        if op.op_type == "Cast" and op.attributes["to"] in HALF_TYPES:
            return edited(op, with_attributes({"to": onnx.TensorProto.FLOAT}))
        return op

    def release(self) -> None:
        self._sessions.clear()
        self._cache.clear()

    def execute(self, op: Node, inputs: Sequence[Any]) -> list[Any]:
        if op.op_type == "Constant" and op.proto.attribute[0].name == "value":
            return [array_of(op.proto.attribute[0].t)]
        if self._is_guarded and not is_safe(self, op, self.ops[op.index], inputs):
            return self._run_isolated(op, inputs)
        if not has_usual_ranks(self, op, inputs) and self.backend.switched("isolated"):
            return self._run_isolated(op, inputs)
        if op.index not in self._need_shapes and not self.backend.compiles:
            with suppress(LoadError):
                return self._run_unshaped(op, inputs)
            self._need_shapes.add(op.index)
        return self._run_as_in_graph(op, dict(zip(op.inputs, inputs, strict=True)))

    @cached_property
    def _isolated(self) -> OnnxProgram:
        return self.with_backend(self.backend.switched("isolated") or self.backend)

    def _run_isolated(self, op: Node, inputs: Sequence[Any]) -> list[Any]:
        try:
            return self._isolated.execute(op, inputs)
        except MachineError as error:  # no worker starts, or the edit asks for all the memory
            raise RunError(str(error)) from error

    def _run_as_in_graph(self, op: Node, values: dict[str, Any]) -> list[Any]:
        """Run one node with its input shapes declared and its constants as initializers.

        Some ops load only where their inputs' shapes, or their constants, are known.
        """
        stored = {
            n: v for n, v in values.items() if self.is_constant(n) and isinstance(v, np.ndarray)
        }
        feeds = {name: value for name, value in values.items() if name not in stored}
        part = apply(extract(self.model, [op.proto], feeds, op.outputs), [Patch(weights=stored)])
        return self.backend.load(part, part=True)(feeds)

    def _run_unshaped(self, op: Node, inputs: Sequence[Any]) -> list[Any]:
        """Run one node with no input shapes declared; similar nodes may share a session."""
        # DynamicQuantizeLSTM scales each thread's rows apart, so its result depends on the threads.
        small = size_of(list(inputs)) < _THREADED_BYTES and op.op_type != "DynamicQuantizeLSTM"
        shareable = all(isinstance(value, np.ndarray) for value in inputs) and not (
            op.op_type in RANDOM  # a session's generator moves on with each run
            or op.op_type == "Dropout"
            or op.op_type.startswith("Optional")
            or any(subgraphs(op.proto))
        )
        feeds = dict(zip(op.inputs, inputs, strict=True))
        stored = [name for name, value in feeds.items() if self._is_weight(name, value)]
        if stored or not shareable:
            feeds = {name: value for name, value in feeds.items() if name not in stored}
            part = extract(self.model, [op.proto], feeds, op.outputs, stored, shaped=False)
            return self.backend.load(part, part=True, small=small)(feeds)
        proto = _anonymous(op)
        feeds = {f"i{at}": value for at, value in enumerate(inputs)}
        key = proto.SerializeToString(), small, *(value.dtype for value in inputs)
        session = self._sessions.pop(key, None)
        if session is None:
            part = extract(self.model, [proto], feeds, filter(None, proto.output), shaped=False)
            session = self.backend.load(part, part=True, small=small)
        self._sessions[key] = session
        if len(self._sessions) > (_KEPT_ON_DEVICE if self.backend.on_device else _KEPT_SESSIONS):
            del self._sessions[next(iter(self._sessions))]
        return session(feeds)

    def _is_weight(self, name: str, value: Any) -> bool:
        """Tell whether `value` is the model's own weight, and not an experiment's replacement."""
        return value is not None and self._weights.get(name) is value

    def run_together(
        self, ops: Sequence[Op], fetch: Fetch, wanted: Sequence[str], replaced: Container[str]
    ) -> dict[str, Any] | None:
        """Run ops in one session, so that on a device the values between them stay there.

        Return None if they must run one at a time.
        """
        constants = [n for n in boundary(ops) if self.is_constant(n) and n not in replaced]
        nodes = in_order({*ops, *self.ancestors(constants, replaced.__contains__)})
        fed = [name for name in boundary(nodes) if name in replaced or not self.is_constant(name)]
        feeds = {name: fetch(name) for name in fed}
        overlaps = any(name in replaced for node in nodes for name in node.outputs)
        if overlaps or not all(isinstance(value, np.ndarray) for value in feeds.values()):
            return None
        stored = [name for name in boundary(nodes) if name not in feeds]
        part = extract(
            self.model, [self.ops[op.index].proto for op in nodes], feeds, wanted, stored
        )
        try:
            return dict(zip(wanted, self.backend.load(part, part=True)(feeds), strict=True))
        except RunError:
            return None  # one at a time shows which node it is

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

    def part(self, nodes: Iterable[Op], feeds: Feeds, outputs: Iterable[str]) -> Model:
        """Cut nodes out as a model, with their weights in place."""
        whole = self.with_constants(nodes)
        stored = [name for name in boundary(whole) if name not in feeds]
        return extract(self.model, [node.proto for node in whole], feeds, outputs, stored)

    def run_part(
        self,
        nodes: Sequence[Op],
        feeds: Feeds,
        outputs: Sequence[str],
        backend: Backend | None = None,
    ) -> dict[str, Any]:
        """Run nodes together in one session. If that raises, each result is the Failure."""
        if failure := next((each for each in feeds.values() if isinstance(each, Failure)), None):
            return dict.fromkeys(outputs, failure)
        try:
            results = next(self._session(nodes, feeds, outputs, backend or self.backend))
            return dict(zip(outputs, results, strict=True))
        except RunError as error:
            return dict.fromkeys(outputs, Failure.of(nodes[0].index, error))

    def repeat(
        self,
        nodes: Sequence[Op],
        feeds: Feeds,
        outputs: Sequence[str],
        backend: Backend,
        count: int,
    ) -> Iterator[list[Any]]:
        """Run nodes again and again in one session. If that raises, there are no more results."""
        with suppress(RunError):
            yield from islice(self._session(nodes, feeds, outputs, backend), count)

    def _session(
        self, nodes: Sequence[Op], feeds: Feeds, outputs: Sequence[str], backend: Backend
    ) -> Iterator[list[Any]]:
        """Load nodes as one model, and yield its results for as long as they are asked for."""
        tracker().check_time()
        session = backend.load(self.part(nodes, feeds, outputs), part=True)
        raw = {name: self.raw(name, value) for name, value in feeds.items()}
        while True:
            yield session(raw)
            tracker().check_time()

    def draws(self, op: Op) -> bool:
        """Tell whether a node is random. Dropout is random only if `training_mode` may be true."""
        if op.op_type != "Dropout":
            return super().draws(op)
        mode = [*self.ops[op.index].proto.input, "", ""][2]
        return bool(mode) and (
            not self.is_constant(mode) or bool(self.result(self.ancestors([mode]), {}, mode))
        )


def _anonymous(node: Node) -> onnx.NodeProto:
    """Return a copy of a node with positional value names, so that similar nodes are equal."""
    source = node.proto
    proto = onnx.NodeProto(op_type=source.op_type, domain=source.domain, attribute=source.attribute)
    if source.overload:
        proto.overload = source.overload
    proto.input.extend(name and f"i{node.inputs.index(name)}" for name in source.input)
    proto.output.extend(name and f"o{at}" for at, name in enumerate(source.output))
    return proto
