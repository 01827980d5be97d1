"""`frozen-value`: the module has arguments for which the graph has no input.

The export fixed them at its example's values. Either the example or this call may be the one that
left them at their defaults.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import combinations, islice, product
from typing import TYPE_CHECKING, Any, NamedTuple

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import AN_EXPORT, Diagnosis, cause
from divergence.causes.messages import Evidence
from divergence.comparison.agreement import Agreement
from divergence.comparison.variants import ModuleVariant
from divergence.numerics.dtypes import is_float
from divergence.safety import attempt

if TYPE_CHECKING:
    from divergence.pytorch.signature import Arguments


class _Setting(NamedTuple):
    """Another value for an argument; None leaves it out."""

    name: str
    value: bool | float | None


_Trial = tuple[_Setting, ...]


@cause(AN_EXPORT)
def dropped_argument(case: Case) -> Diagnosis | None:
    variant, known = case.result.stage.baseline, _known_runs(case)
    assert not variant.is_graph
    helpful = {}
    for trial in islice(_trials(case, variant), budgets.OTHER_CALLS):
        if trial not in known and len(known) < budgets.OTHER_CALLS:
            known[trial] = attempt(partial(_run, case, variant, trial))  # the module may refuse it
        after = known.get(trial)
        if after and case.is_removed_in(after):
            if after.is_within_rounding():
                return _diagnosis(trial, "PyTorch gives the graph's result when it is")
            helpful[trial] = after.relative_rms
    if not helpful:
        return None
    return _diagnosis(min(helpful, key=helpful.__getitem__), "This difference goes when PyTorch is")


@once_per_search
def _known_runs(case: Case) -> dict[_Trial, Agreement | None]:
    return {}


def _trials(case: Case, variant: ModuleVariant) -> Iterator[_Trial]:
    """Yield changes to each argument alone, then to all of them, and then to some."""
    options = _options(case, variant)
    sizes = dict.fromkeys([1, len(options), *range(2, len(options))]) if options else ()
    for size in sizes:
        for chosen in combinations(options, size):
            yield from product(*chosen)


def _options(case: Case, variant: ModuleVariant) -> list[list[_Setting]]:
    """Return the other values to try, for each argument that has any and no input."""
    pairs, signature = case.search.pairs, variant.module.signature
    linked = {pairs[name].target.split(".")[0] for name in case.subject.feeds if name in pairs}
    given, found = variant.given.by_parameter(), []
    for name, value in (given | signature.numbers_left_out(variant.given)).items():
        if name in linked or value is None:
            continue
        others: list[Any] = []
        if isinstance(value, bool):
            others.append(not value)
        elif name in given and signature.without(variant.given, name):
            others.append(None)
        if isinstance(value, float):
            others += [each for each in _scalars(case) if each != value]
        if others:
            found.append([_Setting(name, each) for each in others])
    return found


def _scalars(case: Case) -> list[float]:
    """Return the numbers that the graph stores here, as somebody would have typed them."""
    stored = [each for each in case.constants.values() if each.size == 1 and is_float(each)]
    return list(dict.fromkeys(float(f"{each.item():.7g}") for each in stored))[
        : budgets.ARGUMENT_VALUES
    ]


def _run(case: Case, variant: ModuleVariant, trial: _Trial) -> Agreement:
    call: Arguments = variant.given
    for name, value in trial:
        if value is None:
            call = variant.module.signature.without(call, name) or call
        else:
            call = call.with_parameter(name, value)
    outputs = variant.on(call).outputs, case.result.stage.subject.outputs
    return Agreement(*outputs, case.result.run.acceptance.default)


def _diagnosis(trial: _Trial, effect: str) -> Diagnosis:
    names, ways = [each.name for each in trial], []
    for name, value in trial:
        left_out = f"without {name}" if len(trial) > 1 else "without it"
        ways.append(left_out if value is None else f"with {name}={value}")
    words = Evidence(
        "The graph has no input {names}. {effect} called {how}, so the graph is right only for "
        "such calls.",
        effect=effect,
        names=" or ".join(map(repr, names)),
        how=" and ".join(ways),
    )
    advice = (
        f"Export again with {' and '.join(names)} in the example: as a tensor, if it is to vary."
    )
    return Diagnosis("frozen-value", words, advice=advice)
