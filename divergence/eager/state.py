"""Leaves the user's module and random state as they were, whatever a forward pass does to them."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from divergence.eager.tensors import is_plain

_COPIED_BYTES = 32 << 20


class Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch._dynamo, which takes seconds


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that an op is about to write to."""
    schema = getattr(func, "_schema", None)
    found: list[Any] = []
    if schema is not None and (schema.is_mutable or "batch_norm" in schema.name):
        for at, argument in enumerate(schema.arguments):
            # Batch norm updates its running statistics without declaring it.
            if (argument.alias_info and argument.alias_info.is_write) or "running" in argument.name:
                value = args[at] if at < len(args) else kwargs.get(argument.name)
                found += value if isinstance(value, list | tuple) else [value]
    return [value for value in found if isinstance(value, torch.Tensor) and is_plain(value)]


class Backup(Mode):
    """Copies small tensors at once, and large ones only when an op is about to write to them."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._places = [(tensor, tensor.detach()) for tensor in tensors]
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.watched: dict[int, list[torch.Tensor]] = {}
        room = _COPIED_BYTES
        for _, data in sorted(self._places, key=lambda place: place[1].nbytes):
            room -= data.nbytes
            if room >= 0:
                self._copies.append((data, data.clone()))
            else:
                self.watched.setdefault(storage_key(data), []).append(data)

    def before_write(self, tensor: torch.Tensor) -> None:
        self._copies += [(data, data.clone()) for data in self.watched.pop(storage_key(tensor), ())]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written(func, args, kwargs or {}):
            self.before_write(tensor)
        return func(*args, **(kwargs or {}))

    def restore(self) -> None:
        for data, copy in self._copies:
            if data.shape != copy.shape or not torch.equal(data, copy):
                with torch.inference_mode(data.is_inference()):
                    data.data.copy_(copy)  # through .data, so that autograd sees no new version
        for tensor, data in self._places:
            if not tensor.is_set_to(data):
                tensor.data = data


@contextmanager
def same_random_state() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(list(devices), device_type="cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@contextmanager
def preserved(module: torch.nn.Module) -> Iterator[Backup]:
    """Undo changes to attributes, buffers and parameters. Enter the Backup to watch large ones."""
    containers: list[Any] = []
    tensors = {id(tensor): tensor for tensor in [*module.parameters(), *module.buffers()]}
    for each in module.modules():
        members = vars(each).values()
        containers += [vars(each), *(m for m in members if isinstance(m, dict | list | set))]
        tensors.update((id(m), m) for m in members if isinstance(m, torch.Tensor))
    saved = [container.copy() if container else None for container in containers]
    lazy = torch.nn.parameter.is_lazy
    backup = Backup([t for t in tensors.values() if not lazy(t) and is_plain(t)])
    try:
        with same_random_state():
            yield backup
    finally:
        for container, content in zip(containers, saved, strict=True):
            if container or content:
                container.clear()
                refill = container.extend if isinstance(container, list) else container.update
                refill(content or ())
        backup.restore()
