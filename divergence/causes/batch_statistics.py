"""A patch that makes a graph normalise with the batch's own statistics, as training does."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper

from divergence.causes.case import Case
from divergence.causes.folding import convolution_before, epsilon_of
from divergence.graph.patch import Patch

if TYPE_CHECKING:
    from divergence.eager.ops import EagerOp


def with_batch_statistics(case: Case, norm: EagerOp) -> Patch | None:
    """Replace a BatchNormalization, or undo its folding into a Conv."""
    node = case.candidate.producer[case.finding.value]
    if case.graph is None or len(node.path) > 1 or case.finding.target != norm.outputs[0]:
        return None
    result, tensors = case.evidence.actual, norm.tensors()
    values = {"eps": epsilon_of(norm), "weight": 1, "bias": 0}
    for key in filter(tensors.__contains__, ("weight", "bias")):
        values[key] = case.reference_value(tensors[key]).reshape(-1, *[1] * (result.ndim - 2))
    unfolded = {}
    if node.kind != "BatchNormalization":
        conv = convolution_before(case, norm)
        if conv is None or node.kind not in ("Conv", "ConvTranspose"):
            return None
        stored = {key: name for key, name in conv.tensors().items() if key != "input"}
        unfolded = {f"conv_{key}": case.reference_value(name) for key, name in stored.items()}
    prefix = f"{node.outputs[0]}/batch_statistics/"
    weights = {prefix + k: np.asarray(v, result.dtype) for k, v in (values | unfolded).items()}
    axes: list[int] | None = [0, *range(2, result.ndim)]
    if case.graph.model.opset() >= 18:  # where ReduceMean takes its axes as an input
        weights[prefix + "axes"], axes = np.array(axes, np.int64), None
    return Patch({node.path: partial(_normalise, prefix, list(unfolded), axes)}, weights)


def _normalise(
    prefix: str, unfolded: list[str], axes: list[int] | None, old: onnx.NodeProto
) -> list[onnx.NodeProto]:
    source, output, nodes = old.input[0], old.output[0], []

    def add(kind: str, name: str, *inputs: str, **attributes: Any) -> str:
        made = output if name == "result" else prefix + name
        nodes.append(helper.make_node(kind, inputs, [made], prefix + name, **attributes))
        return made

    def mean(name: str, of: str) -> str:
        if axes is None:
            return add("ReduceMean", name, of, prefix + "axes")
        return add("ReduceMean", name, of, axes=axes)

    if unfolded:
        old.input[1:] = [prefix + name for name in unfolded]
        old.output[0] = source = prefix + "input"
        nodes.append(old)
    centred = add("Sub", "centred", source, mean("mean", source))
    variance = mean("variance", add("Mul", "squared", centred, centred))
    deviation = add("Sqrt", "deviation", add("Add", "padded", variance, prefix + "eps"))
    normalised = add("Div", "normalised", centred, deviation)
    add("Add", "result", add("Mul", "scaled", normalised, prefix + "weight"), prefix + "bias")
    return nodes
