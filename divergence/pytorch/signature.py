"""Works out how a sample is passed to `forward`."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch

from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.numerics.dtypes import Array
from divergence.pytorch import tree
from divergence.pytorch.private import uncompiled
from divergence.pytorch.tensors import bytes_of, to_numpy, to_torch

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_UNNAMED = "args."  # how the name of an argument that goes to `*args` starts


@dataclass(frozen=True)
class Arguments:
    """One call of `forward`. `names` are the parameters that `args` go to."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]

    @property
    def nbytes(self) -> int:
        return sum(map(bytes_of, self.leaves().values()))

    def rebuilt(self, convert: Callable[[Any], Any]) -> Arguments:
        args, kwargs = tree.rebuild((self.args, self.kwargs), convert)
        return Arguments(args, kwargs, self.names)

    def copied(self) -> Arguments:
        return self.rebuilt(lambda leaf: leaf.clone() if torch.is_tensor(leaf) else leaf.copy())

    def with_leaves(self, arrays: Mapping[str, Array]) -> Arguments:
        """Return the call with the tensors at some paths replaced."""
        leaves = self.leaves()
        new = {id(leaves[path]): array for path, array in arrays.items()}
        return self.rebuilt(lambda old: _like(new[id(old)], old) if id(old) in new else old)

    def arrays(self) -> dict[str, Any]:
        return {path: to_numpy(leaf) for path, leaf in self.leaves().items()}

    def with_parameter(self, name: str, value: Any) -> Arguments:
        if name not in self.names:
            return replace(self, kwargs={**self.kwargs, name: value})
        at = self.names.index(name)
        return replace(self, args=(*self.args[:at], value, *self.args[at + 1 :]))

    def by_parameter(self) -> dict[str, Any]:
        return {**dict(zip(self.names, self.args, strict=True)), **self.kwargs}

    def leaves(self) -> dict[str, Any]:
        return dict(tree.leaves(self.by_parameter()))

    def as_sample(self) -> CapturedCall:
        """Return the call as a mapping by name, or as a tuple if some argument has no name."""
        has_names = not any(name.startswith(_UNNAMED) for name in self.names)
        if has_names and self.kwargs.keys().isdisjoint(self.names):
            named = NamedCall(self.by_parameter())
            named.positional = self.names
            return named
        unnamed = UnnamedCall((*self.args, self.kwargs) if self.kwargs else self.args)
        unnamed.has_keywords = bool(self.kwargs)
        return unnamed


class CapturedCall(ABC):
    """A sample that knows which of its values were passed by position, and which by keyword."""

    @abstractmethod
    def as_made(self) -> tuple[tuple[Any, ...], dict[str, Any]]: ...


class NamedCall(dict[str, Any], CapturedCall):
    """The arguments by name. The `positional` ones were passed without theirs."""

    positional: tuple[str, ...] = ()

    def as_made(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = list(takewhile(self.__contains__, self.positional))
        keywords = {name: value for name, value in self.items() if name not in names}
        return tuple(self[name] for name in names), keywords


class UnnamedCall(tuple[Any, ...], CapturedCall):
    """The arguments of `forward(*args, **kwargs)`: in order, and then any keywords as a dict."""

    has_keywords = False

    def as_made(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self[:-1], self[-1]) if self.has_keywords else (tuple(self), {})


def _like(array: Array, old: Any) -> Any:
    if not torch.is_tensor(old):  # strings
        return array
    new = to_torch(array)
    is_pairs = old.is_complex() and not new.is_complex()
    return (torch.view_as_complex(new.contiguous()) if is_pairs else new).to(old)


class Signature:
    """`names` are the parameters of a module's `forward`, without `*args` and `**kwargs`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._signature = _inspect(module)
        parameters = self._signature.parameters.values()
        self.positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        keywords = [each.name for each in parameters if each.kind == _Parameter.KEYWORD_ONLY]
        self.names = self.positional + keywords

    def take_any_keyword(self) -> None:
        parameters = list(self._signature.parameters.values())
        if not any(each.kind == _Parameter.VAR_KEYWORD for each in parameters):
            more = _Parameter("_others", _Parameter.VAR_KEYWORD)
            self._signature = self._signature.replace(parameters=[*parameters, more])

    def without(self, call: Arguments, name: str) -> Arguments | None:
        """Return a call with one parameter left at its default, or None if it has none."""
        parameter = self._signature.parameters.get(name)
        if parameter is None:  # it goes to **kwargs, or to *args
            rest = {key: value for key, value in call.kwargs.items() if key != name}
            return replace(call, kwargs=rest) if name in call.kwargs else None
        is_required = parameter.default is _Parameter.empty
        return None if is_required else call.with_parameter(name, parameter.default)

    def numbers_left_out(self, call: Arguments) -> dict[str, bool | int | float]:
        """Return the defaults that a call relies on, if they are numbers or flags."""
        given, found = call.by_parameter(), {}
        for name, parameter in self._signature.parameters.items():
            if name not in given and isinstance(parameter.default, bool | int | float):
                found[name] = parameter.default
        return found

    def takes(self, inputs: Mapping[str, Any]) -> bool:
        """Tell whether a mapping's keys are the names of the parameters."""
        if isinstance(inputs, CapturedCall):
            return True
        try:
            self._signature.bind(**inputs)
        except TypeError:
            return False
        return not inputs or not set(inputs).isdisjoint(self.names)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        names = self.positional + [f"{_UNNAMED}{at}" for at in range(len(args))]
        return Arguments(args, kwargs, tuple(names[: len(args)]))

    def bind(self, inputs: Any) -> Arguments:
        problem = None
        for args, kwargs in self._readings(inputs):
            try:
                self._signature.bind(*args, **kwargs)
            except TypeError as error:
                problem = problem or error
                continue
            return self.named(args, kwargs)
        advice = either(
            "Pass a tuple of its positional arguments, or a mapping by argument name.",
            "Give --inputs one .npy file for each, or an .npz with those names.",
        )
        raise DivergenceError(
            f"The inputs do not fit forward({', '.join(self._signature.parameters)}): {problem}. "
            + advice
        )

    def _readings(self, inputs: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        if isinstance(inputs, CapturedCall):
            yield inputs.as_made()
        elif isinstance(inputs, Mapping):
            yield (), dict(inputs)
            if not set(inputs) & set(self.names):
                yield (inputs,), {}
        elif isinstance(inputs, tuple | list):
            # torch.onnx.export reads a trailing dict as keyword arguments.
            last = inputs[-1] if inputs else None
            if isinstance(last, dict) and last and set(last) <= set(self.names):
                yield tuple(inputs[:-1]), last
            yield tuple(inputs), {}
            if isinstance(inputs, list):
                yield (inputs,), {}
        else:
            yield (inputs,), {}


def _inspect(module: Any) -> inspect.Signature:
    """A compiled module keeps the real `forward` inside, and a scripted one has only a schema."""
    forward = uncompiled(module).forward
    if (schema := getattr(forward, "schema", None)) is None:
        return inspect.signature(forward)

    def parameter(spec: Any) -> inspect.Parameter:
        default = None if spec.has_default_value() else _Parameter.empty
        return _Parameter(spec.name, _Parameter.POSITIONAL_OR_KEYWORD, default=default)

    return inspect.Signature(list(map(parameter, schema.arguments[1:])))
