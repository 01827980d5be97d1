"""`rewrite`: one of the runtime's graph optimisers changes what some nodes compute."""

from __future__ import annotations

from divergence.causes.case import Case, Diagnosis, Remedy
from divergence.report.text import listed

_ON_AN_EDGE = 1e-3  # the share of values that float32 rounding can carry over a step


def explain(case: Case) -> Diagnosis | None:
    if case.stage != "optimizer":
        return None
    if _only_rounds(case):
        return Diagnosis(
            "amplified",
            "The fused kernel rounds in another order, so a few values on the edge between two "
            "quantisation steps land one step apart. Neither side is wrong.",
        )
    shown = listed([node.kind for node in case.nodes if node.kind != "Constant"], 10)
    passes = case.finding.optimizers
    if not passes:
        return Diagnosis(
            "rewrite",
            f"Cut out and run alone, {shown} give another result once optimised. No named pass "
            "cures it.",
            (
                Remedy(
                    f"pass optimize=False (ORT_DISABLE_ALL){case.to_side}",
                    setting=lambda b: b.unoptimised().changed(unsigned=False),
                ),
            ),
        )
    # The line to paste should cure the model, not just this pattern.
    others = (name for each in case.search.findings if each.matters for name in each.optimizers)
    every = tuple(dict.fromkeys([*others, *passes]))
    again = " It takes all of them off to cure it." if len(passes) > 1 else ""
    return Diagnosis(
        "rewrite",
        f"{' and '.join(passes)} rewrite{'s' * (len(passes) == 1)} {shown} into something that "
        f"computes another result.{again}",
        (
            Remedy(
                f"pass disabled_optimizers={list(every)}{case.to_side}",
                setting=lambda b: b.without(every),
            ),
        ),
    )


def _only_rounds(case: Case) -> bool:
    maker, seen = case.candidate.producer.get(case.finding.value), case.finding.difference
    if not maker or maker.kind != "QuantizeLinear":
        return False
    return seen.worst == 1 and seen.count <= _ON_AN_EDGE * seen.size
