"""Numbers that tell a listener when Python compares or converts them.

Arithmetic on one gives another, so `x.shape[1] * 2 > limit` is seen too. Once the listener is
done they act as plain numbers, since a cache in the user's code may have kept some.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

Operation = Callable[..., Any]
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class Listener(Protocol):
    """Is told when a watched number is compared or converted.

    `decided` and `converted` return the result that Python is to go on with.
    """

    @property
    def is_done(self) -> bool: ...

    def decided(
        self, outcome: bool | int, level: float, goal: float, inputs: frozenset[str]
    ) -> bool | int: ...

    def converted(self, value: float, inputs: frozenset[str]) -> float: ...


class WatchedNumber:
    """An int or a float that reports its comparisons and conversions to `listener`.

    `inputs` names the model inputs whose values it comes from. It is empty for a plain size.
    """

    listener: Listener
    inputs: frozenset[str]

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(plain(self)), (plain(self),)


class _Int(WatchedNumber, int):
    __hash__ = int.__hash__


class _Float(WatchedNumber, float):
    __hash__ = float.__hash__


def watched(value: Any, listener: Listener, inputs: frozenset[str] = frozenset()) -> Any:
    """Return an int or a float as a watched one, and anything else as it is."""
    kind = {int: _Int, float: _Float}.get(type(value))
    if kind is None or listener.is_done:
        return value
    number = kind(value)
    number.listener, number.inputs = listener, inputs
    return number


def plain(value: Any) -> Any:
    if isinstance(value, _Int):
        return int.__add__(value, 0)
    return float.__mul__(value, 1.0) if isinstance(value, _Float) else value


def _inputs(number: WatchedNumber, other: Any) -> frozenset[str]:
    return number.inputs | other.inputs if isinstance(other, WatchedNumber) else number.inputs


def _comparison(compare: Operation) -> Operation:
    def method(number: WatchedNumber, other: Any) -> Any:
        left, right = plain(number), plain(other)
        outcome = compare(left, right)
        if isinstance(right, int | float):
            goal = _flipping_level(compare, left, right)
            return number.listener.decided(
                bool(outcome), left - right, goal, _inputs(number, other)
            )
        return outcome

    return method


def _flipping_level(compare: Operation, left: float, right: float) -> float:
    """Return the nearest value of `left - right` at which a comparison gives its other outcome."""
    if not (isinstance(left, int) and isinstance(right, int)):
        return 0.0
    others = [level for level in (1, 0, -1) if compare(level, 0) != compare(left, right)]
    return min(others, key=lambda level: abs(level - (left - right)))


def _arithmetic(operate: Operation, *, is_reflected: bool) -> Operation:
    def method(number: WatchedNumber, other: Any) -> Any:
        ours, theirs = plain(number), plain(other)
        if not isinstance(theirs, int | float):
            return NotImplemented  # a tensor or a list has its own method for it
        left, right = (theirs, ours) if is_reflected else (ours, theirs)
        result, inputs = operate(left, right), _inputs(number, other)
        divides = operate in (operator.floordiv, operator.mod)
        if divides and isinstance(left, int) and isinstance(right, int) and right > 1:
            outcome = left // right if operate is operator.floordiv else min(result, 1)
            goal = (
                (left // right + 1) * right if operate is operator.floordiv or result else left + 1
            )
            number.listener.decided(outcome, left, goal, inputs)
        return watched(result, number.listener, inputs)

    return method


def _unary(operate: Operation) -> Operation:
    def method(number: WatchedNumber, *rest: Any) -> Any:
        value = plain(number)
        result = operate(value, *rest)
        if isinstance(value, float) and isinstance(result, int):  # it was rounded
            number.listener.decided(result, value, value + 1, number.inputs)
        return watched(result, number.listener, number.inputs)

    return method


def _conversion(kind: type) -> Operation:
    """Return an `__int__` or `__float__` method that reports the conversion.

    These must give a plain number, whose later comparisons cannot be watched.
    """

    def method(number: WatchedNumber) -> Any:
        return kind(number.listener.converted(plain(number), number.inputs))

    return method


def _add_methods() -> None:
    methods = {name: _comparison(getattr(operator, name)) for name in _COMPARISONS}
    for name in _ARITHMETIC:
        methods[name] = _arithmetic(getattr(operator, name), is_reflected=False)
        methods[f"r{name}"] = _arithmetic(getattr(operator, name), is_reflected=True)
    for operate in (operator.neg, abs, round, math.ceil, math.floor):
        methods[operate.__name__] = _unary(operate)
    methods |= {"int": _conversion(int), "float": _conversion(float)}
    methods["bool"] = lambda number: number != 0
    for name, method in methods.items():
        setattr(WatchedNumber, f"__{name}__", method)


_add_methods()
