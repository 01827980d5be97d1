"""`training-mode`: BatchNorm or Dropout behaves as in training on one side."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from divergence.causes.batch_statistics import absorber, with_batch_statistics
from divergence.causes.case import Case, Diagnosis, Remedy, recorded
from divergence.causes.wording import call_name
from divergence.graph import kinds
from divergence.graph.program import Op
from divergence.numerics.dtypes import widen

if TYPE_CHECKING:
    from divergence.eager.ops import EagerOp

_EVAL = Remedy("call eval() on the module", change=lambda module: module.evaluating())
_FIXED = kinds.LAYOUT.union(
    ["BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Constant"]
)


def explain(case: Case) -> Diagnosis | None:
    if case.same_graph:
        return None
    return _batch_norm(case) or _dropout(case) or _exported_training(case) or _any_layer(case)


def _batch_norm(case: Case) -> Diagnosis | None:
    for op in [*case.torch_ops, *recorded(case.candidate, case.finding.nodes)]:
        tracks = "batch_norm" in op.kind and "running_mean" in op.tensors()
        if tracks and op.argument("training") and (words := _evidence(case, op)):
            layer = "InstanceNorm" if "instance" in call_name(op) else "BatchNorm"
            who = case.plain if op in case.torch_ops else case.tested
            node = absorber(case, op) if case.graph else None
            patch = with_batch_statistics(case, op, node) if node else None
            keep = Remedy("deploy a graph that normalises with batch statistics", patch)
            return Diagnosis(
                "training-mode",
                f"{layer} is in training mode in {who}, so it normalises with this batch's "
                f"statistics; the other side uses fixed ones. {words}",
                (_EVAL, keep) if patch else (_EVAL,),
                "Call eval() and export again, or normalise with batch statistics on both sides.",
                op.place,
                node if patch else None,
            )
    return None


def _evidence(case: Case, op: EagerOp) -> str:
    changed: dict[Op, Op] = {op: op.with_argument("training", False)}
    if op in case.torch_ops:
        others, cured = case.finding.nodes, case.reproduces(case.run_reference(changed))
    else:
        others, cured = case.finding.ops, case.agrees(case.run_candidate(changed))
    if cured:
        return "In eval mode they agree."
    # Every forward pass in training mode moves the running statistics away from the exported ones.
    fixed = all(each.kind in _FIXED for each in others) and not _exported_training(case)
    if fixed and _same_but_for_channel_scales(case.evidence.expected, case.evidence.actual):
        return (
            "The results differ only by a scale and shift per channel. Its running statistics have "
            "moved since the export, so after eval() restore them or export again."
        )
    return ""


def _same_but_for_channel_scales(one: Any, other: Any) -> bool:
    if np.ndim(one) < 2 or np.shape(one) != np.shape(other):
        return False
    a, b = (np.moveaxis(widen(v), 1, 0).reshape(v.shape[1], -1)[:, :4096] for v in (one, other))
    a, b = (each - each.mean(1, keepdims=True, dtype=np.float64) for each in (a, b))
    norms = np.sqrt((a * a).sum(1) * (b * b).sum(1))
    return bool((np.abs((a * b).sum(1)) >= 0.999 * norms).mean() > 0.9)


def _dropout(case: Case) -> Diagnosis | None:
    for program, ops, who in (
        (case.reference, case.finding.ops, case.plain),
        (case.candidate, case.finding.nodes, case.tested),
    ):
        for op in ops:
            drops = any(word in f"{op.kind} {call_name(op)}" for word in ("dropout", "attention"))
            if op.kind in kinds.RANDOM and drops:
                return Diagnosis(
                    "training-mode",
                    f"Dropout is active in {who}: it draws a new random mask on each run.",
                    (_EVAL,),
                    "Call eval() before comparing and exporting; F.dropout also needs "
                    "training=self.training.",
                    program.place(op),
                )
    return None


def _exported_training(case: Case) -> Diagnosis | None:
    for node in case.nodes:
        inputs = node.proto.input
        active = any(a.name == "training_mode" and a.i for a in node.proto.attribute)
        if node.kind == "Dropout" and len(inputs) > 2 and inputs[2]:
            active = case.agrees(case.run_candidate(given={inputs[2]: np.array(False)}))
        if active:
            explanation = (
                f"The graph's {node.kind} has training_mode set, and {case.plain}'s has not."
            )
            return Diagnosis(
                "training-mode", explanation, advice="Export again after eval().", node=node
            )
    return None


def _any_layer(case: Case) -> Diagnosis | None:
    """Stochastic depth, spectral norm and users' own layers also look at `self.training`."""
    if not case.outcome.cured_by_eval:
        return None
    words = "The module is in training mode, and in eval mode the outputs agree."
    return Diagnosis("training-mode", words, (_EVAL,))
