"""A size, a step, a scale or a count in the graph is not the one that the torch call was given."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import compress, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from divergence.causes.case import Case, torch_ops_of
from divergence.causes.cause import (
    A_RESULT,
    AN_EXPORT,
    NOTHING_MISSING,
    Diagnosis,
    Proposals,
    Remedy,
    cause,
    proposes,
)
from divergence.causes.messages import Evidence, call_name, show
from divergence.causes.runner import Edit
from divergence.causes.stored.patch import first_reader, weight_patch
from divergence.causes.tracing.dependence import changes_with, decider, same_op
from divergence.numerics.dtypes import Array, family
from divergence.program.program import Program

if TYPE_CHECKING:
    from divergence.pytorch.tracing.ops import EagerOp

_LONGEST = 8  # a longer constant is data
_OPEN_END = 2**31 - 1  # from here on, a bound only says "to the end"
_AXES = ("dim", "dims", "dim0", "dim1")  # an exporter renumbers these

Constants = dict[str, Array]


class _Given(NamedTuple):
    """A number, or a list of them, that a torch op was given."""

    op: EagerOp
    name: str
    value: Any


@proposes(AN_EXPORT, NOTHING_MISSING, topic="sizes")
def other_numbers(case: Case) -> Proposals:
    """Try each of the torch call's own arguments in place of a small constant."""
    constants = {}
    for name, value in case.constants.items():
        if 0 < value.size <= _LONGEST and family(value.dtype) in ("float", "int"):
            constants[name] = value
    arguments = list(_arguments(case))
    for change in (_with_list, _with_number):
        for given in arguments:
            for values in change(constants, given.value, arguments):
                yield Edit(partial(_diagnosis, case, given, values), values=values)


@cause(AN_EXPORT, NOTHING_MISSING, A_RESULT, topic="sizes")
def scale_falls_short(case: Case) -> Diagnosis | None:
    """Test whether a size times a float32 scale falls just short of PyTorch's whole number."""
    if case.local.difference.kind != "shape":
        return None
    scales = [each for each in _arguments(case) if type(np.ravel(each.value).item(0)) is float]
    for given, (name, now) in product(scales, case.constants.items()):
        is_it = np.isin(now, np.float32(given.value)) if now.dtype == np.float32 else np.False_
        if now.size > _LONGEST or not is_it.any():
            continue
        raised = {name: np.where(is_it, np.nextafter(now, np.float32(np.inf)), now)}
        result = case.run_subject(given=raised)
        # Only the size is judged: the last bit also moves each sampling point a little.
        if isinstance(result, np.ndarray) and result.shape == np.shape(case.tensors.expected):
            template = (
                "{call} has {given.name}={given.value:show}. The graph holds that in float32, in "
                "which the new size falls just short of a whole number and is rounded down. With "
                "the next larger float32 in {name!r} the size is right."
            )
            words = Evidence(template, call=call_name(given.op), given=given, name=name)
            patch = weight_patch(case, raised, private=True)
            remedies = (Remedy(f"raise {name!r} by its last bit", patch),) if patch else ()
            advice = "Give the call a size in place of a scale, and export again."
            return Diagnosis("attribute", words, remedies, advice, node=first_reader(case, name))
    return None


def _arguments(case: Case) -> Iterator[_Given]:
    for op in reversed(case.torch_ops):
        for name, value, default, _ in op.arguments():
            numbers = value if isinstance(value, list | tuple) else [value]
            are_numbers = all(type(each) in (int, float) for each in numbers)
            if numbers and are_numbers and value != default and name not in _AXES:
                yield _Given(op, name, value)


def _with_list(constants: Constants, given: Any, _: list[_Given]) -> Iterator[Constants]:
    """Put a list at the end of each constant. The axes before that are the batch and channels."""
    if not isinstance(given, list | tuple):
        return
    for name, now in constants.items():
        is_of_its_type = family(now.dtype) == ("int" if type(given[0]) is int else "float")
        if is_of_its_type and now.ndim == 1 and len(now) >= len(given):
            new = np.array([*now[: len(now) - len(given)], *given], now.dtype)
            # The -1 of a shape suits any input, so it is kept if it can be.
            choices = [np.where(now == -1, now, new), new] if -1 in now else [new]
            yield from ({name: each} for each in choices if not np.array_equal(each, now))


def _with_number(constants: Constants, given: Any, others: list[_Given]) -> Iterator[Constants]:
    """Yield changes that put `given`, or its negative, in place of each number in the constants."""
    if isinstance(given, list | tuple) and len(set(given)) > 1:
        return
    number = given[0] if isinstance(given, list | tuple) else given
    kind = "int" if type(number) is int else "float"
    fitting = {name: value for name, value in constants.items() if family(value.dtype) == kind}
    held = dict.fromkeys(each for value in fitting.values() for each in value.ravel().tolist())
    passed = {abs(each) for other in others for each in np.ravel(other.value).tolist()}
    # Those that PyTorch has too, or that any graph has, are the least likely to be wrong.
    for old in sorted(held, key=lambda each: abs(each) in passed or abs(each) <= 1):
        new = -number if old < 0 < number else number
        if abs(old) >= _OPEN_END or abs(new) >= _OPEN_END or np.isclose(old, new, atol=0):
            continue
        changed = {}
        for name, value in fitting.items():
            if (value == old).any():
                changed[name] = np.where(value == old, new, value).astype(value.dtype)
        yield from ({name: value} for name, value in changed.items())
        if len(changed) > 1:
            yield changed
        # An exporter puts the root of attention's scale on the queries, and again on the keys.
        if kind == "float" and new > 0 and all(value.size == 1 for value in changed.values()):
            yield {name: np.full_like(value, new**0.5) for name, value in changed.items()}


def _diagnosis(case: Case, given: _Given, values: Constants) -> Diagnosis | None:
    name, right = next(iter(values.items()))
    template = (
        "The constant {name!r} is {now:show}, and {call} has {given.name}={given.value:show}. "
        "With {right:show} it agrees."
    )
    now, node = case.constants[name].squeeze(), first_reader(case, name)
    facts = {"name": name, "now": now, "right": right.squeeze(), "given": given}
    words = Evidence(template, call=call_name(given.op), **facts)
    if source := decider(case, partial(_as_given_in, case, given, right != case.constants[name])):
        words = Evidence("{words} {only}", words=words, only=changes_with(source))
        advice = "Compute it from tensors (no int(), float() or len()), and export again."
        return Diagnosis("frozen-value", words, advice=advice, place=given.op.place, node=node)
    if _may_have_been_read(case, given):
        return None
    patch, gist = weight_patch(case, values, private=True), f"to {show(right.squeeze())}"
    names = " and ".join(map(repr, values))
    remedies = (Remedy(f"set {names} {gist}", patch, gist=f"set it {gist}"),) if patch else ()
    return Diagnosis("attribute", words, remedies, node=node)


def _may_have_been_read(case: Case, given: _Given) -> bool:
    """Tell whether Python read this integer from a tensor, or one next to it, as for an end."""
    read = [each.value for each in case.reads if each.explicit and type(each.value) is int]
    return type(given.value) is int and any(abs(given.value - each) <= 1 for each in read)


def _as_given_in(case: Case, given: _Given, is_wrong: Array, program: Program) -> object:
    """Return an argument in some run. Of a list, only what the graph has wrong counts."""
    op = same_op(case, program, given.op)
    value = torch_ops_of(program, [op])[0].argument(given.name) if op else given.value
    if isinstance(value, list | tuple) and is_wrong.size >= len(value) > 1:
        return list(compress(value, is_wrong.ravel()[-len(value) :]))
    return repr(value)
