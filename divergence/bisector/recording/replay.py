"""The search in a recording: each stretch between recorded values is replayed on those values."""

from dataclasses import replace
from typing import Any

from divergence.backends.recording.values import Recorded
from divergence.dialect import option, remote_side
from divergence.numerics.compare import Failure
from divergence.program.evaluator import Evaluator
from divergence.program.program import Op, boundary
from divergence.progress import tracker, within_time
from divergence.rewriter.promote import how_to_promote
from divergence.search.drift import Drift
from divergence.search.finding import Finding, Pair, Region, Tensors
from divergence.search.impact import measure_impacts
from divergence.search.local_error import is_fault, measure_region
from divergence.search.overflow import add_overflows
from divergence.search.stage_result import StageResult
from divergence.search.state import Search


def _hidden_fusion_note() -> str:
    return (
        "The outputs were right once the inner values were exposed, so a fusion is at fault. "
        f"Record only a few with {option('values')}, or search that side through {remote_side()}."
    )


class _RecordedSearch(Search):
    """A search whose subject cannot be run, so that its values are read from a recording."""

    recorded: Recorded

    def run_region(self, region: Region, walked: Evaluator | None = None) -> Tensors:
        names = [
            n
            for n in boundary(region.ops)
            if n in self.baseline.producer or n in self.baseline.feeds
        ]
        ours = self.values.many([*names, region.value])
        inputs = {n: self.recorded.as_input(n, ours[n]) if self.has(n) else ours[n] for n in names}
        actual = self.recorded.read(region.value, ours[region.value])
        expected = self.baseline.result(region.ops, inputs, region.value)
        return Tensors(inputs, inputs, expected, actual)

    def recorded_result(self, finding: Finding) -> Any:
        """Return what was recorded for a finding's value, or None if nothing was."""
        name = finding.region.value
        return self.recorded.read(name, self.values.get(name)) if self.has(name) else None

    def has(self, name: str) -> bool:
        return name in self.recorded and (
            name in self.baseline.producer or name in self.baseline.feeds
        )


def search_recording(result: StageResult, recorded: Recorded) -> StageResult:
    baseline, subject = (each.bare_program() for each in result.stage.graphs)
    result = replace(result, tolerance=subject.coarsest())
    search = _RecordedSearch(baseline, subject, result.agreement, result.tolerance)
    search.recorded = recorded
    made = [name for op in baseline.live for name in op.outputs if name in recorded]
    search.pairs = {name: Pair(name) for name in [*baseline.feeds, *made]}
    search.matched = set(search.pairs)
    nodes = baseline.working(baseline.live)
    if set(made) <= set(baseline.outputs) and len(nodes) > len(made):
        return _outputs_alone(result, search, nodes)
    with within_time("replaying the recording"):
        _replay(search, made)
        add_overflows(result, search, search.recorded_result)
        measure_impacts(search)
    notes = [_hidden_fusion_note()] if _hides(result, search) else []
    return result.noting(*notes, search=search)


def _outputs_alone(result: StageResult, search: Search, nodes: list[Op]) -> StageResult:
    """Handle a recording with no inner values: no node is checked, but rounding can be measured."""
    search.unchecked = dict.fromkeys(nodes, "no value inside the model was recorded")
    advice = f"The recording has only outputs, so no node can be named. {how_to_promote(nodes)}"
    if result.is_within_rounding:
        return replace(result, search=search, notes_if_unexplained=(advice,))
    return result.noting(advice, search=search)


def _replay(search: _RecordedSearch, names: list[str]) -> None:
    drift = Drift(search)
    search.skip_unused()
    tracker().begin("Replaying the recording", len(names))
    for done, name in enumerate(names):
        tracker().reach(done)
        region = search.region(name, name)
        tensors, node = search.run_region(region), search.subject.producer[name]
        if isinstance(tensors.expected, Failure):
            reason = (
                f"the reference cannot run it on the recorded inputs: {tensors.expected.message}"
            )
            search.unchecked.update(dict.fromkeys(region.nodes, reason))
            continue
        finding = measure_region(search, region, tensors, adds_up=True)
        clean = search.values.get(name)
        search.local_errors[node] = error = finding.local.difference.error
        search.accumulated[node] = drift.note(name, clean, tensors.actual)
        search.compared.update(region.nodes)
        if is_fault(search, finding.local):
            search.add(finding)
        # Recorded values cannot be corrected, so all that follows a finding has drifted far.
        elif not search.findings and drift.of([name]) > finding.local.tolerance:
            jump = drift.jump(region, tensors.subject_inputs, clean, tensors.actual, error)
            if jump:
                search.add(jump)


def _hides(result: StageResult, search: _RecordedSearch) -> bool:
    """Tell whether the outputs are wrong only in the run that exposed no inner values."""
    recorded = search.recorded
    if not recorded.untouched or result.is_within_rounding or result.is_explained_by(search):
        return False
    exposed = result.against_baseline([recorded.read(name) for name in search.baseline.outputs])
    return exposed.is_within_rounding(result.tolerance)
