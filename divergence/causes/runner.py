"""The one runner for experiments. Causes propose edits, and it tries them.

An edit agrees only if all of these hold:

1. With it, one side's region gives the other's result.
2. The control: without it, the same run does not.
3. The recheck: if it is a guess, it also agrees on other values of the region's inputs.

The runner owns the budget and the errors too. An edit that raises or crashes could not run, which
is not the same as failing. No cause needs to know which edits are dangerous: a program runs those
in another process (`backends/validation.py`, `pytorch/tracing/validation.py`).
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from divergence import budgets
from divergence.causes.case import Case, Side
from divergence.causes.other_values import is_usable, other_inputs
from divergence.comparison.agreement import Agreement
from divergence.comparison.variants import Change
from divergence.numerics.compare import Failure, compare, is_close
from divergence.numerics.dtypes import Array
from divergence.numerics.tolerances import INT8_RMS
from divergence.numerics.values import size_of
from divergence.program.program import Op

_T = TypeVar("_T", covariant=True)
_TELLING = 32  # elements; a wrong edit does not get this many right by luck


class Answer(Enum):
    AGREES = auto()
    DIFFERS = auto()
    COULD_NOT_RUN = auto()


class CouldNotRunError(Exception):
    """None of a cause's experiments could run, so it is neither shown nor ruled out."""


@dataclass(frozen=True, eq=False)
class Edit(Generic[_T]):
    """A change to one side of a region. `wording` is called once it is seen to agree."""

    wording: Callable[[], _T]
    ops: Mapping[Op, Op] = field(default_factory=dict)  # each op, with the one to run in its place
    values: Mapping[str, Any] = field(default_factory=dict)  # that replace the side's own
    side: Side = Side.SUBJECT
    stops_at: str | None = None  # an inner value, to take as the region's result
    is_guess: bool = True  # False if it only gives one side the other side's tensors


def first_to_agree(case: Case, edits: Iterable[Edit[_T]], most: int = budgets.EDITS) -> _T | None:
    """Try edits in order, smallest first, and return the `wording` of the first that agrees."""
    size = size_of([case.tensors.expected, *case.tensors.subject_inputs.values()])
    budget = budgets.affordable(budgets.EDITED_BYTES, size, budgets.FEWEST_EDITS, most)
    answers = set()
    for edit in islice(edits, budget):
        found = answer(case, edit)
        if found is Answer.AGREES:
            return edit.wording()
        answers.add(found)
    if answers == {Answer.COULD_NOT_RUN}:
        raise CouldNotRunError
    return None


def answer(case: Case, edit: Edit[Any]) -> Answer:
    """Try one edit, with the control and the recheck."""
    result = _run(case, edit, {})
    if isinstance(result, Failure):
        return Answer.COULD_NOT_RUN
    if not (case.gives_others_result(edit.side, result) and case.control(edit.side).recurs):
        return Answer.DIFFERS
    del result
    return Answer.AGREES if not edit.is_guess or _holds_elsewhere(case, edit) else Answer.DIFFERS


def differs_elsewhere(case: Case) -> bool:
    """Tell whether the two regions, as they are, also differ on other values of their inputs."""
    for inputs in other_inputs(case):
        expected = case.run_baseline(given=inputs.baseline)
        actual = case.run_subject(given=inputs.subject)
        if not isinstance(expected, Failure) and not isinstance(actual, Failure):
            actual = case.local.aligned(actual, expected)
            seen = compare(expected, actual, by_parts=case.local.by_parts)
            if seen.error > case.local.tolerance:
                return True
    return False


def under_change(case: Case, change: Change) -> Agreement:
    """Compare the stage's outputs while a change holds for whichever sides are modules."""
    stage = case.result.stage
    outputs = stage.baseline.rerun(change), stage.subject.rerun(change)
    return Agreement(*outputs, case.result.run.acceptance.default)


def _run(case: Case, edit: Edit[Any], inputs: Mapping[str, Any]) -> Any:
    return case.run(edit.side, edit.ops, {**edit.values, **inputs}, edit.stops_at)


def _holds_elsewhere(case: Case, edit: Edit[Any]) -> bool:
    """Recheck an edit on other inputs. A few elements may agree by luck, so they get more draws.

    The draws are judged together, since one that comes out near zero has no scale of its own.
    """
    size = size_of(list(case.tensors.subject_inputs.values()))
    wanted, got = list[Array](), list[Array]()
    for draw in range(budgets.affordable(budgets.EDITED_BYTES, size, 1, budgets.RECHECKS)):
        if (results := _on_other_inputs(case, edit, draw)) is None:
            break
        expected, result = results
        are_tensors = isinstance(expected, np.ndarray) and isinstance(result, np.ndarray)
        if not are_tensors or expected.shape != result.shape or expected.size >= _TELLING:
            return _is_same(case, expected, result)
        wanted.append(expected.ravel())
        got.append(result.ravel())
        if not _is_same(case, np.concatenate(wanted), np.concatenate(got)):
            return False
        if sum(map(len, wanted)) >= _TELLING:
            break
    return True


def _on_other_inputs(case: Case, edit: Edit[Any], draw: int) -> tuple[Any, Any] | None:
    """Return the unedited side's result and the edit's, on the first usable other inputs."""
    is_subjects = edit.side is Side.SUBJECT
    for inputs in other_inputs(case, edit.values if is_subjects else None, draw):
        if is_subjects:
            own, expected = inputs.subject, case.run_baseline(given=inputs.baseline)
        else:
            own, expected = inputs.baseline, case.run_subject(given=inputs.subject)
        if is_usable(expected):
            return expected, case.local.aligned(_run(case, edit, own), expected)
    return None


def _is_same(case: Case, expected: Any, result: Any) -> bool:
    if case.is_quantised:
        return compare(expected, result).relative_rms <= INT8_RMS
    return is_close(expected, result)
