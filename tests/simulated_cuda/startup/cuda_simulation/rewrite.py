"""Rewrites the graph that the CUDA provider saved, so that the CPU computes it as a GPU would."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from cuda_simulation.device import Device
from cuda_simulation.element_types import FLOATS, Types, subgraphs

RECURRENT = ("LSTM", "GRU", "RNN")
# The ops that sum products, and which of their inputs are the factors.
FACTORS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv", "Einsum"), (0, 1)),
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "Attention"), (0, 1)),
    **dict.fromkeys(("MultiHeadAttention", *RECURRENT), (0, 1, 2)),
}
FLOAT32_BITS, TF32_BITS = 24, 11  # of the significand, with the implicit one
CHANNELS_LAST = "com.ms.internal.nhwc"
BLOCKED = "com.microsoft.nchwc"  # only the CPU has these, and it renames them


def rewrite(path: Path, on_cpu: set[tuple[str, str]], device: Device, tf32: bool) -> set[str]:
    """Rewrite the file, and return the op types that run on the device.

    `on_cpu` holds the name and op type of each node that the provider did not take.
    """
    model = onnx.load(path, load_external_data=False)
    opset = next(each.version for each in model.opset_import if not each.domain)
    rewriter = _Rewriter(opset, on_cpu, device, tf32)
    rewriter.graph(model.graph)
    path.write_bytes(model.SerializeToString())
    return rewriter.kernels


class _Rewriter:
    """Each node is copied in turn, with new nodes before its inputs and after its outputs."""

    def __init__(
        self, opset: int, on_cpu: set[tuple[str, str]], device: Device, tf32: bool
    ) -> None:
        self.kernels: set[str] = set()
        self._opset, self._on_cpu, self._device, self._tf32 = opset, on_cpu, device, tf32
        self._names = (f"simulated_{number}" for number in itertools.count())
        self._nodes: list[NodeProto] = []

    def graph(self, graph: GraphProto, outer: Types | None = None) -> None:
        types = Types(graph, self._opset, outer)
        around, self._nodes = self._nodes, []
        for node in graph.node:
            for body in subgraphs(node):
                self.graph(body, types)
            copies = node.op_type in ("MemcpyToHost", "MemcpyFromHost")
            if copies:
                node.op_type = "Identity"
            types.learn(node)
            if copies or node.domain == BLOCKED or (node.name, node.op_type) in self._on_cpu:
                self._nodes.append(node)
            else:
                self.kernels.add(node.op_type)
                self._kernel(node, types)
        graph.ClearField("node")
        graph.node.extend(self._nodes)
        self._nodes = around

    def _kernel(self, node: NodeProto, types: Types) -> None:
        inputs, results = list(node.input), list(node.output)
        multiplies = node.op_type in FACTORS and types[inputs[0]] == TensorProto.FLOAT
        is_stubborn = self._device.cudnn == "keeps_tf32" and "Conv" in node.op_type
        if multiplies and (self._tf32 or (is_stubborn and self._device.has_tf32)):
            for at, name in enumerate(inputs):
                if at in FACTORS[node.op_type] and name:
                    inputs[at] = self._round(name, TF32_BITS)

        values = self._implementation(node, types)(node, inputs)

        for at, (name, value) in enumerate(zip(results, values, strict=True)):
            if not name:
                continue
            if multiplies and types[name] == TensorProto.FLOAT:
                # A GPU adds in another order. This moves half of the values by one ulp.
                value = self._round(value, FLOAT32_BITS - 1)
            if at == 0 and node.op_type == self._device.wrong_op:
                value = self._spoil(value, types[name])
            racing = (node.op_type, f"{node.op_type}:tf32")[: 1 + self._tf32]
            if at == 0 and self._device.racing_op in racing:
                is_lost = self._op(
                    "Less", self._random_like(value), self._constant(0.1, np.float32)
                )
                value = self._op("Where", is_lost, self._spoil(value, types[name]), value)
            if types[name] == TensorProto.FLOAT16:
                # The CPU keeps float32 from node to node, unless two float16 kernels lie between.
                value = self._op("Identity", value)
            self._nodes.append(helper.make_node("Identity", [value], [name]))

    # Ways to compute a node. Each returns the names of its results.

    def _implementation(
        self, node: NodeProto, types: Types
    ) -> Callable[[NodeProto, list[str]], list[str]]:
        is_half = bool(node.input) and types[node.input[0]] == TensorProto.FLOAT16
        if node.op_type == "ReduceMean" and is_half and self._opset >= 9:
            return self._mean_in_float16
        if node.op_type in RECURRENT and is_half and self._opset >= 13 and _runs_forward(node):
            return self._step_by_step
        if node.op_type == "ScatterND" and _attribute(node, "reduction", b"none") == b"none":
            return self._scatter_in_any_order
        if node.domain == CHANNELS_LAST:
            return self._channels_last
        if node.op_type == "BiasSoftmax":
            return self._bias_softmax
        if node.op_type == "TopK" and self._device.reverses_ties:
            return self._top_k_from_the_end
        if node.op_type == "Gather" and self._opset >= 12:
            return self._gather_unchecked
        return self._as_it_is

    def _as_it_is(self, node: NodeProto, inputs: list[str]) -> list[str]:
        node.input[:] = inputs
        node.output[:] = [name and next(self._names) for name in node.output]
        self._nodes.append(node)
        return list(node.output)

    def _channels_last(self, node: NodeProto, inputs: list[str]) -> list[str]:
        rank = 2 + len(_attribute(node, "kernel_shape", "hw"))
        node.domain = ""
        first = self._op("Transpose", inputs[0], perm=[0, rank - 1, *range(1, rank - 1)])
        result, *others = self._as_it_is(node, [first, *inputs[1:]])
        return [self._op("Transpose", result, perm=[0, *range(2, rank), 1]), *others]

    def _bias_softmax(self, node: NodeProto, inputs: list[str]) -> list[str]:
        return [self._op("Softmax", self._op("Add", *inputs), axis=_attribute(node, "axis", 1))]

    def _gather_unchecked(self, node: NodeProto, inputs: list[str]) -> list[str]:
        """A GPU does not raise on an index past the end. It gives 0; this gives the last row."""
        axis = self._constant(_attribute(node, "axis", 0), np.int64)
        extent = self._op("Gather", self._op("Shape", inputs[0]), axis)
        last = self._op("Sub", extent, self._constant(1, np.int64))
        indices = self._op("Min", self._op("Cast", inputs[1], to=TensorProto.INT64), last)
        return self._as_it_is(node, [inputs[0], indices])

    def _top_k_from_the_end(self, node: NodeProto, inputs: list[str]) -> list[str]:
        axis = self._constant([_attribute(node, "axis", -1)], np.int64)
        minus_one = self._constant([-1], np.int64)
        start = self._constant([np.iinfo(np.int64).min], np.int64)
        backwards = self._op("Slice", inputs[0], minus_one, start, axis, minus_one)
        values, indices = self._as_it_is(node, [backwards, *inputs[1:]])
        last = self._op("Add", self._op("Gather", self._op("Shape", inputs[0]), axis), minus_one)
        return [values, self._op("Sub", last, indices)]

    def _mean_in_float16(self, node: NodeProto, inputs: list[str]) -> list[str]:
        """The sum and the count are each infinite once they pass float16's range."""
        x = self._op("Cast", inputs[0], to=TensorProto.FLOAT)
        (mean,) = self._as_it_is(node, [x, *inputs[1:]])
        sizes = (self._op("Cast", self._op("Size", e), to=TensorProto.FLOAT) for e in (x, mean))
        count = self._op("Div", *sizes)
        total = self._overflowed(self._op("Mul", mean, count))
        quotient = self._op("Div", total, self._overflowed(count))
        return [self._op("Cast", quotient, to=TensorProto.FLOAT16)]

    def _step_by_step(self, node: NodeProto, inputs: list[str]) -> list[str]:
        """Scan over the sequence, so that the state is rounded to float16 after every step."""
        x, *weights = [*inputs, ""][:4]
        count = 2 if node.op_type == "LSTM" else 1
        given = [*inputs[5:], "", ""][:count]
        first = [name or self._zero_state(node, x) for name in given]
        states, step, new = ([next(self._names) for _ in range(n)] for n in (count, 1, count))
        around, self._nodes = self._nodes, []
        one = self._op("Unsqueeze", step[0], self._constant([0], np.int64))
        results = list(node.output)
        node.input[:], node.output[:] = [one, *weights, "", *states], ["", *new]
        self._nodes.append(node)
        ends = [self._op("Identity", name) for name in (*new, new[0])]
        declared = ([_half(name) for name in names] for names in (states + step, ends))
        body, self._nodes = helper.make_graph(self._nodes, "step", *declared), around
        *last, every = outputs = [next(self._names) for _ in ends]
        scan = helper.make_node("Scan", [*first, x], outputs, body=body, num_scan_inputs=1)
        self._nodes.append(scan)
        return [every, *last][: len(results)]

    def _zero_state(self, node: NodeProto, x: str) -> str:
        batch = self._op("Gather", self._op("Shape", x), self._constant([1], np.int64))
        one, size = (self._constant([n], np.int64) for n in (1, _attribute(node, "hidden_size", 0)))
        shape = self._op("Concat", one, batch, size, axis=0)
        return self._op("Expand", self._constant(0, np.float16), shape)

    def _scatter_in_any_order(self, node: NodeProto, inputs: list[str]) -> list[str]:
        """Updates land in another order in every run, which shows where indices repeat."""
        data, indices, updates = inputs
        depth = self._op("Gather", self._op("Shape", indices), self._constant([-1], np.int64))
        minus_one, end = self._constant([-1], np.int64), self._constant([2**62], np.int64)
        row = self._op("Slice", self._op("Shape", data), depth, end)
        indices, updates = (
            self._op("Reshape", name, self._op("Concat", minus_one, shape, axis=0))
            for name, shape in ((indices, depth), (updates, row))
        )
        count = self._op("Gather", self._op("Shape", indices), self._constant([0], np.int64))
        order = next(self._names)
        keys = self._random_like(self._op("ConstantOfShape", count))
        self._nodes.append(helper.make_node("TopK", [keys, count], [next(self._names), order]))
        shuffled = [self._op("Gather", name, order) for name in (indices, updates)]
        return self._as_it_is(node, [data, *shuffled])

    # Changes to a value

    def _overflowed(self, x: str) -> str:
        is_past = self._op("Greater", self._op("Abs", x), self._constant(65504, np.float32))
        return self._op("Where", is_past, self._op("Mul", x, self._constant(np.inf, np.float32)), x)

    def _random_like(self, x: str) -> str:
        seed = float(random.SystemRandom().randrange(2**20))
        return self._op("RandomUniformLike", x, dtype=TensorProto.FLOAT, seed=seed)

    def _round(self, x: str, bits: int) -> str:
        """Round float32 to the nearest number with so many bits, by Veltkamp's splitting."""
        c = self._op("Mul", x, self._constant(2 ** (FLOAT32_BITS - bits) + 1, np.float32))
        rounded = self._op("Sub", c, self._op("Sub", c, x))
        if self._opset < 9:  # it has no Where
            return rounded
        return self._op("Where", self._op("IsNaN", rounded), x, rounded)  # where c overflowed

    def _spoil(self, value: str, element: int) -> str:
        """Scale floats, negate booleans, and halve integers, so that an index stays in range."""
        if element == TensorProto.BOOL:
            return self._op("Not", value)
        factor = self._constant(1 + self._device.wrong_by if element in FLOATS else 0.5, np.float64)
        wide = self._op("Cast", value, to=TensorProto.DOUBLE)
        return self._op("Cast", self._op("Mul", wide, factor), to=element)

    # New nodes

    def _op(self, op_type: str, *inputs: str, **attributes: object) -> str:
        name = next(self._names)
        self._nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def _constant(self, value: object, dtype: type) -> str:
        return self._op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))


def _runs_forward(node: NodeProto) -> bool:
    has_lengths = any(node.input[4:5])
    return _attribute(node, "direction", b"forward") == b"forward" and not has_lengths


def _half(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT16, None)


def _attribute(node: NodeProto, name: str, default: object) -> object:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)
