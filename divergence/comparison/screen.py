"""Runs both sides unmodified on every sample, and compares their outputs.

Only these runs give the outputs that the user would see.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from divergence import budgets
from divergence.comparison.agreement import ALL_NAN, Acceptance, Agreement
from divergence.comparison.capture import Calls
from divergence.comparison.float64 import may_lose_float64
from divergence.comparison.pairing.binder import Binder, TwoGraphs, TwoModules
from divergence.comparison.pairing.binding import Binding
from divergence.comparison.pairing.export_binder import ModuleAndGraph
from divergence.comparison.pairing.masks import Where, by_position, read_where
from divergence.comparison.pairing.output_pairing import OutputPairing, Selection
from divergence.comparison.pairing.proof import Proof
from divergence.comparison.pairing.trimming import without_trimming
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.side_runs import Side, SideRuns
from divergence.comparison.variants import Variant
from divergence.errors import DivergenceError, LoadError, MachineError
from divergence.numerics.compare import Failure
from divergence.numerics.dtypes import Array
from divergence.numerics.tolerances import TF32_TOLERANCE
from divergence.progress import log, tracker
from divergence.random_state import same_random_state
from divergence.report.text import counted, listed
from divergence.safety import attempt, users_code

_ALL_NAN = "An output of the reference is all NaN, so agreeing on it shows little."
_LABEL = "The last item of each sample fits no input; it was taken as the label."


@dataclass(frozen=True)
class _Sample:
    """A sample in the form that each side takes.

    If `reference` is set, that side has run, and the candidate is waiting for the shared device.
    """

    index: int
    binding: Binding
    masks: Mapping[str, Array]
    acceptance: Acceptance
    notes: Sequence[str]
    as_given: Any = None
    reference: Variant | None = None

    @property
    def nbytes(self) -> int:
        return self.reference.nbytes if self.reference else 0


class Screen:
    """Runs samples on both sides, and pairs and compares their outputs.

    With `several`, the samples come from the user's iterable, and sessions stay loaded between
    them. With `explores`, sessions stay loaded afterwards too, for made-up inputs, until `release`
    is called. `left_out` says which of the user's samples were not run, if any.
    """

    def __init__(
        self,
        sides: tuple[Side, Side],
        acceptance: Acceptance,
        outputs: Selection = None,
        where: Where = None,
        *,
        several: bool = False,
        explores: bool = False,
        runs: SideRuns | None = None,
    ) -> None:
        self._sides, self._runs, self._several = sides, runs or SideRuns(sides), several
        self._explores, self._keeps = explores, several or explores
        self.acceptance, self._outputs, self._where = acceptance, OutputPairing(outputs), where
        self.left_out = ""
        self._start_pairing()

    @property
    def fallback(self) -> tuple[str, ...]:
        return self._runs.fallback

    @property
    def doubt(self) -> str:
        """Why the sides may not have had the same inputs; "" if it is proved that they had."""
        return self._proof.doubt

    @property
    def shares_device(self) -> bool:
        return self._runs.share_device

    def release(self) -> None:
        """Let go of the sessions. The next sample loads them again."""
        self._runs.close()
        self._runs.make_room()

    def run_all(self, samples: Iterable[Any]) -> Iterator[SampleRun]:
        """Yield each sample's run.

        A device holds one whole model at a time, so sessions that share one take turns, in rounds.
        """
        tracker().begin("Running both sides")
        if isinstance(samples, Calls) and samples.left_out:
            calls = counted(samples.left_out, "call")
            self.left_out = f"capture left out the last {calls}, since {samples._why_left_out}"
        held, size, count = list[SampleRun | _Sample](), 0, 0
        may_shuffle = self._several and not isinstance(samples, Sequence)
        # A DataLoader draws its seed from the user's random state.
        with same_random_state() if may_shuffle else nullcontext():
            for sample in from_user(samples):
                if count and tracker().is_out_of_time:
                    tracker().not_reached.append(f"the samples after the first {count}")
                    self.left_out = f"the time limit left out all samples after the first {count}"
                    break
                may_have_label = self._several and not isinstance(samples, Calls)
                held.append(self._start(count, sample, may_have_label))
                size, count = size + held[-1].nbytes, count + 1
                in_rounds = self._runs.share_device or any(self._runs.without_tf32)
                if size > budgets.ROUND_BYTES or not in_rounds:
                    yield from self._finish(held)
                    held, size = [], 0
        if not count:
            reason = f": {self.left_out}" if self.left_out else ""
            raise DivergenceError(f"samples= is empty{reason}. Give at least one sample.")
        yield from self._finish(held)
        if not self._explores:
            self._runs.close()

    def bind(self, sample: Any) -> Binding:
        """Return a made-up sample as each side takes it."""
        return self._binder.bind(sample, [])

    def run_side(self, at: int, binding: Binding, *, exact: bool) -> Variant:
        """Run one side on a made-up sample; if `exact`, with TF32 off."""
        return self._runs.run(at, binding.given[at], keep=True, exact=exact)

    def compare_made_up(
        self, binding: Binding, reference: Variant, candidate: Variant, masks: Mapping[str, Array]
    ) -> SampleRun:
        """Compare both sides' runs of a made-up sample.

        Only the user's tolerance applies: their metric and target are for their own samples.
        """
        acceptance = Acceptance(self.acceptance.rtol, self.acceptance.atol)
        return self._compare(_Sample(0, binding, masks, acceptance, ()), reference, candidate)

    def completed(self, run: SampleRun) -> SampleRun:
        """Prepare a made-up sample's run for a search: check its pairing, and run without TF32."""
        return self._finish([self._proof.check(run)])[0]

    def _start_pairing(self) -> None:
        self._binder = binder_for(*self._sides)
        self._proof = Proof(self._binder, self._rerun, self._is_near)

    def _finish(self, held: list[SampleRun | _Sample]) -> list[SampleRun]:
        """Run what is left of a round, each session on all of its samples in turn."""
        runs = [self._run(each) if isinstance(each, _Sample) else each for each in held]
        for at in (0, 1):
            for run in runs:
                self._runs.add_run_without_tf32(at, run.variants[at], self._keeps)
        return runs

    def _start(self, index: int, sample: Any, may_have_label: bool) -> SampleRun | _Sample:
        """Run a sample, if need be without its last item: a DataLoader yields [inputs, labels]."""
        masks, acceptance = read_where(self._where, sample), self.acceptance.with_sample(sample)
        is_needed = self._explores and callable(self._where)
        as_given = attempt(lambda: deepcopy(sample)) if is_needed else None
        run = partial(self._bind_and_run, index, masks, acceptance, as_given)
        try:
            return run(sample, [])
        except MachineError:
            raise
        except Exception:
            has_several_items = isinstance(sample, list | tuple) and len(sample) > 1
            if not (may_have_label and has_several_items):
                raise
            # If one side reads the last item, it is an input, and the other side's failure is real.
            if any(_reads_all(side, sample) for side in self._sides):
                raise
            if not index:
                self._start_pairing()
            found = attempt(lambda: run(tuple(sample[:-1]), [_LABEL]))
            if found is None:
                raise
            return found

    def _bind_and_run(
        self,
        index: int,
        masks: Mapping[str, Array],
        acceptance: Acceptance,
        as_given: Any,
        given: Any,
        notes: list[str],
    ) -> SampleRun | _Sample:
        with _naming_sample(index):
            binding = self._binder.bind(given, notes)
        if self._several:  # a loader may refill the buffer that it has just yielded
            binding = binding.copied()
        sample = _Sample(index, binding, masks, acceptance, notes, as_given)
        if self._runs.share_device:
            return replace(sample, reference=self._runs.run(0, binding.given[0], self._keeps))
        return self._run(sample)

    def _run(self, sample: _Sample) -> SampleRun:
        keep, given = self._keeps or bool(self._binder.rivals), sample.binding.given
        if sample.reference is None:
            reference, candidate = self._runs.run_both(given, keep)
        else:
            reference, candidate = sample.reference, self._runs.run(1, given[1], keep)
        if reference.failure and candidate.raised:  # one side raising is a finding
            raise _both_failed(reference.failure)
        run = self._proof.check(self._compare(sample, reference, candidate))
        if not (run.agreement.is_blank or reference.raised or candidate.raised):
            self._outputs.settle(*run.variants)
        log.debug("sample %d: the outputs' error is %.1e", run.index, run.agreement.error)
        return run

    def _compare(self, sample: _Sample, reference: Variant, candidate: Variant) -> SampleRun:
        notes = [*sample.notes, *self._runs.notes]
        caveats = self._outputs.pair(reference, candidate, notes)
        reference, candidate = _untrimmed(sample.binding, [reference, candidate], notes)
        acceptance = replace(
            sample.acceptance,
            masks=by_position(sample.masks, reference, candidate),
            names=(reference.names, candidate.names),
            holds_float64=may_lose_float64(reference, candidate),
        )
        agreement = Agreement(reference.outputs, candidate.outputs, acceptance)
        for side in self._sides:
            if not side.is_graph and side.state:
                caveats.append("a module keeps state between runs")
                notes.append(_state_note(side.state))
        if any(acceptance.shows_nothing(*each) == ALL_NAN for each in enumerate(reference.outputs)):
            notes.append(_ALL_NAN)
        run = SampleRun(reference, candidate, sample.binding, agreement, (*notes,), (*caveats,))
        return replace(run, index=sample.index, as_given=sample.as_given)

    def _rerun(self, run: SampleRun, binding: Binding) -> SampleRun:
        """Run a sample's graph again, under another pairing of its inputs."""
        variants, fed = list(run.variants), binding.fed
        variants[fed] = self._runs.run(fed, binding.given[fed], keep=True)
        variants[fed].names = run.variants[fed].names
        reference, candidate = variants
        agreement = Agreement(reference.outputs, candidate.outputs, run.acceptance)
        return replace(
            run, reference=reference, candidate=candidate, binding=binding, agreement=agreement
        )

    def _is_near(self, run: SampleRun) -> bool:
        """Tell whether the outputs are close enough to confirm the pairing, allowing for TF32."""
        seen = run.agreement
        if seen.acceptance.given:  # the user's tolerance may be tighter than rounding
            seen = Agreement(run.reference.outputs, run.candidate.outputs, run.acceptance.default)
        tolerance = TF32_TOLERANCE if any(self._runs.without_tf32) else 0.0
        return run.agreement.agrees or seen.is_within_rounding(tolerance, as_a_whole=True)


def binder_for(first: Side, second: Side) -> Binder:
    if first.is_graph:
        if second.is_graph:
            return TwoGraphs(first.model, second.model)
        return ModuleAndGraph(second, first.model, fed=0)
    if second.is_graph:
        return ModuleAndGraph(first, second.model, fed=1)
    return TwoModules(first, second)


@contextmanager
def _naming_sample(index: int) -> Iterator[None]:
    """Say which sample does not fit, unless it is the first."""
    try:
        yield
    except DivergenceError as error:
        if index:
            error.args = (f"In the sample at index {index}: {error}",)
        raise


def _untrimmed(binding: Binding, variants: list[Variant], notes: list[str]) -> list[Variant]:
    """Replace a module's run by one without an argument that only trims its outputs."""
    graph, module = variants[binding.fed], variants[1 - binding.fed]
    if module.is_graph or not graph.is_graph:
        return variants
    if found := without_trimming(module, graph, binding.pairing):
        name, variants[1 - binding.fed] = found
        notes.append(f"The argument {name!r} only trims an output, so the whole was compared.")
    return variants


def _reads_all(side: Side, sample: Sequence[Any]) -> bool:
    if side.is_graph:
        return len(side.model.inputs) == len(sample)
    return attempt(lambda: side.run(side.bind(sample, []))) is not None


def _both_failed(failure: Failure) -> DivergenceError:
    if failure.error is LoadError:
        advice = "Against a side that does load, the report would say more."
        return DivergenceError(f"Neither side loads: {failure.message.rstrip('.')}. {advice}")
    return DivergenceError(
        f"Both sides raised: {failure.message} Check the inputs' shapes and values."
    )


def _state_note(names: Sequence[str]) -> str:
    return (
        f"A module keeps state in {listed(list(map(repr, names)), 4)}: a second run in a row gives "
        "other outputs. Every run here started from the state that it has now. A graph keeps none, "
        "so pass that state in and out as tensors."
    )


def from_user(samples: Iterable[Any]) -> Iterator[Any]:
    with users_code():
        yield from samples
