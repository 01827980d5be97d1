"""The suspects where no node is to blame: an input or a result that the sides made differently."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from divergence.bisector.recording.mismatch import OBSTACLE, Mismatch
from divergence.dialect import without_reproducer
from divergence.errors import DivergenceError
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array
from divergence.report.data import Step, Suspect, Values
from divergence.report.report import Report


@dataclass(frozen=True)
class _Handle:
    ours: Array
    theirs: Array

    def values(self) -> Values:
        return Values({}, self.ours, self.theirs)

    def save_reproducer(self, folder: Path) -> Path:
        raise DivergenceError(
            f"No node is at fault, so there is nothing to cut out. {without_reproducer()}"
        )


def values_suspect(what: str, values: tuple[Array, Array], **fields: Any) -> Suspect:
    """Return a suspect for two values that differ, with the other `fields` of one."""
    from divergence.processing.pictures.thumbnails import picture_of_values

    ours, theirs = (each.copy() for each in values)  # a view would hold all of a run's memory
    return Suspect(
        node=None,
        op_type=what,
        path=(),
        nodes=(),
        module=None,
        error=compare(ours, theirs).error,
        impact=1.0,
        picture=picture_of_values(ours, theirs),
        _live=_Handle(ours, theirs),
        **fields,
    )


def with_mismatch(report: Report, found: Mismatch) -> Report:
    """Return a recording's report with a step before or after the model as its only suspect."""
    suspect = values_suspect(
        f"{'input' if found.stage == 'inputs' else 'output'} {found.name!r}",
        (found.ours, found.theirs),
        source=None,
        stage=found.stage,
        cause="preprocessing" if found.stage == "inputs" else "postprocessing",
        observation=found.observation,
        explanation=found.explanation,
        estimated=not found.is_whole,
    )
    worst = max(output.error for output in report.outputs.values())
    step = Step(found.stage, report.verdict, report.reference, report.candidate, worst)
    notes = tuple(note for note in report.notes if note != OBSTACLE)
    return replace(report, first=suspect, suspects=(suspect,), steps=(step,), notes=notes)
