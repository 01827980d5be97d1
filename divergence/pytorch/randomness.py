"""Reads and sets the state of random generators: the process's own, and those in a module."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from divergence.safety import undoing


class Accessors(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], Any]


class RandomState:
    """The state, as it is now, of torch's generators on the CPU and on each GPU that is in use."""

    def __init__(self) -> None:
        self._states = [(each, each.get()) for each in _torch_generators().values()]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.put(state)

    @property
    def has_moved(self) -> bool:
        """Whether any of those generators has drawn since."""
        return not all(torch.equal(each.get(), state) for each, state in self._states)


def global_generators() -> dict[str, Accessors]:
    return {
        "random": Accessors(random.getstate, random.setstate),
        "numpy.random": Accessors(partial(np.random.get_state, legacy=False), np.random.set_state),
        **_torch_generators(),
    }


def same_random_state() -> AbstractContextManager[None]:
    """Put the process's generators back after this block."""
    states = [(each, each.get()) for each in global_generators().values()]

    def restore() -> None:
        for generator, state in states:
            generator.put(state)

    return undoing(restore)


def accessors_of(value: Any) -> Accessors | None:
    """Return how to read and set a random generator's state; None for any other value."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, partial(setattr, bits, "state"))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Accessors(value.getstate, value.setstate)
    return None


def _torch_generators() -> dict[str, Accessors]:
    found = {"torch": Accessors(torch.get_rng_state, torch.set_rng_state)}
    for kind in _gpu_kinds_in_use():
        for at in range(kind.device_count()):
            get, put = partial(kind.get_rng_state, at), partial(kind.set_rng_state, device=at)
            found[f"{kind.__name__}:{at}"] = Accessors(get, put)
    return found


def uses_a_gpu() -> bool:
    return bool(_gpu_kinds_in_use())


def _gpu_kinds_in_use() -> list[Any]:
    """Asking for the state of any other would start it, after which no fork could use it."""
    return [kind for kind in (torch.cuda, torch.xpu) if kind.is_initialized()]
