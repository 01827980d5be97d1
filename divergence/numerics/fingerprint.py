"""A small sample of a tensor, enough to find its equal among thousands without keeping them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from divergence.numerics import heap
from divergence.numerics.dtypes import Array, family
from divergence.numerics.handle import Handle
from divergence.numerics.values import scale_of

SAMPLES = 256
RELATED = 0.5  # the likeness from which one tensor is taken for a damaged copy of another
_HUGE = 1e30  # from here on a value is a mask, or stands for NaN or infinity
# Unequal tensors share one projection by chance about once in a thousand, and four hardly ever.
_DIRECTIONS = np.cos(np.outer([2.39996, 1.41421, 0.73205, 1.93185], np.arange(SAMPLES)))


@lru_cache(maxsize=512)
def positions(size: int) -> Array:
    """Return the flat positions to sample. They depend on the size alone, so reshapes agree."""
    if size <= SAMPLES:
        return np.arange(size)
    return np.sort(np.random.default_rng(size).integers(0, size, SAMPLES))


@dataclass(frozen=True)
class Fingerprint:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    size: int
    sample: Array  # float64, with NaN and infinity replaced by huge finite stand-ins

    @classmethod
    def of(cls, value: Any) -> Fingerprint | None:
        """Sample a numeric tensor; anything else has no fingerprint."""
        if isinstance(value, Handle):
            return cls.from_sample(value.shape, value.size, value.take(positions(value.size)))
        if not isinstance(value, np.ndarray) or family(value.dtype) == "text":
            return None
        heap.allocated(value.nbytes)
        return cls.from_sample(value.shape, value.size, value.flat[positions(value.size)])

    @classmethod
    def from_sample(cls, shape: tuple[int, ...], size: int, sample: Array) -> Fingerprint:
        wide = (np.abs(sample) if sample.dtype.kind == "c" else sample).astype(np.float64)
        if not np.isfinite(wide).all():
            wide = np.nan_to_num(wide, nan=-3e50, posinf=-2e50, neginf=-1e50)
        return cls(shape, sample.dtype, size, wide)

    @property
    def group(self) -> tuple[int, str]:
        """The size and type family. Only tensors of one group can be equal."""
        return self.size, family(self.dtype)

    def distance(self, other: Fingerprint) -> float:
        """Estimate the measure of `compare`, with this side as the reference."""
        if self.group != other.group:
            return float("inf")
        gap = np.abs(self.sample - other.sample)
        if not gap.any():
            return 0.0
        if family(self.dtype) != "float":
            return 1.0
        return float((gap / (np.abs(self.sample) + scale_of(self.sample) + 1e-300)).max())

    def gap(self, other: Fingerprint) -> float:
        """Return the rms difference of two samples of one group, relative to this one."""
        plain = (np.abs(self.sample) < _HUGE) & (np.abs(other.sample) < _HUGE)
        left, right = self.sample[plain], other.sample[plain]
        return float(np.linalg.norm(left - right) / (np.linalg.norm(left) + 1e-300))

    def likeness(self, other: Fingerprint) -> float:
        """Score from 0 to 1 how much one looks like a damaged copy of the other."""
        if self.group != other.group or not self.size:
            return 0.0
        left, right = self.sample, other.sample
        equal = np.abs(left - right) <= 1e-3 * np.abs(right)
        distinctive = (left != 0) | (right != 0)
        count = np.count_nonzero(distinctive)
        share = float(np.count_nonzero(equal & distinctive) / count) if count else 1.0
        plain = (np.abs(left) < _HUGE) & (np.abs(right) < _HUGE)
        if np.count_nonzero(plain) < 4:
            return share
        left, right = (each - each.sum() / each.size for each in (left[plain], right[plain]))
        norm = float(np.sqrt((left @ left) * (right @ right)))
        return max(share, float(left @ right) / norm if norm else 0.0)

    def summary(self) -> tuple[Array, float]:
        """Return a few projections of the sample, and the size that their rounding scales with."""
        plain = np.where(np.abs(self.sample) < _HUGE, self.sample, 0)
        return _DIRECTIONS[:, : plain.size] @ plain, float(np.sqrt(plain.size * (plain @ plain)))


class Index:
    """Finds the fingerprints that may equal a given one, in the order in which they were given."""

    def __init__(self, fingerprints: Mapping[str, Fingerprint]) -> None:
        groups: dict[tuple[int, str], dict[str, Array]] = defaultdict(dict)
        for name, fingerprint in fingerprints.items():
            groups[fingerprint.group][name] = fingerprint.summary()[0]
        self._groups = {group: _Sorted(keys) for group, keys in groups.items()}

    def near(self, fingerprint: Fingerprint, tolerance: float) -> list[str]:
        if fingerprint.group not in self._groups:
            return []
        key, size = fingerprint.summary()
        return self._groups[fingerprint.group].within(key, 2 * tolerance * size)


class _Sorted:
    """Keys in the order of their first projection, so that a lookup scans only a narrow band."""

    def __init__(self, keys: Mapping[str, Array]) -> None:
        self._names, stacked = np.array(list(keys), object), np.stack(list(keys.values()))
        self._order = np.argsort(stacked[:, 0])
        self._keys = stacked[self._order]
        self._first = self._keys[:, 0].copy()

    def within(self, key: Array, radius: float) -> list[str]:
        band = slice(
            self._first.searchsorted(key[0] - radius, "left"),
            self._first.searchsorted(key[0] + radius, "right"),
        )
        close = (np.abs(self._keys[band] - key) <= radius).all(axis=1)
        return list(self._names[np.sort(self._order[band][close])])
