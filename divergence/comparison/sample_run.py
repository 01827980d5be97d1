"""One sample, run on both sides."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from divergence.comparison.agreement import Acceptance, Agreement, shown_names
from divergence.comparison.pairing.binding import Binding
from divergence.comparison.pairing.by_value import better_order, rearranged
from divergence.comparison.variants import Variant
from divergence.numerics.compare import is_close

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class SampleRun:
    """Both sides' variants for one sample, and how well they agree.

    The sides have the user's own settings, unless this is another run's `exact` copy.
    """

    reference: Variant
    candidate: Variant
    binding: Binding
    agreement: Agreement
    notes: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # why a match would be weaker evidence than it seems
    index: int = 0
    agreeing_shapes: tuple[Shapes, ...] = ()  # of other samples, on which the sides agree
    is_without_tf32: bool = False  # TF32 was turned off here, although the user's sides use it
    as_given: Any = None  # the user's own form of the sample, if their `where` function needs it

    @property
    def variants(self) -> tuple[Variant, Variant]:
        return self.reference, self.candidate

    @property
    def acceptance(self) -> Acceptance:
        return self.agreement.acceptance

    @property
    def links(self) -> tuple[tuple[str, str], ...]:
        """Each paired input of the reference, with the candidate's."""
        return self.binding.links

    @property
    def has_recording(self) -> bool:
        return any(each.is_graph and each.backend.recorded for each in self.variants)

    @property
    def by_name(self) -> Any:
        """The sample as both sides take it: a module's arguments, or the graphs' inputs."""
        if module := next((each for each in self.variants if not each.is_graph), None):
            return module.given.as_sample()
        paired = {name for _, name in self.links}
        others = {name: v for name, v in self.candidate.inputs.items() if name not in paired}
        return others | self.reference.inputs

    @property
    def exact(self) -> SampleRun:
        """The same sample with TF32 off on both sides; this run itself if neither uses it."""
        return self._without_tf32 or self

    @cached_property
    def _without_tf32(self) -> SampleRun | None:
        reference, candidate = (each.without_tf32 or each for each in self.variants)
        if (reference, candidate) == self.variants:
            return None
        # The user's tolerance is for the sides with TF32, so this run uses the default one.
        agreement = Agreement(reference.outputs, candidate.outputs, self.acceptance.default)
        return replace(
            self,
            reference=reference,
            candidate=candidate,
            agreement=agreement,
            is_without_tf32=True,
        )

    @property
    def output_names(self) -> list[str]:
        return shown_names(self.reference.names, self.candidate.names)

    @property
    def shapes(self) -> Shapes:
        """The shapes of a graph's inputs."""
        side = self.candidate if self.candidate.is_graph else self.reference
        return {name: getattr(value, "shape", ()) for name, value in side.inputs.items()}

    @property
    def nbytes(self) -> int:
        return self.reference.nbytes + self.candidate.nbytes

    @property
    def tf32_switch(self) -> str:
        """How to turn TF32 off on each side that uses it."""
        ours, theirs = (each.tf32_switch if each.without_tf32 else "" for each in self.variants)
        if ours == theirs:
            return f"{ours} on both sides"
        return " and ".join(filter(None, [theirs, ours and f"{ours} for the reference"]))

    def crossed_outputs(self) -> tuple[dict[str, str], bool] | None:
        """Return a pairing that fits the outputs better, and whether they all agree under it."""
        if self.agreement.is_within_rounding():
            return None
        ours, theirs = self._differing(self.reference), self._differing(self.candidate)
        if all(map(is_close, ours.values(), theirs.values())):
            return None  # they are near enough as they are paired
        if order := rearranged(ours, theirs):
            return order, True
        if order := better_order(ours, theirs):
            return dict(zip(self.reference.names, self.candidate.names, strict=True)) | order, False
        return None

    def _differing(self, variant: Variant) -> dict[str, Any]:
        results = zip(variant.names, variant.outputs, self.agreement.accepted, strict=True)
        return {name: value for name, value, accepted in results if not accepted}
