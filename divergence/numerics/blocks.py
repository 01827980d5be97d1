"""Cuts a large tensor into blocks that fit the processor's cache, for all cores to work on."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from divergence.numerics.dtypes import Array

BLOCK = 1 << 18  # elements; with fewer, the threads would mostly wait for Python's lock
_BLOCKS_PER_THREAD = 3  # fewer blocks would be finished before another thread had started

Block = tuple[slice, ...]
_T = TypeVar("_T")


def blocks_of(*arrays: Array) -> list[Block]:
    """Return blocks that cover arrays of one shape.

    They are runs of memory. If an array is transposed they are tiles, which suit either order.
    """
    whole = tuple(slice(0, extent) for extent in arrays[0].shape)
    return list(_halved(whole, as_tiles=not all(each.flags.c_contiguous for each in arrays)))


def _halved(block: Block, *, as_tiles: bool) -> Iterator[Block]:
    extents = [each.stop - each.start for each in block]
    if math.prod(extents) <= BLOCK:
        yield block
        return
    outermost = next(axis for axis, extent in enumerate(extents) if extent > 1)
    axis = extents.index(max(extents)) if as_tiles else outermost
    middle = block[axis].start + extents[axis] // 2
    for half in slice(block[axis].start, middle), slice(middle, block[axis].stop):
        yield from _halved((*block[:axis], half, *block[axis + 1 :]), as_tiles=as_tiles)


def flat_block(array: Array, block: Block) -> Array:
    """Return a block's elements as a vector."""
    return np.ravel(array[block])


def index_in_whole(block: Block, position: int) -> tuple[int, ...]:
    """Turn a position in a flat block into an index of the whole tensor."""
    inside = np.unravel_index(position, [each.stop - each.start for each in block])
    return tuple(each.start + int(at) for each, at in zip(block, inside, strict=True))


def for_each(work: Callable[[Block], _T], blocks: Sequence[Block]) -> list[_T]:
    """Return the result for each block, in order. No thread outlives the call."""

    def quietly(block: Block) -> _T:
        with np.errstate(all="ignore"):  # which each thread sets for itself
            return work(block)

    threads = min(len(blocks) // _BLOCKS_PER_THREAD, _cores())
    if threads < 2:
        return list(map(quietly, blocks))
    size = math.ceil(len(blocks) / threads)
    shares = [blocks[start : start + size] for start in range(0, len(blocks), size)]
    with ThreadPoolExecutor(threads) as pool:
        done = pool.map(lambda share: list(map(quietly, share)), shares)
        return [result for share in done for result in share]


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """Cast an array, in parallel if it is large: to or from float16 is slower than most ops."""
    if array.dtype == dtype or array.size <= BLOCK:
        with np.errstate(all="ignore"):
            return array.astype(dtype, copy=False)
    result = np.empty(array.shape, dtype)
    for_each(lambda block: np.copyto(result[block], array[block], "unsafe"), blocks_of(array))
    return result


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
