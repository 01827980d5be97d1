"""What the host or a device works out about two float tensors."""

from typing import Any, NamedTuple

import numpy as np


class Gaps(NamedTuple):
    """The statistics of the differences between two float tensors.

    `squares` is the sum of `(gap / scale) ** 2`. `error` and `worst` are as in a `Difference`,
    where `differing` is called `count` and `at` is called `index`.
    """

    error: float = 0.0
    worst: float = 0.0
    squares: float = 0.0
    differing: int = 0
    at: tuple[int, ...] = ()


def index_of(position: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Turn a flat position into an index."""
    return tuple(int(each) for each in np.unravel_index(position, shape))
