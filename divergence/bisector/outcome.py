"""What a step of the ladder came to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from divergence.bisector import rank
from divergence.bisector.agreement import Agreement, Tolerance
from divergence.bisector.ladder import Stride
from divergence.bisector.rungs import Change, ModuleRung
from divergence.bisector.search import Search
from divergence.graph.program import Program
from divergence.numerics.rounding import FLOAT32_BUDGET


@dataclass
class Outcome:
    stride: Stride
    agreement: Agreement
    tolerance: Tolerance
    verdict: str = "match"
    search: Search | None = None
    allowed: float = FLOAT32_BUDGET  # of the coarsest op on either side
    cure: str = ""  # a setting with which the step was seen to agree
    notes: list[str] = field(default_factory=list)

    @property
    def is_grey(self) -> bool:
        return self.agreement.is_grey(self.allowed)

    def against_plain(self, outputs: Sequence[Any]) -> Agreement:
        return self.stride.agreement(self.stride.plain.outputs, outputs, self.tolerance)

    def new_search(self, reference: Program, candidate: Program) -> Search:
        return Search(self.stride.stage, reference, candidate, grey=self.is_grey)

    def is_explained_by(self, search: Search) -> bool:
        """Tell whether the findings cause a fair part of the error at the outputs."""
        caused = sum(rank.effects(search).values())
        return self.agreement.agrees or caused >= 0.3 * self.agreement.spread

    @cached_property
    def cured_by_eval(self) -> bool:
        training = any(rung.module.is_training for rung in self._modules)
        return training and self._is_cured(lambda module: module.evaluating())

    @cached_property
    def cured_by_unfusing(self) -> bool:
        fused = any(rung.is_fused for rung in self._modules)
        return fused and self._is_cured(lambda module: module.unfused())

    @property
    def _modules(self) -> list[ModuleRung]:
        return [r for r in (self.stride.plain, self.stride.tested) if isinstance(r, ModuleRung)]

    def _is_cured(self, change: Change) -> bool:
        outputs = self.stride.plain.rerun(change), self.stride.tested.rerun(change)
        return Agreement(*outputs, Tolerance()).cures(self.agreement)
