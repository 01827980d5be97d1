"""`nondeterministic`: a side disagrees with itself on identical inputs."""

from __future__ import annotations

from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.causes.wording import call_name
from divergence.graph import kinds
from divergence.graph.dataflow import Node
from divergence.numerics.compare import Failure, compare
from divergence.runtime.backend import Ort
from divergence.runtime.program import OnnxProgram

_RERUNS = 3
_OPTION = {"use_deterministic_compute": True}


def explain(case: Case) -> Diagnosis | None:
    if case.finding.rounding or case.finding.raised:
        return None
    return _draws(case) or (_varies(case) if case.same_graph else None)


def _draws(case: Case) -> Diagnosis | None:
    for program, ops in ((case.reference, case.finding.ops), (case.candidate, case.finding.nodes)):
        for op in ops:
            seeded = isinstance(op, Node) and any(a.name == "seed" for a in op.proto.attribute)
            if op.kind in kinds.RANDOM and not (seeded and case.stage == "optimizer"):
                return Diagnosis(
                    "nondeterministic",
                    f"{call_name(op)} draws random numbers, and each side has its own generator.",
                    advice="Draw them outside the model and pass them in as an input.",
                    place=None if case.reference.is_graph else program.place(op),
                )
    return None


def _varies(case: Case) -> Diagnosis | None:
    assert case.graph is not None and isinstance(case.reference, OnnxProgram)
    finding, graph = case.finding, case.graph
    feeds = case.evidence.candidate_inputs
    for backend in (graph.backend, case.reference.backend):
        # Fresh sessions, because even a seeded op moves on within one.
        runs = [
            graph.run_part(finding.nodes, feeds, [finding.value], backend)[finding.value]
            for _ in range(_RERUNS)
        ]
        if any(isinstance(run, Failure) for run in runs):
            continue
        worst = max((compare(runs[0], run) for run in runs[1:]), key=lambda seen: seen.error)
        if worst.error > finding.allowed and worst.error >= finding.difference.share(16):
            remedy = Remedy(
                f"pass session_options={_OPTION}", setting=lambda b: b.with_session_options(_OPTION)
            )
            seen = worst.describe()
            return Diagnosis(
                "nondeterministic",
                f"{backend.label} disagrees with itself here: between runs on the same inputs, "
                f"{seen}.",
                (remedy,) if isinstance(backend, Ort) and backend is graph.backend else (),
            )
    return None
