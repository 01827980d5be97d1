"""The result of searching one stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from divergence.comparison.agreement import Agreement
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.stages import Stage
from divergence.numerics.tolerances import FLOAT32_TOLERANCE
from divergence.program.program import NodePath
from divergence.report.data import StageName
from divergence.search.finding import Kind, Region
from divergence.search.impact import Impacts, impacts_of
from divergence.search.state import Search

# Impacts are measured one at a time, and need not add up to the whole error.
_EXPLAINED = 0.3


class Account(Enum):
    """What has been shown of the difference between a stage's two variants."""

    UNEXPLAINED = auto()  # no explanation was found
    AGREES = auto()  # the difference is negligible
    ROUNDING = auto()  # rounding was measured to move the outputs as far
    INHERITED = auto()  # it goes once the nodes that another stage found wrong are left out
    FAULT = auto()  # a finding changes an output


@dataclass(frozen=True, eq=False)
class StageResult:
    """One stage's result. `locate` fills in `search`; `rank` then adds `impacts` and `shown`."""

    stage: Stage
    agreement: Agreement  # of the stage's own two variants
    run: SampleRun  # the user's two sides; without TF32, unless this stage adds it
    shown: Account = Account.UNEXPLAINED
    search: Search | None = None
    impacts: Impacts = field(default_factory=dict)  # the findings, in the graph's order
    passes: Mapping[Region, tuple[str, ...]] = field(default_factory=dict)  # to disable, for each
    tolerance: float = FLOAT32_TOLERANCE  # of the coarsest op on either side
    noise: Agreement | None = None  # what rounding does to the baseline's outputs, if measured
    # Nodes whose kernels are wrong in the baseline too. A fusion that replaces one is not at fault.
    left_out: frozenset[NodePath] = frozenset()
    varies: bool = False  # a variant was seen to give other outputs when it ran again
    notes: tuple[str, ...] = ()
    notes_if_unexplained: tuple[str, ...] = ()  # left out if rounding turns out to be the reason

    def noting(self, *notes: str, **changes: Any) -> StageResult:
        """Return a copy with more notes, and any other changes."""
        return replace(self, notes=(*self.notes, *notes), **changes)

    @property
    def has_varied(self) -> bool:
        """Tell whether a side or one of its nodes was seen to differ from itself."""
        findings = self.search.findings if self.search else []
        return self.varies or any(each.local.kind is Kind.VARIES for each in findings)

    @property
    def account(self) -> Account:
        agrees = self.agreement.agrees and self.shown is not Account.FAULT
        return Account.AGREES if agrees else self.shown

    @property
    def is_race(self) -> bool:
        """Tell whether every finding is nondeterministic, and so not due to the stage's change."""
        return bool(self.impacts) and all(each.local.kind is Kind.VARIES for each in self.impacts)

    @property
    def kind(self) -> StageName:
        """The step that the report names. A race on a device is its provider's."""
        is_on_a_device = self.stage.is_one_graph and not self.stage.subject.is_on_cpu
        return "provider" if self.is_race and is_on_a_device else self.stage.kind

    @property
    def is_within_rounding(self) -> bool:
        return self.agreement.is_within_rounding(self.tolerance)

    @property
    def needs_explaining(self) -> bool:
        """Tell whether the outputs are further apart than each side's last op could round them."""
        is_slight = self.is_within_rounding and self.agreement.error <= 2 * self.tolerance
        return not is_slight and not self.agreement.agrees

    def against_baseline(self, outputs: Sequence[Any]) -> Agreement:
        return self.stage.agreement(self.stage.baseline.outputs, outputs, self.run.acceptance)

    def is_explained_by(self, search: Search) -> bool:
        """Tell whether the findings cause a fair part of the error at the outputs."""
        caused = sum(impact.effect for impact in impacts_of(search).values())
        return self.agreement.agrees or caused >= _EXPLAINED * self.agreement.relative_rms
