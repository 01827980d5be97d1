"""One sample, run on both sides."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from divergence.bisector.agreement import Agreement, Tolerance
from divergence.bisector.outputs import Pairs, rearranged
from divergence.bisector.rungs import Rung


@dataclass
class Trial:
    reference: Rung
    candidate: Rung
    links: tuple[tuple[str, str], ...]
    pairs: Pairs
    agreement: Agreement
    tolerance: Tolerance
    index: int = 0
    notes: list[str] = field(default_factory=list)
    mix_up: str = ""

    def find_mix_up(self) -> str:
        """Say how the inputs or outputs are crossed, if that is the whole difference."""
        if self.mix_up or self.agreement.is_grey():
            return self.mix_up
        if order := rearranged(self._differing(self.reference), self._differing(self.candidate)):
            return (
                f"the outputs hold the same values in another order, {order}. "
                "Mend the order or output_names, or pass that mapping as outputs=."
            )
        return ""

    def _differing(self, rung: Rung) -> dict[str, Any]:
        results = zip(rung.names, rung.outputs, self.agreement.accepted, strict=True)
        return {name: value for name, value, accepted in results if not accepted}
