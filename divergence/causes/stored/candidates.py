"""The baseline's values that could stand in for a constant of the subject."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from divergence.causes.case import Case, torch_ops_of
from divergence.graph.dataflow import Node
from divergence.numerics.dtypes import Array, as_wide, family, is_float
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import holds_floats, is_tensor
from divergence.program.op_types import SHAPE_ONLY
from divergence.program.program import Op, Program, boundary, has_weights, products

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import EagerOp

_SCALARS = 8  # a constant up to this size is no weight
_NORM_INPUTS = ("weight", "bias", "running_mean", "running_var")
_FOLDED_INTO = ("Conv", "ConvTranspose", "Gemm")
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}  # ONNX's order, as indices into PyTorch's


@dataclass(frozen=True)
class WeightCandidate:
    label: str  # empty unless it comes from parameters
    value: Array
    maker: Op | None = None
    folded: bool = False  # in the form that an exporter gives it
    name: str = ""  # of the baseline's value, unless it is folded


def weight_candidates(case: Case) -> list[WeightCandidate]:
    """Return the values in the baseline's region that do not depend on the input's data."""
    baseline, ops = case.baseline, case.region.ops
    makers = [op for op in ops if op.op_type != "t" and not _is_internal(baseline, op)]
    found = []
    for name in [*boundary(ops), *(name for op in makers for name in op.outputs)]:
        value = None if name in baseline.input_dependent else case.baseline_value(name)
        if isinstance(value, np.ndarray):
            found.append(
                WeightCandidate(
                    _label(baseline, name), value, baseline.producer.get(name), name=name
                )
            )
    return found + [
        WeightCandidate(label, value, folded=True) for label, value in folded_forms(case)
    ]


def fitting(case: Case, stored: Array, options: list[WeightCandidate]) -> list[WeightCandidate]:
    """Return the options that fit a constant, in each layout that fits, most similar first."""
    ours = Fingerprint.of(stored)

    def likeness(option: WeightCandidate) -> float:
        theirs = Fingerprint.of(option.value)
        return ours.likeness(theirs) if ours and theirs else 0.0

    found = [
        replace(option, value=form.astype(stored.dtype, copy=False))
        for option in options
        for form in _forms(case, stored, option)
    ]
    return sorted(found, key=likeness, reverse=True)


def unaccounted(case: Case) -> bool:
    """Tell whether the subject holds a weight whose values are not in the baseline's region."""
    if case.is_quantised and (products(case.nodes) or case.search.reduced_precision):
        return True  # some of its roundings may not be known
    known = [as_wide(each.value).ravel() for each in weight_candidates(case) if each.label]
    weights = [
        value for value in case.constants.values() if is_float(value) and value.size > _SCALARS
    ]
    if not known or not weights:
        return False
    pool = np.sort(np.concatenate(known, dtype=np.float64, casting="unsafe"))
    for found in filter(None, map(Fingerprint.of, weights)):
        at = np.searchsorted(pool, found.sample - 1e-6 * np.abs(found.sample))
        if not np.allclose(pool.take(at, mode="clip"), found.sample, rtol=1e-5, atol=0):
            return True
    return False


def _is_internal(program: Program, op: Op) -> bool:
    """Tell whether a constant is made inside a torch function, rather than by the user's code."""
    return op.call is not None and not program.input_dependent.isdisjoint(op.call.results)


def _label(program: Program, name: str) -> str:
    """Name a value after the largest float weight that it is made from. A size has no name."""
    makers = program.ancestors([name], lambda each: _is_a_shape(program, each))
    sources = boundary(makers) if name in program.producer else [name]
    if any(_is_a_shape(program, each) for each in [name, *sources]):
        return ""
    named = [each for each in sources if program.weight_name(each) and each not in program.feeds]

    def rank(weight: str) -> tuple[bool, int]:
        value = program.handle(weight)
        return holds_floats(value), value.size if is_tensor(value) else 0

    return program.weight_name(max(named, key=rank, default=name))


def _is_a_shape(program: Program, name: str) -> bool:
    return name in program.producer and program.producer[name].op_type in SHAPE_ONLY


def _forms(case: Case, stored: Array, option: WeightCandidate) -> list[Array]:
    value, wanted = option.value, family(stored.dtype)
    if family(value.dtype) != wanted and (option.label or wanted != "float"):
        return []
    if value.size != stored.size:
        # A table may have been built for the size of the export's example.
        resized = case.has_dynamic_axes and not option.label and stored.size > 1
        return [value] if resized and value.ndim == stored.ndim else []
    if value.ndim == 2 and value.T.shape == stored.shape and min(value.shape) > 1:
        return [value, value.T] if value.shape == stored.shape else [value.T]
    return [value.reshape(stored.shape)]


def folded_forms(case: Case) -> Iterator[tuple[str, Array]]:
    """Yield parameters in the other forms that exporters store them in, each with its origin."""
    if case.stage == "export":
        yield from _batch_norms(case)
        yield from _recurrent(case)
    if case.graph:
        yield from _norm_nodes(case)
        yield from _concatenated(case)


def convolution_before(case: Case, norm: EagerOp) -> EagerOp | None:
    """Return the convolution that an exporter may have folded a norm into."""
    maker = case.baseline.producer.get(norm.tensors()["input"])
    return (
        torch_ops_of(case.baseline, [maker])[0]
        if maker and "convolution" in maker.op_type
        else None
    )


def epsilon_of(norm: EagerOp) -> Any:
    return norm.argument("eps") or norm.argument("epsilon") or 0.0  # the latter is cuDNN's


def _batch_norms(case: Case) -> Iterator[tuple[str, Array]]:
    for norm in torch_ops_of(case.baseline, _with_readers(case)):
        if not norm.has_statistics:
            continue
        stats, maker = parameters(case, norm), case.baseline.producer.get(norm.tensors()["input"])
        if conv := convolution_before(case, norm):
            name = case.baseline.weight_name(conv.tensors()["weight"]) or "convolution"
            axis = int(bool(conv.argument("transposed")))
            yield from _folded(name, parameters(case, conv), stats, epsilon_of(norm), axis)
        elif maker and maker.op_type in ("mm", "addmm"):
            weight = maker.inputs[-1]
            layer = {"weight": weight} | (
                {"bias": maker.inputs[0]} if maker.op_type == "addmm" else {}
            )
            stored = {key: as_wide(case.search.values.get(each)) for key, each in layer.items()}
            yield from _folded(_label(case.baseline, weight), stored, stats, epsilon_of(norm), 1)


def _with_readers(case: Case) -> list[Op]:
    """Return the baseline's ops and those that read their result, which may be folded in too."""
    return [*case.region.ops, *case.baseline.consumers.get(case.region.target, ())]


def _norm_nodes(case: Case) -> Iterator[tuple[str, Array]]:
    """Yield the baseline graph's weights with each BatchNormalization folded in.

    A simplifier folds it as an exporter does.
    """
    for norm in (op for op in _with_readers(case) if op.op_type == "BatchNormalization"):
        layer = case.baseline.producer.get(norm.inputs[0])
        if not (
            isinstance(norm, Node) and isinstance(layer, Node) and layer.op_type in _FOLDED_INTO
        ):
            continue
        stats, stored = (
            {
                key: as_wide(case.search.values.get(n))
                for key, n in zip(keys, op.proto.input[1:], strict=False)
                if n
            }
            for op, keys in ((norm, _NORM_INPUTS), (layer, _NORM_INPUTS[:2]))
        )
        given = norm.attributes | layer.attributes
        axis = int(
            layer.op_type == "ConvTranspose"
            or (layer.op_type == "Gemm" and not given.get("transB"))
        )
        epsilon, beta = given.get("epsilon", 1e-5), given.get("beta", 1.0)
        yield from _folded(layer.proto.input[1], stored, stats, epsilon, axis, beta)


def _folded(
    name: str,
    layer: dict[str, Array],
    norm: dict[str, Array],
    epsilon: float,
    axis: int,
    beta: float = 1.0,
) -> Iterator[tuple[str, Array]]:
    """Yield a layer's weight and bias with a norm folded in.

    `axis` is that of the layer's outputs, and `beta` what a Gemm multiplies its bias by.
    """
    scale, weight = norm.get("weight", 1) / np.sqrt(norm["running_var"] + epsilon), layer["weight"]
    label = f"{name} with its BatchNorm folded in"
    if weight.shape[axis] == scale.size:
        yield label, weight * scale.reshape(-1, *[1] * (weight.ndim - 1 - axis))
    bias = (
        (layer.get("bias", 0) * beta - norm["running_mean"]) * scale + norm.get("bias", 0)
    ) / beta
    yield label.replace(".weight", ".bias") if ".weight" in label else f"bias of {label}", bias


def _concatenated(case: Case) -> Iterator[tuple[str, Array]]:
    """Yield the concatenated weights and biases of layers that read the same value.

    A fusion stores those side by side, as for q, k and v.
    """
    baseline, layers = case.baseline, defaultdict[str, list[Op]](list)
    for op in (each for each in case.region.ops if has_weights(baseline, each)):
        data = next(filter(baseline.input_dependent.__contains__, op.inputs), "")
        layers[baseline.origin(data)].append(op)
    for ops in (each for each in layers.values() if len(each) > 1):
        adds = [
            each
            for op in ops
            for each in baseline.consumers[op.outputs[0]]
            if each.op_type == "Add"
        ]
        names = [n for op in [*ops, *adds] for n in op.inputs if n not in baseline.input_dependent]
        values = {name: case.search.values.get(name) for name in names}
        for rank in (1, 2):
            parts = {name: value for name, value in values.items() if np.ndim(value) == rank}
            if len(parts) == len(ops) and len({each.shape[:-1] for each in parts.values()}) == 1:
                label = ", ".join(_label(baseline, name) for name in parts) + " side by side"
                yield label, np.concatenate(list(parts.values()), -1)


def parameters(case: Case, op: EagerOp) -> dict[str, Array]:
    tensors = op.tensors().items()
    return {key: as_wide(case.search.values.get(name)) for key, name in tensors if key != "input"}


def _recurrent(case: Case) -> Iterator[tuple[str, Array]]:
    """Yield an LSTM's or a GRU's parameters in ONNX's layout and gate order."""
    gates = next((_GATES[node.op_type] for node in case.nodes if node.op_type in _GATES), None)
    if gates is None:
        return
    labels = {case.baseline.weight_name(name): name for name in boundary(case.region.ops)}
    stored = {label: case.baseline_value(name) for label, name in labels.items() if label}
    # The region may also hold a layer of another kind, which has another number of gates.
    stored = {label: v for label, v in stored.items() if v.ndim and not len(v) % len(gates)}

    def reordered(label: str) -> Array:
        directions = [stored[name] for name in (label, f"{label}_reverse") if name in stored]
        parts = [np.split(each, len(gates)) for each in directions]
        return np.stack([np.concatenate([each[at] for at in gates]) for each in parts])

    for label in (name for name in stored if not name.endswith("_reverse")):
        if "weight_ih" in label or "weight_hh" in label:
            yield label, reordered(label)
        elif "bias_ih" in label and label.replace("bias_ih", "bias_hh") in stored:
            both = reordered(label), reordered(label.replace("bias_ih", "bias_hh"))
            yield label, np.concatenate(both, 1)
