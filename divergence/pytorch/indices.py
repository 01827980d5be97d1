"""Checks an op's indices and sizes on the host, before a kernel that cannot refuse them runs.

The CPU mostly raises for an index that is out of range. A GPU asserts, and is then dead for the
rest of the user's process. An input that we made up may well be longer than a table of positions.
"""

from collections.abc import Iterator
from typing import Any

import torch

from divergence.pytorch import private
from divergence.pytorch.unchecked import preconditions

_ALONG_AN_AXIS = ("gather", "scatter", "index_select", "index_add", "index_copy", "index_fill")
_BY_SUBSCRIPT = ("index", "index_put", "index_put_impl", "unsafe_index")


class IndexCheck(private.DispatchMode):
    """A dispatch mode that checks each op's indices and sizes before the op runs.

    `was_needed` is set if an unchecked op could have done harm.
    """

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._has_asserts = device is not None and device.type != "cpu"
        self.was_needed = self._has_asserts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.before_op(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def before_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Raise IndexError if an op would read or write outside a tensor, or fail an assertion."""
        name = getattr(func, "overloadpacket", func).__name__.strip("_")
        with private.without_function_modes():
            holding = preconditions(func, args, kwargs)
            self.was_needed |= bool(holding)
            if not all(holding):
                raise IndexError(f"{name} has indices or sizes that do not fit its tensors")
            if self._has_asserts:
                _check_as_the_cpu_does(name, args)


def _check_as_the_cpu_does(name: str, args: Any) -> None:
    if name == "assert_async" and not args[0].all():
        raise IndexError("an assertion on a tensor fails")
    for indices, lowest, size in _ranges(name, args):
        if indices.numel() and not (lowest <= indices.min() and indices.max() < size):
            raise IndexError(f"{name} has an index outside an axis of size {size}")


def _ranges(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Yield each tensor of indices, with the lowest index that is allowed and the axis's size."""
    if name in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], 0, args[0].shape[0]
    elif name == "take":
        yield args[1], -args[0].numel(), args[0].numel()
    elif name.startswith(_ALONG_AN_AXIS) and args[0].ndim:
        size = args[0].shape[args[1]]
        yield args[2], -size if name == "index_fill" else 0, size
    elif name in _BY_SUBSCRIPT:
        axis = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask:
                yield indices, -args[0].shape[axis], args[0].shape[axis]
            axis += indices.ndim if is_mask else 1
