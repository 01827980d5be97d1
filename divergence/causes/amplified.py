"""`amplified`: an op is right on identical inputs, and turns their rounding into another answer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from divergence.causes.case import Case, Diagnosis
from divergence.causes.wording import passed_on, show
from divergence.numerics.compare import Difference, compare
from divergence.numerics.dtypes import Array, is_float, widen


def explain(case: Case) -> Diagnosis | None:
    if not case.finding.amplifies:
        return None
    words = "It is right on identical inputs."
    if moved := max(_moved_inputs(case), key=lambda item: item[0].error, default=None):
        seen, clean, value = moved
        margin = _margin(case, clean, value) if seen.kind == "values" else ""
        words += (
            f" Its inputs differ by at most {seen.worst:.1e}, and that changes its result{margin}."
        )
    advice = "Compute its inputs with more precision, or keep them away from such values."
    return Diagnosis("amplified", words + passed_on(case), advice=advice)


def _moved_inputs(case: Case) -> Iterator[tuple[Difference, Array, Array]]:
    pairs, evidence = case.search.pairs, case.evidence
    for name, value in evidence.candidate_inputs.items():
        if name in pairs and is_float(value):
            clean = pairs[name].convert(evidence.reference_inputs.get(pairs[name].target, value))
            yield compare(clean, value), clean, value


def _margin(case: Case, clean: Array, value: Array) -> str:
    """Show the input behind the worst element, if the op works element by element."""
    index, evidence = case.finding.difference.index, case.evidence
    if value.shape != np.shape(evidence.actual) or len(index) != value.ndim:
        return ""
    a, b = float(widen(clean)[index]), float(widen(value)[index])
    ours, theirs = show(evidence.expected[index]), show(evidence.actual[index])
    return f": {a:.9g} gives {ours}, and {b:.9g} gives {theirs} (margin {abs(a - b):.1e})"
