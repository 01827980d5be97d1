"""The remedies for a located fault whose cause has none that works.

Between two files the right nodes are in the baseline, so they take the place of the subject's. A
module's ops that the graph lacks are exported, to the same end. On a provider, the node can be kept
on the CPU.
"""

from dataclasses import replace

import numpy as np

from divergence.causes.case import Case, torch_ops_of
from divergence.causes.cause import Diagnosis, Remedy
from divergence.causes.messages import Wording, call_name
from divergence.causes.remedies import keep_on_cpu
from divergence.graph.load import load_model
from divergence.graph.model import Model
from divergence.numerics.fingerprint import Fingerprint
from divergence.program.program import Op, boundary, results_of
from divergence.report.text import listed
from divergence.rewriter.extract import extract
from divergence.rewriter.graft import Conversion, graft
from divergence.rewriter.patch import Patch
from divergence.safety import attempt
from divergence.search.finding import Finding
from divergence.search.state import Search

# With these, neither side's nodes are wrong, or the file does not load for another reason.
_NOT_THE_NODES = ("tie", "amplified", "precision", "non-finite", "nondeterministic", "stored-type")


def last_resort(case: Case, diagnosis: Diagnosis) -> Remedy | None:
    if case.stage == "provider" and diagnosis.cause == "unknown":
        return next(iter(keep_on_cpu(case)), None)
    if case.stage == "export" and diagnosis.holds_for_any_input:
        return attempt(lambda: _baselines_region(case))
    are_two_files = case.graph and case.baseline.can_be_cut and not case.same_graph
    if not are_two_files or diagnosis.cause in _NOT_THE_NODES or diagnosis.blames_baseline:
        return None
    return attempt(lambda: _baselines_region(case))


def _baselines_region(case: Case) -> Remedy:
    search, finding = _outermost(case)
    results = {each.region.value: each.region.target for each in (finding, *finding.repeats)}
    patch, op_types = _grafted(search, results)
    if finding.local.changes_form:
        patch = replace(patch, infers_types=True)
    if search.baseline.has_calls:
        gist = "put in new nodes for those lines"
        description = f"put in new nodes for {listed(op_types, 5)}, which we exported on their own"
        return Remedy(description, patch, gist=gist, may_hold_sizes=True)
    baseline = Wording(case.result.stage).baseline
    gist = f"use {baseline}'s own nodes there"
    if not op_types:
        return Remedy(gist, patch, gist=gist)
    return Remedy(f"use {baseline}'s own {listed(op_types, 5)} there", patch, gist=gist)


def _outermost(case: Case) -> tuple[Search, Finding]:
    """Return the finding in the main graph. A subgraph is replaced whole, with its outer node."""
    outer, path = case.search.outer, case.region.node.path[:1]
    for finding in outer.findings if outer else ():
        if outer and any(node.path == path for node in finding.region.nodes):
            return outer, finding
    return case.search, case.finding


def _grafted(search: Search, results: dict[str, str]) -> tuple[Patch, list[str]]:
    """Return the patch that computes these values as the baseline does, and the ops it adds."""
    baseline, subject = search.baseline, search.graphs[1]
    partners = _partners(search, results)
    needed = [target for target in results.values() if target not in partners]
    ops = baseline.ancestors(needed, stop=partners.__contains__)
    read = list(dict.fromkeys([*boundary(ops), *results.values()]))
    made = set(results_of(ops))
    fed = [name for name in read if name in partners and name not in made]
    stored = [name for name in read if name not in partners and name not in made]
    cut = _exported if baseline.has_calls else _extracted
    part = cut(search, ops, fed, stored, list(dict.fromkeys(results.values())))
    inputs = {n: _conversion(search, partners[n], n, to_baseline=True) for n in fed}
    outputs = {n: _conversion(search, n, t, to_baseline=False) for n, t in results.items()}
    names = list(map(call_name, baseline.working(ops)))
    if baseline.has_calls:  # one call may be several ops
        names = list(dict.fromkeys(names))
    return graft(subject.model, part, inputs, outputs), names


def _extracted(
    search: Search, ops: list[Op], fed: list[str], stored: list[str], outputs: list[str]
) -> Model:
    baseline = search.graphs[0]
    nodes = [baseline.ops[op.index].proto for op in ops]
    inputs = {name: _stand_in(baseline.fingerprints.get(name)) for name in fed}
    return extract(baseline.model, nodes, inputs, outputs, filter(baseline.model.is_stored, stored))


def _exported(
    search: Search, ops: list[Op], fed: list[str], stored: list[str], outputs: list[str]
) -> Model:
    from divergence.pytorch.export.region import export_ops

    weights = {name: search.baseline.stored(name) for name in stored}
    opset, inputs = search.graphs[1].model.opset(), search.values.many(fed)
    return load_model(
        export_ops(torch_ops_of(search.baseline, ops), inputs, weights, outputs, opset)
    )


def _partners(search: Search, results: dict[str, str]) -> dict[str, str]:
    """Return the subject's value for each baseline value that the new nodes may start from."""
    baseline, subject = search.baseline, search.graphs[1]
    later = {name for op in subject.descendants(results) for name in op.outputs}.union(results)
    found: dict[str, str] = {}
    for name, target in search.pairs_in_shape().items():
        is_data = name in subject.input_dependent and target in baseline.input_dependent
        is_scaled = baseline.can_be_cut and search.graphs[0].scaling(target) is not None
        has_same_form = (subject.scaling(name) is not None) == is_scaled
        if is_data and has_same_form and name not in later:
            found.setdefault(target, name)
    for name, pair in search.pairs.items():
        if name in subject.feeds:
            found.setdefault(pair.target, name)
    return found


def _conversion(search: Search, name: str, target: str, *, to_baseline: bool) -> Conversion:
    """Return the source of a value that enters or leaves the graft, and how to convert it."""
    pair, theirs = search.pairs[name], search.baseline.fingerprints.get(target)
    source = name if to_baseline else target
    if theirs is None or pair.dtype is None:
        return Conversion(source)
    dtype = theirs.dtype if to_baseline else pair.dtype
    keeps_old_shape = not to_baseline and pair.shape != theirs.shape
    return Conversion(source, dtype if pair.dtype != theirs.dtype else None, keeps_old_shape)


def _stand_in(found: Fingerprint | None) -> object:
    """Return an array with a value's shape and type, which takes no memory."""
    return np.broadcast_to(np.zeros((), found.dtype), found.shape) if found else None
