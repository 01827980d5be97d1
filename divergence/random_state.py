"""The state of the process's own random generators: Python's, NumPy's and, if loaded, torch's."""

import pickle
import random
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from divergence.safety import undoing


class Accessors(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], Any]


def global_generators() -> dict[str, Accessors]:
    return {
        "random": Accessors(random.getstate, random.setstate),
        "numpy.random": Accessors(partial(np.random.get_state, legacy=False), np.random.set_state),
        **torch_generators(),
    }


def torch_generators() -> dict[str, Accessors]:
    if (torch := sys.modules.get("torch")) is None:
        return {}
    found = {"torch": Accessors(torch.get_rng_state, torch.set_rng_state)}
    for kind in gpu_kinds_in_use():
        for at in range(kind.device_count()):
            get, put = partial(kind.get_rng_state, at), partial(kind.set_rng_state, device=at)
            found[f"{kind.__name__}:{at}"] = Accessors(get, put)
    return found


def gpu_kinds_in_use() -> list[Any]:
    """Return those of `torch.cuda` and `torch.xpu` that are initialised.

    Asking for the random state of any other would initialise it, after which no fork could use it.
    """
    torch = sys.modules["torch"]
    return [kind for kind in (torch.cuda, torch.xpu) if kind.is_initialized()]


class RandomStates:
    """The state of some generators as it is now; by default, of all."""

    def __init__(self, generators: dict[str, Accessors] | None = None) -> None:
        self._states = [(each, each.get()) for each in (generators or global_generators()).values()]

    def restore(self) -> None:
        for generator, state in self._states:
            generator.put(state)

    @property
    def have_moved(self) -> bool:
        """Whether any of those generators has drawn since."""
        return any(as_bytes(each.get()) != as_bytes(state) for each, state in self._states)


def same_random_state() -> AbstractContextManager[None]:
    """Put the process's generators back after this block."""
    return undoing(RandomStates().restore)


def as_bytes(state: Any) -> bytes:
    state = state.numpy() if hasattr(state, "numpy") else state
    return state.tobytes() if isinstance(state, np.ndarray) else pickle.dumps(state)
