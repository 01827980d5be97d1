"""Measures how near a comparison of tensors is to its other outcome."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from divergence.pytorch.decisions.numbers import plain

_KINDS = {
    **dict.fromkeys(("gt", "ge", "greater", "greater_equal"), "above"),
    **dict.fromkeys(("lt", "le", "less", "less_equal"), "below"),
    "eq": "equal",
    **dict.fromkeys(("ne", "not_equal"), "unequal"),
}


@dataclass(frozen=True, eq=False)
class Comparison:
    """The comparison that produced a tensor of booleans."""

    kind: str
    left: Any
    right: Any
    needs_all: bool = False  # it was reduced with `all`, so every element must hold

    def margin(self) -> float | None:
        """Return how far the comparison is from flipping: positive if true, negative if false."""
        gap = _wide(self.left) - _wide(self.right)
        if not gap.numel():
            return None
        margins = gap.abs() if self.kind in ("equal", "unequal") else gap
        margins = -margins if self.kind in ("below", "equal") else margins
        return float(margins.min() if self.needs_all else margins.max())

    @property
    def token(self) -> int | None:
        """The integer that an integer tensor is tested against with `==` or `!=`, if any."""
        is_search = self.kind in ("equal", "unequal") and type(self.right) is int
        return self.right if is_search and not self.left.is_floating_point() else None


def comparison_after(name: str, args: Any, before: Comparison | None) -> Comparison | None:
    """Return the comparison that a torch function's result comes from, if any.

    `before` is the comparison that its first argument comes from.
    """
    kind = _KINDS.get(name.strip("_"))
    if kind and len(args) == 2 and all(map(_is_real, args)):
        return Comparison(kind, *map(plain, args))
    if before and name in ("any", "all"):
        return replace(before, needs_all=name == "all")
    return None


def comparison_in(name: str, args: Any) -> Comparison | None:
    """Return the comparison that a condition makes by itself, as `0 in ids` does."""
    return comparison_after("eq", args, None) if name == "__contains__" else None


def _is_real(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not (value.is_complex() or value.is_quantized)
    return isinstance(value, int | float)


def _wide(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).to("cpu", torch.float64)
