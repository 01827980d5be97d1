"""`translation`: PyTorch's inference-only attention path is not the one that gets exported."""

from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import TWO_PROGRAMS, Diagnosis, Remedy, cause
from divergence.causes.messages import Evidence
from divergence.causes.runner import under_change
from divergence.comparison.agreement import Agreement

_OFF = Remedy(
    "call torch.backends.mha.set_fastpath_enabled(False)", change=lambda module: module.unfused()
)


@cause(TWO_PROGRAMS)
def fast_path(case: Case) -> Diagnosis | None:
    if not case.is_removed_in(_without_fast_path(case)):
        return None
    words = Evidence(
        "Without gradients, PyTorch takes a fused attention path that gives other results, such as "
        "zeros at padded positions. The other side computes what its plain path does."
    )
    return Diagnosis("translation", words, (_OFF,))


@once_per_search
def _without_fast_path(case: Case) -> Agreement | None:
    is_fused = any(variant.is_fused for variant in case.result.stage.modules)
    return under_change(case, lambda module: module.unfused()) if is_fused else None
