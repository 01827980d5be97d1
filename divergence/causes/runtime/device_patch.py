"""Looks for another way to write a node, which a provider computes as the baseline does.

The first that cures the cut-out node becomes a remedy for all the places with that fault.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from divergence import budgets
from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import Remedy
from divergence.causes.messages import everywhere
from divergence.causes.runtime.patch_trial import Outcome, cut_out, try_patch, working_nodes
from divergence.causes.runtime.sites import site_of
from divergence.graph.dataflow import subgraphs
from divergence.numerics.tolerances import is_narrow
from divergence.program.op_types import sums_its_input
from divergence.program.program import Op
from divergence.report.text import counted
from divergence.rewriter.equivalents.catalogue import FORMS
from divergence.rewriter.equivalents.site import Form, Replacement, Site, replacement
from divergence.rewriter.equivalents.widening import IN_FLOAT32, run_in_float32
from divergence.rewriter.patch import Patch
from divergence.safety import attempt
from divergence.search.finding import Finding, Kind
from divergence.search.specimen import Specimen
from divergence.search.state import Search


class Patching(NamedTuple):
    """A patch that cured the nodes alone, if any did, and what to say if none becomes a fix."""

    remedies: tuple[Remedy, ...]
    otherwise: str


class _Proposal(NamedTuple):
    words: str
    replacements: Sequence[Replacement]
    form: Form | None  # if it is one node's, and so may suit others


def device_patch(case: Case) -> Patching:
    """Return the patch for a finding: that of an earlier one with the same fault, or its own."""
    known = _known(case)
    if case.finding not in known and case.is_leading:
        known.update(
            attempt(lambda: _search(case)) or {case.finding: no_patch("the search failed")}
        )
    return known.get(case.finding) or no_patch("only the leading suspects are tried")


def as_remedy(search: Search, words: str, replacements: Sequence[Replacement]) -> Remedy:
    """Return the remedy that makes these replacements, and keeps their work on the device."""
    patch = Patch({each.node.path: each.edit for each in replacements})
    return Remedy(words, patch, on_device=frozenset(working_nodes(search, replacements)))


@once_per_search
def _known(case: Case) -> dict[Finding, Patching]:
    return {}


def no_patch(reason: str) -> Patching:
    return Patching((), f" No patch was found: {reason}.")


def _search(case: Case) -> dict[Finding, Patching]:
    specimen = cut_out(case)
    most = budgets.PATCHES if specimen.is_cheap else budgets.COSTLY_PATCHES
    proposals = list(islice(_proposals(case, specimen), most))
    outcomes: list[tuple[str, Outcome]] = []
    if proposals and specimen.is_cheap and not specimen.shows_fault:
        return {case.finding: no_patch("it does not show in these nodes alone")}
    for proposal in proposals:
        outcome = try_patch(case, specimen, proposal.replacements)
        if outcome is Outcome.CURES:
            return _for_all_places(case, proposal)
        if outcome is not Outcome.CANNOT_RUN:  # the baseline has no kernel for it
            outcomes.append((proposal.words, outcome))
    return {case.finding: no_patch(_why_none(outcomes))}


def _why_none(outcomes: list[tuple[str, Outcome]]) -> str:
    if not outcomes:
        return "no other way to write it is known"
    if len(outcomes) == 1:
        return f"the one other way to write it ({outcomes[0][0]}) {outcomes[0][1].value}"
    counts = Counter(outcome.value for _, outcome in outcomes)
    results = " and ".join(f"{count} {words}" for words, count in counts.items())
    return f"of {len(outcomes)} other ways to write it, {results}"


def _proposals(case: Case, specimen: Specimen) -> Iterator[_Proposal]:
    """Yield the whole run in float32 if it has several nodes, and then each node's forms."""
    search, lead = case.search, case.region.node
    nodes = sorted(specimen.nodes, key=lambda node: node is not lead)[: budgets.LAST_OPS]
    sites = list(filter(None, (site_of(search, node, specimen.feeds) for node in nodes)))
    types = {name: value.dtype for site in sites for name, value in site.values.items()}
    narrow = next(filter(is_narrow, types.values()), None)
    if narrow is not None and len(sites) == len(specimen.nodes) > 1:
        run = sorted((site.node for site in sites), key=lambda node: node.index)
        words = f"compute these {len(run)} nodes in float32, between Casts"
        yield _Proposal(words, run_in_float32(run, types, narrow, sites[0].opset), None)
    for site in sites:
        for form in FORMS:
            if found := attempt(partial(replacement, site, form)):
                where = "" if len(nodes) == 1 else f"for {site.node.op_type} {site.node.label!r}, "
                yield _Proposal(where + form.words, [found], form if len(nodes) == 1 else None)


def _for_all_places(case: Case, proposal: _Proposal) -> dict[Finding, Patching]:
    findings = {case.finding: proposal.replacements}
    if proposal.form:
        findings |= _alike_findings(case, proposal.form)
    by_node: dict[Op, Replacement] = {each.node: each for its in findings.values() for each in its}
    if proposal.form is IN_FLOAT32 and sums_its_input(case.region.node.op_type):
        by_node = _all_narrow_sums(case) | by_node
    words = proposal.words
    if proposal.form:
        words += everywhere(len({each.path for each in by_node})) + _in_other_branches(case)
    remedy = as_remedy(case.search, words, list(by_node.values()))
    otherwise = (
        f" Cut out, it is cured if you {proposal.words}. That could not be confirmed in the whole "
        "model."
    )
    return dict.fromkeys(findings, Patching((remedy,), otherwise))


def _in_other_branches(case: Case) -> str:
    """Say so if the file has this op in a body that was not searched, and so is not patched."""
    graph, op_type = case.search.graphs[1], case.region.node.op_type
    searched = {op.path for op in graph.ops}
    pending, count = [(node.path, node.proto) for node in graph.model.nodes], 0
    for path, node in pending:
        count += node.op_type == op_type and path not in searched
        for key, body in subgraphs(node):
            pending += [((*path, key, at), inner) for at, inner in enumerate(body.node)]
    return f" (not the {counted(count, op_type)} in other branches or loops)" if count else ""


def _alike_findings(case: Case, form: Form) -> dict[Finding, Sequence[Replacement]]:
    """Return the other findings of this op that a form cures. The first few are run to see that."""
    search, found = case.search, dict[Finding, Sequence[Replacement]]()
    trials = 0 if case.graph_backend.compiles else budgets.LEADING_FINDINGS
    for finding in case.result.impacts:
        is_alike = finding.region.node.op_type == case.region.node.op_type
        is_open = finding is not case.finding and finding not in _known(case)
        if not (is_alike and is_open and finding.local.kind is Kind.WRONG):
            continue
        other = Case(case.result, finding)
        specimen = cut_out(other) if trials > 0 else Specimen.of(search, finding)
        site = site_of(search, finding.region.node, specimen.feeds)
        new = attempt(partial(replacement, site, form)) if site else None
        if new is None or len(specimen.nodes) > 1:
            continue
        trials -= 1
        if trials < 0 or try_patch(other, specimen, [new]) is Outcome.CURES:
            found[finding] = [new]
    return found


def _all_narrow_sums(case: Case) -> dict[Op, Replacement]:
    """Return a float32 replacement for every node of the suspect's type.

    One whose sum fits on this input may overflow on the next.
    """
    graph, op_type = case.subject, case.region.node.op_type
    nodes = [node for node in graph.working(graph.live) if node.op_type == op_type]
    sites: Iterator[Site] = filter(None, (site_of(case.search, node, {}) for node in nodes))
    widened = (replacement(site, IN_FLOAT32) for site in sites)
    return {each.node: each for each in widened if each}
