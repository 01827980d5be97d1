"""Shows a graph's quantised and blocked values as plain floats, so that they can be paired."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper

from divergence.backends.backend import Backend
from divergence.backends.program import OnnxProgram
from divergence.graph.dataflow import Node, make_node
from divergence.graph.model import Model
from divergence.numerics.dtypes import Array, is_float
from divergence.numerics.handle import on_host
from divergence.program.op_types import ALIAS, SHAPE_ONLY, computes_in_integers, quantises
from divergence.program.program import Feeds, Fetch, Op

_BLOCKED = "com.microsoft.nchwc"
# The quantiser leaves these in integers, with their input's scale.
_KEEP_SCALE = ALIAS | {"MaxPool", "Transpose", "Resize", "Split", "Slice", "Gather", "Pad"}
_WIDEST_BLOCK = 16


@dataclass(frozen=True)
class Quantised:
    scale: Array
    zero: Array

    def plain(self, value: Array) -> Array:
        if value.dtype != self.zero.dtype:
            return value
        return np.asarray((value.astype(np.float32) - self.zero) * self.scale)

    def raw(self, value: Array) -> Array:
        if not is_float(value):
            return value
        limits, steps = np.iinfo(self.zero.dtype), np.rint(np.nan_to_num(value) / self.scale)
        return np.asarray((steps + self.zero).clip(limits.min, limits.max)).astype(self.zero.dtype)


@dataclass(frozen=True)
class Blocked:
    """ONNX Runtime's NCHWc layout, with `size` channels to a block.

    The shape says NCHW, and in memory each block of channels is the last axis.
    """

    size: int

    def plain(self, value: Array) -> Array:
        return self._turned(value, (-1, self.size))

    def raw(self, value: Array) -> Array:
        return self._turned(value, (self.size, -1))

    def _turned(self, value: Array, block: tuple[int, int]) -> Array:
        if value.ndim != 4 or value.shape[1] % self.size or not value.size:
            return value
        blocks = value.reshape(value.shape[0] * value.shape[1] // self.size, *block)
        return blocks.swapaxes(1, 2).reshape(value.shape)


class PlainProgram(OnnxProgram):
    """An ONNX program that shows its inner quantised and blocked values as plain floats.

    Each node still runs on raw values. The graph's own inputs and outputs stay raw.
    """

    @cached_property
    def _forms(self) -> dict[str, Quantised | Blocked]:
        found: dict[str, Quantised | Blocked] = {**self._quantised(), **self._blocked()}
        inner = self.input_dependent.difference(self.feeds, self.outputs)
        return {name: form for name, form in found.items() if name in inner}

    def raw(self, name: str, value: Any) -> Any:
        form = self._forms.get(name)
        return form.raw(value) if form and isinstance(value, np.ndarray) else value

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        form = self._forms.get(name)
        return (form.scale, form.zero) if isinstance(form, Quantised) else None

    def rounded(self, name: str, value: Any) -> Any:
        return self._plain(name, self.raw(name, on_host(value))) if name in self._forms else value

    def is_alias(self, op: Op) -> bool:
        only_unpacks = op.op_type in ("DequantizeLinear", "Cast") and op.inputs[0] in self._forms
        return super().is_alias(op) or (
            only_unpacks and isinstance(self._forms[op.inputs[0]], Quantised)
        )

    def _plain(self, name: str, value: Any) -> Any:
        form = self._forms.get(name)
        return form.plain(value) if form and isinstance(value, np.ndarray) else value

    def execute(self, op: Node, inputs: Sequence[Any]) -> list[Any]:
        results = super().execute(op, list(map(self.raw, op.inputs, inputs)))
        return list(map(self._plain, op.outputs, results))

    def run_together(
        self, ops: Sequence[Op], fetch: Fetch, wanted: Sequence[str], replaced: Container[str]
    ) -> dict[str, Any] | None:
        return None if self._forms else super().run_together(ops, fetch, wanted, replaced)

    def part(self, nodes: Iterable[Op], feeds: Feeds, outputs: Iterable[str]) -> Model:
        return super().part(nodes, {n: self.raw(n, value) for n, value in feeds.items()}, outputs)

    def _session(
        self, nodes: Sequence[Op], feeds: Feeds, outputs: Sequence[str], backend: Backend
    ) -> Iterator[list[Any]]:
        for results in super()._session(nodes, feeds, outputs, backend):
            yield list(map(self._plain, outputs, results))

    def _quantised(self) -> dict[str, Quantised]:
        """Find the scale and zero point of each value that is held as integers.

        Every op that reads integers is given their scale and zero point right after them.
        """
        forms: dict[str, Quantised] = {}
        if not any(map(self._passes_integers_on, self.ops)):
            return forms
        bare = self.with_nodes(self.ops)
        for node in reversed(self.ops):
            names = list(node.proto.input)
            if node.op_type in _KEEP_SCALE and node.outputs[0] in forms:
                forms[names[0]] = forms[node.outputs[0]]
            elif quantises(node.op_type):
                names[0] = node.outputs[0] if node.op_type == "QuantizeLinear" else names[0]
                for name, scale, zero in zip(names, names[1:], names[2:], strict=False):
                    if name in self.input_dependent and (form := _scaled_by(bare, scale, zero)):
                        forms[name] = form
        return forms

    def _passes_integers_on(self, node: Node) -> bool:
        """Tell whether a node hands quantised integers to other ops than a DequantizeLinear.

        In the QDQ format nothing lies between a QuantizeLinear and its DequantizeLinear.
        """
        readers = [each.op_type for each in self.consumers[node.outputs[0]]]
        is_alone = node.op_type == "QuantizeLinear" and readers != ["DequantizeLinear"]
        return is_alone or computes_in_integers(node.op_type)

    def _blocked(self) -> dict[str, Blocked]:
        names: set[str] = set()
        for node in self.ops:
            inherits = node.op_type not in SHAPE_ONLY and not names.isdisjoint(node.inputs)
            if (node.proto.domain == _BLOCKED or inherits) and node.op_type != "ReorderOutput":
                names.update(node.outputs)
        return dict.fromkeys(names, Blocked(self._block_size())) if names else {}

    def _block_size(self) -> int:
        """Measure the number of channels in a block, by running a ReorderOutput node.

        That number is the CPU's vector width, which only the runtime knows.
        """
        proto = helper.make_node(
            "ReorderOutput", ["x"], ["y"], domain=_BLOCKED, channels=_WIDEST_BLOCK
        )
        positions = np.arange(2 * _WIDEST_BLOCK, dtype=np.float32).reshape(1, -1, 1, 2)
        (plain,) = super().execute(make_node(-1, proto, ()), [positions])
        return int(plain[0, 0, 0, 1])


def _scaled_by(program: OnnxProgram, *names: str) -> Quantised | None:
    if not all(name and program.is_constant(name) for name in names):
        return None
    scale, zero = (np.asarray(program.result(program.ancestors([n]), {}, n)) for n in names)
    fits = scale.size == zero.size == 1 and is_float(scale) and zero.dtype.kind in "iu"
    return Quantised(scale.reshape(()), zero.reshape(())) if fits else None
