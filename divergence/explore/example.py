"""The user's sample that inputs are made up from, as arrays by name."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from divergence.backends.feeds import as_array, signature
from divergence.comparison.sample_run import SampleRun
from divergence.numerics.dtypes import Array

Declared = list[int | str]  # an input's axes in a file: each a size, or a name if it is dynamic


class Example:
    """The names are those of a module's arguments if a side is a module, and else the graphs'.

    `declared` has each input's axes in each graph that takes it.
    """

    def __init__(self, runs: Iterable[SampleRun]) -> None:
        self.run = run = max(runs, key=_how_much_it_shows)
        self._module = next((each for each in run.variants if not each.is_graph), None)
        self._values = self._module.inputs if self._module else run.by_name
        self.arrays: dict[str, Array] = {
            name: value for name, value in self._values.items() if isinstance(value, np.ndarray)
        }
        self.has_graph = any(each.is_graph for each in run.variants)
        self.declared: dict[str, list[Declared]] = {name: [] for name in self.arrays}
        for at, variant in enumerate(run.variants):
            for value in variant.model.inputs if variant.model else ():
                partner = run.binding.pairing.get(value.name) if at == run.binding.fed else None
                name = partner.source if partner else value.name
                if name in self.arrays:
                    axes = signature(value)[1]
                    self.declared[name].append(axes or ["?"] * self.arrays[name].ndim)

    def sample(self, changed: Mapping[str, Array]) -> Any:
        """Return the example with some inputs changed, in a form that both sides take."""
        if self._module:
            return self._module.given.with_leaves(changed).as_sample()
        return {**self._values, **changed}

    def as_the_user_has_it(self, changed: Mapping[str, Array]) -> Any:
        """Return the changed example in the form that the user gave, for a `where` function."""
        return _replaced(self.run.as_given, "", dict(self.arrays), changed)


def _how_much_it_shows(run: SampleRun) -> tuple[bool, int, int]:
    """Prefer a sample with results to compare, then one with most inputs, such as a cache."""
    return not run.agreement.is_blank, len(run.reference.inputs), -run.index


def _replaced(value: Any, key: str, unmet: dict[str, Array], changed: Mapping[str, Array]) -> Any:
    """Return a nested sample with the `changed` inputs replaced.

    Each input is recognised by its values; among equal ones, by its key or else by its order.
    `unmet` holds the inputs that have not been found yet.
    """
    if isinstance(value, Mapping):
        return {k: _replaced(item, str(k), unmet, changed) for k, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_replaced(item, "", unmet, changed) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not hasattr(value, "shape"):
        return value
    array = as_array(key, value, [])
    equal = [name for name, each in unmet.items() if np.array_equal(array.astype(each.dtype), each)]
    if not equal:
        return value
    name = key if key in equal else equal[0]
    del unmet[name]
    if name not in changed:
        return value
    new = changed[name].astype(array.dtype)
    if isinstance(value, np.ndarray):
        return new
    from divergence.pytorch.tensors import to_torch

    return to_torch(new).to(value.device)
