"""What the host or a device works out about two float tensors."""

from typing import Any, NamedTuple

import numpy as np


class Gaps(NamedTuple):
    """`squares` sums those of the gaps over the scale. The rest is as in a `Difference`."""

    error: float = 0.0
    worst: float = 0.0
    squares: float = 0.0
    differing: int = 0
    at: tuple[int, ...] = ()


def index_of(position: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Turn a flat position into an index."""
    return tuple(int(each) for each in np.unravel_index(position, shape))
