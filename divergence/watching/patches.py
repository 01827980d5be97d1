"""Replaces attributes of other libraries' classes, for as long as anything watches."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from divergence.safety import undoing

Replacement = tuple[type, str, Any]  # a class, an attribute's name and its new value
_T = TypeVar("_T")


class Patches(Generic[_T]):
    """A set of replacements that is in place while it has any `users`, in any threads."""

    def __init__(self, replacements: Callable[[], Iterable[Replacement]]) -> None:
        self.users: tuple[_T, ...] = ()
        self._replacements = replacements
        self._originals: list[Replacement] = []
        self._changing = threading.RLock()

    @contextmanager
    def used_by(self, user: _T) -> Iterator[None]:
        with undoing(lambda: self._remove(user)):
            self._add(user)
            yield

    def _add(self, user: _T) -> None:
        with self._changing:
            self.users = (*self.users, user)
            if self._originals:
                return
            for owner, name, value in list(self._replacements()):
                self._originals.append((owner, name, vars(owner)[name]))
                setattr(owner, name, value)

    def _remove(self, user: _T) -> None:
        with self._changing:
            self.users = tuple(each for each in self.users if each is not user)
            while self._originals and not self.users:
                setattr(*self._originals[-1])
                self._originals.pop()
