"""What Python decided from a size or a value while a module ran. A tracer freezes all of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from divergence.program.program import Source


class Site(NamedTuple):
    """One decision of a run: its place in the code, and how often that place was reached before."""

    place: Hashable
    turn: int


@dataclass(frozen=True)
class Decision:
    """A comparison that Python made, or a whole number that it worked out from a size.

    `level` is a number that varies with the input. The `outcome` changes when it reaches `goal`.
    """

    outcome: bool | int
    line: Source
    level: float | None = None  # None if no number tells how near the other outcome is
    goal: float = 0.0
    inputs: frozenset[str] = frozenset()  # the inputs whose values it depends on
    token: int | None = None  # the integer that it looks for in a tensor
    is_branch: bool = True  # if False, it may or may not affect control flow
    is_count: bool = False  # it is about a count or an index that values decide


@dataclass
class Watched:
    """What was seen of one run."""

    decisions: dict[Site, Decision] = field(default_factory=dict)
    converted: set[str] = field(default_factory=set)  # inputs from which Python took values
    largest: int = 0  # bytes of one result
    calls: int = 0  # of torch functions
    has_while: bool = False  # a decision may have been made in such a loop
    needs_checks: bool = False  # it has an op that trusts its indices, sizes or boxes
    has_inverted_boxes: bool = False  # NMS got corners that are not in order
