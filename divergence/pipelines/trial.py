"""One sample, run through both programs as they are."""

from functools import cached_property
from typing import Any

from divergence.errors import DivergenceError
from divergence.pipelines.calls import Run, describe_calls
from divergence.pipelines.pair import Pair
from divergence.pipelines.pairing import Pairing, pair_calls
from divergence.pipelines.results import Judge
from divergence.pipelines.run import Program
from divergence.pipelines.wanted import differing_inputs, wanted_inputs

NOT_PAIRED = (
    "The calls could not be paired: the programs use other models, or divide the input "
    "differently. Have the reference call the very modules that were exported, on like batches."
)
_OPENINGS = 2  # levels of modules that are looked into


class Trial:
    """The runs of both programs on one sample, and their outcome.

    An error in a program's own code is raised. One from a model of the candidate is a finding.
    """

    def __init__(
        self, programs: tuple[Program, Program], sample: Any, index: int, judge: Judge
    ) -> None:
        self.programs, self.sample, self.index, self.judge = programs, sample, index, judge
        self.runs: list[Run] = []
        for at, program in enumerate(programs):
            self.runs.append(_checked(program.run(sample), may_fail=bool(at)))
        if all(run.parts and all(each is None for each in run.parts.values()) for run in self.runs):
            raise DivergenceError("Both programs return None. Return the result to be compared.")
        self.outcome = judge.compare(self.runs[0].parts, self.runs[1].result)

    @cached_property
    def pairing(self) -> Pairing:
        return pair_calls(*self.runs)

    def take(self, at: int, run: Run) -> None:
        """Replace the run of the side at position `at`, and forget the pairing."""
        self.runs[at] = _checked(run, may_fail=bool(at))
        vars(self).pop("pairing", None)

    def open_modules(self) -> None:
        """Look inside a side's modules, if the other side calls their parts one by one."""
        for at, program in enumerate(self.programs):
            if not self._may_wrap_its_partners(at):
                continue
            had_strays = any(self.pairing.strays(self.runs[1]))
            runs, opened = list(self.runs), set(program.habits.opened)
            for _ in range(_OPENINGS):
                program.habits.opened |= _unconfirmed_modules(pair_calls(*runs), runs[at], at)
                runs[at] = program.run(self.sample)
                pairing = pair_calls(*runs)
                is_better = had_strays or all(map(_is_confirmed, _first_pairs(pairing)))
                if pairing.pairs and is_better and not any(pairing.strays(runs[1])):
                    self.take(at, runs[at])
                    return
            program.habits.opened = opened

    def _may_wrap_its_partners(self, at: int) -> bool:
        modules = _unconfirmed_modules(self.pairing, self.runs[at], at)
        if not modules or not self.runs[1 - at].calls:
            return False
        from divergence.pytorch.calls import has_one_part

        if self.pairing.strays(self.runs[1])[1 - at]:
            return True
        confirmed = {each.models[at] for each in _first_pairs(self.pairing) if _is_confirmed(each)}
        return any(has_one_part(each.target) for each in modules - confirmed)

    def why_not_paired(self) -> str:
        """Say why the calls cannot be compared; "" if they can."""
        for program, run in zip(self.programs, self.runs, strict=True):
            if not run.calls:
                return self.both_lists(_no_model(program, run))
        return "" if self.pairing.pairs else self.both_lists(NOT_PAIRED)

    def both_lists(self, start: str) -> str:
        ours, theirs = (describe_calls(run.model_calls) for run in self.runs)
        return f"{start} The reference's calls: {ours}. The candidate's: {theirs}."


def _checked(run: Run, *, may_fail: bool) -> Run:
    is_finding = may_fail and any(call.error for call in run.calls[-1:])
    if run.error and not is_finding:
        raise run.error
    return run


def _no_model(program: Program, run: Run) -> str:
    if run.left_out:
        return f"No call of {program.label} could be kept."
    words = (
        f"{program.label} calls no model that can be seen: no nn.Module and no InferenceSession in "
        "this process."
    )
    if run.in_other_threads:
        words += (
            " Other threads did meanwhile, and count only if the program starts them, or reaches "
            "them through a ThreadPoolExecutor, a queue.Queue or asyncio."
        )
    return words


def _first_pairs(pairing: Pairing) -> list[Pair]:
    return [each for each in pairing.pairs if each.previous is None]


def _is_confirmed(pair: Pair) -> bool:
    """Tell whether two calls show that they belong together: their inputs or outputs agree."""
    return pair.gap.may_be_rounding or not differing_inputs(
        pair, wanted_inputs(pair, may_guess=False)
    )


def _unconfirmed_modules(pairing: Pairing, run: Run, side: int) -> set[Any]:
    """Return a side's modules, except those whose outputs agree with a partner's."""
    agreeing = {each.models[side] for each in _first_pairs(pairing) if each.gap.may_be_rounding}
    return {call.model for call in run.model_calls if not call.model.is_session} - agreeing
