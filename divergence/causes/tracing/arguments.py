"""`frozen-value`: the module is given an argument for which the graph has no input."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import AN_EXPORT, Diagnosis, cause
from divergence.causes.messages import Evidence
from divergence.comparison.agreement import Agreement
from divergence.comparison.variants import ModuleVariant
from divergence.safety import attempt

if TYPE_CHECKING:
    from divergence.pytorch.signature import Arguments


@cause(AN_EXPORT)
def dropped_argument(case: Case) -> Diagnosis | None:
    for (name, how), after in _other_calls(case).items():
        if case.is_removed_in(after):
            template = (
                "The graph has no input {name!r}. PyTorch gives the graph's result when it is "
                "called {how}, so the graph is right only for such calls."
            )
            advice = f"Export again with {name} in the example: as a tensor, if it is to vary."
            return Diagnosis("frozen-value", Evidence(template, name=name, how=how), advice=advice)
    return None


@once_per_search
def _other_calls(case: Case) -> dict[tuple[str, str], Agreement]:
    stage, found = case.result.stage, {}
    assert not stage.baseline.is_graph
    for name, how, call in islice(_trials(case, stage.baseline), budgets.MODULE_RERUNS):
        if other := attempt(partial(stage.baseline.on, call)):  # the module may need the argument
            outputs = other.outputs, stage.subject.outputs
            found[name, how] = Agreement(*outputs, case.result.run.acceptance.default)
    return found


def _trials(case: Case, variant: ModuleVariant) -> Iterator[tuple[str, str, Arguments]]:
    paths = (
        case.search.pairs[name].target for name in case.subject.feeds if name in case.search.pairs
    )
    linked = {path.split(".")[0] for path in paths}
    for name, value in variant.given.by_parameter().items():
        if name in linked or value is None:
            continue
        if isinstance(value, bool):
            yield name, f"with {name}={not value}", variant.given.with_parameter(name, not value)
        elif call := variant.module.signature.without(variant.given, name):
            yield name, "without it", call
