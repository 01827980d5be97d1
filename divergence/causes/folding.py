"""The forms in which exporters store a module's parameters, where that is not as they are."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from divergence.causes.case import Case, recorded
from divergence.graph.program import boundary
from divergence.numerics.dtypes import Array, widen

if TYPE_CHECKING:
    from divergence.eager.ops import EagerOp

_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}  # ONNX's order, as indices into PyTorch's


def folded_forms(case: Case) -> Iterator[tuple[str, Array]]:
    """Yield what the graph should hold, with a description of where it comes from."""
    if case.stage == "export":
        yield from _batch_norms(case)
        yield from _recurrent(case)


def convolution_before(case: Case, norm: EagerOp) -> EagerOp | None:
    """Return the convolution that an exporter may have folded a norm into."""
    maker = case.reference.producer.get(norm.tensors()["input"])
    return recorded(case.reference, [maker])[0] if maker and "convolution" in maker.kind else None


def epsilon_of(norm: EagerOp) -> Any:
    return norm.argument("eps") or norm.argument("epsilon") or 0.0  # the latter is cuDNN's


def _batch_norms(case: Case) -> Iterator[tuple[str, Array]]:
    for norm in case.torch_ops:
        tracks = "batch_norm" in norm.kind and "running_var" in norm.tensors()
        if not tracks or not (conv := convolution_before(case, norm)):
            continue
        stats, stored = parameters(case, norm), parameters(case, conv)
        scale = stats.get("weight", 1) / np.sqrt(stats["running_var"] + epsilon_of(norm))
        weight, axis = stored["weight"], int(bool(conv.argument("transposed")))
        name = case.reference.weight_name(conv.tensors()["weight"]) or "convolution"
        label = f"{name} with its BatchNorm folded in"
        if weight.shape[axis] == scale.size:
            yield label, weight * scale.reshape(-1, *[1] * (weight.ndim - 1 - axis))
        bias = (stored.get("bias", 0) - stats["running_mean"]) * scale + stats.get("bias", 0)
        yield label.replace(".weight", ".bias"), bias


def parameters(case: Case, op: EagerOp) -> dict[str, Array]:
    tensors = op.tensors().items()
    return {key: widen(case.search.values.get(name)) for key, name in tensors if key != "input"}


def _recurrent(case: Case) -> Iterator[tuple[str, Array]]:
    gates = next((_GATES[node.kind] for node in case.nodes if node.kind in _GATES), None)
    if gates is None:
        return
    labels = {case.reference.weight_name(name): name for name in boundary(case.finding.ops)}
    stored = {label: case.reference_value(name) for label, name in labels.items() if label}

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
