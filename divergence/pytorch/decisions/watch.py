"""Runs a module once, and notes each decision that its Python code makes.

A function mode sees where a tensor's value is read, and knows which inputs that value comes from.
It hands out sizes and read values as watched numbers, whose comparisons are noted in turn.
"""

import math
import sys
import threading
from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from divergence import budgets
from divergence.errors import RunError
from divergence.program.decisions import Decision, Site, Watched
from divergence.progress import tracker
from divergence.pytorch import private
from divergence.pytorch.decisions import numbers
from divergence.pytorch.decisions.counts import Counts, is_size_query
from divergence.pytorch.decisions.loops import may_be_in_while
from divergence.pytorch.decisions.margins import Comparison, comparison_after, comparison_in
from divergence.pytorch.decisions.numbers import WatchedNumber, plain, watched
from divergence.pytorch.decisions.thresholds import thresholds
from divergence.pytorch.indices import IndexCheck
from divergence.pytorch.module import Module
from divergence.pytorch.signature import Arguments
from divergence.pytorch.tracing.frames import frame_outside, is_users, loses_sizes
from divergence.pytorch.tracing.ops import flat
from divergence.pytorch.unchecked import check_call
from divergence.watching.lines import source_of

_CONDITIONS = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
_CONVERSIONS = ("__int__", "__float__", "__index__")
_WHOLE_CONVERSIONS = ("tolist", "numpy", "__array__")
_TURNS = 32  # decisions noted for one place in the code; later ones seldom decide anything new


class _Origin(NamedTuple):
    inputs: frozenset[str]
    comparison: Comparison | None = None
    token: int | None = None  # an integer that was looked for on the way to it


def watch(module: Module, call: Arguments, example: Watched | None, *, sizes: bool) -> Watched:
    """Return the decisions of one run: those made from values, and with `sizes` the others too.

    A `while` loop is stopped once it has gone far beyond the run of the `example`.
    """
    again = partial(watch, module, call, example, sizes=sizes)
    with module.running(call, again) as (fresh, snapshot), ExitStack() as stack:
        stack.enter_context(private.running_uncompiled())
        if snapshot.backup.guarded:
            stack.enter_context(snapshot.backup)
        check = IndexCheck(module.device)
        stack.enter_context(check)
        watcher = _Watcher(module, fresh, example, sizes)
        stack.callback(watcher.finish)
        with watcher:
            module.target(*fresh.args, **fresh.kwargs)
    watcher.seen.needs_checks |= check.was_needed
    return watcher.seen


class _Watcher(TorchFunctionMode):
    def __init__(
        self, module: Module, call: Arguments, example: Watched | None, watches_sizes: bool
    ) -> None:
        super().__init__()
        self._example = example
        self.seen, self._watches_sizes = Watched(), watches_sizes
        self._thread: int | None = threading.get_ident()
        self._turns = Counter[Hashable]()
        self._origins, self._counts = WeakIdKeyDictionary(), Counts()
        for tensor in [*module.root.parameters(), *module.root.buffers()]:
            self._origins[tensor] = _Origin(frozenset())
        tensors = {path: leaf for path, leaf in call.leaves().items() if torch.is_tensor(leaf)}
        for path, tensor in tensors.items():
            self._origins[tensor] = _Origin(frozenset([path]))
        self._floats = {path for path, tensor in tensors.items() if tensor.is_floating_point()}
        # What a scripted function returns was made out of sight, and may come from any input.
        self._unknown = _Origin(frozenset(tensors))

    @property
    def is_done(self) -> bool:
        return self._thread != threading.get_ident()

    def finish(self) -> None:
        self._thread = None
        self._origins.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self._count_call()
        check_call(name, args)
        if name == "nms" and str(func) == "torchvision.nms":
            self._check_boxes(args[0])
        result = func(*args, **kwargs)
        if name == "scaled_dot_product_attention":
            self._note_attention(dict(zip(("query", "key", "value"), args, strict=False)) | kwargs)
        if is_size_query(func, name):
            return self._size(name, flat((args, kwargs), torch.Tensor)[0], result)
        tracker().check_time()
        if tensors := flat(result, torch.Tensor) or (name == "__setitem__" and [args[0]]):
            self._note_results(name, args, kwargs, tensors)
        elif name in _CONDITIONS:
            self._note_condition(comparison_in(name, args), args, result)
        elif name in ("item", *_CONVERSIONS, *_WHOLE_CONVERSIONS):
            return self._value(name, args[0], result)
        return result

    def decided(
        self,
        outcome: bool | int,
        level: float,
        goal: float,
        inputs: frozenset[str],
        *,
        is_count: bool = False,
    ) -> bool | int:
        """Note a watched number's comparison, unless it is one of torch's own size checks."""
        frame = frame_outside(numbers.__file__, __file__)
        if not self.is_done and is_users(frame):
            line, is_branch = source_of(frame), isinstance(outcome, bool)
            self._add(
                frame, Decision(outcome, line, level, goal, inputs, None, is_branch, is_count)
            )
        return outcome

    def converted(self, value: float, inputs: frozenset[str], *, is_count: bool = False) -> float:
        """Note that a watched number became a plain one.

        Its later comparisons cannot be seen, so one is assumed with each threshold in the code.
        """
        frame = _users_frame()
        if self.is_done or not math.isfinite(value):
            return value
        self.seen.converted |= inputs
        step, limits = int(isinstance(value, int)), thresholds(frame)
        if is_count:
            limits[0] = 0  # `if len(boxes):` holds no number
        for written, threshold in limits.items():
            level = value - threshold
            for edge in dict.fromkeys((0, step)):  # the boundary for `>=`, and that for `>`
                goal = edge - step if level >= edge else edge
                line = source_of(frame)
                guess = Decision(level >= edge, line, level, goal, inputs, None, False, is_count)
                self._add(frame, guess, (written, edge))
        return value

    def _count_call(self) -> None:
        seen, example = self.seen, self._example
        seen.calls += 1
        if example and (example.has_while or seen.has_while):
            is_long = budgets.seems_endless(seen.calls, example.calls)
            if is_long or seen.largest > 2 * max(example.largest, budgets.GROWN_VALUE_BYTES):
                raise RunError("a loop does not seem to end")

    def _check_boxes(self, boxes: torch.Tensor) -> None:
        """Raise for inverted boxes, which NMS does not define, unless the example has some too."""
        self.seen.needs_checks = True
        if (boxes[:, :2] > boxes[:, 2:]).any():
            if self._example and not self._example.has_inverted_boxes:
                raise RunError("nms has a box whose corners are not in order")
            self.seen.has_inverted_boxes = True

    def _note_attention(self, arguments: dict[str, Any]) -> None:
        """Ask for checks if attention's keys and values come from different inputs.

        Only then can a made-up input give them different lengths.
        """
        keys, values = (self._origin(arguments[name]).inputs for name in ("key", "value"))
        self.seen.needs_checks |= keys != values

    def _size(self, query: str, tensor: torch.Tensor, result: Any) -> Any:
        """Return a size as a watched number. A data-dependent one carries its tensor's inputs."""
        if not (self._watches_sizes or self._counts.of(tensor)):
            return result
        if isinstance(result, torch.Size):
            return torch.Size([self._size(query, tensor, size) for size in result])
        is_count = self._counts.is_count(query, tensor, result)
        inputs = self._origin(tensor).inputs if is_count else frozenset()
        if not (self._watches_sizes or inputs):
            return result
        if loses_sizes(query):
            self.converted(result, inputs, is_count=bool(inputs))
        return watched(result, _OfCounts(self) if inputs else self, inputs)

    def _value(self, name: str, tensor: torch.Tensor, result: Any) -> Any:
        origin = self._origin(tensor)
        if isinstance(result, bool):
            self._note_condition(None, [tensor], result)
            return result
        self.seen.converted |= origin.inputs
        if isinstance(result, int) and (floats := origin.inputs & self._floats):
            frame = _users_frame()  # an index or a count, which most changes leave as it is
            read = Decision(
                result, source_of(frame), result, result + 1, floats, is_branch=False, is_count=True
            )
            self._add(frame, read, name)
        if name in _CONVERSIONS:
            self.converted(result, origin.inputs)
            return result
        return watched(result, self, origin.inputs)

    def _note_condition(self, comparison: Comparison | None, args: Any, outcome: bool) -> None:
        if len(args) == 1:
            comparison = self._origin(args[0]).comparison
        level, token = comparison.margin() if comparison else None, self._token(comparison, args)
        frame, inputs = _users_frame(), self._inputs_of(args)
        self._add(frame, Decision(bool(outcome), source_of(frame), level, 0.0, inputs, token))

    def _token(self, comparison: Comparison | None, arguments: Any) -> int | None:
        """Return the first integer that was looked for on the way to a call, or in it."""
        earlier = (self._origin(each).token for each in flat(arguments, torch.Tensor))
        tokens = [*earlier, comparison.token if comparison else None]
        return next((each for each in tokens if each is not None), None)

    def _note_results(self, name: str, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> None:
        inputs = self._inputs_of((args, kwargs))
        before = self._origin(args[0]).comparison if args and torch.is_tensor(args[0]) else None
        comparison = comparison_after(name, args, before)
        token = None if tensors[0].is_floating_point() else self._token(comparison, args)
        origin = _Origin(inputs, comparison, token)
        if name == "unbind" and args and len(tensors) in self._counts.of(args[0]):
            self.converted(len(tensors), inputs, is_count=True)  # a `for` over it calls unbind
        self._counts.note_call(name, args, kwargs, tensors)
        for tensor in tensors:
            self._origins[tensor] = origin
            base = private.base_of(tensor)
            if base is not None:  # it may have been written through this view
                self._origins[base] = _Origin(self._origin(base).inputs | inputs)
            elif inputs:
                self.seen.largest = max(self.seen.largest, tensor.numel() * tensor.element_size())
        if name == "split" and self._watches_sizes and len(args) > 1 and isinstance(args[1], int):
            self._note_pieces(args, kwargs, len(tensors))

    def _note_pieces(self, args: Any, kwargs: Any, count: int) -> None:
        """Note the number of pieces from a `split` as a decision, since it depends on a size."""
        frame, size = _users_frame(), args[0].size(args[2] if args[2:] else kwargs.get("dim", 0))
        goal = count * plain(args[1]) + 1
        self._add(frame, Decision(count, source_of(frame), size, goal, is_branch=False))

    def _origin(self, tensor: torch.Tensor) -> _Origin:
        return self._origins.get(tensor, self._unknown)  # type: ignore[no-any-return]

    def _inputs_of(self, arguments: Any) -> frozenset[str]:
        of_tensors = (self._origin(each).inputs for each in flat(arguments, torch.Tensor))
        of_numbers = (each.inputs for each in flat(arguments, WatchedNumber))
        return frozenset[str]().union(*of_tensors, *of_numbers)

    def _add(self, frame: FrameType, decision: Decision, detail: Hashable = None) -> None:
        place = frame.f_code, frame.f_lasti, decision.is_branch, detail
        if not self._turns[place]:
            self.seen.has_while |= may_be_in_while(frame, watch.__code__)
        if self._turns[place] < _TURNS:
            self.seen.decisions[Site(place, self._turns[place])] = decision
        self._turns[place] += 1


class _OfCounts:
    """A listener for data-dependent sizes, which forwards to the watcher with `is_count=True`."""

    def __init__(self, watcher: _Watcher) -> None:
        self._watcher = watcher

    @property
    def is_done(self) -> bool:
        return self._watcher.is_done

    def decided(self, outcome: bool | int, level: float, goal: float, inputs: Any) -> bool | int:
        return self._watcher.decided(outcome, level, goal, inputs, is_count=True)

    def converted(self, value: float, inputs: frozenset[str]) -> float:
        return self._watcher.converted(value, inputs, is_count=True)


def _users_frame() -> FrameType:
    """Return the innermost frame that is neither torch's nor ours, or else the run's outermost."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code is not watch.__code__ and not is_users(frame):
        frame = frame.f_back
    return frame
