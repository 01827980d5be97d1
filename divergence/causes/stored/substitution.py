"""The experiment that gives the subject the baseline's stored values in place of its own."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, product

import numpy as np

from divergence import budgets
from divergence.causes.case import Case, once_per_case
from divergence.causes.runner import Edit, first_to_agree
from divergence.causes.stored.candidates import WeightCandidate, fitting, weight_candidates
from divergence.causes.stored.differences import weights_agree
from divergence.numerics.dtypes import Array
from divergence.numerics.tolerances import RESOLVED, tolerance_of

Substitution = dict[str, WeightCandidate]  # by the name of the subject's constant


@once_per_case
def substitution(case: Case) -> Substitution | None:
    """Return the baseline's values with which the subject's region agrees, if there are any."""
    options = weight_candidates(case)
    choices = {name: fitting(case, value, options) for name, value in case.constants.items()}
    unmatched, others = _by_likeness(case, choices)
    found = first_to_agree(case, map(_as_edit, chain(unmatched, _in_order(case, options), others)))
    return None if found is None or _is_another_layer(case, found) else found


def _as_edit(given: Substitution) -> Edit[Substitution]:
    values = {name: option.value for name, option in given.items()}
    return Edit(partial(dict, given), values=values, is_guess=False)


def _is_another_layer(case: Case, given: Substitution) -> bool:
    """Tell whether the graph holds other weights of the module, which Python may have chosen."""
    baseline = case.result.stage.baseline
    may_have_chosen = case.reads or case.later_conditions or case.may_hold_sizes
    if baseline.is_graph or not may_have_chosen or not case.graph:
        return False
    are_the_modules = all(baseline.module.has_weight(case.constants[name]) for name in given)
    return are_the_modules and not are_intact(case, given)


def are_intact(case: Case, names: Iterable[str]) -> bool:
    """Tell whether the baseline's region holds each of these constants just as it is stored."""
    values = [each.value for each in weight_candidates(case)]
    for name in names:
        if not any(np.array_equal(value, case.constants[name]) for value in values):
            return False
    return True


def _by_likeness(
    case: Case, choices: dict[str, list[WeightCandidate]]
) -> tuple[list[Substitution], list[Substitution]]:
    """Return the substitutions for constants with no equal in the baseline, and for the rest."""
    without_equal, others = {}, []
    for name, options in choices.items():
        differing = [each for each in options if _differs(each, case.constants[name])]
        if options and len(differing) == len(options):
            without_equal[name] = differing
        else:
            others += [{name: option} for option in differing]
    changes = []
    for name, options in without_equal.items():
        changes += [{name: option} for option in options[: budgets.LIKEST_WEIGHTS]]
    if len(without_equal) > 1:
        joint = product(
            *(options[: budgets.LIKEST_WEIGHTS + 1] for options in without_equal.values())
        )
        changes += [
            dict(zip(without_equal, each, strict=True))
            for each in islice(joint, budgets.JOINT_WEIGHTS)
        ]
    return changes, others


def _in_order(case: Case, options: list[WeightCandidate]) -> Iterator[Substitution]:
    """Pair weights by their order of use, for when none resembles its counterpart."""
    parameters = [each for each in options if each.label and not each.maker]
    for folded in (True, False):
        free, given = [each for each in parameters if each.folded == folded], {}
        for name, stored in case.constants.items():
            form = _take_first_fitting(case, stored, free)
            if form and _differs(form, stored):
                given[name] = form
        if given:
            yield given


def _take_first_fitting(
    case: Case, stored: Array, free: list[WeightCandidate]
) -> WeightCandidate | None:
    for at, option in enumerate(free):
        if forms := fitting(case, stored, [option]):
            del free[at]
            return forms[0]
    return None


def _differs(option: WeightCandidate, stored: Array) -> bool:
    return not weights_agree(option.value, stored, tolerance_of(option.value) / RESOLVED)
