"""The arithmetic of a runtime that holds float32 tensors, and computes with fewer bits."""

from typing import Any, Literal, cast, get_args

import numpy as np

from divergence.errors import DivergenceError
from divergence.numerics.dtypes import as_wide, is_float
from divergence.numerics.tolerances import TF32_TOLERANCE, to_tf32, type_tolerance

Precision = Literal["tf32", "float16", "bfloat16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def read_precision(given: Any) -> Precision | None:
    if given is not None and given not in PRECISIONS:
        raise DivergenceError(
            f"precision={given!r} is not known. Use one of {PRECISIONS}, or None."
        )
    return cast("Precision | None", given)


def tolerance_for(precision: Precision) -> float:
    return TF32_TOLERANCE if precision == "tf32" else type_tolerance(np.dtype(precision))


def rounded_to(precision: Precision, value: Any) -> Any:
    """Return a value as that arithmetic sees it, in its own type."""
    if not is_float(value) or value.dtype.kind == "c":
        return value
    if precision == "tf32":
        return to_tf32(value) if value.dtype == np.float32 else value
    return as_wide(value).astype(precision).astype(np.float32).astype(value.dtype, copy=False)
