"""Turns one stage's findings into suspects."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from divergence.assemble.environment import versions
from divergence.backends.ort.worker.pool import workers
from divergence.causes.cause import Diagnosis
from divergence.causes.messages import Evidence, Wording, call_name, observation, sentence
from divergence.causes.registry import Diagnoses
from divergence.causes.verify_fixes import Fixes
from divergence.errors import OutOfTime
from divergence.graph.dataflow import Node
from divergence.numerics.picture import Picture, is_colour_image, picture
from divergence.program.program import Op, boundary, in_order
from divergence.report.data import Suspect, Values
from divergence.reproducer.minimize import save_reproducer
from divergence.safety import public_call
from divergence.search.finding import Finding, Region, Tensors
from divergence.search.locations import place_of_node, unrecorded_inputs
from divergence.search.stage_result import StageResult
from divergence.search.state import Search

_WIDE = 4  # torch calls in a region, past which naming one node would be a guess
_PICTURES = 20  # each may cost a run of its region, and a few kilobytes of report


@dataclass(frozen=True)
class _Handle:
    """What lets a Suspect run its region again."""

    result: StageResult
    search: Search
    finding: Finding

    def values(self) -> Values:
        with public_call(), workers():
            tensors = self.search.tensors(self.finding)
        self.search.release()
        raw, name = self.search.subject.raw, self.finding.region.value
        inputs = {each: raw(each, value) for each, value in tensors.subject_inputs.items()}
        results = raw(name, tensors.expected), raw(name, tensors.actual)
        return Values(inputs, *(results[::-1] if self.result.stage.flipped else results))

    def save_reproducer(self, folder: Path) -> Path:
        try:
            with public_call(), workers():
                passes = self.result.passes.get(self.finding.region, ())
                libraries = versions([self.result.stage.subject])
                return save_reproducer(self.search, self.finding, passes, folder, libraries)
        finally:
            self.search.release()


def suspects(
    result: StageResult, diagnoses: Diagnoses, fixes: Fixes, shares: dict[Finding, float]
) -> dict[Finding, Suspect]:
    search = result.search
    assert search is not None
    pictured = set(sorted(result.impacts, key=lambda each: -shares[each])[:_PICTURES])
    found = {}
    for each in result.impacts:
        handle = _Handle(result, search, each)
        found[each] = _suspect(
            handle, diagnoses[each.region], fixes, shares[each], each in pictured
        )
    search.release()
    return found


def unmapped_nodes(search: Search, diagnoses: Diagnoses) -> list[Op]:
    """Return the nodes of the faulty regions that are too wide to name one node in."""
    found = []
    for finding in search.findings:
        if _is_unmapped(search, finding.region, diagnoses[finding.region]):
            found += _group(search, finding.region, finding.region.node)
    return found


def _suspect(
    handle: _Handle, diagnosis: Diagnosis, fixes: Fixes, share: float, pictured: bool
) -> Suspect:
    result, search, finding = handle.result, handle.search, handle.finding
    region, impact = finding.region, result.impacts[finding]
    node = diagnosis.node or region.node
    if region.missing and region.op and search.subject.has_calls:
        node = region.op
    place = place_of_node(search, region, node)
    if diagnosis.place and not (region.op and search.baseline.is_opaque(region.op)):
        place = diagnosis.place
    group = in_order({*_group(search, region, node), *diagnosis.beside})
    evidence = diagnosis.evidence
    if _is_unmapped(search, region, diagnosis):
        template = (
            "The fault is somewhere in these {count} nodes, which could not be told apart. {rest}"
        )
        evidence = Evidence(template, count=len(group), rest=evidence)
    explanation = Wording(result.stage).render(evidence)
    fix = fixes.checked.get(region)
    if region in fixes.tried and not (fix and fix.is_patch):
        explanation += diagnosis.if_unpatched
    if fix is None and region in fixes.refuted:
        explanation += _refutation(diagnosis)
    elif fix is None:
        were_tried = not diagnosis.remedies or region in fixes.unhelpful
        if were_tried and impact.matters and not result.agreement.agrees:
            explanation += diagnosis.if_unfixed
        explanation += _advice(diagnosis)
    # A patch mends this file. The advice mends the next export too.
    mends_the_module = any(each.change for each in diagnosis.remedies)
    is_only_a_patch = fix and fix.is_patch and not mends_the_module
    lasting = diagnosis.advice if is_only_a_patch and result.stage.kind == "export" else ""
    if diagnosis.also_try:
        explanation += f" Worth trying (unchecked): {diagnosis.also_try}"
    elif lasting:
        explanation += f" For the next export (unchecked): {lasting}"
    computing = search.subject.computing(group)
    is_inner = (
        any(op is not node and op.index < node.index for op in computing) and not diagnosis.node
    )
    tensors = None
    with suppress(OutOfTime):
        tensors = search.tensors(finding) if pictured else None
    return Suspect(
        node=node.name if isinstance(node, Node) else None,
        op_type=node.op_type if isinstance(node, Node) else call_name(node),
        path=node.path,
        nodes=tuple(each.name for each in group if isinstance(each, Node)),
        module=place.module,
        source=place.source,
        stage="post-export" if _was_added_later(result, region, node) else result.kind,
        cause=diagnosis.cause,
        explanation=explanation,
        error=finding.local.difference.error,
        impact=share,
        optimizers=result.passes.get(region, ()),
        fix=fix,
        estimated=impact.estimated,
        context=node.context,
        observation=observation(finding, computing if is_inner else (), _doubt(search, region)),
        picture=_picture(tensors, is_flipped=result.stage.flipped) if tensors else None,
        remedy=_gist(diagnosis),
        _live=handle,
    )


def _picture(tensors: Tensors, *, is_flipped: bool) -> Picture | None:
    """Return where a result differs, with both sides' if it may be a colour image."""
    expected, actual = tensors.expected, tensors.actual
    found = picture(expected, actual)
    if found is None or not is_colour_image(expected):
        return found
    from divergence.processing.pictures.thumbnails import thumbnails

    images = thumbnails(expected, actual)
    return replace(found, images=images[::-1] if is_flipped else images)


def _doubt(search: Search, region: Region) -> str:
    if unrecorded_inputs(search, region):
        return "It was replayed on your own inputs"
    return "" if _same_inputs(search, region) else "The values before it are right"


def _same_inputs(search: Search, region: Region) -> bool:
    """Tell whether the nodes start from the very values that the baseline's ops start from."""
    baseline, pairs = search.baseline, search.pairs
    ours = (pairs[name].target for name in boundary(region.nodes) if name in pairs)
    read, needed = (
        set(map(baseline.origin, baseline.input_dependent.intersection(names)))
        for names in (ours, boundary(region.ops))
    )
    return not region.missing and (read == needed or bool(region.extra) or search.reduced_precision)


def _was_added_later(result: StageResult, region: Region, node: Op) -> bool:
    """No exporter writes the runtime's own ops, or signs a file as its quantiser does."""
    model = result.stage.subject.model
    if result.stage.kind != "export" or model is None or not isinstance(node, Node):
        return False
    return node.proto.domain.startswith("com.microsoft") or (
        region.is_quantised and model.skeleton.producer_name == "onnx.quantize"
    )


def _gist(diagnosis: Diagnosis) -> str:
    return next((each.gist or each.description for each in diagnosis.remedies), diagnosis.advice)


def _refutation(diagnosis: Diagnosis) -> str:
    if not diagnosis.remedies:  # only the last resort was tried
        return _advice(diagnosis)
    tried = diagnosis.remedies[0].description
    return f" Tried: {tried}. That helps this sample, but not all the others, so it is no fix."


def _advice(diagnosis: Diagnosis) -> str:
    advice = diagnosis.advice
    if not advice and diagnosis.remedies:
        advice = f"{sentence(diagnosis.remedies[0].description)}."
    return advice and f" Unchecked advice: {advice}"


def _group(search: Search, region: Region, node: Op) -> list[Op]:
    """Leave out constants, shape arithmetic, and reshapes that only lead into the region."""
    program = search.subject
    group = [each for each in region.nodes if each is node or program.depends_on_input(each)]
    while len(group) > 1 and group[0] is not node and program.is_alias(group[0]):
        if any(op.op_type == "Transpose" for op in program.consumers[group[0].outputs[0]]):
            break  # its shape decides where the elements go
        del group[0]
    if node in group:
        return group
    # An op is missing between a node and its reader, and either could have held it.
    readers = [each for each in group if region.missing and program.depends_on_input(each)]
    return in_order({node, *readers[:1], *program.working(readers)[:1]})


def _is_unmapped(search: Search, region: Region, diagnosis: Diagnosis) -> bool:
    """Tell whether a region spans many calls, and no cause has picked a node out of it."""
    if diagnosis.cause != "unknown" or len(_group(search, region, region.node)) < 2:
        return False
    return len({op.call or op for op in search.baseline.computing(region.ops)}) >= _WIDE
