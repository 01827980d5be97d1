"""Reads and sets the state of a random generator that a module holds."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch

from divergence.random_state import Accessors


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
