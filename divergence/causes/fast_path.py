"""`translation`: PyTorch's inference-only attention path is not the one that gets exported."""

from __future__ import annotations

from divergence.causes.case import Case, Diagnosis, Remedy

_OFF = Remedy(
    "call torch.backends.mha.set_fastpath_enabled(False)", change=lambda module: module.unfused()
)


def explain(case: Case) -> Diagnosis | None:
    if case.same_graph or not case.outcome.cured_by_unfusing:
        return None
    return Diagnosis(
        "translation",
        "Without gradients, PyTorch takes a fused attention path that gives other results, such as "
        "zeros at padded positions. The other side computes what its plain path does.",
        (_OFF,),
    )
