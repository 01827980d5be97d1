"""A patch that makes a graph normalise with the batch's own statistics, as training does."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper

from divergence.causes.case import Case
from divergence.causes.stored.candidates import convolution_before, epsilon_of, parameters
from divergence.program.program import Op, boundary
from divergence.rewriter.patch import Patch

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import EagerOp

_CONVS = ("Conv", "ConvTranspose")


def absorbing_node(case: Case, norm: EagerOp) -> Op | None:
    """Return the node whose result stands for a norm's."""
    graph, region = case.subject, case.region
    if region.target == norm.outputs[0]:
        return graph.producer.get(region.value)
    # Folding in an untrained norm changes nothing, so its Conv was seen to agree.
    for name in boundary(region.nodes):
        pair, node = case.search.pairs.get(name), graph.producer.get(name)
        if pair and pair.target == norm.tensors()["input"] and node and node.op_type in _CONVS:
            return None if any(n.op_type == "BatchNormalization" for n in region.nodes) else node
    return None


def with_batch_statistics(case: Case, norm: EagerOp, node: Op) -> Patch | None:
    """Replace a BatchNormalization, or undo its folding into a Conv."""
    if case.graph is None or len(node.path) > 1:
        return None
    rank, dtype = len(case.baseline.fingerprints[norm.outputs[0]].shape), case.tensors.actual.dtype
    values = {"eps": epsilon_of(norm), "weight": 1, "bias": 0}
    for key, value in parameters(case, norm).items():
        if key in values:
            values[key] = value.reshape(-1, *[1] * (rank - 2))
    unfolded = {}
    if node.op_type != "BatchNormalization":
        conv = convolution_before(case, norm)
        if conv is None or node.op_type not in _CONVS:
            return None
        unfolded = {f"conv_{key}": value for key, value in parameters(case, conv).items()}
    prefix = f"{node.outputs[0]}/batch_statistics/"
    weights = {prefix + k: np.asarray(v, dtype) for k, v in (values | unfolded).items()}
    axes: list[int] | None = [0, *range(2, rank)]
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
