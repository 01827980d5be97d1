"""A tensor that stays on the device that computed it.

A search needs only a value's shape, type, fingerprint and distance from another, which the device
works out. A numpy array can be used as a handle: the methods that both have use numpy's names.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from divergence.numerics.dtypes import Array, family
from divergence.numerics.gaps import Gaps


class Handle(ABC):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        """Return the whole value on the host. It is copied there once."""
        return self._on_host

    @cached_property
    def _on_host(self) -> Array:
        return self.download()

    @abstractmethod
    def download(self) -> Array: ...

    @abstractmethod
    def take(self, positions: Array) -> Array:
        """Return the elements at some flat positions."""

    @abstractmethod
    def min(self) -> float: ...

    @abstractmethod
    def max(self) -> float: ...

    @abstractmethod
    def reshape(self, shape: tuple[int, ...]) -> Handle: ...

    @abstractmethod
    def astype(self, dtype: np.dtype[Any]) -> Handle | Array: ...

    @abstractmethod
    def perturbed(self, signs: Array, share: float, amount: float) -> Handle:
        """Return `x * (1 + sign * share) + sign * amount` for each element, with `signs` repeated.

        Whole numbers are left unchanged, and so are values that would overflow.
        """

    @abstractmethod
    def measure(
        self, expected: Handle | Array, actual: Handle | Array, tolerance: float, *, by_parts: bool
    ) -> list[Gaps] | None:
        """Compare two tensors of one shape and family on this device, as the host would.

        Return the gaps on the whole tensor's scale, followed by those on its parts' scales. The
        error is infinite if the tensors differ in NaN or infinity. None means that the host must
        compare them instead.
        """


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | Handle)


def holds_floats(value: Any) -> bool:
    return is_tensor(value) and family(value.dtype) == "float"


def on_host(value: Any) -> Any:
    """Return a handle's array, and any other value as it is."""
    return value.numpy() if isinstance(value, Handle) else value
