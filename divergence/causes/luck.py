"""Tells an answer that holds for any input from one that suits this input by luck."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from divergence.causes.case import Case
from divergence.graph.program import Given, Op, Program
from divergence.numerics.compare import is_close
from divergence.numerics.dtypes import Array, is_float
from divergence.numerics.values import scale_of, shaped_like


def agrees_at_large(case: Case, changed: Mapping[Op, Op], given: Given = None) -> bool:
    """Tell whether changed nodes give the reference's result, here and on other values."""
    return case.agrees(case.run_candidate(changed, given)) and holds_elsewhere(
        case, case.finding.value, changed, given
    )


def holds_elsewhere(
    case: Case, name: str, changed: Mapping[Op, Op] | None = None, given: Given = None
) -> bool:
    """Tell whether a value of the candidate is the reference's result once the inputs are moved."""
    expected = case.run_reference(given=_stirred(case.reference, case.evidence.reference_inputs))
    inputs = _stirred(case.candidate, {**case.evidence.candidate_inputs, **(given or {})})
    nodes = [(changed or {}).get(node, node) for node in case.finding.nodes]
    return is_close(expected, shaped_like(case.candidate.result(nodes, {}, name, inputs), expected))


def _stirred(program: Program, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Move the floats by their flat position, which two forms of one value have in common."""

    def stir(value: Array) -> Array:
        wave = np.sin(2.4 * np.arange(1, value.size + 1)).reshape(value.shape)
        return np.asarray(value + wave * 2 * (scale_of(value) or 1)).astype(value.dtype)

    return {n: stir(v) if n in program.dynamic and is_float(v) else v for n, v in inputs.items()}
