"""The public side that runs each row of a batch alone."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class RowByRow:
    """Another side, run on each row of the first axis alone, with its results joined again.

    Against that side itself, it shows whether a row's result depends on the rest of its batch.
    The op through which it does has the cause "batch".

    Args:
        side: A module, a model, or any other side that can be run again, but no program.

    Example:
        >>> find_first_divergence(RowByRow(module), module, x.expand(2, -1, -1, -1)).verdict
        'match'
    """

    side: Any
