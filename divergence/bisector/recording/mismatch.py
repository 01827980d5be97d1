"""A recording that differs for a reason outside the model."""

from dataclasses import dataclass
from typing import Literal

from divergence.numerics.dtypes import Array
from divergence.processing.words import Sides

OBSTACLE = "The sides differ before or after the model."
SIDES = Sides("your run", "the recorded run")


@dataclass(frozen=True)
class Mismatch:
    """An input that was prepared otherwise, or an output that was changed before it was saved."""

    stage: Literal["inputs", "outputs"]
    name: str
    ours: Array
    theirs: Array
    observation: str
    explanation: str
    is_whole: bool = True  # it explains the whole difference
