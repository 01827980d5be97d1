"""Puts a module's tensors back as they were, whatever a forward pass has written to them."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from divergence.pytorch.private import (
    DispatchMode,
    modes_stop_compiled_code,
    schema_of,
    storage_key,
)
from divergence.pytorch.tensors import is_plain

_COPIED_BYTES = 32 << 20  # copying more than this would cost more than guarding it


def written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that an op is about to write to."""
    schema = schema_of(func)
    found: list[Any] = []
    if schema is not None and (schema.is_mutable or "batch_norm" in schema.name):
        for at, argument in enumerate(schema.arguments):
            # Batch norm updates its running statistics without declaring it.
            if (argument.alias_info and argument.alias_info.is_write) or "running" in argument.name:
                value = args[at] if at < len(args) else kwargs.get(argument.name)
                found += value if isinstance(value, list | tuple) else [value]
    return [value for value in found if isinstance(value, torch.Tensor) and is_plain(value)]


class Backup(DispatchMode):
    """Saves a module's tensors so that they can be restored.

    Small tensors are copied at once. Large ones are `guarded`: while this is entered as a dispatch
    mode, each is copied just before an op writes to it.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor], *, can_guard: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._places = {name: (tensor, tensor.detach()) for name, tensor in tensors.items()}
        self._copies: dict[str, torch.Tensor] = {}
        self.guarded: dict[int, list[str]] = {}
        room = _COPIED_BYTES if can_guard and not modes_stop_compiled_code() else math.inf
        for name, (_, data) in sorted(self._places.items(), key=lambda item: item[1][1].nbytes):
            room -= data.nbytes
            if room >= 0:
                self._copies[name] = data.clone()
            else:
                self.guarded.setdefault(storage_key(data), []).append(name)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise compiled code would run uncompiled under this mode

    def before_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Copy the guarded tensors that an op may write to.

        `detach` counts as a write: `numpy()` calls it, and the array can then be changed unseen.
        """
        is_handed_out = func is torch.ops.aten.detach.default and is_plain(args[0])
        for tensor in args[:1] if is_handed_out else written(func, args, kwargs):
            for name in self.guarded.pop(storage_key(tensor), ()):
                self._copies[name] = self._places[name][1].clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.before_op(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def changed(self) -> list[str]:
        return [
            name for name, copy in self._copies.items() if not _same(self._places[name][1], copy)
        ]

    def moved(self) -> list[str]:
        """Return the tensors that were given other memory, as by `tensor.data = ...`."""
        return [name for name, (tensor, data) in self._places.items() if not tensor.is_set_to(data)]

    def forget(self, names: Collection[str]) -> None:
        for name in names:
            self._places.pop(name, None)
            self._copies.pop(name, None)

    def restore(self) -> None:
        for name in self.changed():
            data = self._places[name][1]
            with torch.inference_mode(data.is_inference()):
                once = once_each(data.stride())
                data.data[once] = self._copies[name][once]  # so autograd sees no new version
        for name in self.moved():
            tensor, data = self._places[name]
            tensor.data = data


def once_each(strides: Sequence[int]) -> tuple[slice, ...]:
    """Return an index that selects each element in memory once.

    An expanded tensor overlaps itself, and can be written only through such an index.
    """
    return tuple(slice(None) if step else slice(1) for step in strides)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
