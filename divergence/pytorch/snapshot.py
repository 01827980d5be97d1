"""Notes all that a module holds, tells what has changed since, and puts that back.

Only what has changed is put back, entry by entry, so the module is whole at every instant.
"""

import operator
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from divergence.pytorch.backup import Backup
from divergence.pytorch.randomness import accessors_of
from divergence.pytorch.tensors import is_plain
from divergence.pytorch.tree import is_plain_object
from divergence.random_state import Accessors, as_bytes, global_generators

# A cache of layers is two objects deep. More than three objects deep, an attribute may lead on to
# the rest of the program, such as a trainer's data set. So past that depth, the number of values
# and the size of each array that are saved are limited.
_OWN_OBJECTS, _FAR_VALUES, _FAR_ARRAY_BYTES = 3, 20_000, 32 << 20
_OWN_DICTS = re.compile(r"_(buffers|parameters|modules)\.")
_ABSENT = object()
_Pending = tuple[str, Any, int]  # a value's name, the value, and how many objects deep it lies


@dataclass
class _State:
    """An array or a random generator, with the state that it had."""

    accessors: Accessors
    then: Any

    @property
    def has_changed(self) -> bool:
        return as_bytes(self.accessors.get()) != as_bytes(self.then)


class Snapshot:
    """A module's attributes, what lies within them, its tensors' data, and the random state.

    Each part has a name, which is the same in every snapshot of that module. Without `can_guard`,
    no run will enter `backup` as a mode, so all tensors are copied at once.
    """

    def __init__(self, module: torch.nn.Module, *, can_guard: bool) -> None:
        self._containers: list[tuple[str, Any, Any]] = []
        self._generators = {n: _State(each, each.get()) for n, each in global_generators().items()}
        self._states = {f"<{name}>": each for name, each in self._generators.items()}
        self._far_room = _FAR_VALUES
        self._tensors = dict(chain(module.named_parameters(), module.named_buffers()))
        modules = dict(module.named_modules())
        self._seen = set(map(id, [*self._tensors.values(), *modules.values()]))
        pending = deque(
            (f"{name}." if name else "", vars(each), 0) for name, each in modules.items()
        )
        while pending:
            pending += self._add(*pending.popleft())
        lazy = torch.nn.parameter.is_lazy
        plain = {
            name: each for name, each in self._tensors.items() if not lazy(each) and is_plain(each)
        }
        self.backup = Backup(plain, can_guard=can_guard)

    def changed(self) -> set[str]:
        """Return the names of the parts that are no longer as they were."""
        names = {*self.backup.changed(), *self.backup.moved()}
        names.update(name for name, state in self._states.items() if state.has_changed)
        for prefix, container, content in self._containers:
            if _is_unchanged(container, content):
                continue
            if isinstance(content, dict):
                names.update(f"{prefix}{key}" for key in _changed_keys(container, content))
            else:
                names.add(prefix)
        return names

    def changed_attributes(self) -> list[str]:
        """Return the user's names for the changed buffers and attributes; no global generators."""
        own = (name for name in self.changed() if not name.startswith("<"))
        return sorted({_OWN_DICTS.sub("", name).rstrip(".") for name in own})

    def accept(self, names: Collection[str]) -> None:
        """Let the changes to some parts stand."""
        self.backup.forget(names)
        self._states = {name: each for name, each in self._states.items() if name not in names}
        self._containers = [
            each for each in self._containers if isinstance(each[2], dict) or each[0] not in names
        ]
        for prefix, container, content in self._containers:
            for key in _changed_keys(container, content) if isinstance(content, dict) else ():
                if f"{prefix}{key}" not in names:
                    continue
                content[key] = container.get(key, _ABSENT)
                if content[key] is _ABSENT:
                    del content[key]

    def rewind_random_state(self) -> None:
        for each in self._generators.values():
            each.accessors.put(each.then)

    def restore(self) -> None:
        for _, container, content in self._containers:
            if not _is_unchanged(container, content):
                _put_back(container, content)
        for state in self._states.values():
            if state.has_changed:
                state.accessors.put(state.then)
        self.backup.restore()

    def _add(self, name: str, value: Any, objects: int) -> list[_Pending]:
        """Note one value, and return those that lie within it."""
        is_far = objects > _OWN_OBJECTS
        if id(value) in self._seen or (is_far and not self._has_room_for(value)):
            return []
        self._seen.add(id(value))
        if isinstance(value, dict | list | set | deque):
            content = dict(value) if isinstance(value, dict) else list(value)
            self._containers.append((name, value, content))
            return _items(name, content, objects)
        if isinstance(value, tuple):
            return _items(name, value, objects)
        if isinstance(value, torch.Tensor):
            self._tensors[name] = value
        elif isinstance(value, np.ndarray):
            self._add_array(name, value)
        elif accessors := accessors_of(value):
            self._states[name] = _State(accessors, accessors.get())
        elif _holds_state(value):
            return [(name, vars(value), objects + 1)]
        return []

    def _has_room_for(self, value: Any) -> bool:
        if isinstance(value, np.ndarray):
            return value.nbytes <= _FAR_ARRAY_BYTES
        count = len(value) if isinstance(value, dict | list | set | deque | tuple) else 1
        if count > self._far_room:
            return False
        self._far_room -= count
        return True

    def _add_array(self, name: str, array: Any) -> None:
        if array.flags.writeable:
            accessors = Accessors(lambda: array, partial(np.copyto, array))
            self._states[name] = _State(accessors, array.copy())


def _holds_state(value: Any) -> bool:
    """Tell whether an object's attributes should be saved too.

    That includes a module kept in a plain list, which is not a submodule but still runs.
    """
    return is_plain_object(value) or isinstance(value, torch.nn.Module)


def _items(prefix: str, items: Any, objects: int) -> list[_Pending]:
    found = []
    for key, item in items.items() if isinstance(items, dict) else enumerate(items):
        if not isinstance(item, str | int | float | None):
            found.append((f"{prefix}{key}.", item, objects))
    return found


def _changed_keys(now: dict[Any, Any], then: dict[Any, Any]) -> list[Any]:
    return [key for key in {*now, *then} if now.get(key, _ABSENT) is not then.get(key, _ABSENT)]


def _is_unchanged(container: Any, content: Any) -> bool:
    if len(container) != len(content) or not content:
        return len(container) == len(content)
    if isinstance(container, set):
        return container == set(content)
    same_keys = all(map(operator.is_, container, content))
    return same_keys and (
        isinstance(content, list) or all(map(operator.is_, container.values(), content.values()))
    )


def _put_back(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif isinstance(container, deque):
        container.clear()
        container.extend(content)
    elif isinstance(container, set):
        container.update(content)
        container.intersection_update(content)
    else:
        for key, value in content.items():  # a Counter's update() would add them up
            container[key] = value
        for key in container.keys() - content.keys():
            del container[key]
        if list(container) != list(content):  # a run deleted one, which changed their order
            for key in content:
                container[key] = container.pop(key)
