"""`tie`: a ranking op picks among equal or nearly equal values, and either pick is right."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from divergence.backends.backend import run_model, try_loading
from divergence.causes.case import Case
from divergence.causes.cause import Diagnosis, Need, Remedy, cause
from divergence.causes.clauses import passed_on
from divergence.causes.messages import Evidence
from divergence.causes.numeric.stable_ranking import FIRST_OPSET, PATCHABLE, stable_ranking
from divergence.causes.remedies import keep_on_cpu
from divergence.numerics.compare import compare, is_close
from divergence.numerics.dtypes import Array, as_wide, family
from divergence.numerics.sets import unmatched_rows
from divergence.numerics.tolerances import tolerance_of
from divergence.numerics.values import scale_of
from divergence.program.op_types import RANKING
from divergence.program.program import Op
from divergence.report.text import listed
from divergence.rewriter.patch import Patch, apply
from divergence.search.finding import Finding, Kind, Region

_ADVICE = (
    "Break the tie in the model, for example by adding a small multiple of the index to the "
    "scores, or compare the results as a set."
)
_NEAR = 30  # tolerances that the ops before a ranking may have moved its scores by


@cause(Need(lambda case: _ranks(case.region), "no op ranks"), cheap=True)
def tie(case: Case) -> Diagnosis | None:
    expected = case.tensors.expected
    node = next(n for n in reversed(case.region.nodes) if n.op_type in RANKING)
    if case.local.difference.kind not in ("values", "shape"):
        return None
    if not isinstance(expected, np.ndarray) or family(expected.dtype) != "int":
        return None
    for ours, theirs, ordered, scores in _picked(case, node.op_type, node.inputs):
        exact = np.array_equal(ours, theirs, equal_nan=True)
        is_near = compare(ours, theirs).error <= _NEAR * tolerance_of(scores)
        if exact or (is_near and case.local.kind is Kind.AMPLIFIES):
            words = _words(case, ours, theirs, ordered, scores)
            tried = dict(_remedies(case, node))
            working = tuple(filter(None, reversed(tried.values())))  # the patch goes first
            unhelpful = f" Tried, and no help: {'; '.join(tried)}." if tried else ""
            return Diagnosis("tie", words, working, _ADVICE, node=node, if_unfixed=unhelpful)
    return None


def _remedies(case: Case, node: Op) -> Iterator[tuple[str, Remedy | None]]:
    """Try each remedy on the subject's scores; yield its name, and the remedy if it works."""
    if (graph := case.graph) is None or graph.backend.recorded:
        return
    name, node = case.region.value, graph.ops[node.index]
    for remedy in keep_on_cpu(case):
        result = case.run_on(graph.backend.switched("plain cpu"))
        yield "keeping it on the CPU", remedy if case.agrees(result) else None
    if node.op_type in PATCHABLE and graph.model.opset() >= FIRST_OPSET:
        feeds = case.feeds()
        edit, part = stable_ranking(node), graph.part(case.nodes, feeds, [name])
        at = graph.with_constants(case.nodes).index(node)
        patched = apply(part, [Patch({(at,): edit})])
        result = run_model(patched, try_loading(patched, graph.backend, part=True), feeds)[name]
        remedy = Remedy("rank equal scores by their position", Patch({node.path: edit}))
        yield "ranking equal scores by their position", remedy if case.agrees(result) else None


def _final_result(case: Case) -> Evidence | None:
    """Say whether the outputs that differ are only reordered."""
    run = case.result.run
    outputs = run.reference.outputs, run.candidate.outputs, run.agreement.accepted
    start = " Without TF32, the final result" if run.is_without_tf32 else " The final result"
    results = zip(run.output_names, *outputs, strict=True)
    differing = [(name, a, b) for name, a, b, ok in results if not ok and not is_close(a, b)]
    reordered, others = [], []
    for name, a, b in differing:
        counts = unmatched_rows(a, b)
        if counts and not counts[0]:
            reordered.append(repr(name))
        elif counts:
            others.append(f"{counts[0]} of {counts[1]} entries of {name!r} are on one side only")
        elif np.shape(a) != np.shape(b):
            others.append(f"{name!r} has another shape")
    # Beside a node that is wrong, another set need not be this tie's doing.
    if others and all(map(_may_be_tie, case.search.findings)):
        return Evidence(start + " is not the same set: {how}.", how=listed(others, 3))
    words = Evidence(
        start + ", {names}, is the same set in another order.", names=listed(reordered, 3)
    )
    return words if reordered and len(reordered) == len(differing) else None


def _ranks(region: Region) -> bool:
    return any(node.op_type in RANKING for node in region.nodes)


def _may_be_tie(finding: Finding) -> bool:
    return _ranks(finding.region) or finding.local.kind is Kind.AMPLIFIES


def _picked(
    case: Case, kind: str, inputs: tuple[str, ...]
) -> Iterator[tuple[Array, Array, bool, Array]]:
    """Yield the scores behind each side's indices, for every way to read those indices."""
    expected, actual = case.tensors.expected, case.tensors.actual
    if expected.shape != actual.shape:
        return
    suppresses = kind in ("NonMaxSuppression", "nms")
    name = inputs[1 if suppresses else 0]
    scores = case.baseline_value(name) if case.same_graph else case.subject_value(name)
    wide = as_wide(scores)
    same_set = sorted(expected.ravel().tolist()) == sorted(actual.ravel().tolist())
    if suppresses and expected.ndim == 2 and scores.ndim == 3:
        yield wide[tuple(expected.T)], wide[tuple(actual.T)], same_set, scores
    elif suppresses or scores.ndim == 1 or not expected.ndim:
        if max(expected.max(), actual.max()) < scores.size:
            yield wide.ravel()[expected], wide.ravel()[actual], same_set, scores
    else:
        for axis, ours, theirs in _along_axes(scores.shape, expected, actual):
            same_set = np.array_equal(np.sort(ours, axis), np.sort(theirs, axis))
            picked = partial(np.take_along_axis, wide, axis=axis)
            yield picked(ours), picked(theirs), same_set, scores


def _along_axes(shape: tuple[int, ...], *indices: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each axis that both sides' indices could run along, with that axis put back."""
    for axis in reversed(range(len(shape))):
        ours, theirs = (
            each if each.ndim == len(shape) else np.expand_dims(each, min(axis, each.ndim))
            for each in indices
        )
        fits = ours.shape[:axis] == shape[:axis] and ours.shape[axis + 1 :] == shape[axis + 1 :]
        if fits and max(ours.max(), theirs.max()) < shape[axis]:
            yield axis, ours, theirs


def _words(case: Case, ours: Array, theirs: Array, same_set: bool, scores: Array) -> Evidence:
    differs = (case.tensors.expected != case.tensors.actual).reshape(ours.size, -1).any(axis=1)
    margin = float(np.nan_to_num(np.abs(ours - theirs)).max())
    near = "at most {margin:.1e} apart (near {score:show}; typical size {scale:.2g})"
    tied = f"{near}, which is rounding" if margin else "exactly equal (such as {score:show})"
    picks = "the same items in another order" if same_set else "other items with those scores"
    template = f"The scores that the sides rank differently are {tied}. It picks {picks}."
    figures = {"margin": margin, "score": ours.ravel()[differs.argmax()], "scale": scale_of(scores)}
    return Evidence(
        template + "{after}{end}", after=passed_on(case), end=_final_result(case), **figures
    )
