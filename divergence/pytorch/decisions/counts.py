"""Follows the sizes that values decide, such as the number of boxes that pass a threshold.

Python that reads such a size reads the data, even where every input has a fixed shape.
"""

from collections import Counter
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from divergence.pytorch import private
from divergence.pytorch.tensors import is_plain
from divergence.pytorch.tracing.ops import flat

_SELECTIONS = ("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms")
_JOINS = ("cat", "concat", "concatenate")


class Counts:
    """Tracks each tensor's counts: those of its sizes that depend on the data.

    A count is identified by its value, so another axis of the same length is mistaken for it.
    """

    def __init__(self) -> None:
        self._sizes = WeakIdKeyDictionary()

    def of(self, tensor: torch.Tensor) -> frozenset[int]:
        return self._sizes.get(tensor, frozenset())  # type: ignore[no-any-return]

    def is_count(self, query: str, tensor: torch.Tensor, answer: int) -> bool:
        """Tell whether `answer`, from a size query on `tensor`, depends on the data."""
        return bool(self.of(tensor)) if query == "numel" else answer in self.of(tensor)

    def note_call(self, name: str, args: Any, kwargs: Any, results: list[torch.Tensor]) -> None:
        sizes = _selected(name, args, results) if results else set()
        if self._sizes:
            inherited = set[int]().union(*map(self.of, flat((args, kwargs), torch.Tensor)))
            sizes |= inherited
            if inherited and results and name in _JOINS:
                sizes |= _new_sizes(flat((args, kwargs), torch.Tensor)[0], results[0])
        for tensor in filter(is_plain, results) if sizes else ():
            if kept := frozenset(sizes.intersection(tensor.shape)):
                self._sizes[tensor] = kept


def is_size_query(func: Any, name: str) -> bool:
    return name in ("size", "numel", "__len__") or func == private.SHAPE_GETTER


def _selected(name: str, args: Any, results: list[torch.Tensor]) -> set[int]:
    """Return how many elements a call has selected, if it is one that selects by values."""
    is_selection = name in _SELECTIONS or (name == "where" and len(args) == 1)
    if is_selection and is_plain(results[0]):
        return set(results[0].shape[:1])
    if name == "__getitem__":
        for index in flat(args[1], torch.Tensor):
            if index.dtype == torch.bool:  # with no new size, the mask has kept everything
                return _new_sizes(args[0], results[0]) or {index.numel()}
    return set()


def _new_sizes(before: torch.Tensor, after: torch.Tensor) -> set[int]:
    if not (is_plain(before) and is_plain(after)):
        return set()
    return set(Counter(after.shape) - Counter(before.shape))
