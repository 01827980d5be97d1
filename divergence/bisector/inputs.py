"""Gives one sample to two sides, each in the form that it takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from divergence.bisector.readings import paired_by_name, readings
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.runtime import feeds
from divergence.runtime.sides import Graph

if TYPE_CHECKING:
    from divergence.eager.module import Module


@dataclass(frozen=True)
class Binding:
    """Each side's feeds or arguments, and which of their inputs are the same, by name."""

    given: tuple[Any, Any]
    links: tuple[tuple[str, str], ...]
    against_names: bool = False  # it ignores the names that the user gave

    def reversed(self) -> Binding:
        return Binding(
            (self.given[1], self.given[0]), tuple((b, a) for a, b in self.links), self.against_names
        )


def bind(
    first: Graph | Module, second: Graph | Module, sample: Any, notes: list[str]
) -> list[Binding]:
    """Return the ways to read a sample, likeliest first. Renamed inputs can leave several."""
    if isinstance(first, Graph) and isinstance(second, Graph):
        return [_bind_graphs(first.model, second.model, sample, notes)]
    if isinstance(first, Graph):
        return [binding.reversed() for binding in bind(second, first, sample, notes)]
    if isinstance(second, Graph):
        return _bind_export(first, second.model, sample, notes)
    calls = first.bind(sample, notes), second.bind(sample, [])
    return [Binding(calls, tuple(zip(*(call.leaves() for call in calls), strict=False)))]


def _bind_graphs(first: Model, second: Model, sample: Any, notes: list[str]) -> Binding:
    names = [[value.name for value in model.inputs] for model in (first, second)]
    if not isinstance(sample, Mapping):
        sample = _named(first, sample)
    shared = [name for name in names[0] if name in names[1]]
    only = [[name for name in side if name not in shared] for side in names]
    renamed = list(zip(*only, strict=True)) if len(only[0]) == len(only[1]) else []
    given = dict(sample)
    for one, other in [*renamed, *(pair[::-1] for pair in renamed)]:
        if one in sample:
            given.setdefault(other, sample[one])
    fed = [
        feeds.by_name(model, {k: v for k, v in given.items() if k not in theirs}, notes)
        for model, theirs in ((first, only[1]), (second, only[0]))
    ]
    links = [(name, name) for name in fed[0] if name in fed[1]] + renamed
    return Binding((fed[0], fed[1]), tuple(links))


def _named(model: Model, sample: Any) -> dict[str, Any]:
    """Name positional inputs. For a lone input, a list may be the value itself."""
    values = list(sample) if isinstance(sample, tuple | list) else [sample]
    if len(model.inputs) == 1 and isinstance(sample, list):
        is_tensor = model.inputs[0].type.HasField("tensor_type")
        values = values if is_tensor and any(hasattr(v, "shape") for v in sample) else [sample]
    if len(values) != len(model.inputs):
        raise DivergenceError(
            f"Got {len(values)} input(s), but the graph takes {len(model.inputs)}. "
            f"Pass a tuple or a mapping of: {feeds.listing(model)}."
        )
    return {each.name: value for each, value in zip(model.inputs, values, strict=True)}


def _bind_export(module: Module, model: Model, sample: Any, notes: list[str]) -> list[Binding]:
    is_feeds = isinstance(sample, Mapping) and any(each.name in sample for each in model.inputs)
    if is_feeds and not module.signature.takes(sample):
        sample = _as_arguments(module, feeds.by_name(model, sample, notes))
    call = module.bind(sample, notes)
    leaves = call.leaves()
    named = paired_by_name(model, leaves) if isinstance(sample, Mapping) else {}
    bindings = []
    for reading in readings(module, call, model):
        given = feeds.by_name(model, {name: leaves[path] for name, path in reading.items()}, notes)
        links = tuple((path, name) for name, path in reading.items())
        bindings.append(Binding((call, given), links, not named.items() <= reading.items()))
    return bindings


def _as_arguments(module: Module, given: dict[str, Any]) -> dict[str, Any] | tuple[Any, ...]:
    """Turn feeds named as in the graph into arguments: by name where it fits, else in order."""
    free = [name for name in module.signature.names if name not in given]
    renamed = [name for name in given if name not in module.signature.names]
    if len(renamed) == len(given) or len(renamed) > len(free):
        return tuple(given.values())
    names = dict(zip(renamed, free, strict=False))
    return {names.get(name, name): value for name, value in given.items()}
