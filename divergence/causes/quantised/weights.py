"""Reads a region's quantised weights, and finds the baseline's floats that they were made from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from divergence import budgets
from divergence.causes.case import Case
from divergence.causes.stored.candidates import WeightCandidate, fitting, weight_candidates
from divergence.graph.dataflow import Node
from divergence.numerics.dtypes import Array, family, is_float
from divergence.numerics.metrics import measure
from divergence.program.op_types import computes_in_integers

_DYNAMIC = ("MatMulInteger", "ConvInteger")
_BIAS_AT = {"QLinearConv": 8, "QGemm": 6}


@dataclass(frozen=True)
class Weight:
    """A quantised weight. `levels` are its integers, and `origin` the baseline's float weight.

    `scale` and `zero` broadcast over `levels`. `pack` gives levels the form that is stored.
    """

    name: str
    levels: Array
    scale: Array
    zero: Array
    limits: tuple[int, int]
    pack: Callable[[Array], Array]
    channel_axis: int | None = None  # if the quantiser could give each channel a scale of its own
    origin: WeightCandidate | None = None

    @cached_property
    def value(self) -> Array:
        return np.asarray((self.levels.astype(np.float32) - self.zero) * self.scale, np.float32)

    def levels_of(self, value: Array) -> Array:
        steps = np.rint(value / np.where(self.scale == 0, 1, self.scale)) + self.zero
        return np.asarray(
            steps.astype(np.float64 if self.is_bias else np.float32).clip(*self.limits)
        )

    def steps_from(self, value: Array) -> float:
        """Return how far the stored integers are, in rms, from those nearest to some floats."""
        nearest = self.levels_of(value)
        if self.levels.size == 1 and not self.is_bias and self.scale.all():
            nearest = np.rint(value / self.scale) + self.zero  # its range was made to hold it
        gap = nearest - self.levels.astype(np.float32)
        return float(np.sqrt(np.mean(np.square(gap))))

    @cached_property
    def steps_off(self) -> float:
        return self.steps_from(self.origin.value) if self.origin else 0.0

    @property
    def is_bias(self) -> bool:
        return self.limits[1] > 1 << 30


def quantised_weights(case: Case) -> list[Weight]:
    found = [weight for node in case.nodes for weight in _read_by(case, node)]
    options = weight_candidates(case) if found else []
    return [replace(each, origin=_nearest(case, each.value, options)) for each in found]


def in_baseline(case: Case, origin: WeightCandidate, value: Array) -> Any:
    """Run the baseline's region with other values for a weight, given in the subject's layout."""
    own = case.baseline_value(origin.name)
    is_transposed = own.ndim == 2 and not np.array_equal(own.reshape(value.shape), origin.value)
    given = (value.T if is_transposed else value).reshape(own.shape).astype(own.dtype)
    return case.run_baseline(given={origin.name: given})


def _nearest(case: Case, value: Array, options: list[WeightCandidate]) -> WeightCandidate | None:
    fits = [each for each in fitting(case, value, options) if each.value.shape == value.shape]
    return min(
        fits[: budgets.FLOAT_WEIGHTS],
        key=lambda each: measure("rms", value, each.value),
        default=None,
    )


def _read_by(case: Case, node: Node) -> Iterator[Weight]:
    names = [*node.proto.input, *[""] * 9]
    stored = {
        n: case.subject_value(n) for n in node.inputs if case.graph and case.graph.is_constant(n)
    }
    if node.op_type == "MatMulNBits":
        yield from _in_blocks(node, names, stored)
    elif node.op_type == "DynamicQuantizeLSTM":
        yield from _of_an_lstm(node, stored)
    elif node.op_type in _DYNAMIC and names[1] in stored:
        scales = [v for n, v in case.constants.items() if is_float(v) and _multiplies(case, n)]
        if len(scales) == 1:
            yield _weight(names[1], stored[names[1]], scales[0], stored.get(names[3]), node)
    elif node.op_type == "Gather" and _is_levels(stored.get(names[0])):
        for reader in case.subject.consumers[node.outputs[0]]:
            if reader in case.nodes and reader.op_type == "DequantizeLinear":
                scale, zero = [*map(case.subject_value, reader.inputs[1:]), None][:2]
                yield _weight(names[0], stored[names[0]], scale, zero, node)
                break
    elif node.op_type == "DequantizeLinear" or computes_in_integers(node.op_type):
        for at, name in enumerate(node.proto.input):
            levels, scale, zero = map(stored.get, names[at : at + 3])
            is_zero_point = at > 0 and is_float(stored.get(names[at - 1]))
            if (
                levels is not None
                and is_float(scale)
                and not is_float(levels)
                and not is_zero_point
            ):
                user = node if computes_in_integers(node.op_type) else _reader(case, node)
                yield _weight(
                    name,
                    levels,
                    scale,
                    zero,
                    user,
                    node.attributes.get("axis"),
                    node.attributes.get("block_size"),
                )
        if (bias := names[_BIAS_AT.get(node.op_type, -1)]) in stored:
            yield _weight(bias, stored[bias], stored[names[1]] * stored[names[4]], None, node, 0)


def _is_levels(value: Any) -> bool:
    return isinstance(value, np.ndarray) and family(value.dtype) == "int" and value.itemsize == 1


def _multiplies(case: Case, name: str) -> bool:
    """Tell whether a constant is the factor of a scale that is worked out at run time."""
    readers = (op for op in case.subject.consumers[name] if op.op_type == "Mul")
    makers = (case.subject.producer.get(each) for op in readers for each in op.inputs)
    return any(op and op.op_type == "DynamicQuantizeLinear" for op in makers)


def _reader(case: Case, node: Node) -> Node:
    return next((each for each in case.nodes if node.outputs[0] in each.inputs), node)


def _weight(
    name: str,
    levels: Array,
    scale: Any,
    zero: Any,
    user: Node,
    axis: int | None = None,
    block: int | None = None,
) -> Weight:
    is_first = "Conv" in user.op_type or user.attributes.get("transB")
    channels = int(user.op_type == "ConvTranspose") if is_first else -1
    along = channels if axis is None else axis

    def spread(value: Array) -> Array:
        value = value.astype(np.float32)
        if block:
            return value.repeat(block, along).take(range(levels.shape[along]), along)
        shape = [1] * levels.ndim
        if value.size > 1:
            shape[along] = -1
        return value.reshape(shape)

    limits = ml_dtypes.iinfo(levels.dtype)
    has_channels = levels.ndim > 1 and any(k in user.op_type for k in ("Conv", "MatMul", "Gemm"))
    return Weight(
        name,
        levels,
        spread(scale),
        np.zeros((), np.float32) if zero is None else spread(zero),
        (int(limits.min), int(limits.max)),
        lambda value: value.astype(levels.dtype),
        channels if has_channels else None,
    )


def _of_an_lstm(node: Node, stored: dict[str, Any]) -> Iterator[Weight]:
    """Yield a DynamicQuantizeLSTM's weights, W and R.

    They are stored transposed. Their scales and zero points are the last four inputs.
    """
    names = node.proto.input
    for given in ((names[1], *names[8:10]), (names[2], *names[10:12])):
        if stored.keys() >= set(given):
            levels, *scaling = map(stored.__getitem__, given)
            scale, zero = (each.astype(np.float32).reshape(len(levels), -1, 1) for each in scaling)
            limits, pack = np.iinfo(levels.dtype), partial(_transposed, levels.dtype)
            yield Weight(given[0], pack(levels), scale, zero, (limits.min, limits.max), pack)


def _transposed(dtype: np.dtype[Any], levels: Array) -> Array:
    return np.ascontiguousarray(levels.swapaxes(1, 2), dtype)


def _in_blocks(node: Node, names: list[str], stored: dict[str, Any]) -> Iterator[Weight]:
    """Yield a MatMulNBits node's weight, unpacked.

    Each column is stored as blocks of its rows, with the low bits of each byte first.
    """
    if names[4] or names[1] not in stored or names[2] not in stored:
        return
    rows, columns, block = (node.attributes[name] for name in ("K", "N", "block_size"))
    bits, packed, blocks = node.attributes.get("bits") or 4, stored[names[1]], -(-rows // block)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)

    def unpacked(data: Array) -> Array:
        return np.asarray(data.reshape(columns, -1, 1) >> shifts & (1 << bits) - 1).reshape(
            columns, -1
        )

    def spread(value: Array) -> Array:
        return (
            value.reshape(columns, -1)[:, :blocks].astype(np.float32).repeat(block, 1)[:, :rows].T
        )

    def pack(levels: Array) -> Array:
        padded = np.pad(levels.T.astype(np.uint8), ((0, 0), (0, blocks * block - rows)))
        return np.asarray((padded.reshape(-1, len(shifts)) << shifts).sum(1, np.uint8)).reshape(
            packed.shape
        )

    zero = np.array(1 << bits - 1, np.float32)
    if (given := stored.get(names[3])) is not None:
        zero = spread(given if is_float(given) else unpacked(given))
    levels = unpacked(packed)[:, :rows].T
    yield Weight(names[1], levels, spread(stored[names[2]]), zero, (0, (1 << bits) - 1), pack)
