"""Works out which of a module's arguments each input of its export stands for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import TYPE_CHECKING, Any

import onnx

from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.runtime import feeds

if TYPE_CHECKING:
    from divergence.eager.module import Module
    from divergence.eager.signature import Arguments

Reading = dict[str, str]  # the graph's input -> the path of an argument
_READINGS = 12


def readings(module: Module, call: Arguments, model: Model) -> list[Reading]:
    """Return the readings that fit, likeliest first, or raise."""
    leaves = call.leaves()
    by_signature = _in_signature_order(module, leaves)
    found: list[Reading] = []
    for named, order in product((paired_by_name(model, leaves), {}), (by_signature, list(leaves))):
        found += [each for each in _in_order(model, leaves, order, named) if each not in found]
    if not found:
        _explain(model, leaves, by_signature)
    return _used_first(module, call, found[:_READINGS])


def plain_name(name: str) -> str:
    """Exporters write the path `a.0` as `a_0`, and may change its case."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def paired_by_name(model: Model, leaves: Mapping[str, Any]) -> Reading:
    paths = {
        plain_name(path.split(".", 1)[-1]): path
        for path in leaves
        if "." in path and not path[-1].isdigit()
    }
    paths.update({plain_name(path): path for path in leaves})
    found = {
        v.name: paths.get(plain_name(v.name)) or paths.get(re.sub(r"\.\d+$", "", v.name))
        for v in model.inputs
    }
    return {name: path for name, path in found.items() if path}


def _in_signature_order(module: Module, leaves: Mapping[str, Any]) -> list[str]:
    rank = {name: at for at, name in enumerate(module.signature.names)}
    return sorted(leaves, key=lambda path: rank.get(path.split(".")[0], len(rank)))


def _in_order(
    model: Model, leaves: Mapping[str, Any], order: list[str], named: Reading
) -> Iterator[Reading]:
    """Yield the ways to fill the other inputs in order, skipping any that were dropped."""
    if not all(feeds.fits(v, leaves[named[v.name]]) for v in model.inputs if v.name in named):
        return
    wanted = [value for value in model.inputs if value.name not in named]
    free = [path for path in order if path not in named.values()]

    def fill(inputs: list[onnx.ValueInfoProto], paths: list[str]) -> Iterator[Reading]:
        if not inputs:
            yield {}
        for at in range(len(paths) - len(inputs) + 1) if inputs else ():
            if feeds.fits(inputs[0], leaves[paths[at]]):
                rests = list(islice(fill(inputs[1:], paths[at + 1 :]), _READINGS))
                if not rests:
                    return  # starting later leaves even fewer to choose from
                yield from ({inputs[0].name: paths[at], **rest} for rest in rests)

    yield from (named | rest for rest in islice(fill(wanted, free), _READINGS))


def _used_first(module: Module, call: Arguments, found: list[Reading]) -> list[Reading]:
    """An exporter drops the inputs that no output depends on, so prefer readings without them."""
    if len({frozenset(reading.values()) for reading in found}) == 1:
        return found
    from divergence.eager.trace import trace

    program = trace(module, call, list(module.run(call)))
    used = {
        *program.outputs,
        *(name for op in program.live for name in op.inputs),
    }
    return sorted(found, key=lambda reading: len(set(reading.values()) - used))


def _explain(model: Model, leaves: Mapping[str, Any], order: list[str]) -> None:
    """Raise the error of the likeliest reading."""
    named = paired_by_name(model, leaves)
    free = (path for path in order if path not in named.values())
    paths = {value.name: named.get(value.name) or next(free, None) for value in model.inputs}
    feeds.by_name(
        model, {name: leaves[path] for name, path in paths.items() if path is not None}, []
    )
    raise DivergenceError(f"The inputs do not fit the graph, which takes {feeds.listing(model)}.")
