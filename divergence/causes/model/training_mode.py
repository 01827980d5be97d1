"""`training-mode`: BatchNorm or Dropout behaves as in training on one side."""

from __future__ import annotations

import re
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from divergence.causes.case import Case, Side, once_per_search, torch_ops_of
from divergence.causes.cause import TWO_PROGRAMS, Diagnosis, Proposals, Remedy, cause, proposes
from divergence.causes.messages import Evidence, call_name
from divergence.causes.model.batch_statistics import absorbing_node, with_batch_statistics
from divergence.causes.runner import Answer, Edit, answer, under_change
from divergence.comparison.agreement import Agreement
from divergence.graph.dataflow import Node
from divergence.numerics.dtypes import as_wide
from divergence.program.op_types import LAYOUT
from divergence.program.program import Op
from divergence.rewriter.patch import edited, with_attributes

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import EagerOp

_EVAL = Remedy("call eval() on the module", change=lambda module: module.evaluating())
_FIXED = LAYOUT.union(
    ["BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "Constant"]
)
_NORM_ADVICE = "Call eval(){again}, or normalise with batch statistics on both sides."
_DROPOUT_ADVICE = "Call eval(){again}; F.dropout also needs training=self.training."
_CORRELATION, _CHANNELS = 0.999, 0.9  # this share of channels must correlate so; some are dead
_ELEMENTS = 4096  # of each channel, which is plenty for that


@cause(TWO_PROGRAMS, cheap=True, topic="training mode")
def training_mode(case: Case) -> Diagnosis | None:
    return _batch_norm(case) or _dropout(case)


def _advice(case: Case, template: str) -> str:
    return template.format(again=" and export again" if case.stage == "export" else "")


def _batch_norm(case: Case) -> Diagnosis | None:
    for op in [*case.torch_ops, *torch_ops_of(case.subject, case.region.nodes)]:
        if _norm_trains(op) and (words := _eval_mode_evidence(case, op)):
            layer = "InstanceNorm" if "instance" in call_name(op) else "BatchNorm"
            side = Evidence("{baseline}" if op in case.torch_ops else "{subject}")
            node = absorbing_node(case, op) if case.graph else None
            patch = with_batch_statistics(case, op, node) if node else None
            keep = Remedy("deploy a graph that normalises with batch statistics", patch)
            template = (
                "{layer} is in training mode in {side}, so it normalises with this batch's "
                "statistics; the other side uses fixed ones{folded}. {shown}"
            )
            is_folded = node and node.op_type in ("Conv", "ConvTranspose", "Gemm")
            folded = f", folded into the {node.op_type}" if node and is_folded else ""
            evidence = Evidence(template, layer=layer, side=side, shown=words, folded=folded)
            remedies, node = ((_EVAL, keep), node) if patch else ((_EVAL,), None)
            return Diagnosis(
                "training-mode", evidence, remedies, _advice(case, _NORM_ADVICE), op.place, node
            )
    return None


def _norm_trains(op: EagerOp) -> bool:
    return op.has_statistics and bool(op.argument("training"))


def _eval_mode_evidence(case: Case, op: EagerOp) -> str:
    changed: dict[Op, Op] = {op: op.with_argument("training", False)}
    if op in case.torch_ops:
        side, others = Side.BASELINE, case.region.nodes
    else:
        side, others = Side.SUBJECT, case.region.ops
    if answer(case, Edit(str, changed, side=side)) is Answer.AGREES:
        return "In eval mode they agree."
    # Every forward pass in training mode moves the running statistics away from the exported ones.
    fixed = all(each.op_type in _FIXED for each in others) and not any(map(_trains, case.nodes))
    if fixed and _same_but_for_channel_scales(case.tensors.expected, case.tensors.actual):
        return (
            "The results differ only by a scale and shift per channel. Training mode has moved its "
            "running statistics, so after eval() load the checkpoint again."
        )
    return ""


def _same_but_for_channel_scales(one: Any, other: Any) -> bool:
    if np.ndim(one) < 2 or np.shape(one) != np.shape(other):
        return False
    a, b = (
        np.moveaxis(as_wide(v), 1, 0).reshape(v.shape[1], -1)[:, :_ELEMENTS] for v in (one, other)
    )
    a, b = (each - each.mean(1, keepdims=True, dtype=np.float64) for each in (a, b))
    norms = np.sqrt((a * a).sum(1) * (b * b).sum(1))
    return bool((np.abs((a * b).sum(1)) >= _CORRELATION * norms).mean() > _CHANNELS)


def _dropout(case: Case) -> Diagnosis | None:
    for side, name in ((Side.BASELINE, "{baseline}"), (Side.SUBJECT, "{subject}")):
        program, ops = case.program_and_ops(side)
        for op in torch_ops_of(program, ops):
            if program.draws(op) and re.search("dropout|attention", op.op_type + call_name(op)):
                words = f"Dropout is active in {name}: it draws a new random mask on each run."
                if norm := next(filter(_norm_trains, torch_ops_of(program, ops)), None):
                    words = f"The norm is in training mode, and uses batch statistics. {words}"
                advice, place = _advice(case, _DROPOUT_ADVICE), (norm or op).place
                return Diagnosis("training-mode", Evidence(words), (_EVAL,), advice, place)
    return None


@proposes(TWO_PROGRAMS, cheap=True)
def exported_training(case: Case) -> Proposals:
    """Try turning off `training_mode` in each node that has it set."""
    for node in case.nodes:
        wording, inputs = partial(_left_training, node), node.proto.input
        if _trains(node):
            yield Edit(wording, {node: edited(node, _for_inference)})
        elif node.op_type == "Dropout" and case.subject.draws(node):
            yield Edit(wording, values={inputs[2]: np.array(False)})


def _trains(node: Node) -> bool:
    return bool(node.attributes.get("training_mode"))


def _for_inference(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    del node.output[1:]  # the statistics that it updated
    return with_attributes({"training_mode": 0})(node)


def _left_training(node: Node) -> Diagnosis:
    template = "The graph's {op} has training_mode set. Without that it gives {baseline}'s result."
    words, advice = Evidence(template, op=node.op_type), "Export again after eval()."
    return Diagnosis("training-mode", words, advice=advice, node=node)


@cause(TWO_PROGRAMS, cheap=True)
def training_layer(case: Case) -> Diagnosis | None:
    """Blame training mode if the suspect's error goes once the whole module is in eval mode.

    Stochastic depth, spectral norm and users' own layers also look at `self.training`.
    """
    if not case.is_removed_in(_in_eval_mode(case)):
        return None
    words = "The module is in training mode, and in eval mode this part of the error is gone."
    return Diagnosis("training-mode", Evidence(words), (_EVAL,))


@once_per_search
def _in_eval_mode(case: Case) -> Agreement | None:
    is_training = any(variant.module.is_training for variant in case.result.stage.modules)
    return under_change(case, lambda module: module.evaluating()) if is_training else None
