"""Compares a `RowByRow` with another side, and gives the report."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from divergence.assemble.report import assemble, closing_notes
from divergence.bisector import verdict
from divergence.comparison.agreement import Acceptance
from divergence.comparison.pairing.masks import Where
from divergence.comparison.pairing.output_pairing import Selection
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.screen import Screen
from divergence.comparison.side_runs import Side
from divergence.comparison.sides import resolve_sides, samples_for
from divergence.errors import DivergenceError
from divergence.inquiry import inquire
from divergence.numerics.dtypes import Array
from divergence.pipelines.side import is_program
from divergence.progress import tracker, within_time
from divergence.report.data import Step
from divergence.report.report import Report
from divergence.rows.diagnosis import RowDiagnosis, diagnose_row
from divergence.rows.running import RowRuns, rows_of, taking_a_batch
from divergence.rows.side import RowByRow
from divergence.search.stage_result import Account

_SEARCHED_APART = "Rows are searched apart."
_NOT_ROWS = "The sides differ even when both get the same {}, so this report is about that."


class _RowScreen(Screen):
    """A screen that always has a `doubt`, so that the usual search does not run.

    That search assumes that both sides ran on the same sizes.
    """

    @property
    def doubt(self) -> str:
        return super().doubt or _SEARCHED_APART


class RowComparison:
    def __init__(
        self,
        reference: Any,
        candidate: Any,
        acceptance: Acceptance,
        outputs: Selection,
        where: Where,
    ) -> None:
        self._at = at = int(isinstance(candidate, RowByRow))
        given = [reference, candidate]
        given[at] = given[at].side
        if any(isinstance(each, RowByRow) for each in given):
            raise DivergenceError("Wrap only one side in RowByRow, or pass the rows as samples=.")
        if any(map(is_program, given)):
            raise DivergenceError("RowByRow takes no program. Pass its module or its model.")
        self._sides = sides = resolve_sides(*given)
        if any(side.is_graph and side.backend.recorded for side in sides):
            raise DivergenceError("A recording cannot be run row by row. Pass its model instead.")
        self._is_one_side = given[0] is given[1] or _are_alike(*sides)
        self._options = acceptance, outputs, where
        self._by_rows = taking_a_batch(sides[at])

    def report(
        self, inputs: Any, samples: Iterable[Any] | None, notes: list[str], *, thorough: bool
    ) -> Report:
        at, sides = self._at, self._sides
        screened = (sides[0], self._by_rows) if at else (self._by_rows, sides[1])
        runs = RowRuns(screened, at, takes_batch=self._by_rows is sides[at])
        screen = _RowScreen(screened, *self._options, several=samples is not None, runs=runs)
        conclusion = inquire(screen, samples_for(sides, inputs, samples, notes), thorough=False)
        if not runs.axes:
            raise DivergenceError(
                "RowByRow needs a batch. Pass inputs with two rows or more along their first axis; "
                "in a file, that axis must be dynamic or 1."
            )
        report = assemble(conclusion, screen.fallback, notes, is_explored=True)
        report = replace(report, notes=tuple(it for it in report.notes if it != _SEARCHED_APART))
        if screen.doubt != _SEARCHED_APART:
            return report
        kept = conclusion.end_to_end.runs
        differing = [run for run in kept if run.index in conclusion.diverged_at]
        if differing and (other := self._between_sides(differing[0])) is not None:
            counts = "sample", "samples", "samples_diverged", "diverged_at"
            return replace(other, **{name: getattr(report, name) for name in counts})
        found: dict[int, RowDiagnosis] = {}
        with within_time("following a row through its batch"):
            for run in differing or (kept[:1] if thorough else []):
                found[run.index] = self._diagnose(run, runs)
                if found[run.index].account is Account.FAULT:
                    break
        return self._concluded(report, found, is_complete=not screen.left_out)

    def _concluded(
        self, report: Report, found: dict[int, RowDiagnosis], *, is_complete: bool
    ) -> Report:
        """Add the diagnoses of some samples to a report that has only compared the outputs."""
        evidence = {
            at: verdict.SampleEvidence(
                allows_rounding=not self._options[0].given,
                has_same_inputs=True,
                stages=(found[at].account,) if at in found else (),
            )
            for at in report.diverged_at
        }
        if evidence:
            report = replace(
                report, verdict=verdict.decide([*evidence.values()], is_complete=is_complete)
            )
        differing = tuple(at for at, each in evidence.items() if verdict.of_sample(each) != "match")
        last, lead = found.popitem() if found else (report.sample, RowDiagnosis(Account.AGREES))
        shown_by = None if last == report.sample else last
        suspects = [replace(each, sample=shown_by) for each in lead.suspects]
        error = max(output.error for output in report.outputs.values())
        return replace(
            report,
            first=next(iter(suspects), None),
            suspects=tuple(sorted(suspects, key=lambda each: -each.impact)),
            steps=(Step("model", report.verdict, report.reference, report.candidate, error),),
            figures=lead.figures,
            diverged_at=differing,
            samples_diverged=len(differing),
            notes=tuple(filter(None, dict.fromkeys([*report.notes, lead.note, *closing_notes()]))),
            sessions=tracker().sessions,
        )

    def _between_sides(self, run: SampleRun) -> Report | None:
        """Return the usual report, if two different sides differ whatever the batching."""
        if self._is_one_side:
            return None
        whole, takes_batch = 1 - self._at, self._by_rows is self._sides[self._at]
        takes_rows = bool(rows_of(self._sides[whole], run.variants[whole].given))
        is_of_shape = any(each.kind != "values" for each in run.agreement.differences)
        masks = {run.output_names[at]: mask for at, mask in run.acceptance.masks.items()}
        if takes_batch and (is_of_shape or not takes_rows):
            what, samples, each_masks = "batch", [run.by_name], [masks]
        elif takes_rows:
            what, samples = "row", self._row_samples(run)
            each_masks = [_row_masks(masks, row, len(samples)) for row in range(len(samples))]
        else:
            return None
        where = {id(sample): its for sample, its in zip(samples, each_masks, strict=True)}
        acceptance, outputs, _ = self._options
        options = acceptance.without_sample, outputs, lambda sample: where[id(sample)]
        screen = Screen(self._sides, *options, several=True)
        conclusion = inquire(screen, samples, thorough=False)
        if conclusion.verdict == "match":
            return None
        return assemble(conclusion, screen.fallback, [_NOT_ROWS.format(what)], is_explored=True)

    def _row_samples(self, run: SampleRun) -> list[Any]:
        """Return each row as a sample that both sides take."""
        for side, variant in zip(self._sides, run.variants, strict=True):
            if not side.is_graph:
                return [row.as_sample() for row in rows_of(side, variant.given)]
        return rows_of(self._sides[1 - self._at], run.variants[1 - self._at].given)

    def _diagnose(self, run: SampleRun, runs: RowRuns) -> RowDiagnosis:
        """Follow the row that differs most, on a side that takes both a batch and a row."""
        if not run.agreement.agrees and run.exact.agreement.agrees:
            return RowDiagnosis(Account.ROUNDING, note="With TF32 off, the rows agree.")
        run, at = run.exact, 1 - self._at
        together = run.variants[at]
        if not rows_of(self._sides[at], together.given) and self._by_rows is self._sides[self._at]:
            at = self._at
            joined: Any = run.variants[at]
            together = joined.on(joined.given)
        rows = rows_of(self._sides[at], together.given)
        if not rows:
            return RowDiagnosis(
                Account.UNEXPLAINED, note="Neither side takes both a row and a batch."
            )
        row = _worst_row(run, runs.axes, self._at, len(rows))
        alone = together.on(rows[row])
        return diagnose_row(
            together, alone, row, len(rows), run.agreement, is_flipped=self._at == 1
        )


def _are_alike(one: Side, other: Side) -> bool:
    if one.is_graph and other.is_graph:
        return one.model is other.model and one.backend == other.backend
    if one.is_graph or other.is_graph:
        return False
    return one.root is other.root and one.label == other.label


def _row_masks(masks: dict[str, Array], row: int, rows: int) -> dict[str, Array]:
    return {name: mask[row : row + 1] for name, mask in masks.items() if mask.shape[:1] == (rows,)}


def _worst_row(run: SampleRun, axes: dict[str, int | None], at: int, rows: int) -> int:
    joined, differences = run.variants[at], run.agreement.differences
    worst = max(range(len(differences)), key=lambda each: differences[each].error)
    index, axis = differences[worst].index, axes[joined.names[worst]] or 0
    output = joined.outputs[worst]
    if len(index) <= axis:
        return 0
    return (
        index[axis] * rows // (len(output) if isinstance(output, list) else int(output.shape[axis]))
    )
