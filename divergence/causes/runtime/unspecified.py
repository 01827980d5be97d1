"""`unspecified`: ONNX's spec allows both results of a node, so the model is what must change."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import A_RESULT, Diagnosis, Need, Remedy, cause
from divergence.causes.clauses import example
from divergence.causes.messages import Evidence, everywhere, sentence
from divergence.causes.runtime.sites import site_of
from divergence.graph.scatters import overwrites, places_written
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import Array, as_wide, family, is_float
from divergence.rewriter.equivalents import defined, reductions
from divergence.rewriter.equivalents.site import Form, Replacement, Site, replacement
from divergence.rewriter.patch import Patch
from divergence.safety import attempt
from divergence.search.finding import Finding, Kind
from divergence.search.specimen import Specimen


class _Rule(NamedTuple):
    """A case that the spec leaves open, and the `form` of the node that settles it.

    `allows` tells whether the spec allows a result, given the node and the baseline's result.
    """

    words: str
    allows: Callable[[Site, Array, Array], bool]
    form: Form


def _is_any_order(site: Site, expected: Array, actual: Array) -> bool:
    axis = site.attribute("axis", -1)
    if site.attribute("sorted", 1):
        return False
    if expected.dtype == np.int64 and _are_indices(site, expected):
        if actual.min() < 0 or actual.max() >= site.data.shape[axis]:
            return False
        if (np.diff(np.sort(actual, axis), axis=axis) == 0).any():
            return False
        expected, actual = (np.take_along_axis(site.data, e, axis) for e in (expected, actual))
    return np.array_equal(np.sort(expected, axis), np.sort(actual, axis), equal_nan=True)


def _are_indices(site: Site, value: Array) -> bool:
    return site.data.dtype != np.int64 or not np.array_equal(value, site.result)


def _differs_only_out_of_range(site: Site, expected: Array, actual: Array) -> bool:
    if not is_float(site.data) or expected.dtype.kind not in "iu":
        return False
    whole, ends = np.trunc(site.data.astype(np.float64)), np.iinfo(expected.dtype)
    fits = (whole >= ends.min) & (whole < float(ends.max + 1))
    return np.array_equal(expected[fits], actual[fits])


def _is_any_of_the_updates(site: Site, expected: Array, actual: Array) -> bool:
    if not overwrites(site.node):
        return False
    indices, updates = (site.values[name] for name in site.inputs[1:])
    numbers = np.arange(site.data.size).reshape(site.data.shape)
    targets = numbers[places_written(site.node, indices)]
    is_allowed = _same(actual, site.data).ravel()
    is_allowed[targets] = False
    is_allowed[targets[_same(actual.ravel()[targets], updates)]] = True
    return bool(is_allowed.all())


def _same(left: Array, right: Array) -> Array:
    return np.asarray((left == right) | ((left != left) & (right != right)))


def _is_mean_of_nothing(site: Site, expected: Array, actual: Array) -> bool:
    return site.data.size == 0


_SCATTER = _Rule(
    "Its indices repeat and it has no reduction, so the spec lets any of the updates win",
    _is_any_of_the_updates,
    defined.last_update_wins,
)
_CAST = _Rule(
    "Its input has values outside the integer type's range, for which the spec defines no result",
    _differs_only_out_of_range,
    defined.saturating_cast,
)
_RULES = {
    "TopK": _Rule(
        "With sorted=0, the spec leaves the order of the results open",
        _is_any_order,
        defined.sorted_top_k,
    ),
    "Cast": _CAST,
    "CastLike": _CAST,
    "ScatterND": _SCATTER,
    "ScatterElements": _SCATTER,
    "ReduceMean": _Rule(
        "Its input is empty, and the spec defines no mean of no values",
        _is_mean_of_nothing,
        reductions.sum_over_count,
    ),
}


@cause(
    Need(lambda case: case.same_graph and case.graph, "the sides do not run one graph"),
    Need(lambda case: case.region.node.op_type in _RULES, "the spec leaves nothing open here"),
    A_RESULT,
    cheap=True,
)
def unspecified(case: Case) -> Diagnosis | None:
    if (site := _open_site(case, case.finding)) is None:
        return None
    rule = _RULES[site.node.op_type]
    template = "{rule}. Both results are right, so it is the model that must change.{example}"
    words = Evidence(template, rule=rule.words, example=example(case))
    remedy = None if case.graph_backend.recorded else _remedy(case, rule, site)
    advice = f"{sentence(rule.form.words)}."
    return Diagnosis("unspecified", words, (remedy,) if remedy else (), advice)


def _open_site(case: Case, finding: Finding) -> Site | None:
    """Return a finding's node, if the spec allows both of its results."""
    tensors, node = case.search.tensors(finding), finding.region.node
    results = tensors.expected, tensors.actual
    is_own = finding.local.kind in (Kind.WRONG, Kind.VARIES)
    has_same_shape = finding.local.difference.kind in ("values", "non-finite")
    if not (is_own and has_same_shape and finding.region.value in node.outputs):
        return None
    if not set(case.search.graphs[1].needs([node])) <= set(tensors.subject_inputs):
        return None  # it is the last of several nodes, whose values in between are not known
    site = site_of(case.search, node, tensors.subject_inputs)
    if site is None or _is_tie(site, *results) or not _belong_together(case, finding, site):
        return None
    own = site.values[finding.region.value]
    return site if all(_RULES[node.op_type].allows(site, own, e) for e in results) else None


def _belong_together(case: Case, finding: Finding, site: Site) -> bool:
    """Tell whether the subject's TopK gave the very values that its indices point at."""
    if site.node.op_type != "TopK" or not set(site.node.outputs) <= case.search.pairs.keys():
        return True
    results = dict(site.values)  # a result that has no finding is the baseline's
    for each in (finding, *finding.repeats):
        results[each.region.value] = case.search.tensors(each).actual
    values, indices = (results[name] for name in site.node.outputs)
    axis = site.attribute("axis", -1)
    is_in_range = ((indices >= 0) & (indices < site.data.shape[axis])).all()
    return is_in_range and agree(np.take_along_axis(site.data, indices, axis), values)


def _is_tie(site: Site, expected: Array, actual: Array) -> bool:
    """Tell whether two sides' indices pick equal scores, place by place."""
    axis = site.attribute("axis", -1)
    if site.node.op_type != "TopK" or family(expected.dtype) != "int":
        return False
    if not _are_indices(site, expected) or not _is_any_order(site, expected, actual):
        return False
    scores = as_wide(site.data)
    return agree(*(np.take_along_axis(scores, each, axis) for each in (expected, actual)))


@once_per_search
def _remedies(case: Case) -> dict[Form, Remedy | None]:
    return {}


def _remedy(case: Case, rule: _Rule, site: Site) -> Remedy | None:
    """Return the one patch for all the places where a rule applies, if it settles this one."""
    known = _remedies(case)
    if rule.form not in known:
        known[rule.form] = attempt(lambda: _patch_of(case, rule, site))
    return known[rule.form]


def _patch_of(case: Case, rule: _Rule, own: Site) -> Remedy | None:
    found: dict[Finding, Replacement] = {}
    for finding in case.result.impacts:
        if _RULES.get(finding.region.node.op_type) is not rule:
            continue
        site = own if finding is case.finding else _open_site(case, finding)
        if site and (new := replacement(site, rule.form)):
            found[finding] = new
    if not _settles(case, rule, own, found[case.finding]):
        return None
    patch = Patch({each.node.path: each.edit for each in found.values()})
    return Remedy(
        f"{rule.form.words}{everywhere(len(found))}, for both sides", patch, is_for_both=True
    )


def _settles(case: Case, rule: _Rule, site: Site, new: Replacement) -> bool:
    """Tell whether both sides then give one result, which the spec allows for the old node."""
    name = case.region.value
    specimen = replace(Specimen.of(case.search, case.finding), outputs=[name])
    patched = specimen.edited({new.node: new.edit})
    return patched.agrees and rule.allows(site, site.values[name], patched.expected[0])
