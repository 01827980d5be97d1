"""Sees the calls of ONNX Runtime's sessions: `run`, `run_with_ort_values` and IO binding.

The native class is watched, beneath `InferenceSession`. So a subclass is seen too, and so is a
method that was bound earlier, as in `predict = partial(session.run, None)`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from divergence.numerics.dtypes import Array
from divergence.watching import bindings
from divergence.watching.call import Arrays, Donor, LiveCall, Watcher
from divergence.watching.patches import Patches, Replacement

_Method = Callable[..., Any]
_CALLERS = 4  # frames, among which the Python object of a native session is looked for


def watching_sessions(watcher: Watcher) -> AbstractContextManager[None]:
    """Route every session call, in any thread, through `watcher`."""
    return _PATCHES.used_by(watcher)


def run_session(session: Any, feeds: Arrays) -> dict[str, Array]:
    """Run a session without its fallback, which would move it to the CPU for good on an error."""
    names = [each.name for each in session.get_outputs()]
    results = session._sess.run(names, _contiguous(feeds), None)
    return _tensors(dict(zip(names, results, strict=True)))


class _SessionCall(LiveCall):
    is_session = True

    def __init__(self, session: Any, proceed: _Method, plain_run: _Method, *args: Any) -> None:
        self.model, self._proceed, self._plain_run, self._args = session, proceed, plain_run, args

    def unread(self) -> tuple[str, ...]:
        read = self.inputs()
        required = [each for each in self.model.get_inputs() if "optional" not in each.type]
        return tuple(each.name for each in required if each.name not in read)


class PlainCall(_SessionCall):
    """A call of `run`."""

    @property
    def feeds(self) -> dict[str, Any]:
        """The inputs as they were given, sequences and maps included."""
        return {name: _from_ort_value(value) for name, value in self._args[1].items()}

    def inputs(self) -> dict[str, Array]:
        found = self.feeds
        for each in self.model.get_inputs():
            if isinstance(found.get(each.name), list) and each.type.startswith("tensor("):
                element = TensorProto.DataType.Value(each.type[len("tensor(") : -1].upper())
                found[each.name] = np.array(
                    found[each.name], helper.tensor_dtype_to_np_dtype(element)
                )
        return _tensors(found)

    def run(self, changed: Arrays | None = None, donor: Donor | None = None) -> Any:
        names, feeds, *rest = self._args
        return self._proceed(names, {**feeds, **_contiguous(changed)} if changed else feeds, *rest)

    def outputs(self, result: Any) -> dict[str, Array]:
        return _tensors(dict(zip(self._args[0], result, strict=False)))

    def with_outputs(self, result: Any, changed: Arrays) -> Any:
        named = zip(self._args[0], result, strict=False)
        return [np.array(changed[n], order="C") if n in changed else value for n, value in named]


class _BufferedCall(_SessionCall):
    """A call whose values lie in buffers, perhaps on a device, which cannot change their shape."""

    _inputs: dict[str, Array] | None = None
    _instead: dict[str, Array] | None = None  # the outputs for the changed inputs

    def _read_inputs(self) -> dict[str, Array]:
        raise NotImplementedError

    def _buffers(self, result: Any) -> dict[str, Any]:
        """Return the native OrtValue of each output."""
        raise NotImplementedError

    def inputs(self) -> dict[str, Array]:
        if self._inputs is None:
            self._inputs = self._read_inputs()
        return self._inputs

    def run(self, changed: Arrays | None = None, donor: Donor | None = None) -> Any:
        if changed:  # first, since an output may be bound to an input's buffer
            names = [each.name for each in self.model.get_outputs()]
            results = self._plain_run(names, _contiguous({**self.inputs(), **changed}), None)
            self._instead = _tensors(dict(zip(names, results, strict=True)))
        result = self._proceed(*self._args)
        return self.with_outputs(result, self._instead) if self._instead else result

    def outputs(self, result: Any) -> dict[str, Array]:
        buffers = self._buffers(result)
        if self._instead:
            return {name: value for name, value in self._instead.items() if name in buffers}
        return bindings.read_values(self.model, buffers)

    def with_outputs(self, result: Any, changed: Arrays) -> Any:
        for name, buffer in self._buffers(result).items():
            if name in changed:
                bindings.write(self.model, buffer, changed[name])
        return result


class _OrtValuesCall(_BufferedCall):
    def _read_inputs(self) -> dict[str, Array]:
        return bindings.read_values(self.model, self._args[0])

    def _buffers(self, result: Any) -> dict[str, Any]:
        return {name: result[at] for at, name in enumerate(self._args[1])}


class _BoundCall(_BufferedCall):
    binding: Any = None  # the Python object of the native one that is passed

    def _read_inputs(self) -> dict[str, Array]:
        return bindings.read_inputs(self.model, self.binding)

    def _buffers(self, result: Any) -> dict[str, Any]:
        return bindings.output_buffers(self.model, self.binding)


def _from_ort_value(value: Any) -> Any:
    return value.numpy() if hasattr(value, "_ortvalue") else value


def _tensors(values: dict[str, Any]) -> dict[str, Array]:
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _contiguous(values: Arrays) -> dict[str, Array]:
    return {name: np.asarray(value, order="C") for name, value in values.items()}


def _owner(attribute: str, native: Any) -> Any:
    """Return the Python object that holds a native one, from the frames that made this call."""
    frame = sys._getframe(2)
    for _ in range(_CALLERS):
        if frame.f_globals.get("__package__") == "onnxruntime.capi":
            for value in frame.f_locals.values():
                if getattr(value, attribute, None) is native:
                    return value
        frame = frame.f_back or frame
    return None


def _watched(kind: type[_SessionCall], method: _Method, plain_run: _Method) -> _Method:
    def watched(native: Any, *args: Any) -> Any:
        proceed: _Method = partial(method, native)
        session = _owner("_sess", native)
        binding = _owner("_iobinding", args[0]) if kind is _BoundCall else None

        def through(watcher: Watcher, inner: _Method, *given: Any) -> Any:
            call = kind(session, inner, partial(plain_run, native), *given)
            if isinstance(call, _BoundCall):
                call.binding = binding
            return watcher(call)

        for watcher in _PATCHES.users if session else ():
            proceed = partial(through, watcher, proceed)
        return proceed(*args)

    return watched


def _replacements() -> Iterator[Replacement]:
    with suppress(ImportError):  # two programs may both use PyTorch alone
        native = import_module("onnxruntime.capi._pybind_state").InferenceSession
        kinds: dict[str, type[_SessionCall]] = {
            "run": PlainCall,
            "run_with_ort_values": _OrtValuesCall,
            "run_with_iobinding": _BoundCall,
        }
        for name, kind in kinds.items():
            yield native, name, _watched(kind, getattr(native, name), native.run)
        yield from bindings.replacements()


_PATCHES = Patches[Watcher](_replacements)
