"""`translation`: the nodes compute something other than the torch call, for some or all inputs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from divergence import budgets
from divergence.causes.case import Case, Side, torch_ops_of
from divergence.causes.cause import (
    A_RESULT,
    AN_EXPORT,
    TWO_PROGRAMS,
    Diagnosis,
    Need,
    Proposals,
    cause,
    proposes,
)
from divergence.causes.clauses import example, fusion_advice, ops_with_arguments
from divergence.causes.messages import Evidence, call_name, show
from divergence.causes.runner import CouldNotRunError, Edit, differs_elsewhere
from divergence.causes.second_runtime import is_affordable, reference_result
from divergence.causes.special_values import needed_values
from divergence.causes.stored.candidates import unaccounted
from divergence.causes.trace_guards import NOT_FROZEN, is_one_call
from divergence.graph.products import is_foreign
from divergence.numerics.compare import Failure, compare
from divergence.numerics.tolerances import MOST_OF

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import Argument, EagerOp
    from divergence.pytorch.tracing.program import EagerProgram

_AN_OP = Need(lambda case: case.region.op, "the baseline has no op here")
_ONE_CALL = Need(is_one_call, "the region holds several calls")


@cause(TWO_PROGRAMS, A_RESULT, _AN_OP, topic="special values")
def special_values(case: Case) -> Diagnosis | None:
    words = "{Subject} gets {call} wrong for {kind}: on the same inputs without them, both agree."
    kind = needed_values(case)
    return _diagnosis(case, words, kind=kind) if kind else None


@cause(TWO_PROGRAMS, A_RESULT, _AN_OP, _ONE_CALL, NOT_FROZEN, topic="a second runtime")
def translation(case: Case) -> Diagnosis | None:
    """Blame the translation of one call that differs on these inputs and on others.

    Wrong weights and a wrong kernel must be ruled out.
    """
    if unaccounted(case) or not differs_elsewhere(case):
        return None
    words = "{Subject} computes something other than {call}, on these inputs and on others."
    if case.graph is None:
        theirs = ops_with_arguments(case.baseline, case.region.ops)
        ours = ops_with_arguments(case.subject, case.region.nodes)
        words += " It runs {ours}, where {baseline} runs {theirs}."
        is_other_code = _calls(case, Side.BASELINE) != _calls(case, Side.SUBJECT)
        return _diagnosis(case, words, ours=ours, theirs=theirs) if is_other_code else None
    if not _second_runtime_agrees(case):
        return None
    return _diagnosis(case, words + " onnx.reference gives the same result for these nodes.")


def _calls(case: Case, side: Side) -> list[object]:
    """Return what a module's region does, without its tensors."""
    program, ops = case.program_and_ops(side)
    if not program.has_calls:
        return [op.op_type for op in ops]
    return [(op.op_type, repr(op.arguments())) for op in torch_ops_of(program, ops)]


def _second_runtime_agrees(case: Case) -> bool:
    """Tell whether onnx.reference gives the subject's result, rather than the baseline's."""
    result = reference_result(case) if is_affordable(case) else None
    if result is None or isinstance(result, Failure):
        raise CouldNotRunError
    actual, seen = case.tensors.actual, case.local.difference
    allowed = max(seen.share(MOST_OF), case.local.tolerance * MOST_OF)
    result = case.local.aligned(result, actual)
    return compare(actual, result, by_parts=case.local.by_parts).error <= allowed


def _diagnosis(case: Case, words: str, **facts: Any) -> Diagnosis:
    assert case.region.op is not None
    name, advice = call_name(case.region.op), ""
    if is_foreign(case.region.node):
        name, advice = case.region.node.op_type, fusion_advice(case)
    elif case.stage == "export":
        advice = "Write that line with other ops, or try the other exporter or a newer opset."
    evidence = Evidence(words + "{example}", call=name, example=example(case), **facts)
    return Diagnosis("translation", evidence, advice=advice)


@proposes(AN_EXPORT, cheap=True)
def ignored_statistics(case: Case) -> Proposals:
    """Test whether the nodes normalise with the input's statistics, ignoring stored ones."""
    for op in case.torch_ops:
        if op.has_statistics and op.argument("training") is False:
            changed = op.with_argument("training", True)
            yield Edit(partial(_own_statistics, op), {op: changed}, side=Side.BASELINE)


def _own_statistics(op: EagerOp) -> Diagnosis:
    template = (
        "The graph ignores the stored statistics, running_mean and running_var: {call} gives its "
        "result with the input's own mean and variance."
    )
    advice = "Export it as a BatchNorm in eval mode, which takes stored statistics."
    words = Evidence(template, call=call_name(op))
    return Diagnosis("translation", words, advice=advice, place=op.place, holds_for_any_input=True)


@proposes(AN_EXPORT)
def ignored_argument(case: Case) -> Proposals:
    """Test whether the nodes compute the torch call as if one argument had not been given."""
    ops = [op for op in case.torch_ops if not case.baseline.is_alias(op)]
    yield from _without_options(case, ops)
    for op in ops[-budgets.LAST_OPS :]:
        for argument in op.arguments():
            has_default = argument.default is not inspect.Parameter.empty
            if has_default and argument.value != argument.default:
                changed = op.with_argument(argument.name, argument.default)
                yield Edit(partial(_ignored, case, op, argument), {op: changed}, side=Side.BASELINE)


def _without_options(case: Case, ops: list[EagerOp]) -> Iterator[Edit[Diagnosis]]:
    """Repeat the user's own calls, each time with one optional argument left out."""
    from divergence.pytorch.tracing.rerun import without_each_option

    made = {name for op in case.region.ops for name in op.outputs}
    last_ops = {op.call: op for op in ops if op.call}
    for call, op in list(last_ops.items())[-budgets.LAST_CALLS :]:
        with cast("EagerProgram", case.baseline).arithmetic():
            repeats = list(without_each_option(call, case.search.values.get))
        for argument, results in repeats:
            given = {name: value for name, value in results.items() if name in made}
            if given:
                wording = partial(_ignored, case, op, argument)
                yield Edit(wording, values=given, side=Side.BASELINE, is_guess=False)


def _ignored(case: Case, op: EagerOp, argument: Argument) -> Diagnosis:
    plain = isinstance(argument.value, int | float | str | list | tuple)
    given = f"{argument.name}={show(argument.value)}" if plain else argument.name
    template = (
        "The export ignores {given}: called without it, PyTorch's {call} gives the graph's result."
        "{example}"
    )
    words = Evidence(template, given=given, call=call_name(op), example=example(case))
    advice = "Write that argument's effect out with other ops, or try the other exporter."
    return Diagnosis("translation", words, advice=advice, place=op.place)
