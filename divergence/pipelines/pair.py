"""A call of the candidate with the reference's call that it stands for."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from divergence.comparison.pairing import hugging_face
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, family
from divergence.numerics.fingerprint import RELATED
from divergence.numerics.tolerances import TF32_TOLERANCE, accumulated_rounding, tolerance_of
from divergence.pipelines.calls import Call
from divergence.pipelines.forms import Padding, Shared, padding_of, shared_part, tokens_of
from divergence.pipelines.links import (
    Links,
    Values,
    is_reshaped,
    link_inputs,
    link_outputs,
    similarity,
)
from divergence.pipelines.rows import Order, reordered, row_order


@dataclass(frozen=True)
class Gap:
    """The worst error in a call's outputs, with the `tolerance` for one op's rounding.

    `coarsest` is the tolerance of the arithmetic that may have been used, such as TF32.
    """

    error: float = 0.0
    tolerance: float = 0.0
    coarsest: float = 0.0

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance

    @property
    def may_be_rounding(self) -> bool:
        return self.error <= (accumulated_rounding(self.coarsest) if self.tolerance else 0)


@dataclass
class Memo:
    """Links and gaps that are cached across the pairs of one run."""

    links_by_value: bool = True
    stale: Mapping[Hashable, list[str]] = field(default_factory=dict)  # see `stale_states`
    links: dict[Hashable, Links] = field(default_factory=dict)
    gaps: dict[Hashable, Gap] = field(default_factory=dict)


@dataclass(eq=False)
class Pair:
    """A call of the candidate with the reference's matching call.

    `previous` is the pair before this one of the same models, such as a decoder's last step.

    `original` is the reference's call as it was made. `reference` has its rows in the candidate's
    order.
    """

    original: Call
    candidate: Call
    position: int
    previous: Pair | None
    memo: Memo
    first: Pair = field(init=False, repr=False)  # of the same models

    def __post_init__(self) -> None:
        self.first = self.previous.first if self.previous else self
        self.reference = self.original
        before = self.previous.rows if self.previous else ()
        self.rows: Order = row_order(self.original, self.candidate, self.input_links, before)
        self.reference = reordered(self.original, self.rows)

    @cached_property
    def input_links(self) -> Links:
        ours, theirs = self.reference.inputs, self.candidate.inputs
        key = "inputs", *self.models, tuple(ours), tuple(theirs)
        if key not in self.memo.links:
            self.memo.links[key] = link_inputs(ours, theirs, by_value=self.memo.links_by_value)
        return self.memo.links[key]

    @property
    def output_links(self) -> Links:
        ours, theirs = _meaningful(self.reference), _meaningful(self.candidate)
        key = "outputs", *self.models, ours, theirs
        if key not in self.memo.links:
            self.memo.links[key] = link_outputs(
                {name: self.reference.outputs[name] for name in ours},
                {name: self.candidate.outputs[name] for name in theirs},
            )
        return self.memo.links[key]

    @property
    def models(self) -> tuple[Hashable, Hashable]:
        return self.reference.model, self.candidate.model

    def earlier(self) -> Iterator[Pair]:
        pair = self.previous
        while pair:
            yield pair
            pair = pair.previous

    @cached_property
    def gap(self) -> Gap:
        """The worst output's gap; infinite if the call raised or no output can be compared."""
        gaps = [self.gap_of(name) for name in self.output_links]
        return worst_of(gaps)

    @property
    def has_similar_outputs(self) -> bool:
        """Whether one call's outputs look like a damaged copy of the other's."""
        theirs = self.candidate.outputs
        return any(similarity(v, theirs[n]) > RELATED for n, v in self.reference_outputs().items())

    def gap_of(self, name: str) -> Gap:
        ours, theirs, source = (
            self.reference.outputs,
            self.candidate.outputs,
            self.output_links[name],
        )
        key = ours.identity(source), theirs.identity(name)
        if key not in self.memo.gaps:
            self.memo.gaps[key] = self._gap(name, ours[source], theirs[name])
        return self.memo.gaps[key]

    def gap_to(self, expected: Values, actual: Values) -> Gap:
        """Compare two sets of outputs that have the candidate's names."""
        names = [name for name in self.output_links if name in expected and name in actual]
        return worst_of([self._gap(name, expected[name], actual[name]) for name in names])

    def reference_outputs(self) -> dict[str, Array]:
        """Return the reference's outputs by the candidate's names."""
        return {name: self.reference.outputs[source] for name, source in self.output_links.items()}

    @cached_property
    def padding(self) -> Padding | None:
        return padding_of(self.reference, self.candidate, self.input_links)

    @property
    def tokens(self) -> str:
        """The candidate's name for the input that holds a batch of ids; "" if there is none."""
        return tokens_of(self.reference, self.candidate, self.input_links)

    @property
    def stale_inputs(self) -> list[str]:
        """The inputs that hold a state, where this first call should start from zeros."""
        return [] if self.previous else self.memo.stale.get(self.models, [])

    @property
    def unpaired_output(self) -> str:
        """The name of a non-cache output that only the candidate's model has, or else ""."""
        linked = self.output_links
        return next(
            (n for n in self.candidate.outputs if n not in linked and not hugging_face.slot_of(n)),
            "",
        )

    def shared_part(self, ours: Array, theirs: Array) -> Shared | None:
        return None if is_reshaped(ours, theirs) else shared_part(ours, theirs, self.padding)

    def _gap(self, name: str, ours: Array, theirs: Array) -> Gap:
        if shared := self.shared_part(ours, theirs):
            ours, theirs = ours[shared.ours], theirs[shared.theirs]
        elif is_reshaped(ours, theirs):
            ours = ours.reshape(theirs.shape)
        if family(ours.dtype) != family(theirs.dtype):
            ours = ours.astype(theirs.dtype)
        tolerance = tolerance_of(ours, theirs)
        may_use_tf32 = self.reference.model.may_use_tf32 or self.candidate.model.may_use_tf32
        coarsest = max(tolerance, TF32_TOLERANCE * may_use_tf32)
        if tolerance and (bound := _error_bound(ours, theirs)) <= tolerance / 4:
            return Gap(bound, tolerance, coarsest)
        seen = compare(ours, theirs, by_parts=not hugging_face.slot_of(name))
        return Gap(seen.error, tolerance, coarsest)


def worst_of(gaps: list[Gap]) -> Gap:
    nothing = Gap(math.inf)
    return max(gaps, key=lambda each: (not each.agrees, each.error), default=nothing)


def _error_bound(ours: Array, theirs: Array) -> float:
    """Return a bound on the error that is quick to compute. Most outputs plainly agree."""
    if ours.shape != theirs.shape or ours.dtype != np.float32 or not ours.size:
        return math.inf
    gap = ours - theirs
    scale = float(np.abs(ours.flat[:: max(ours.size // 61, 1) | 1]).mean())
    return max(float(gap.max()), -float(gap.min())) / scale if 0 < scale < 1e3 else math.inf


def _meaningful(call: Call) -> tuple[str, ...]:
    idle = hugging_face.placeholders(call.inputs, call.outputs) if call.model.is_session else ()
    return tuple(name for name in call.outputs if name not in idle)
