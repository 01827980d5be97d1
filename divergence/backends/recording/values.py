"""The values of a run that has been made. Each is read from its file only when it is needed."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from divergence.backends.storage import in_shape, in_type, narrowed_to, with_open_rows
from divergence.dialect import option
from divergence.errors import DivergenceError
from divergence.numerics.arithmetic import Precision
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, family, is_float, is_whole

Readers = Mapping[str, Callable[[], Array]]
# What raw bytes may hold in place of the model's own type.
OTHER_TYPES = {
    "float": tuple(map(np.dtype, ("float16", "bfloat16", "float32", "float64"))),
    "int": tuple(map(np.dtype, ("int32", "int64"))),
    "bool": tuple(map(np.dtype, ("int32", "float32"))),
}
ALIKE = 0.25  # the relative rms error up to which bytes are taken to be of another type


class ByteOrderError(DivergenceError):
    """A raw file is big-endian, so no other reading of it needs trying."""

    @classmethod
    def about(cls, place: str) -> "ByteOrderError":
        return cls(
            f"The recorded {place} is big-endian: it fits the model only with its bytes reversed. "
            "Write all raw files little-endian; in Java, with a ByteBuffer after "
            "order(ByteOrder.LITTLE_ENDIAN)."
        )


@dataclass(frozen=True, eq=False)
class Recorded:
    """The saved values of one run, by name.

    `untouched` has the outputs of a run with no inner value exposed, if there was one.
    """

    readers: Readers
    untouched: Readers = field(default_factory=dict)
    is_of_this_model: bool = False  # that was checked, weights and all
    precision: Precision | None = None
    origin: str = ""  # what made it, if it says so
    notes: tuple[str, ...] = ()
    files: Mapping[str, Path] = field(default_factory=dict)  # the file that holds each value
    raw: Collection[str] = ()  # the values that are bytes, with neither a type nor a shape
    raw_floats: np.dtype[Any] | None = None  # their floats' type, if it is not the model's
    swaps_inputs: bool = False  # set only to find out whether raw inputs are big-endian
    open_sized: Collection[str] = ()  # the values whose size the data decides

    def __contains__(self, name: str) -> bool:
        return name in self.readers

    def read(self, name: str, like: Any = None) -> Array:
        """Return a value in the shape and type of `like`, the model's own. 16-bit floats stay."""
        value = self.readers[name]()
        if not isinstance(like, np.ndarray) or self.is_of_this_model:
            return value
        stored = self._typed(name, value, like) if name in self.raw else value
        self._refuse_other_family(name, stored, like)
        value = in_shape(stored, like.shape)
        if (name in self.raw and value.size != like.size) or value.ndim < like.ndim:
            value = self._with_other_rows(name, stored, like)
        return value if narrowed_to(value.dtype, like.dtype) else in_type(value, like.dtype)

    def as_input(self, name: str, like: Any) -> Array:
        """Return a value in the model's own type, so that a node can be run on it."""
        value = self.read(name, like)
        return in_type(value, like.dtype) if isinstance(like, np.ndarray) else value

    def place_of(self, name: str) -> str:
        return f"{name!r} in {self.files[name]}" if name in self.files else repr(name)

    def _refuse_other_family(self, name: str, value: Array, like: Array) -> None:
        """Raise if a value has text for numbers, or integers for fractions."""
        is_text = family(value.dtype) == "text" != family(like.dtype)
        is_integer = family(value.dtype) == "int" and is_float(like)
        if is_text or (is_integer and not is_whole(like).all()):
            raise DivergenceError(
                f"The recorded {self.place_of(name)} holds {value.dtype}, and the model gives "
                f"{like.dtype}. Save it as numbers of that type: not as text, quantised integers, "
                "or the bits of 16-bit floats."
            )

    def _typed(self, name: str, data: Array, like: Array) -> Array:
        """Interpret raw bytes as numbers.

        A type other than the expected one is used only if it gives values close to `like`.
        """
        kind, known = family(like.dtype), like.dtype
        if kind == "float" and self.raw_floats is not None and data.size != like.nbytes:
            known = self.raw_floats
        has_known_size = data.size == like.size * known.itemsize
        for dtype in [known] if has_known_size else OTHER_TYPES.get(kind, ()):
            if data.size == like.size * dtype.itemsize:
                value = data.view(dtype)
                if _is_like(value, like):
                    return value
                swapped = value.byteswap()
                if shows_byte_order(swapped) and _is_like(swapped, like):
                    raise ByteOrderError.about(self.place_of(name))
        if data.size % known.itemsize:
            raise self._misfit(name, f"{data.size} bytes", like)
        return data.view(known)

    def _with_other_rows(self, name: str, value: Array, like: Array) -> Array:
        """Reshape a value whose number of rows depends on the data, such as a detector's boxes.

        Raise for any other value, which must have the model's own size.
        """
        rows = with_open_rows(value, like.shape) if name in self.open_sized else None
        if rows is None:
            has = f"{value.nbytes} bytes" if name in self.raw else f"the shape {list(value.shape)}"
            raise self._misfit(name, has, like)
        return rows

    def _misfit(self, name: str, has: str, like: Array) -> DivergenceError:
        return DivergenceError(
            f"The recorded {self.place_of(name)} has {has}, and the model gives "
            f"{like.dtype}{list(like.shape)}, which takes {like.nbytes} bytes. Check that it is "
            "whole, of that type, and from the same inputs. For 16-bit floats, pass "
            f"{option('precision')}."
        )


def shows_byte_order(value: Array) -> bool:
    """Tell whether a match with this value would prove its byte order.

    Values next to 0 prove nothing: any round float is next to 0 once its bytes are reversed.
    """
    if not is_float(value):
        return value.itemsize > 1 and bool(value.any())
    return bool((np.abs(value) >= ml_dtypes.finfo(value.dtype).smallest_normal).any())


def _is_like(value: Array, like: Array) -> bool:
    restored = in_type(value, like.dtype).reshape(like.shape)
    return compare(like, restored).relative_rms <= ALIKE
