"""`kernel`: two providers compute one node differently from identical inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.causes.wording import example, underneath
from divergence.graph.program import boundary
from divergence.numerics.compare import Failure, compare
from divergence.numerics.dtypes import is_float
from divergence.numerics.rounding import FLOAT32_BUDGET, budget
from divergence.runtime.backend import Ort, Reference
from divergence.runtime.program import OnnxProgram
from divergence.runtime.providers import CPU

_OPINION_ELEMENTS = 1 << 22  # onnx.reference is slow


def explain(case: Case) -> Diagnosis | None:
    if case.stage != "provider" or case.finding.sensitive or case.finding.overflows:
        return None
    remedies = _keep_on_cpu(case)
    if case.finding.amplifier:
        return Diagnosis("kernel", underneath(case), remedies)
    if case.finding.raised:
        return Diagnosis(
            "kernel", f"{case.tested} raises on inputs that {case.plain} accepts.", remedies
        )
    if not case.agrees(case.run_candidate()):
        words = (
            f"Run alone on the same inputs, it still differs.{example(case)}{_third_opinion(case)}"
        )
        return Diagnosis("kernel", words, remedies, "Report it with save_reproducer().")
    if budget(*case.evidence.candidate_inputs.values()) > FLOAT32_BUDGET:
        return Diagnosis(
            "precision",
            f"Run alone it agrees. Among its neighbours, {case.tested} does not round its 16-bit "
            f"input as the graph says, so it sees another value.{example(case)}",
            remedies,
            "Keep the nodes before it in float32, so that both sides round alike.",
        )
    words = (
        f"It differs only among its neighbours, which {case.tested} may fuse with it or need to "
        "take it."
    )
    return Diagnosis("kernel", words + example(case), remedies)


def _keep_on_cpu(case: Case) -> tuple[Remedy, ...]:
    assert case.graph is not None
    backend = case.graph.backend
    names = [node.name for node in case.nodes if not case.graph.is_constant(node.outputs[0])]
    if not isinstance(backend, Ort) or backend.provider == CPU or not all(names):
        return ()
    key = "session.name_based_layer_assignment"

    def setting(backend: Ort) -> Ort:
        before = str(backend.settings.options.get(key, ""))
        kept = [before[4:-1]] if before.startswith("cpu(") else []
        return backend.with_session_options({key: f"cpu({', '.join([*kept, *names])})"})

    entry = {key: f"cpu({', '.join(names)})"}
    return (Remedy(f"keep it on the CPU with session_options={entry}", setting=setting),)


def _third_opinion(case: Case) -> str:
    """Say which side is nearer onnx.reference, run in float64."""
    assert case.graph is not None
    evidence, finding, graph = case.evidence, case.finding, case.graph
    inputs = {name: case.candidate_value(name) for name in boundary(finding.nodes)}
    if any(np.size(value) > _OPINION_ELEMENTS for value in inputs.values() if is_float(value)):
        return ""
    judge = OnnxProgram(graph.model, Reference(), graph.feeds, graph.outputs, graph.ops)
    wide: dict[str, Any] = {
        n: v.astype(np.float64) if is_float(v) else v for n, v in inputs.items()
    }
    exact = judge.result(finding.nodes, wide, finding.value)
    if isinstance(exact, Failure):
        return ""
    errors = compare(exact, evidence.expected).error, compare(exact, evidence.actual).error
    if not min(errors) < max(errors) / 4:
        return " onnx.reference, in float64, sides with neither."
    nearer = case.plain if errors[0] < errors[1] else case.tested
    if nearer == "onnx.reference":
        return " It is not rounding. onnx.reference has faults of its own, so check the op's spec."
    return f" onnx.reference, in float64, sides with {nearer}."
