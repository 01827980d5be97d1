"""Calls the user's `load` and `run`, in the calling process or in a worker that runs `main`."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from divergence.backends.feeds import as_array
from divergence.backends.ort.session import from_runtime, to_runtime
from divergence.backends.ort.worker import program
from divergence.numerics.dtypes import as_text, family


def loaded(load: Callable[[str], Any], path: str) -> Any:
    if not callable(run := load(path)):
        raise ValueError(f"load gave a {type(run).__name__}, not a function of the feeds")
    return run


def in_order(results: Any, names: Sequence[str]) -> list[Any]:
    """Return what `run` gave as one value for each of a model's outputs."""
    if isinstance(results, Mapping):
        if missing := [name for name in names if name not in results]:
            raise ValueError(f"run() gave no output {missing[0]!r}")
        results = [results[name] for name in names]
    elif hasattr(results, "shape") and len(names) == 1:
        results = [results]
    if not isinstance(results, list | tuple):
        raise ValueError(f"run() gave a {type(results).__name__}, not a list or a dict of arrays")
    if len(results) != len(names):
        raise ValueError(f"run() gave {len(results)} outputs, and the model has {len(names)}")
    return list(map(_own, results))


def _own(value: Any) -> Any:
    """Copy a result, since a runtime may write the next one over it."""
    if isinstance(value, list):
        return list(map(_own, value))
    if value is None or isinstance(value, dict):
        return value
    array = np.array(as_array("", value, []) if hasattr(value, "detach") else value)
    return as_text(array) if family(array.dtype) == "text" else array


class _Server(program.Server):
    def start(self) -> dict[str, Any]:  # type: ignore[override]
        self._load = pickle.loads(self._received[0])  # the caller's own function
        return {"providers": []}

    def load(self, number: int, path: str) -> dict[str, Any]:
        self._kept[number] = loaded(self._load, path)
        return {}

    def call(self, session: int, feeds: dict[str, Any], names: list[str]) -> dict[str, Any]:
        given = {
            name: from_runtime(program.decode(form, self._received)) for name, form in feeds.items()
        }
        results = in_order(self._kept[session](given), names)
        return {"results": [program.encode(to_runtime(each), self._to_send) for each in results]}


def main() -> None:
    program.serve(_Server())
