"""Finds a 16-bit overflow that only one provider has, because the CPU computes in float32."""

from __future__ import annotations

import numpy as np

from divergence.bisector.finding import Evidence, Finding
from divergence.bisector.search import Search
from divergence.graph.evaluator import Evaluator
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import is_float, widen
from divergence.numerics.rounding import budget, is_narrow


def find_overflow(search: Search, effect: float) -> None:
    """Blame the first node whose result is finite in float32 and not in its own type.

    Node by node both sides overflow alike, so no comparison of them can see this.
    """
    program = search.candidate
    values = Evaluator(program, keep=0)
    for node in program.live:
        inputs = values.many(node.inputs)
        for name, actual in values.step(node, list(inputs.values())).items():
            narrow = is_float(actual) and is_narrow(actual.dtype) and name in program.dynamic
            if not narrow or np.isfinite(actual).all():
                continue
            wide = {key: widen(each) if is_float(each) else each for key, each in inputs.items()}
            expected = search.reference.result([node], wide, name)
            finding = Finding.in_one_graph([node], name, node)
            finding.difference, finding.allowed = compare(expected, actual), budget(actual)
            if finding.difference.kind == "non-finite":
                given = {key: each for key, each in inputs.items() if key in program.dynamic}
                finding.evidence = Evidence(given, given, expected, actual)
                finding.overflows, finding.effect = True, effect
                search.add(finding)
                return
