"""A fault in a program's own code: in what it feeds a model, or in what it makes of the outputs."""

from dataclasses import dataclass

from divergence.assemble.inputs import values_suspect
from divergence.numerics.dtypes import Array, is_float
from divergence.pipelines.pair import Pair
from divergence.processing.words import Named
from divergence.program.program import Source
from divergence.report.data import CauseName, StageName, Suspect


@dataclass(frozen=True)
class Fault:
    """`name` is an input of the call at `position`, or a part of the result."""

    stage: StageName
    cause: CauseName
    name: str
    position: int | None
    source: Source | None
    context: str
    ours: Array
    theirs: Array
    observation: str
    named: Named
    evidence: str = ""

    @property
    def has_floats_of_one_shape(self) -> bool:
        return is_float(self.ours) and self.ours.shape == self.theirs.shape

    def suspect(self) -> Suspect:
        noun = "output" if self.stage == "outputs" else "input"
        return values_suspect(
            f"{noun} {self.name!r}",
            (self.ours, self.theirs),
            stage=self.stage,
            cause=self.cause,
            observation=self.observation,
            explanation=f"{self.named.words} {self.evidence}".strip(),
            source=self.source,
            context=self.context,
            call=self.position,
        )


def place_of(pair: Pair, *, is_after: bool = False) -> tuple[int, Source | None, str]:
    """Return a fault's position, source and context, for one at or after a pair's call."""
    call = pair.candidate
    context = f"{'after ' if is_after else ''}call {pair.position} ({call.model.label})"
    return pair.position, call.source, context
