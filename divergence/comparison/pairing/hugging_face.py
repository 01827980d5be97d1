"""Hugging Face's conventions for a decoder: its cache, and what `generate()` leaves out.

| Who | Calls the first layer's keys |
|---|---|
| A cache object, flattened | `past_key_values.0.key`, or `.self.0.key` and `.cross.0.key` |
| A cache of tuples | `past_key_values.0.0`, and `.0.2` for cross-attention |
| Optimum | `past_key_values.0.key`, or `.0.decoder.key` and `.0.encoder.key` |
| The dynamo exporter | `past_key_values_key_cache_0`, with all keys before all values |

Optimum's outputs have `present` in place of `past_key_values`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx

from divergence.backends.feeds import signature
from divergence.comparison.pairing.binding import plain_name
from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.numerics.dtypes import Array

if TYPE_CHECKING:
    from divergence.pytorch.module import Module
    from divergence.pytorch.signature import Arguments

_CACHE, _BRANCH = "past_key_values", "use_cache_branch"
_ENCODED, _ENCODER_OUTPUTS = "encoder_hidden_states", "encoder_outputs"
# An exported decoder's inputs, and the arguments of the whole encoder-decoder that they are.
_DECODER_ARGUMENTS = {
    "input_ids": "decoder_input_ids",
    "inputs_embeds": "decoder_inputs_embeds",
    "attention_mask": "decoder_attention_mask",
    "position_ids": "decoder_position_ids",
    "encoder_attention_mask": "attention_mask",
    _ENCODED: _ENCODER_OUTPUTS,
}


class Slot(NamedTuple):
    """One tensor of a cache. Slots sort as the dynamo exporter flattens them."""

    is_cross: bool
    is_value: bool
    layer: int


@lru_cache(maxsize=4096)
def slot_of(name: str) -> Slot | None:
    """Read a cache tensor's place from its name, in any of the conventions."""
    plain = plain_name(name)
    if not re.search("past|present|cache", plain):
        return None
    words = re.sub("key_values?", "", plain).split("_")
    numbers = [int(word) for word in words if word.isdigit()]
    parts = {word.removesuffix("s") for word in words} & {"key", "value"}
    if len(numbers) == 1 and len(parts) == 1:
        return Slot("cross" in words or "encoder" in words, "value" in parts, numbers[0])
    if len(numbers) == 2 and not parts and numbers[1] < 4:
        return Slot(numbers[1] >= 2, numbers[1] % 2 == 1, numbers[0])
    return None


def slots(names: Iterable[str]) -> dict[Slot, str]:
    """Return the names that are of a cache, by slot; none if they are of several caches."""
    found = [(slot, name) for name in names if (slot := slot_of(name))]
    by_slot = dict(found)
    return by_slot if len(by_slot) == len(found) else {}


def same_slots(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Pair two sides' names for the tensors of a cache."""
    others = slots(theirs)
    return {name: others[slot] for slot, name in slots(ours).items() if slot in others}


def keys_first(names: list[str]) -> list[str]:
    """Return names with those of a cache in the dynamo exporter's order."""
    by_slot = slots(names)
    in_cache, regrouped = set(by_slot.values()), (by_slot[slot] for slot in sorted(by_slot))
    return [next(regrouped) if name in in_cache else name for name in names]


def decoder_arguments(module: Module, model: Model) -> Mapping[str, str]:
    """Return the argument for each renamed input, if a graph is an encoder-decoder's decoder."""
    names = [value.name for value in model.inputs]
    attends_across = _ENCODED in names or any(slot.is_cross for slot in slots(names))
    is_whole = "decoder_input_ids" in module.signature.names
    is_its_decoder = is_whole and attends_across and "decoder_input_ids" not in names
    return _DECODER_ARGUMENTS if is_its_decoder else {}


def decoder_inputs(whole: Collection[str], decoder: Collection[str]) -> dict[str, str]:
    """Map a decoder's inputs to the whole encoder-decoder's paths; {} for any other models."""
    if "decoder_input_ids" not in whole or "decoder_input_ids" in decoder:
        return {}
    found = {}
    for name in filter(_DECODER_ARGUMENTS.__contains__, decoder):
        paths = [each for each in whole if each.split(".")[0] == _DECODER_ARGUMENTS[name]]
        if paths:
            found[name] = paths[0]
    return found


def cached_length(inputs: Mapping[str, Array]) -> int:
    """Return how many tokens the cache among a call's inputs holds."""
    if not np.all(inputs.get(_BRANCH, True)):
        return 0
    for name in inputs:
        slot = slot_of(name)
        if slot and not slot.is_cross and inputs[name].ndim > 2:
            return int(inputs[name].shape[-2])
    return 0


def default_for(name: str, tokens: tuple[int, ...], past: int, rank: int) -> Array | None:
    """Return the default for an omitted mask, positions or token types, or else None.

    `tokens` is the shape of the ids, and `past` is the length of the cache.
    """
    if name == "token_type_ids":
        return np.zeros(tokens)
    if name == _BRANCH or name.startswith("past") or slot_of(name):
        return None
    return _Step(tokens[0], tokens[1], past, None, False).default_for(name, ["?"] * rank)


def with_encoder_outputs(
    module: Module, call: Arguments, model: Model, notes: list[str]
) -> Arguments:
    """Give a call the encoder's result, if it would run the encoder and the graph does not."""
    takes_it = any(value.name == _ENCODED for value in model.inputs)
    lacks_it = call.by_parameter().get(_ENCODER_OUTPUTS) is None
    if not (takes_it and lacks_it and decoder_arguments(module, model)):
        return call
    encoded = module.run(call).get("encoder_last_hidden_state")
    if encoded is None:
        return call
    from divergence.pytorch.caches import encoder_outputs

    notes.append("A call ran the encoder, which the graph lacks, so both sides got its result.")
    return call.with_parameter(_ENCODER_OUTPUTS, encoder_outputs(encoded))


def implied_inputs(
    module: Module, call: Arguments, model: Model, unpaired: Iterable[onnx.ValueInfoProto]
) -> dict[str, Array]:
    """Return a value for each of a decoder's inputs that a call leaves to its default."""
    step = _Step.of(module, call, model)
    if step is None:
        return {}
    found = {}
    for value in unpaired:
        dtype, axes = signature(value)
        implied = None if axes is None else step.default_for(value.name, axes)
        if implied is not None:
            found[value.name] = implied.astype(dtype)
    return found


class _Step(NamedTuple):
    """The sizes of one step of decoding."""

    batch: int
    new: int  # tokens
    past: int  # tokens in the cache
    encoded: int | None  # positions of the encoder's result
    is_merged: bool  # the graph takes both the first step and the later ones

    @classmethod
    def of(cls, module: Module, call: Arguments, model: Model) -> _Step | None:
        given, leaves = call.by_parameter(), call.leaves()
        names = [value.name for value in model.inputs]
        cache = next((each for each in given.values() if hasattr(each, "get_seq_length")), None)
        takes_cache = _CACHE in module.signature.names and slots(names)
        tokens: list[Any] = [
            given.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds")
        ]
        shapes = [each.shape for each in [*tokens, *given.values()] if _is_batch(each)]
        if not shapes or (cache is None and not takes_cache):
            return None
        lengths = {slot.is_cross: leaves[path].shape[-2] for slot, path in slots(leaves).items()}
        past = lengths.get(False, 0) if cache is None else int(cache.get_seq_length())
        encoded = [each for path, each in leaves.items() if path.startswith(_ENCODER_OUTPUTS)]
        length = encoded[0].shape[1] if encoded else lengths.get(True)
        return cls(shapes[0][0], shapes[0][1], past, length, _BRANCH in names)

    def default_for(self, name: str, axes: list[int | str]) -> Array | None:
        positions = np.arange(self.past, self.past + self.new)
        if name in ("attention_mask", "decoder_attention_mask"):
            return np.ones((self.batch, self.past + self.new))
        if name == "encoder_attention_mask" and self.encoded is not None:
            return np.ones((self.batch, self.encoded))
        if name == "cache_position":
            return positions
        if name == "position_ids" and len(axes) == 2:
            return np.tile(positions, (self.batch, 1))
        if name == _BRANCH:
            return np.full([1] * len(axes), self.past > 0)
        slot = slot_of(name)
        if self.past or not (slot or name.startswith("past")):
            return None
        if slot and slot.is_cross and not self.is_merged:
            later = either("samples=calls[1:]", "the inputs of such a step")
            raise DivergenceError(
                "This graph takes only the steps after the first, whose cache is filled. Pass "
                f"{later}, or compare with the merged decoder."
            )
        shape = [size if isinstance(size, int) else 0 for size in axes]
        return np.zeros([self.batch, *shape[1:]] if isinstance(axes[0], str) else shape)


def _is_batch(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1


def call_for(module: Module, model: Model, fed: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the arguments that a decoder's feeds stand for; None if they are not a decoder's."""
    parameters, cached = module.signature.names, slots(fed)
    renamed = decoder_arguments(module, model)
    has_cache = bool(cached) and _CACHE in parameters
    if not (has_cache or (renamed and _ENCODED in fed)):
        return None
    from divergence.pytorch.caches import build_cache, encoder_outputs, unread_encoder_outputs

    arguments = {}
    for name, value in fed.items():
        if renamed.get(name, name) in parameters:
            arguments[renamed.get(name, name)] = value
    if has_cache:
        # At its first step, a merged decoder is fed placeholders for the cache.
        is_filled = np.all(fed.get(_BRANCH, True))
        tensors = {slot: fed[name] for slot, name in cached.items() if is_filled}
        own, cross = _layers(tensors, is_cross=False), _layers(tensors, is_cross=True)
        arguments[_CACHE] = build_cache(module.root, own, cross if renamed else None)
        if cross and _ENCODED not in fed:
            arguments[_ENCODER_OUTPUTS] = unread_encoder_outputs(module.root, cross[0][0])
    if renamed and _ENCODED in fed:
        arguments[_ENCODER_OUTPUTS] = encoder_outputs(fed[_ENCODED])
    if "use_cache" in parameters:
        arguments["use_cache"] = has_cache or bool(slots(model.outputs))
    return arguments


def _layers(tensors: Mapping[Slot, Array], *, is_cross: bool) -> list[tuple[Array, Array]]:
    """Return each layer's keys and values."""
    keys = sorted(slot for slot in tensors if slot.is_cross == is_cross and not slot.is_value)
    return [(tensors[slot], tensors[slot._replace(is_value=True)]) for slot in keys]


def placeholders(fed: Mapping[str, Any], outputs: Iterable[str]) -> set[str]:
    """Return the outputs that mean nothing: a merged decoder computes cross-attention only once."""
    if not np.all(fed.get(_BRANCH, False)):
        return set()
    return {name for slot, name in slots(outputs).items() if slot.is_cross}
