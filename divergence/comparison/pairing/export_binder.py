"""Pairs a module's arguments with the inputs of its export."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

import onnx

from divergence import budgets
from divergence.backends import feeds
from divergence.comparison.pairing import hugging_face
from divergence.comparison.pairing.binder import Binder
from divergence.comparison.pairing.binding import (
    Binding,
    Known,
    Pairing,
    Partner,
    Rival,
    describe,
    plain_name,
)
from divergence.comparison.pairing.orders import crossings, in_order
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.numerics.structure import is_comparable
from divergence.report.text import listed

if TYPE_CHECKING:
    from divergence.pytorch.module import Module
    from divergence.pytorch.signature import Arguments

_Inputs = Sequence[onnx.ValueInfoProto]


class ModuleAndGraph(Binder):
    """Inputs pair by name or convention, and the rest by order. `fed` is the graph's position."""

    def __init__(self, module: Module, model: Model, fed: int) -> None:
        super().__init__()
        self._module, self._model, self._fed = module, model, fed

    def bind(self, sample: Any, notes: list[str]) -> Binding:
        module, model = self._module, self._model
        arguments, own_feeds = self._read(sample, notes)
        call = module.bind(arguments, notes)
        call = hugging_face.with_encoder_outputs(module, call, model, notes)
        call = self._with_defaults(call, notes)
        leaves = call.leaves()

        # The earlier samples' pairs hold. Names decide only where this call is laid out otherwise.
        known = [*self._by_name(call).items(), *self.pairing.items()]
        pairing: Pairing = {name: it for name, it in known if it.source in leaves}
        unpaired = [value for value in model.inputs if value.name not in pairing]
        filled = self._fill(call, unpaired, own_feeds, notes)
        unpaired = [value for value in unpaired if value.name not in filled]
        if {name for name, _ in known} & {value.name for value in unpaired}:
            self._refuse(pairing, filled, leaves)  # it lacks what an earlier sample had
        if unpaired or not self.pairing:
            pairing = self._choose(call, pairing, filled, is_named=isinstance(arguments, Mapping))
        self.pairing = {**self.pairing, **pairing}

        paired = {name: leaves[partner.source] for name, partner in pairing.items()}
        fed = own_feeds or feeds.by_name(model, filled | paired, notes)
        if not own_feeds:
            notes += _left_to_module(call, pairing, bool(filled))
        given = (call, fed) if self._fed else (fed, call)
        return Binding(given, pairing, self._fed, model)

    def _read(self, sample: Any, notes: list[str]) -> tuple[Any, dict[str, Any]]:
        """Return a sample as the module's arguments, and any feeds that the graph gets as given."""
        module, model = self._module, self._model
        if not isinstance(sample, Mapping):
            return sample, {}
        names = {value.name for value in model.inputs}
        is_feeds = sample.keys() == names and not names.issubset(module.signature.names)
        if is_feeds:
            fed = feeds.by_name(model, sample, notes)
            if call := hugging_face.call_for(module, model, fed):
                return call, fed
        if names.isdisjoint(sample) or module.signature.takes(sample):
            return sample, {}
        return _as_arguments(module, feeds.by_name(model, sample, notes)), {}

    def _with_defaults(self, call: Arguments, notes: list[str]) -> Arguments:
        """Spell out a call's defaults, if the graph takes more scalars than the call has.

        The TorchScript exporter makes an input of each default that is a number.
        """
        wanted = sum(feeds.signature(value)[1] == [] for value in self._model.inputs)
        given = sum(not getattr(leaf, "ndim", 0) for leaf in call.leaves().values())
        defaults = self._module.signature.numbers_left_out(call)
        if wanted <= given or not defaults:
            return call
        for name, value in defaults.items():
            call = call.with_parameter(name, value)
        shown = listed([f"{name}={value}" for name, value in defaults.items()], 4)
        notes.append(f"A call left out {shown}, so that default was used for the graph too.")
        return call

    def _by_name(self, call: Arguments) -> dict[str, Partner]:
        """Pair the inputs that names identify, directly or by an exporter's convention."""
        names, leaves = [value.name for value in self._model.inputs], call.leaves()
        keyed = [path for path in leaves if "." in path and not path[-1].isdigit()]
        paths = {plain_name(path.split(".", 1)[-1]): path for path in keyed}
        paths.update({plain_name(path): path for path in leaves})
        renamed = hugging_face.decoder_arguments(self._module, self._model)
        cached = hugging_face.same_slots(names, leaves)
        positions = _positions(call, self._module.signature.names)
        found = {}
        for name in names:
            same = paths.get(plain_name(name)) or paths.get(re.sub(r"\.\d+$", "", name))
            if name in renamed:
                path = next((each for each in leaves if _parameter(each) == renamed[name]), None)
                found[name] = Partner(path or renamed[name], Known.CONVENTION)
            elif same:
                found[name] = Partner(same, Known.NAME)
            elif path := cached.get(name) or _by_position(name, positions):
                found[name] = Partner(path, Known.CONVENTION)
        return found

    def _fill(
        self, call: Arguments, unpaired: _Inputs, own_feeds: Mapping[str, Any], notes: list[str]
    ) -> dict[str, Any]:
        """Return values for the graph's inputs that no argument of this call stands for."""
        if own_feeds:
            filled = {value.name: own_feeds[value.name] for value in unpaired}
            template = "The module has no argument for {}, so only the graph got that."
        else:
            filled = hugging_face.implied_inputs(self._module, call, self._model, unpaired)
            template = "A call had no {}, so the graph got the value that this stands for."
        if plain := [repr(name) for name in filled if not hugging_face.slot_of(name)]:
            notes.append(template.format(listed(plain, 4)))
        if len(plain) < len(filled) and not own_feeds:
            notes.append("A call's cache was empty, so the graph got tensors of length 0.")
        return filled

    def _choose(
        self, call: Arguments, named: Pairing, filled: Mapping[str, Any], *, is_named: bool
    ) -> Pairing:
        """Return the likeliest pairing of all inputs, and keep the others as its rivals."""
        leaves = call.leaves()
        inputs = [value for value in self._model.inputs if value.name not in filled]
        readings = self._leaving_out_least(call, self._readings(call, inputs, named))
        # Whoever exports names the inputs, and may have listed them in the wrong order.
        unnamed = self._readings(call, inputs, {})[:2] if named else []
        unnamed = [each for each in unnamed if not _is_among(each, readings)]
        if not readings and (is_named or not unnamed):
            self._refuse(named, filled, leaves)
        chosen, *others = readings or unnamed
        self.rivals = [Rival(each, is_allowed=True, is_as_likely=True) for each in others]
        if readings:
            self.rivals += [Rival(each, is_allowed=not is_named) for each in unnamed]
        for each in crossings(chosen, leaves):
            if not _is_among(each, readings + unnamed):
                self.rivals.append(Rival(each, is_allowed=False))
        return chosen

    def _readings(self, call: Arguments, inputs: _Inputs, named: Pairing) -> list[Pairing]:
        """Return the ways to pair by order the inputs that are not `named`, likeliest first."""
        leaves = call.leaves()
        wanted = []
        for value in inputs:
            if value.name not in named:
                wanted.append(value)
            elif not feeds.fits(value, leaves[named[value.name].source]):
                return []
        taken = {partner.source for partner in named.values()}
        free = [path for path in leaves if path not in taken]
        rank = {name: at for at, name in enumerate(self._module.signature.names)}
        by_signature = sorted(free, key=lambda path: rank.get(_parameter(path), len(rank)))
        orders = [by_signature, free]
        if any(hasattr(each, "get_seq_length") for each in call.by_parameter().values()):
            orders.append(hugging_face.keys_first(by_signature))  # an object has no one order
        found: list[Pairing] = []
        for order in orders:
            for reading in islice(in_order(wanted, order, leaves), budgets.READINGS):
                if {**named, **reading} not in found:
                    found.append({**named, **reading})
        return found[: budgets.READINGS]

    def _leaving_out_least(self, call: Arguments, readings: list[Pairing]) -> list[Pairing]:
        """Keep the pairings that leave out the fewest arguments on which an output depends.

        An exporter drops an input only if the run that it traced did not need it.
        """
        if len({frozenset(_sources(each).values()) for each in readings}) < 2:
            return readings
        from divergence.pytorch.tracing.trace import trace

        results = self._module.run(call)
        program = trace(
            self._module, call, [name for name in results if is_comparable(results[name])]
        )
        used = {*program.outputs, *(name for op in program.live for name in op.inputs)}
        unused = [len(set(_sources(each).values()) - used) for each in readings]
        fewest = min(unused)
        return [each for each, count in zip(readings, unused, strict=True) if count == fewest]

    def _refuse(
        self, named: Pairing, filled: Mapping[str, Any], leaves: Mapping[str, Any]
    ) -> NoReturn:
        """Raise an error that says why the likeliest pairing does not fit the graph."""
        pairing, taken = dict(named), set(_sources(named).values())
        free = [path for path in leaves if path not in taken and not self.pairing]
        rest = [each.name for each in self._model.inputs if each.name not in {*named, *filled}]
        for name, path in zip(rest, free, strict=False):
            pairing[name] = Partner(path, Known.ORDER)
        paired = {name: leaves[partner.source] for name, partner in pairing.items()}
        problem = f"The inputs do not fit the graph, which takes {feeds.listing(self._model)}."
        try:
            feeds.by_name(self._model, {**filled, **paired}, [])
        except DivergenceError as error:
            problem = str(error)
        shown = f" The inputs were paired as {describe(pairing)}." if len(pairing) > 1 else ""
        raise DivergenceError(problem + shown)


def _positions(call: Arguments, parameters: Sequence[str]) -> list[str]:
    """Return the paths of the leading tensor arguments, as far as their positions are certain."""
    leaves, found = call.leaves(), list[str]()
    for name in dict.fromkeys([*call.names, *parameters]):
        paths = [path for path in leaves if path == name or path.startswith(f"{name}.")]
        if not paths or not all(hasattr(leaves[path], "shape") for path in paths):
            break
        found += paths
    return found


def _by_position(name: str, positions: list[str]) -> str | None:
    """Return the argument behind a name such as `onnx::Gemm_1`, whose number is its position."""
    numbered = re.fullmatch(r"onnx::\w+_(\d+)", name)
    if numbered and int(numbered[1]) < len(positions):
        return positions[int(numbered[1])]
    return None


def _parameter(path: str) -> str:
    return path.split(".")[0]


def _sources(pairing: Pairing) -> dict[str, str]:
    return {name: partner.source for name, partner in pairing.items()}


def _is_among(pairing: Pairing, others: list[Pairing]) -> bool:
    return any(_sources(pairing) == _sources(each) for each in others)


def _as_arguments(module: Module, given: dict[str, Any]) -> dict[str, Any] | tuple[Any, ...]:
    """Turn feeds named as in the graph into arguments: by name where it fits, else in order."""
    free = [name for name in module.signature.names if name not in given]
    renamed = [name for name in given if name not in module.signature.names]
    if len(renamed) == len(given) or len(renamed) > len(free):
        return tuple(given.values())
    names = dict(zip(renamed, free, strict=False))
    return {names.get(name, name): value for name, value in given.items()}


def _left_to_module(call: Arguments, pairing: Pairing, has_defaults: bool) -> list[str]:
    """Name the arguments, or the parts of them, for which the graph has no input."""
    sources, leaves, alone = set(_sources(pairing).values()), call.leaves(), []
    for name, value in call.by_parameter().items():
        paths = [path for path in leaves if path == name or path.startswith(f"{name}.")]
        is_empty_cache = has_defaults and not paths and hasattr(value, "get_seq_length")
        if not sources.isdisjoint(paths):
            alone += [path for path in paths if path not in sources]
        elif value is not None and not is_empty_cache:
            alone.append(name)
    names = listed([repr(name) for name in alone], 6)
    return [f"The graph has no input for {names}, so only the module got that."] if alone else []
