"""Finds and describes the ops through which one sample's rows depend on each other."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from divergence import budgets
from divergence.causes.messages import call_name
from divergence.comparison.agreement import Acceptance, Agreement
from divergence.comparison.variants import Variant
from divergence.errors import DivergenceError
from divergence.graph.dataflow import Node
from divergence.numerics.picture import picture
from divergence.program.op_types import kind_of, prominence, quantises
from divergence.program.program import Op, Program
from divergence.progress import tracker
from divergence.report.data import Row, Suspect, Values
from divergence.rows.lockstep import Lockstep, Mixing, outputs_with
from divergence.search.noise import explains, measure_noise
from divergence.search.stage_result import Account
from divergence.search.state import Search


@dataclass(frozen=True)
class RowDiagnosis:
    """What following one row showed. The `suspects` are in the order in which they run."""

    account: Account
    suspects: list[Suspect] = field(default_factory=list)
    figures: tuple[Row, ...] = ()
    note: str = ""


@dataclass(frozen=True)
class _Handle:
    found: Values

    def values(self) -> Values:
        return self.found

    def save_reproducer(self, folder: Path) -> Path:
        raise DivergenceError("Mixing rows is what this op is defined to do. Use values().")


def diagnose_row(
    together: Variant, alone: Variant, row: int, rows: int, seen: Agreement, *, is_flipped: bool
) -> RowDiagnosis:
    """Compare one side's run on a batch with its run on one row, whose outputs are `seen` apart.

    With `is_flipped`, the batch is the reference.
    """
    if together.raised:
        note = (
            "The side runs on each row, but not on the batch. To find the node, compare it with "
            "its module on that batch."
        )
        return RowDiagnosis(Account.UNEXPLAINED, note=note)
    tracker().begin("Following one row through its batch")
    batch, single = _program(together), _program(alone)
    lockstep = Lockstep(batch, single, row, rows)
    outputs, clean = lockstep.run(), outputs_with(single, [])
    figures = tuple(_figure(batch, op, error) for op, error in lockstep.errors.items())
    effects = _effects(single, lockstep.found, clean)
    if effects:
        suspects = []
        for mixing, effect in effects.items():
            is_estimated = lockstep.found.index(mixing) >= budgets.MEASURED_MIXINGS
            suspect = _suspect(batch, mixing, row, is_flipped)
            suspects.append(
                replace(suspect, impact=effect / sum(effects.values()), estimated=is_estimated)
            )
        return RowDiagnosis(Account.FAULT, suspects, figures)
    # No step mixes rows. If the steps give what the side gives, all that is left is their rounding.
    stepwise = Agreement([*together.outputs, *alone.outputs], [*outputs, *clean], Acceptance())
    is_followed = lockstep.ends_alike and stepwise.is_within_rounding()
    if is_followed or explains(measure_noise(Search(single, single), single.coarsest()), seen):
        note = "No op mixes rows: the difference is rounding, which changes with the batch size."
        return RowDiagnosis(Account.ROUNDING, figures=figures, note="" if seen.agrees else note)
    note = (
        "No op was seen to mix rows when the ops ran one at a time. If the side optimises or "
        "compiles its model, compare it on this batch with one that does not."
    )
    return RowDiagnosis(Account.UNEXPLAINED, figures=figures, note=note)


def _program(variant: Variant) -> Program:
    return variant.bare_program() if variant.is_graph else variant.program([])


def _effects(single: Program, found: list[Mixing], clean: list[Any]) -> dict[Mixing, float]:
    """Measure how far each mixing moves the row's outputs. One that cancels out is left out.

    The batch's result at a mixing includes all earlier mixings, so they are applied cumulatively.
    """
    effects, before = dict[Mixing, float](), clean
    measured, rest = found[: budgets.MEASURED_MIXINGS], found[budgets.MEASURED_MIXINGS :]
    groups = [[each] for each in measured] + ([rest] if rest else [])
    for group in groups:
        after = outputs_with(single, found[: found.index(group[-1]) + 1])
        moved, before = Agreement(before, after, Acceptance()), after
        if not moved.agrees:
            effects |= dict.fromkeys(group, moved.relative_rms / len(group))
    return effects


def _figure(batch: Program, op: Op, error: float) -> Row:
    op_type = op.op_type if isinstance(op, Node) else call_name(op)
    return Row(0, "model", op.label, op_type, op.path, batch.place(op).module, error, None, ())


def _suspect(batch: Program, mixing: Mixing, row: int, is_flipped: bool) -> Suspect:
    op = mixing.ops[0]
    if mixing.is_one_step:
        working = batch.computing(mixing.ops) or mixing.ops
        op = max(working, key=lambda each: prominence(each.op_type))
    is_random = any(map(batch.draws, mixing.ops))
    reason, advice = _reason(op, mixing, is_random)
    start = "Its inputs agree" if mixing.is_one_step else "The values before it are right"
    results = [mixing.alone, mixing.together][:: -1 if is_flipped else 1]
    place, is_node = batch.place(op), isinstance(op, Node)
    return Suspect(
        node=op.name if isinstance(op, Node) else None,
        op_type=op.op_type if is_node else call_name(op),
        path=op.path,
        nodes=tuple(each.name for each in mixing.ops if isinstance(each, Node)),
        module=place.module,
        source=place.source,
        stage="model",
        cause="nondeterministic" if is_random else "batch",
        explanation=f"{reason} Unchecked advice: {advice}",
        error=mixing.difference.error,
        impact=0.0,
        observation=f"{start} for row {row}, and in the batch {mixing.difference.describe()}.",
        picture=picture(*results),
        remedy=advice,
        _live=_Handle(Values(mixing.inputs, *results)),
    )


def _reason(op: Op, mixing: Mixing, is_random: bool) -> tuple[str, str]:
    if is_random:
        return (
            "It draws random numbers, and a row gets others in a batch.",
            "Call eval(), or take it out.",
        )
    shown = "That was seen to change the row's outputs."
    if not mixing.is_one_step:
        reason = (
            f"The other rows get in somewhere in the {len(mixing.ops)} ops from here on, which "
            f"select, count or branch, and could not be told apart. {shown}"
        )
        return reason, "Make that choice for each row by itself."
    if mixing.has_two_orders:
        reason = f"Its inputs have the batch's rows in different orders along one axis. {shown}"
        return reason, "Merge the batch into that axis alike in both; see repeat_interleave()."
    if quantises(op.op_type) or op.op_type.endswith("_dynamic"):
        reason = f"It takes one scale from all rows, so they decide how each is rounded. {shown}"
        return reason, "Quantise statically, or only the weights; or run one row at a time."
    if kind_of(op.op_type) == "batchnorm":
        reason = f"It normalises by the statistics of the whole batch. {shown}"
        return reason, "Call eval(), with running statistics, before running or exporting."
    reason = f"Its result for one row depends on the rest of the batch. {shown}"
    return (
        reason,
        "If rows are meant to be independent, make it work along other axes than the batch's.",
    )
